//! The dialects of DeepSeek V3 and R1, and of V3.1. One section holds all the calls, and they differ
//! in what lies between the markers of a call:
//!
//! ````text
//! <｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME
//! ```json
//! {...}
//! ```<｜tool▁call▁end｜>
//!
//! <｜tool▁call▁begin｜>NAME<｜tool▁sep｜>{...}<｜tool▁call▁end｜>
//! ````

use super::grammar::GrammarBuilder;
use super::marked::{Body, Calls, JsonBody, Syntax, json_call};
use super::parser::Event;

pub(super) const STOPS: &[&str] = &["<｜end▁of▁sentence｜>"];
const SEPARATOR: &str = "<｜tool▁sep｜>";
const FENCE: &str = "```json";

const V3_1: Calls = Calls {
    lead: 0,
    section: Some(["<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"]),
    section_gap: "",
    open: "<｜tool▁call▁begin｜>",
    close: "<｜tool▁call▁end｜>",
    separator: "",
    body: Body::Json(JsonBody { head, tail: "", read }),
};

const V3: Calls = Calls {
    separator: "\n",
    body: Body::Json(JsonBody { head: fenced_head, tail: "\n```", read: read_fenced }),
    ..V3_1
};

pub(super) fn syntax(template: &str) -> Option<Syntax> {
    let is_v3 = template.contains(FENCE);
    let calls = Some(if is_v3 { V3 } else { V3_1 });
    template.contains(SEPARATOR).then_some(Syntax { calls, pads_thoughts: is_v3, stops: STOPS })
}

fn head(grammar: &GrammarBuilder, name: &str) -> String {
    grammar.around("", name, SEPARATOR)
}

fn read(body: &str) -> Option<Event> {
    let (name, arguments) = body.split_once(SEPARATOR)?;
    json_call(name, arguments)
}

fn fenced_head(grammar: &GrammarBuilder, name: &str) -> String {
    grammar.around(&format!("function{SEPARATOR}"), name, &format!("\n{FENCE}\n"))
}

fn read_fenced(body: &str) -> Option<Event> {
    let (name, fenced) = body.split_once(SEPARATOR)?.1.split_once(FENCE)?;
    json_call(name, fenced.trim_end().strip_suffix("```")?)
}
