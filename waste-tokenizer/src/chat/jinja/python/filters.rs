//! The filters of Python's Jinja that minijinja lacks or has in another form.

use minijinja::value::{Kwargs, Rest, Tuple, ValueOrKwargs};
use minijinja::{Environment, Error, State, Value, filters};

use super::print::{self, charge};
use super::strings::{self, Receiver};
use super::{ControlMask, INTERPOLATE, bind, given, integer, is_true, text};

type Arguments = Rest<ValueOrKwargs>;

pub(super) fn add_to(environment: &mut Environment<'static>, mask: &ControlMask) {
    environment.add_filter("string", print::string);
    environment.add_filter("tojson", print::tojson);
    environment.add_filter("join", join);
    environment.add_filter("dictsort", dictsort);
    environment.add_filter("sort", sort);
    environment.add_filter(INTERPOLATE, interpolate);
    environment.add_filter("int", int);
    environment.add_filter("float", float);
    for name in ["default", "d"] {
        environment.add_filter(name, default);
    }
    for name in ["escape", "e"] {
        environment.add_filter(name, |state: &State, value: &Value| match value.is_safe() {
            true => Ok(value.clone()),
            false => print::string(state, value).map(|whole| escape(&whole.to_string())),
        });
    }
    let mask = mask.clone();
    add_for_text(environment, "replace", move |state, text, args| {
        let mut args = args.to_vec();
        for argument in args.iter_mut().take(2).filter(|argument| !argument.is_kwargs()) {
            *argument = print::string(state, argument)?;
        }
        Receiver { mask: &mask, text }.replace(state, &args).map(Value::from)
    });
    add_for_text(environment, "trim", |_, whole, args| {
        strings::strip(whole, "strip", args).map(Value::from)
    });
    add_for_text(environment, "safe", |_, whole, _| Ok(Value::from_safe_string(whole.into())));
    add_for_text(environment, "forceescape", |_, whole, _| Ok(escape(whole)));
    add_for_text(environment, "center", |state, whole, args| {
        let [width] = bind(args, ["width"])?;
        strings::pad(state, whole, "center", integer(&width)?.unwrap_or(80), None).map(Value::from)
    });
    add_for_text(environment, "wordcount", |_, whole, _| {
        let words = whole.split(|c: char| !c.is_alphanumeric() && c != '_');
        Ok(words.filter(|word| !word.is_empty()).count().into())
    });
    add_for_text(environment, "indent", indent);
    add_for_text(environment, "truncate", truncate);
}

/// Adds a filter that works on its input as Python prints it.
fn add_for_text(
    environment: &mut Environment<'static>,
    name: &'static str,
    filter: impl Fn(&State, &str, &[Value]) -> Result<Value, Error> + Send + Sync + 'static,
) {
    environment.add_filter(name, move |state: &State, value: &Value, args: Arguments| {
        let printed = print::string(state, value)?;
        filter(state, printed.as_str().unwrap_or_default(), &args.into_values())
    });
}

fn default(value: Value, args: Arguments) -> Result<Value, Error> {
    let [fallback, if_false] = bind(&args.into_values(), ["default_value", "boolean"])?;
    let is_missing = value.is_undefined() || (is_true(&if_false) && !value.is_true());
    Ok(if is_missing { fallback.unwrap_or_else(|| "".into()) } else { value })
}

fn join(state: &State, items: &Value, args: Arguments) -> Result<String, Error> {
    let [separator, attribute] = bind(&args.into_values(), ["d", "attribute"])?;
    let separator = print::string(state, &separator.unwrap_or_default())?.to_string();
    let mut out = String::new();
    for (index, mut item) in items.try_iter()?.enumerate() {
        match given(&attribute).map(|key| (key, key.as_str())) {
            Some((_, Some(path))) => item = path.split('.').try_fold(item, |v, k| v.get_attr(k))?,
            Some((key, None)) => item = item.get_item(key)?,
            None => {}
        }
        let item = print::string(state, &item)?;
        let item = item.as_str().unwrap_or_default();
        charge(state, 64 + separator.len() + item.len())?;
        out.extend([if index > 0 { &*separator } else { "" }, item]);
    }
    Ok(out)
}

/// Turns arguments into keywords, which is how some of minijinja's filters take them.
fn keywords<const N: usize>(args: Arguments, names: [&'static str; N]) -> Result<Kwargs, Error> {
    let bound = names.into_iter().zip(bind(&args.into_values(), names)?);
    Ok(bound.filter_map(|(name, value)| Some((name, value?))).collect())
}

fn dictsort(state: &State, map: &Value, args: Arguments) -> Result<Value, Error> {
    state.consume_fuel(map.len().unwrap_or(0) as u64)?;
    filters::dictsort(map, keywords(args, ["case_sensitive", "by", "reverse"])?)
}

fn sort(state: &State, items: Value, args: Arguments) -> Result<Value, Error> {
    filters::sort(state, items, keywords(args, ["reverse", "case_sensitive", "attribute"])?)
}

/// Python's `pattern % values`.
fn interpolate(state: &mut State, pattern: Value, values: Value) -> Result<Value, Error> {
    let mut args = vec![pattern];
    match values.downcast_object_ref::<Tuple>() {
        Some(_) => args.extend(values.try_iter()?),
        None => args.push(values),
    }
    state.apply_filter("format", &args)
}

/// Python gives the default for whatever it cannot convert.
fn int(state: &State, value: &Value, args: Arguments) -> Result<Value, Error> {
    let [fallback, base] = bind(&args.into_values(), ["default", "base"])?;
    let base = integer(&base)?.and_then(|base| base.try_into().ok());
    filters::int(state, &trimmed(value), fallback.or(Some(0.into())), base, no_keywords())
}

fn float(state: &State, value: &Value, args: Arguments) -> Result<Value, Error> {
    let [fallback] = bind(&args.into_values(), ["default"])?;
    filters::float(state, &trimmed(value), fallback.or(Some(0.0.into())), no_keywords())
}

fn trimmed(value: &Value) -> Value {
    value.as_str().map_or_else(|| value.clone(), |text| text.trim().into())
}

fn no_keywords() -> Kwargs {
    std::iter::empty::<(&str, Value)>().collect()
}

fn escape(whole: &str) -> Value {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&#34;"), ('\'', "&#39;")];
    let replace = |text: String, (character, entity)| text.replace(character, entity);
    Value::from_safe_string(entities.into_iter().fold(whole.to_owned(), replace))
}

fn indent(state: &State, whole: &str, args: &[Value]) -> Result<Value, Error> {
    let [width, first, blank] = bind(args, ["width", "first", "blank"])?;
    let margin = match given(&width).and_then(Value::as_str) {
        Some(margin) => margin.to_owned(),
        None => strings::pad(state, "", "ljust", integer(&width)?.unwrap_or(4), None)?,
    };
    let mut out = String::new();
    for (index, line) in strings::lines(&format!("{whole}\n"), false).enumerate() {
        let is_indented =
            if index == 0 { is_true(&first) } else { !line.is_empty() || is_true(&blank) };
        charge(state, 64 + margin.len())?;
        out.extend((index > 0).then_some('\n'));
        out.extend([if is_indented { &*margin } else { "" }, line]);
    }
    Ok(out.into())
}

fn truncate(_: &State, whole: &str, args: &[Value]) -> Result<Value, Error> {
    let [length, cuts_words, end, leeway] = bind(args, ["length", "killwords", "end", "leeway"])?;
    let (length, end) = (integer(&length)?.unwrap_or(255), text(&end)?.unwrap_or("..."));
    if whole.chars().count() as i64 <= length.saturating_add(integer(&leeway)?.unwrap_or(5)) {
        return Ok(whole.into());
    }
    let room = (length.max(0) as usize).saturating_sub(end.chars().count());
    let kept: String = whole.chars().take(room).collect();
    let last_space = kept.rfind(' ').filter(|_| !is_true(&cuts_words));
    Ok([&kept[..last_space.unwrap_or(kept.len())], end].concat().into())
}
