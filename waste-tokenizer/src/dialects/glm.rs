//! GLM's dialect. GLM-4.5 writes a call like this, and later models leave out the line feeds:
//!
//! ```text
//! <tool_call>NAME
//! <arg_key>KEY</arg_key>
//! <arg_value>VALUE</arg_value>
//! </tool_call>
//! ```

use super::marked::{ANY_LEAD, Body, Calls, Syntax, Tags, ValueOpen};

/// The model ends its turn by opening the next one.
const STOPS: &[&str] = &["<|user|>", "<|observation|>", "<|endoftext|>"];

pub(super) fn syntax(template: &str) -> Option<Syntax> {
    let gap = if template.contains("</arg_key><arg_value>") { "" } else { "\n" };
    let tags = Tags {
        name: ["", ""],
        key: ["<arg_key>", "</arg_key>"],
        value_open: ValueOpen::Marker("<arg_value>"),
        value_close: "</arg_value>",
        end: "",
        gap,
        pads_empty: false,
    };
    let calls = Calls {
        lead: ANY_LEAD,
        section: None,
        section_gap: "",
        open: "<tool_call>",
        close: "</tool_call>",
        separator: gap,
        body: Body::Tagged(tags),
    };
    let syntax = Syntax { calls: Some(calls), pads_thoughts: true, stops: STOPS };
    template.contains(tags.key[0]).then_some(syntax)
}
