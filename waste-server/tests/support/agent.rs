//! A random model whose state cannot rewind, steered to think and call a tool, and an agent that drives it.

use std::fs;
use std::ops::ControlFlow;

use serde_json::{Value, json};
use tempfile::TempDir;
use waste_model::format::{Container, Manifest, synth};

use crate::support::{CHAT, Client, with};

/// The bias of the tokens that open a thought or an element.
pub const OPENING_BIAS: i32 = 99;

/// A container with a sliding window, and the sampling fields under which it writes short replies.
pub struct Steered {
    pub dir: TempDir,
    pub sampling: Value,
}

impl Steered {
    /// The tokens are the bytes, `aa`, and then `controls`, of which the first ends a turn.
    ///
    /// The model writes any free text as a few times `a`, which is never how a tokenizer would cut it.
    pub fn new(controls: &[&str], template: Option<&str>) -> Self {
        let config = json!({
            "model_type": "qwen3_moe", "num_hidden_layers": 1, "hidden_size": 32, "vocab_size": 320,
            "num_attention_heads": 2, "num_key_value_heads": 1, "eos_token_id": 259,
            "num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 32,
            "use_sliding_window": true, "sliding_window": 16,
        });
        let dir = tempfile::tempdir().unwrap();
        synth::write(&dir, &config, &Default::default(), 1).unwrap();
        let path = |name| dir.path().join(name);
        let ranks = fs::read_to_string(path("tokenizer.model")).unwrap();
        let bytes: String = ranks.split_inclusive('\n').take(256).collect();
        fs::write(path("tokenizer.model"), bytes + "YWE= 256\n").unwrap();
        let names = ["[BOS]", "[PAD]"].iter().chain(controls).zip(257..);
        let specials: Value =
            names.clone().map(|(text, id)| json!({"id": id, "text": text})).collect();
        fs::write(path("specials.json"), specials.to_string()).unwrap();
        fs::remove_file(path("chat.json")).unwrap();
        template.iter().for_each(|text| fs::write(path("chat_template.jinja"), text).unwrap());

        let mut manifest = Manifest::load(&dir).unwrap();
        manifest.record_checksums(&dir, || ControlFlow::Continue(())).unwrap();
        Container::publish(&dir, manifest).unwrap();

        let mut bias = json!({"97": 100, "259": 40});
        for (&name, id) in names {
            bias[id.to_string()] = match name {
                "<think>" | "<|channel|>" | "<|open|>" => OPENING_BIAS,
                "<tool_call>" => 95,
                "</think>" | "<|end|>" | "<|close|>" => 86,
                _ => continue,
            }
            .into();
        }
        Self { dir, sampling: json!({"logit_bias": bias, "frequency_penalty": 2}) }
    }

    /// A chat request that has this model call the [`tool`] once.
    pub fn request(&self, messages: &[Value]) -> Value {
        let tools = json!([{"type": "function", "function": tool()}]);
        let fields = json!({"messages": messages, "tools": tools, "tool_choice": "required",
            "parallel_tool_calls": false, "max_tokens": 400});
        with(fields, self.sampling.clone())
    }
}

pub fn tool() -> Value {
    let properties = json!({"n": {"const": 3}, "s": {"type": "string", "maxLength": 2}});
    let parameters = json!({"type": "object", "properties": properties, "required": ["n", "s"],
        "additionalProperties": false});
    json!({"name": "f", "parameters": parameters, "strict": true})
}

/// The arguments of a call of the [`tool`], with their order and their number spelled otherwise.
pub fn respelled(arguments: &Value) -> Value {
    let parsed = arguments.as_str().map_or(arguments.clone(), |text| text.parse().unwrap());
    assert_eq!(parsed, json!({"n": 3, "s": "aa"}));
    match arguments {
        Value::String(_) => "{\n  \"s\":\"\\u0061a\",\n  \"n\":0.3e1\n}".into(),
        _ => json!({"s": "aa", "n": 3.0}),
    }
}

/// Asks for a call, and adds it to the messages of `request` with its result.
pub fn chat_step(client: Client, request: &mut Value, drops_thoughts: bool) {
    let mut message = client.ask(CHAT, request)["choices"][0]["message"].take();
    if drops_thoughts {
        message["reasoning_content"].take();
    }
    let call = &mut message["tool_calls"][0];
    call["function"]["arguments"] = respelled(&call["function"]["arguments"]);
    let result = json!({"role": "tool", "tool_call_id": call["id"], "content": "ok"});
    request["messages"].as_array_mut().unwrap().extend([message, result]);
}

/// Runs the first `steps` of an agent on a new server. Returns the number of tokens that the server had
/// computed before a step, and that this step then did not reuse.
pub fn wasted_tokens(client: Client, steps: usize, mut step: impl FnMut(usize)) -> f64 {
    let mut wasted = 0.0;
    for number in 0..steps {
        let [computed, cached] =
            ["pass_tokens_total", "cached_tokens_total"].map(|m| client.metric(m));
        step(number);
        wasted = computed - (client.metric("cached_tokens_total") - cached);
    }
    wasted
}
