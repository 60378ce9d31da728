//! A steered model for each dialect, with a small template that writes its thoughts and calls.

use crate::agent::Steered;

const KIMI_CALLS: &str = "<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> \
    <|tool_call_argument_begin|> <|tool_call_end|>";
const GRANITE: &str = "{% for m in messages %}<|go|>{{ m.role }}<|to|>{{ m.content }}<|stop|>{% endfor %}\
    {% if add_generation_prompt %}<|go|>assistant<|to|>{% endif %}";
const HARMONY: &str = "{{ tools[0].function.name if tools }}{% for m in messages %}\
    {% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}\
    <|start|>{{ m.role }}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %} to=functions.\
    {{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>{% else %}\
    <|channel|>final<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}\
    {% if add_generation_prompt %}<|start|>assistant{% endif %}";

/// A dialect with `<think>`. `call` writes the function `f` of the call `c`. Its loop over the
/// arguments starts with `EACH` and ends with `DONE`.
fn marked(controls: &str, call: &str) -> Steered {
    let call = call
        .replace("EACH", "{% for k, v in f.arguments.items() %}")
        .replace("DONE", "{% endfor %}");
    let template = "{{ tools[0].function.name if tools }}{% for m in messages %}<|go|>{{ m.role[0] }}\
        {% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}\
        {% for c in m.tool_calls %}{% set f = c.function %}CALL{% endfor %}<|stop|>{% endfor %}\
        {% if add_generation_prompt %}<|go|>a<think>{% endif %}";
    steered(
        &format!("<|stop|> <|go|> <think> </think> {controls}"),
        Some(&template.replace("CALL", &call)),
    )
}

fn steered(controls: &str, template: Option<&str>) -> Steered {
    Steered::new(&Vec::from_iter(controls.split_whitespace()), template)
}

pub fn hermes() -> Steered {
    marked("<tool_call> </tool_call>", "<tool_call>\n{{ f | tojson }}\n</tool_call>")
}

/// Yields each dialect's name and model.
pub fn all_dialects() -> impl Iterator<Item = (&'static str, Steered)> {
    let marked_dialects = [
        (
            "Qwen XML",
            "<tool_call> </tool_call>",
            "<tool_call>\n<function={{ f.name }}>\nEACH<parameter={{ k }}>\n{{ v }}\n</parameter>\nDONE\
             </function>\n</tool_call>",
        ),
        (
            "GLM",
            "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
            "<tool_call>{{ f.name }}EACH<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>DONE</tool_call>",
        ),
        (
            "MiniMax",
            "<minimax:tool_call> </minimax:tool_call>",
            "<minimax:tool_call>\n<invoke name=\"{{ f.name }}\">\n\
             EACH<parameter name=\"{{ k }}\">{{ v }}</parameter>\nDONE</invoke>\n</minimax:tool_call>",
        ),
        (
            "Kimi K2",
            KIMI_CALLS,
            "<|tool_calls_section_begin|><|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>\
             {{ f.arguments | tojson }}<|tool_call_end|><|tool_calls_section_end|>",
        ),
        (
            "DeepSeek",
            "<｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜>",
            "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>{{ '' + f.arguments }}\
             <｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        ),
        (
            "DSML",
            "｜DSML｜",
            "\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"{{ f.name }}\">\nEACH<｜DSML｜parameter \
             name=\"{{ k }}\" string=\"{{ (v is string) | tojson }}\">{{ v }}</｜DSML｜parameter>\nDONE\
             </｜DSML｜invoke>\n</｜DSML｜tool_calls>",
        ),
    ];
    let linear =
        format!("<|im_end|> <|im_system|> <|im_user|> <|im_assistant|> <|im_middle|> {KIMI_CALLS}");
    let harmony = "<|call|> <|return|> <|start|> <|channel|> <|message|> <|constrain|> <|end|>";
    let deepseek = |newer: &str| {
        let turns = "<｜end▁of▁sentence｜> <｜begin▁of▁sentence｜> <｜User｜> <｜Assistant｜>";
        steered(&format!("{turns} <think> </think> ｜DSML｜ {newer}"), None)
    };
    let others = [
        ("DeepSeek V3.2", deepseek("")),
        ("DeepSeek V4", deepseek("<｜latest_reminder｜>")),
        ("DeepSeek V4.1", deepseek("<｜latest_reminder｜> <｜System｜>")),
        ("Kimi K3", steered("<|end_of_msg|> <|open|> <|close|> <|sep|>", None)),
        ("Kimi-Linear", steered(&linear, None)),
        ("Granite", steered("<|stop|> <|go|> <|to|> <|tool_call|>", Some(GRANITE))),
        ("Harmony", steered(harmony, Some(HARMONY))),
        ("Hermes", hermes()),
    ];
    others
        .into_iter()
        .chain(marked_dialects.map(|(name, controls, call)| (name, marked(controls, call))))
}
