//! Jinja chat templates, in the environment that `transformers` gives them.

mod lexer;
mod limits;
mod mask;
mod python;
mod source;
mod thinking;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::OnceLock;

use jiff::ZonedDateTime;
use jiff::civil::Date;
use jiff::tz::TimeZone;
use minijinja::Value;
use minijinja::value::Serde;
use serde_json::json;

use self::mask::ControlMask;
pub(crate) use self::mask::random_digits;
use self::python::{environment, invalid};
use self::source::Source;
use self::thinking::ThinkingSupport;
pub(crate) use self::thinking::{EFFORT, SWITCHES};
use super::message::Day;
use super::{Message, Renderer, Segment, Turns, probe_options};
use crate::nesting::{MAX_DEPTH, is_deeper, with_stack};
use crate::text::load::Config;
use crate::text::{Encoder, Mode};
use crate::{Error, Result};

const MAX_SOURCE_BYTES: usize = 1 << 20;
/// The instructions that a template may run, and how many more for each message.
const FUEL: u64 = 5_000_000;
const FUEL_PER_MESSAGE: u64 = 10_000;

/// A compiled chat template.
pub(super) struct Template {
    /// The template as its file has it.
    text: String,
    source: Source,
    thinking: OnceLock<ThinkingSupport>,
    /// The names and values of the token variables, such as `bos_token`.
    tokens: Vec<(&'static str, String)>,
}

impl Template {
    pub fn new(path: &Path, source: &str, config: &Config, encoder: &Encoder) -> Result<Self> {
        if source.len() > MAX_SOURCE_BYTES {
            return Err(Error::unsupported(path, "a chat template over 1 MiB"));
        }
        // Python's Jinja reads every line ending as a line feed, inside literals too.
        let text = source.replace("\r\n", "\n").replace('\r', "\n");
        let tokens = lexer::tokens(&text);
        limits::check(&tokens).map_err(|what| Error::unsupported(path, what))?;
        let (source, mask) = (Source::new(&tokens), ControlMask::new());
        let compile = || environment(&mask).template_from_str(&source.masked(&mask, encoder)).err();
        if let Some(error) = with_stack(true, compile)
            && error.detail().is_some_and(|detail| detail.contains("unexpected end of"))
        {
            return Err(Error::damaged(path, format!("the chat template is cut short: {error}")));
        }
        let tokens = config.template_tokens().map(|(name, token)| (name, token.into())).collect();
        let template = Self { text, source, thinking: OnceLock::new(), tokens };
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
        encoder: &Encoder,
        mask: &ControlMask,
        earlier: &[Message],
        turns: &Turns<'_>,
    ) -> Result<String> {
        let messages = earlier.iter().chain(turns.messages).map(|message| {
            let parts = message.parts.iter().map(|part| match part.mode {
                Mode::Text => part.text.clone(),
                Mode::Markup => mask.apply(encoder, &part.text),
            });
            let mut json =
                json!({"role": message.role().as_str(), "content": parts.collect::<String>()});
            message.fields.iter().for_each(|(name, value)| json[name] = value.clone());
            json
        });
        let thinking = self.thinking_variables(encoder, turns.options);
        let mut context =
            BTreeMap::from(["tools", "documents"].map(|name| (name, Value::from(()))));
        let variables = thinking.iter().chain(&turns.options.variables);
        context.extend(variables.map(|(name, value)| (name.as_str(), Serde(value).into())));
        for (name, token) in &self.tokens {
            // A caller who passes the tokenizer's own token changes nothing.
            if turns.options.variables.get(*name).is_none_or(|given| given == token) {
                context.insert(name, mask.apply(encoder, token).into());
            }
        }
        context.insert("messages", messages.map(|message| Value::from(Serde(message))).collect());
        context.insert("add_generation_prompt", turns.options.generation_prompt.into());

        let mut environment = environment(mask);
        environment.set_fuel(Some(FUEL + FUEL_PER_MESSAGE * turns.messages.len() as u64));
        let day = turns.options.date.map(start_of_day).transpose()?;
        environment.add_function("strftime_now", move |format: &str| {
            let now = day.clone().unwrap_or_else(ZonedDateTime::now);
            jiff::fmt::strtime::format(format, &now).map_err(invalid)
        });
        let source = self.source.masked(mask, encoder);
        environment.render_named_str("template", &source, Value::from_pairs(context)).map_err(|e| {
            Error::Conversation(format!("the chat template fails: {}", mask.remove(&e.to_string())))
        })
    }
}

impl Renderer for Template {
    fn source(&self) -> Option<&str> {
        Some(&self.text)
    }

    fn own_efforts(&self, encoder: &Encoder) -> Vec<super::Effort> {
        self.accepted_efforts(encoder)
    }

    fn render(&self, encoder: &Encoder, turns: &Turns<'_>) -> Result<Vec<Segment>> {
        let fields = turns.messages.iter().flat_map(|message| &message.fields);
        let mut variables = turns.options.variables.iter().chain(fields);
        if let Some((name, _)) = variables.find(|(_, value)| is_deeper(value, MAX_DEPTH)) {
            let reason = format!("`{name}` is nested over the limit of {MAX_DEPTH} levels");
            return Err(Error::Conversation(reason));
        }
        let mask = ControlMask::new();
        let run =
            |earlier: &[Message]| with_stack(true, || self.run(encoder, &mask, earlier, turns));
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

fn start_of_day(Day { year, month, day }: Day) -> Result<ZonedDateTime> {
    let start = Date::new(year, month, day).and_then(|date| date.to_zoned_datetime(TimeZone::UTC));
    start.map_err(|_| Error::Conversation(format!("{year}-{month:02}-{day:02} is not a date")))
}
