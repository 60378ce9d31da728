//! The environment that `transformers` gives a template. minijinja supplies most of it, and these
//! modules replace the parts in which it differs from Python's Jinja.

mod filters;
mod methods;
mod print;
mod strings;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, ValueKind, from_args};
use minijinja::{Environment, Error, ErrorKind, Value};

pub(super) use self::methods::DICT_METHODS;
use super::mask::ControlMask;

/// The filter that the right operand of `in` goes through.
pub(super) const SEARCHABLE: &str = "_searchable";

/// The filter that stands for `%` after a string.
pub(super) const INTERPOLATE: &str = "_interpolate";

/// Returns the environment for a template whose control tokens `mask` has replaced.
pub(super) fn environment(mask: &ControlMask) -> Environment<'static> {
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    environment.set_syntax(syntax.expect("the default delimiters are valid"));
    environment.set_debug(false);
    environment.set_formatter(|out, state, value| {
        let text = print::string(state, value)?;
        minijinja::escape_formatter(out, state, &text)
    });
    let (for_methods, for_search) = (mask.clone(), mask.clone());
    environment.set_unknown_method_callback(move |state, value, method, args| {
        methods::call(&for_methods, state, value, method, args)
    });
    environment.add_filter(SEARCHABLE, move |value: Value| strings::searchable(&for_search, value));
    filters::add_to(&mut environment, mask);
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        use ValueKind::{Iterable, Map, Seq, String, Undefined};
        matches!(value.kind(), Iterable | Map | Seq | String | Undefined)
    });
    environment.add_test("callable", |value: &Value| {
        let is_macro = || value.get_attr("caller").is_ok_and(|caller| !caller.is_undefined());
        value.kind() == ValueKind::Plain || value.is_undefined() || is_macro()
    });
    environment.add_function("raise_exception", |reason: Value| Err::<Value, _>(invalid(reason)));
    environment
}

/// Matches the arguments of a call to the parameters `names`, by position or by keyword. One that is
/// left out is `None`.
fn bind<const N: usize>(args: &[Value], names: [&str; N]) -> Result<[Option<Value>; N], Error> {
    let (positional, keywords): (&[Value], Kwargs) = from_args(args)?;
    if positional.len() > N {
        return Err(ErrorKind::TooManyArguments.into());
    }
    let mut bound = [const { None }; N];
    for (place, (slot, name)) in bound.iter_mut().zip(names).enumerate() {
        *slot = match positional.get(place) {
            None if keywords.has(name) => Some(keywords.get(name)?),
            given => given.cloned(),
        };
    }
    keywords.assert_all_used().map(|()| bound)
}

/// Returns an argument, unless it is left out or none.
fn given(argument: &Option<Value>) -> Option<&Value> {
    argument.as_ref().filter(|value| !value.is_none())
}

fn is_true(argument: &Option<Value>) -> bool {
    argument.as_ref().is_some_and(Value::is_true)
}

/// Reads an argument that is a string, if it is given.
fn text(argument: &Option<Value>) -> Result<Option<&str>, Error> {
    let wrong = |value: &Value| invalid(format!("expected a string, not {}", value.kind()));
    given(argument).map(|value| value.as_str().ok_or_else(|| wrong(value))).transpose()
}

/// Reads an argument that is an integer, if it is given.
fn integer(argument: &Option<Value>) -> Result<Option<i64>, Error> {
    given(argument).cloned().map(i64::try_from).transpose()
}

pub(super) fn invalid(reason: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.to_string())
}
