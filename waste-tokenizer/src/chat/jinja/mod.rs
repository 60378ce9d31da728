//! Jinja chat templates, in the environment that `transformers` gives them.

mod limits;
mod mask;

use std::collections::BTreeMap;
use std::path::Path;

use jiff::ZonedDateTime;
use jiff::civil::Date;
use jiff::tz::TimeZone;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde, ValueKind};
use minijinja::{Environment, ErrorKind, Value};
use serde_json::json;

use self::mask::{ControlMask, random_digits};
use super::message::Day;
use super::{Message, Renderer, Segment, Turns, probe_options};
use crate::nesting::{MAX_DEPTH, is_deeper, with_stack};
use crate::text::load::Config;
use crate::text::{Encoder, Mode};
use crate::{Error, Result, json};

const MAX_INDENT: usize = 64;
/// The most memory for the value that `tojson` writes.
const MAX_JSON_BYTES: usize = 64 << 20;
const MAX_SOURCE_BYTES: usize = 1 << 20;
/// The instructions that a template may run, and how many more for each message.
const FUEL: u64 = 5_000_000;
const FUEL_PER_MESSAGE: u64 = 10_000;

/// A compiled chat template.
pub(super) struct Template {
    source: String,
    /// The names and values of the token variables, such as `bos_token`.
    tokens: Vec<(&'static str, String)>,
}

impl Template {
    pub fn new(path: &Path, source: &str, config: &Config, encoder: &Encoder) -> Result<Self> {
        if source.len() > MAX_SOURCE_BYTES {
            return Err(Error::unsupported(path, "a chat template over 1 MiB"));
        }
        // Python's Jinja reads every line ending as a line feed, inside literals too.
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        limits::check(&source).map_err(|what| Error::unsupported(path, what))?;
        if let Some(error) = with_stack(true, || environment().template_from_str(&source).err())
            && error.detail().is_some_and(|detail| detail.contains("unexpected end of"))
        {
            return Err(Error::damaged(path, format!("the chat template is cut short: {error}")));
        }
        let tokens = config.template_tokens().map(|(name, token)| (name, token.into())).collect();
        let template = Self { source, tokens };
        template.probe(encoder).map_err(|error| match error {
            Error::Conversation(reason) => Error::unsupported(path, reason),
            other => other,
        })?;
        Ok(template)
    }

    /// Checks that plain conversations render, and that no control token is lost in them.
    fn probe(&self, encoder: &Encoder) -> Result<()> {
        let (ask, options) = (&[Message::user("Hello")], &probe_options());
        let closed = &probe_options().generation_prompt(false);
        self.render(encoder, &Turns { after_reply: true, messages: &[], options: closed })?;
        for after_reply in [false, true] {
            let segments = self.render(encoder, &Turns { after_reply, messages: ask, options })?;
            let texts = segments.iter().filter(|segment| segment.mode == Mode::Text);
            if let Some(id) = texts.flat_map(|s| encoder.controls.split(&s.text)).find_map(|s| s.1)
            {
                let name = String::from_utf8_lossy(encoder.bpe.vocab.bytes(id));
                let reason = format!("the chat template assembles {name} from pieces");
                return Err(Error::Conversation(reason));
            }
        }
        Ok(())
    }

    /// Runs the template on `earlier` and the messages. Control tokens in its output are masked.
    fn run(
        &self,
        mask: &ControlMask<'_>,
        earlier: &[Message],
        turns: &Turns<'_>,
    ) -> Result<String> {
        let messages = earlier.iter().chain(turns.messages).map(|message| {
            let parts = message.parts.iter().map(|part| match part.mode {
                Mode::Text => part.text.clone(),
                Mode::Markup => mask.apply(&part.text),
            });
            json!({"role": message.role().as_str(), "content": parts.collect::<String>()})
        });
        let mut context =
            BTreeMap::from(["tools", "documents"].map(|name| (name, Value::from(()))));
        context.extend(self.tokens.iter().map(|(name, token)| (*name, mask.apply(token).into())));
        context.extend(turns.options.variables.iter().map(|(k, v)| (k.as_str(), Serde(v).into())));
        context.insert("messages", messages.map(|message| Value::from(Serde(message))).collect());
        context.insert("add_generation_prompt", turns.options.generation_prompt.into());

        let mut environment = environment();
        environment.set_fuel(Some(FUEL + FUEL_PER_MESSAGE * turns.messages.len() as u64));
        let day = turns.options.date.map(start_of_day).transpose()?;
        environment.add_function("strftime_now", move |format: &str| {
            let now = day.clone().unwrap_or_else(ZonedDateTime::now);
            jiff::fmt::strtime::format(format, &now).map_err(invalid)
        });
        let source = mask.apply(&self.source);
        environment.render_named_str("template", &source, Value::from_pairs(context)).map_err(|e| {
            Error::Conversation(format!("the chat template fails: {}", mask.remove(&e.to_string())))
        })
    }
}

impl Renderer for Template {
    fn source(&self) -> Option<&str> {
        Some(&self.source)
    }

    fn render(&self, encoder: &Encoder, turns: &Turns<'_>) -> Result<Vec<Segment>> {
        let mut variables = turns.options.variables.iter();
        if let Some((name, _)) = variables.find(|(_, value)| is_deeper(value, MAX_DEPTH)) {
            let reason = format!("`{name}` is nested over the limit of {MAX_DEPTH} levels");
            return Err(Error::Conversation(reason));
        }
        let mask = ControlMask::new(encoder);
        let run = |earlier: &[Message]| with_stack(true, || self.run(&mask, earlier, turns));
        if !turns.after_reply {
            return Ok(mask.segments(&run(&[])?));
        }
        // A template renders whole conversations only, so it is given an earlier turn whose reply
        // is a random string. The output after that string is the continuation.
        let reply = random_digits();
        let text = run(&[Message::user("Hello"), Message::assistant(&reply)])?;
        let dropped = || Error::Conversation("the chat template drops the model's replies".into());
        Ok(mask.segments(text.rsplit_once(&reply).ok_or_else(dropped)?.1))
    }
}

fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    environment.set_syntax(syntax.expect("the default delimiters are valid"));
    environment.set_debug(false);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", tojson);
    environment.add_function("raise_exception", |reason: &str| Err::<Value, _>(invalid(reason)));
    environment
}

/// The `tojson` filter of `transformers`. Jinja's own escapes `<` and `'`, and sorts keys.
fn tojson(value: &Value, args: Kwargs) -> Result<String, minijinja::Error> {
    let indent: Option<usize> = args.get("indent")?;
    if indent.is_some_and(|indent| indent > MAX_INDENT) {
        return Err(invalid(format!("tojson indents by at most {MAX_INDENT}")));
    }
    let [comma, colon] = match args.get::<Option<Vec<String>>>("separators")? {
        Some(given) => given.try_into().map_err(|_| invalid("tojson takes two separators"))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let ascii = args.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false);
    check_extent(value, MAX_DEPTH, &mut { MAX_JSON_BYTES })?;
    let mut value = serde_json::to_value(value).map_err(invalid)?;
    if args.get::<Option<bool>>("sort_keys")?.unwrap_or(false) {
        value.sort_all_objects();
    }
    args.assert_all_used()?;
    Ok(json::write(&value, json::Style { indent, comma, colon, ascii }))
}

/// Refuses a value that is too deep or too large for `tojson`. The limit on instructions does not
/// cover our own filters, and a template can build a value that contains itself, or that doubles
/// with each level.
fn check_extent(value: &Value, levels: usize, bytes: &mut usize) -> Result<(), minijinja::Error> {
    let too_large = || invalid(format!("tojson writes at most {} MiB", MAX_JSON_BYTES >> 20));
    let size = size_of::<serde_json::Value>() + value.as_str().map_or(0, str::len);
    *bytes = bytes.checked_sub(size).ok_or_else(too_large)?;
    if !matches!(value.kind(), ValueKind::Seq | ValueKind::Map | ValueKind::Iterable) {
        return Ok(());
    }
    let too_deep = || invalid(format!("tojson writes at most {MAX_DEPTH} levels"));
    let levels = levels.checked_sub(1).ok_or_else(too_deep)?;
    for item in value.try_iter()? {
        check_extent(&item, levels, bytes)?;
        if value.kind() == ValueKind::Map {
            check_extent(&value.get_item(&item)?, levels, bytes)?;
        }
    }
    Ok(())
}

fn start_of_day(Day { year, month, day }: Day) -> Result<ZonedDateTime> {
    let start = Date::new(year, month, day).and_then(|date| date.to_zoned_datetime(TimeZone::UTC));
    start.map_err(|_| Error::Conversation(format!("{year}-{month:02}-{day:02} is not a date")))
}

fn invalid(reason: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, reason.to_string())
}
