//! MiniMax's dialect. One section holds all the calls:
//!
//! ```text
//! <minimax:tool_call>
//! <invoke name="NAME">
//! <parameter name="KEY">VALUE</parameter>
//! </invoke>
//! </minimax:tool_call>
//! ```

use super::marked::{Body, Calls, Syntax, Tags, ValueOpen};

const SECTION: [&str; 2] = ["<minimax:tool_call>", "</minimax:tool_call>"];

const CALLS: Calls = Calls {
    lead: 1,
    section: Some(SECTION),
    section_gap: "\n",
    open: "<invoke name=\"",
    close: "</invoke>",
    separator: "\n",
    body: Body::Tagged(Tags {
        name: ["", "\">"],
        key: ["<parameter name=\"", "\">"],
        value_open: ValueOpen::Nothing,
        value_close: "</parameter>",
        end: "",
        gap: "\n",
        pads_empty: false,
    }),
};

pub(super) fn syntax(template: &str) -> Option<Syntax> {
    let syntax = Syntax { calls: Some(CALLS), pads_thoughts: true, stops: &["[e~["] };
    template.contains(SECTION[0]).then_some(syntax)
}
