//! One small vocabulary in both file formats.

use std::fs;
use std::sync::LazyLock;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Map, Value, json};
use tempfile::TempDir;
use waste_tokenizer::{Result, Tokenizer};

pub const CONTROLS: [&str; 6] = ["[BOS]", "[EOS]", "<|end|>", "<|open|>", "<|close|>", "<|sep|>"];

/// Words whose prefixes are tokens, one merge each.
const WORDS: [&str; 17] = [
    "aaaa",
    "ab",
    "bab",
    "    ",
    " the",
    "\n\n",
    " \n",
    "'s",
    "'LL",
    "1234",
    "aB",
    "Ab",
    "漢字",
    " 漢",
    "é!\n",
    "\u{a0}\u{a0}",
    "٣٣",
];

pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// The ordinary tokens, by id.
pub fn tokens() -> Vec<Vec<u8>> {
    let mut tokens: Vec<_> = (0..=255).rev().map(|byte| vec![byte]).collect();
    for word in WORDS.map(str::as_bytes) {
        for prefix in (2..=word.len()).map(|len| word[..len].to_vec()) {
            if !tokens.contains(&prefix) {
                tokens.push(prefix);
            }
        }
    }
    tokens
}

/// The id of a name in [`CONTROLS`].
pub fn control(name: &str) -> u32 {
    (tokens().len() + CONTROLS.iter().position(|&other| other == name).unwrap()) as u32
}

pub fn ranks() -> String {
    let line = |(rank, token)| format!("{} {rank}\n", STANDARD.encode(token));
    tokens().into_iter().enumerate().map(line).collect()
}

pub fn specials() -> String {
    json!(CONTROLS.map(|name| json!({"id": control(name), "text": name}))).to_string()
}

/// The name of a token in a byte-level vocabulary.
pub fn spell(bytes: &[u8]) -> String {
    let printable = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..);
    let letter = |&byte: &u8| match printable(&byte) {
        true => char::from(byte),
        false => char::from_u32(256 + (0..byte).filter(|b| !printable(b)).count() as u32).unwrap(),
    };
    bytes.iter().map(letter).collect()
}

pub fn tokenizer_json() -> Value {
    let tokens = tokens();
    let vocab: Map<_, _> = tokens.iter().zip(0..).map(|(t, id)| (spell(t), json!(id))).collect();
    let merge = |t: &Vec<u8>| [spell(&t[..t.len() - 1]), spell(&t[t.len() - 1..])];
    let added = CONTROLS.map(|name| {
        json!({"id": control(name), "content": name, "special": true, "normalized": false,
               "single_word": false, "lstrip": false, "rstrip": false})
    });
    let merges: Vec<_> = tokens[256..].iter().map(merge).collect();
    json!({"version": "1.0", "added_tokens": added, "pre_tokenizer": byte_level(true),
           "decoder": byte_level(true), "model": {"type": "BPE", "vocab": vocab, "merges": merges}})
}

pub fn byte_level(use_regex: bool) -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": use_regex})
}

pub const CHAT_JSON: &str = r#"{
 "user": ["<|open|>user<|sep|>", "<|end|>"],
 "assistant": ["<|open|>model<|sep|>", "<|close|>model<|sep|><|end|>"],
 "open": "<|open|>model<|sep|>"
}"#;

pub const TEMPLATE: &str = "{{ bos_token }}{% for m in messages %}
<|open|>{{ m.role }}<|sep|>{{ m.content + eos_token + '
' }}{% endfor %}
{% if add_generation_prompt %}<|open|>assistant<|sep|>{% endif %}";

/// The control tokens of Kimi K3, Kimi-Linear and Granite.
pub const DIALECTS: [&[&str]; 3] = [
    &["[BOS]", "[EOS]", "<|end_of_msg|>", "<|open|>", "<|close|>", "<|sep|>", "<|media_pad|>"],
    &[
        "<|im_system|>",
        "<|im_user|>",
        "<|im_end|>",
        "<|im_assistant|>",
        "<|im_middle|>",
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_end|>",
        "<|tool_call_begin|>",
        "<|tool_call_argument_begin|>",
        "<|tool_call_end|>",
    ],
    &["<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>", "<|tool_call|>"],
];

/// A tokenizer for each of [`DIALECTS`].
pub static MODELS: LazyLock<[Tokenizer; 3]> = LazyLock::new(|| {
    let template = "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}\
        <|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}<|end_of_text|>{% endfor %}\
        {% if add_generation_prompt %}<|start_of_role|>assistant<|end_of_role|>{% endif %}";
    let [k3, linear, granite] = DIALECTS.map(Folder::with_controls);
    [k3, linear, granite.with("chat_template.jinja", template)].map(|folder| folder.open().unwrap())
});

/// A temporary folder of tokenizer files.
pub struct Folder(pub TempDir);

impl Folder {
    pub fn empty() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn tiktoken() -> Self {
        Self::empty().with("tokenizer.model", ranks()).with("specials.json", specials())
    }

    pub fn hugging_face() -> Self {
        let config = json!({"bos_token": "[BOS]", "eos_token": {"content": "<|end|>"}});
        Self::empty()
            .with("tokenizer.json", tokenizer_json().to_string())
            .with("tokenizer_config.json", config.to_string())
    }

    /// A vocabulary whose control tokens are `names`, of which the third ends a turn.
    pub fn with_controls(names: &[&str]) -> Self {
        let specials =
            (tokens().len()..).zip(names).map(|(id, name)| json!({"id": id, "text": name}));
        Self::tiktoken().with("specials.json", specials.collect::<Value>().to_string())
    }

    /// A `tokenizer.json` that adds `markers`, and a template.
    pub fn with_template(template: &str, markers: &[impl AsRef<str>]) -> Self {
        Self::with_markers(markers).with("chat_template.jinja", template)
    }

    /// The vocabulary of a version of DeepSeek, which is `V3.2`, `V4` or `V4.1`, and no template.
    pub fn deepseek(version: &str) -> Self {
        let markers = "<｜begin▁of▁sentence｜> <｜end▁of▁sentence｜> <｜User｜> <｜Assistant｜> <think> \
            </think> ｜DSML｜ <｜latest_reminder｜> <｜System｜>";
        let newer = ["V4.1", "V4", "V3.2"].iter().position(|&name| name == version).unwrap();
        let markers: Vec<_> = markers.split(' ').collect();
        Self::with_markers(&markers[..markers.len() - newer])
    }

    /// A `tokenizer.json` that adds `markers`. As in Qwen's, those without bars are not called special.
    fn with_markers(markers: &[impl AsRef<str>]) -> Self {
        let mut json = tokenizer_json();
        let added = (tokens().len()..).zip(markers.iter().map(AsRef::as_ref)).map(|(id, name)| {
            json!({"id": id, "content": name, "special": name.contains(['|', '~', '[']), "normalized": false})
        });
        json["added_tokens"] = added.collect();
        Self::empty().with("tokenizer.json", json.to_string())
    }

    pub fn with(self, name: &str, contents: impl AsRef<[u8]>) -> Self {
        fs::write(self.0.path().join(name), contents).unwrap();
        self
    }

    pub fn open(&self) -> Result<Tokenizer> {
        Tokenizer::open(self.0.path())
    }
}
