//! Calls of Python's methods. `transformers` allows none that changes a list or a dict.

use minijinja::value::{ValueKind, from_args};
use minijinja::{Error, State, Value};
use minijinja_contrib::pycompat;

use super::strings::Receiver;
use super::{ControlMask, invalid};

/// The methods of a dict. The rewritten source calls them with an underscore in front, since
/// minijinja would otherwise call the value of a key such as a schema's `items`.
pub(in super::super) const DICT_METHODS: [&str; 5] = ["items", "keys", "values", "get", "copy"];

pub(super) fn call(
    mask: &ControlMask,
    state: &mut State,
    value: &Value,
    method: &str,
    args: &[Value],
) -> Result<Value, Error> {
    let method = method.strip_prefix('_').unwrap_or(method);
    if let Some(text) = value.as_str()
        && let Some(result) = (Receiver { mask, text }).call(state, method, args)?
    {
        return Ok(result);
    }
    match (value.kind(), method) {
        // Slices and sums of lists are lazy in minijinja, and have no methods.
        (ValueKind::Iterable, _) => {
            let list = minijinja::filters::list(state, value.clone())?;
            call(mask, state, &list, method, args)
        }
        (ValueKind::Seq | ValueKind::Map, "copy") => Ok(value.clone()),
        (ValueKind::Seq, "index") => {
            let (wanted,): (&Value,) = from_args(args)?;
            let place = value.try_iter()?.position(|item| item == *wanted);
            state.consume_fuel(place.unwrap_or(0) as u64)?;
            place.map(Value::from).ok_or_else(|| invalid("the value is not in the list"))
        }
        _ => pycompat::unknown_method_callback(state, value, method, args),
    }
}
