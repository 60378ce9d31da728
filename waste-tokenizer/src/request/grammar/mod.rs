//! The grammar of the replies that a request allows, in llguidance's dialect of Lark.

mod arguments;
mod demand;

use serde_json::{Value, json};

use self::demand::{Demand, Schema, Tool};
use super::{Dialect, GRANITE_TAGS, Request, refuse, xtml};
use crate::{Prompt, Result, Segment, Tokenizer};

const GRAMMAR_BYTES: usize = 1 << 20;
/// No control token is text.
const TEXT: &str = "TEXT: /(?s:.+)/";

pub(crate) fn grammar(tokenizer: &Tokenizer, request: &Request) -> Result<Option<String>> {
    let demand = Demand::read(request.json)?;
    if !demand.is_binding {
        return Ok(None);
    }
    let (dialect, mut rules) = (Dialect::of(tokenizer), Rules { tokenizer, text: String::new() });
    let answer = demand.answer.as_ref().map_or("TEXT?".into(), embed);
    let calls = if demand.tools.is_empty() { None } else { rules.calls(dialect, &demand)? };

    // Each reply is its text, what closes the text, and its calls.
    let (opening, middle, ending) = match dialect {
        Dialect::Xtml(_) => {
            let (think, response) = (rules.close("think")?, rules.open("response", &[])?);
            let thoughts =
                request.expectation().thinking.then(|| format!("TEXT? {think} {response}"));
            (thoughts.unwrap_or_default(), rules.close("response")?, rules.close("message")?)
        }
        _ => Default::default(),
    };
    let body = match (&calls, &demand.answer) {
        (None, _) => format!("{answer} {middle}"),
        (Some(calls), _) if demand.must_call => format!("{middle} {calls}"),
        (Some(calls), Some(_)) => format!("{answer} {middle} | {middle} {calls}"),
        (Some(calls), None) => format!("{answer} {middle} ({calls})?"),
    };
    let (exception, unmarked) = match dialect {
        // Its parser takes a reply that starts like calls for calls, so they have to be sound.
        Dialect::Granite(_) if calls.is_some() && !demand.must_call => (
            format!(r"& ~/\s*(\[\s*\{{|{})(?s:.*)/", GRANITE_TAGS.join("|")),
            format!("| ({})? list", GRANITE_TAGS.map(literal).join(" | ")),
        ),
        _ => Default::default(),
    };
    Ok(Some(format!(
        "start: {opening} ({body} {unmarked}) {ending}\n{TEXT} {exception}\n{}",
        rules.text
    )))
}

/// JSON is spaced as the renderer spaces it. With no free white space a model cannot idle, and
/// more of the tokens are forced.
fn embed(Schema { json, is_strict }: &Schema) -> String {
    let mut schema = json.clone();
    schema["x-guidance"] = json!({
        "whitespace_flexible": false, "item_separator": ", ", "key_separator": ": ",
        "lenient": !is_strict, "coerce_one_of": !is_strict,
    });
    format!("%json {schema}")
}

fn literal(text: &str) -> String {
    // Lark takes JSON's escapes, and no raw DEL.
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}

struct Rules<'a> {
    tokenizer: &'a Tokenizer,
    text: String,
}

impl Rules<'_> {
    /// Adds a rule, and gives its name.
    fn add(&mut self, body: &str) -> Result<String> {
        if self.text.len() + body.len() > GRAMMAR_BYTES {
            let limit = GRAMMAR_BYTES >> 20;
            return refuse("tools", format!("their grammar is over the limit of {limit} MiB"));
        }
        let name = format!("r{}", self.text.len());
        self.text += &format!("{name}: {body}\n");
        Ok(name)
    }

    /// One or more calls, or none if the model has no way to write them.
    fn calls(&mut self, dialect: Dialect, demand: &Demand) -> Result<Option<String>> {
        let each =
            demand.tools.iter().map(|tool| self.call(dialect, tool).and_then(|c| self.add(&c)));
        let each = each.collect::<Result<Vec<_>>>()?;
        let call = self.add(&each.join(" | "))?;
        let more = |separator: &str| match demand.is_parallel {
            true => format!("{call} ({separator} {call})*"),
            false => call.clone(),
        };
        Ok(Some(match dialect {
            Dialect::Xtml(_) => {
                format!("{} {} {}", self.open("tools", &[])?, more(""), self.close("tools")?)
            }
            Dialect::Kimi([begin, .., end]) => format!("<[{begin}]> {} <[{end}]>", more("")),
            Dialect::Granite(marker) => {
                let [first, next, last] = [r#"[{"name": "#, r#"}, {"name": "#, "}]"].map(literal);
                self.text += &format!("list: {first} {} {last}\n", more(&next));
                format!("<[{marker}]> list")
            }
            Dialect::Plain => return Ok(None),
        }))
    }

    fn call(&mut self, dialect: Dialect, Tool { name, parameters }: &Tool) -> Result<String> {
        Ok(match dialect {
            Dialect::Xtml(_) => {
                // The header's last three segments are the index, its closing quote and the end.
                let mut header = xtml::opening("call", &[("tool", name), ("index", "1")]);
                let rest = header.split_off(header.len() - 3).split_off(1);
                let (header, rest) = (self.ids(header)?, self.ids(rest)?);
                let arguments = self.arguments(parameters)?;
                format!("{header} /[1-9][0-9]?/ {rest} {arguments} {}", self.close("call")?)
            }
            Dialect::Kimi([_, begin, arguments, end, _]) => {
                let (id, schema) = (literal(&format!("functions.{name}:")), embed(parameters));
                format!("<[{begin}]> {id} /[0-9]{{1,4}}/ <[{arguments}]> {schema} <[{end}]>")
            }
            Dialect::Granite(_) | Dialect::Plain => {
                let middle = literal(&format!(r#"{}, "arguments": "#, Value::from(*name)));
                format!("{middle} {}", embed(parameters))
            }
        })
    }

    fn open(&self, tag: &str, attributes: &[(&str, &str)]) -> Result<String> {
        self.ids(xtml::opening(tag, attributes))
    }

    fn close(&self, tag: &str) -> Result<String> {
        self.ids(xtml::closing(tag))
    }

    /// The very tokens that the renderer would write, which is how the model has learnt them.
    fn ids(&self, segments: Vec<Segment>) -> Result<String> {
        let ids = Prompt::encode(segments, self.tokenizer.encoder())?.into_ids();
        Ok(ids.iter().map(|id| format!("<[{id}]>")).collect::<Vec<_>>().join(" "))
    }
}
