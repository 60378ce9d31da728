//! Qwen XML, the dialect of Qwen3-Coder, and of Qwen3.5 and later:
//!
//! ```text
//! <tool_call>
//! <function=NAME>
//! <parameter=KEY>
//! VALUE
//! </parameter>
//! </function>
//! </tool_call>
//! ```

use super::hermes::STOPS;
use super::marked::{ANY_LEAD, Body, Calls, Syntax, Tags, ValueOpen};

const TAGS: Tags = Tags {
    name: ["<function=", ">"],
    key: ["<parameter=", ">"],
    value_open: ValueOpen::LineFeed,
    value_close: "</parameter>",
    end: "</function>",
    gap: "\n",
    pads_empty: false,
};

const CALLS: Calls = Calls {
    lead: ANY_LEAD,
    section: None,
    section_gap: "",
    open: "<tool_call>",
    close: "</tool_call>",
    separator: "\n",
    body: Body::Tagged(TAGS),
};

pub(super) fn syntax(template: &str) -> Option<Syntax> {
    let syntax = Syntax { calls: Some(CALLS), pads_thoughts: true, stops: STOPS };
    (template.contains(CALLS.open) && template.contains(TAGS.name[0])).then_some(syntax)
}
