//! DSML, the dialect of DeepSeek V3.2 and later. `string="false"` marks a value that is JSON:
//!
//! ```text
//! <｜DSML｜tool_calls>
//! <｜DSML｜invoke name="NAME">
//! <｜DSML｜parameter name="KEY" string="true">VALUE</｜DSML｜parameter>
//! </｜DSML｜invoke>
//! </｜DSML｜tool_calls>
//! ```
//!
//! That is V4's spelling. V3.2 names the section `function_calls`. V4.1 names it `calls`, and puts a
//! space before the name of every element. DeepSeek's encoders differ in whether a call without
//! arguments has an empty line.

use super::deepseek::STOPS;
use super::marked::{Body, Calls, Syntax, Tags, ValueOpen};

/// Evaluates to the markers of one spelling.
macro_rules! spelling {
    ($space:literal, $section:literal) => {
        Calls {
            lead: 2,
            section: Some([
                concat!("<｜DSML｜", $space, $section, ">"),
                concat!("</｜DSML｜", $space, $section, ">"),
            ]),
            section_gap: "\n",
            open: concat!("<｜DSML｜", $space, "invoke name=\""),
            close: concat!("</｜DSML｜", $space, "invoke>"),
            separator: "\n",
            body: Body::Tagged(Tags {
                name: ["", "\">"],
                key: [concat!("<｜DSML｜", $space, "parameter name=\""), "\" string=\""],
                value_open: ValueOpen::Typed { string: "true\">", json: "false\">" },
                value_close: concat!("</｜DSML｜", $space, "parameter>"),
                end: "",
                gap: "\n",
                pads_empty: true,
            }),
        }
    };
}

pub(super) fn syntax(template: &str) -> Option<Syntax> {
    // Templates join the markers from pieces, so only the end of one can be looked for.
    let calls = if template.contains("function_calls>") {
        spelling!("", "function_calls")
    } else if template.contains(" calls>") {
        spelling!(" ", "calls")
    } else {
        spelling!("", "tool_calls")
    };
    let syntax = Syntax { calls: Some(calls), pads_thoughts: false, stops: STOPS };
    template.contains("｜DSML｜").then_some(syntax)
}
