//! Hermes JSON, the dialect of Qwen3 and Qwen3-Next. Each call is one JSON object:
//!
//! ```text
//! <tool_call>
//! {"name": "NAME", "arguments": {...}}
//! </tool_call>
//! ```

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::grammar::{GrammarBuilder, literal};
use super::marked::{Body, Calls, JsonBody, Syntax, json_call};
use super::parser::Event;

/// The tokens that end a turn in Qwen's chat format.
pub(super) const STOPS: &[&str] = &["<|im_end|>", "<|endoftext|>"];

const CALLS: Calls = Calls {
    lead: 1,
    section: None,
    section_gap: "",
    open: "<tool_call>",
    close: "</tool_call>",
    separator: "\n",
    body: Body::Json(JsonBody { head, tail: "}\n", read }),
};

pub(super) fn syntax(template: &str) -> Option<Syntax> {
    let syntax = Syntax { calls: Some(CALLS), pads_thoughts: true, stops: STOPS };
    template.contains(CALLS.open).then_some(syntax)
}

fn head(_: &GrammarBuilder, name: &str) -> String {
    literal(&format!("\n{{\"name\": {}, \"arguments\": ", Value::from(name)))
}

fn read(body: &str) -> Option<Event> {
    #[derive(Deserialize)]
    struct Written {
        name: String,
        #[serde(alias = "parameters")]
        arguments: Option<Box<RawValue>>,
    }

    let Written { name, arguments } = serde_json::from_str(body).ok()?;
    json_call(&name, arguments.as_ref().map_or("", |raw| raw.get()))
}
