//! The targets for tokenizer files, the parsers of replies, and GBNF grammars.

use std::sync::LazyLock;

use serde_json::{Value, json};
use waste_model::tokenizer::{Event, Mode, Request, Tokenizer};
use waste_model::{Grammars, Model, Sampler, Sampling};

use crate::edits::Input;
use crate::models::{CONTAINERS, Files, folder, options};

fn hugging_face() -> Files {
    let level = json!({"type": "ByteLevel", "add_prefix_space": false, "use_regex": true});
    let vocab: Value = ["a", "b", "Ġ", "ab", "Ġab"].into_iter().zip(0..).collect();
    let vocabulary = json!({
        "added_tokens": [{"id": 5, "content": "<|end|>", "special": true}],
        "pre_tokenizer": level, "decoder": level,
        "model": {"type": "BPE", "vocab": vocab, "merges": [["a", "b"], "Ġ ab"]},
    });
    let template = "{% for m in messages %}{% if m.role == 'user' %}a{% endif %}{{ m.content | trim }}{{ eos_token }}{% endfor %}";
    let config = json!({"eos_token": "<|end|>", "chat_template": template});
    [("tokenizer.json", vocabulary), ("tokenizer_config.json", config)]
        .map(|(name, json)| (name.into(), json.to_string().into()))
        .into()
}

fn tiktoken() -> Files {
    ["tokenizer.model", "specials.json", "chat.json"]
        .map(|name| (name.into(), CONTAINERS[1][name].clone()))
        .into()
}

/// Tokenizer files are refused, or give a tokenizer that never encodes text as a control token.
pub fn tokenizer(data: &[u8]) {
    let mut input = Input(data);
    let mut files = input.pick(&[hugging_face, tiktoken] as &[fn() -> Files])();
    let name = input.pick(&Vec::from_iter(files.keys().cloned())).clone();
    let bytes = match serde_json::from_slice(&files[&name]) {
        Ok(json) => input.edit(&json),
        Err(_) => input.patch(&files[&name]),
    };
    files.insert(name, bytes);
    let Ok(tokenizer) = Tokenizer::open(folder(files)) else { return assert!(data.len() > 2) };
    for text in ["ab ab", "<|end|><|sep|> é\0"] {
        if let Ok(ids) = tokenizer.encode(text, Mode::Text) {
            assert!(!ids.iter().any(|&id| tokenizer.is_control(id)));
            tokenizer.decode(&ids);
        }
        let _ = tokenizer.encode(text, Mode::Markup);
        let _ = tokenizer
            .render(&Request::new(&json!({"messages": [{"role": "user", "content": text}]})));
    }
}

/// A reply dialect, which the tokenizer recognises by its control tokens or by its template.
struct Dialect {
    /// The names of the control tokens, separated by spaces. A bare word stands for `<|word|>`.
    controls: &'static str,
    /// A valid reply, in which `~a` stands for the first control token, `~b` for the second and so on.
    reply: &'static str,
}

/// The dialects from this one on have a template, which mentions their control tokens and their reply.
const FIRST_WITH_TEMPLATE: usize = 3;

const DIALECTS: [Dialect; 15] = [
    Dialect {
        controls: "open close end_of_msg sep",
        reply: r#"Hm~bthink~d~aresponse~dSo~bresponse~d~atools~d~acall tool="f" index="1"~d~aargument key="k" type="array"~d[1]~bargument~d~bcall~d~btools~d~c"#,
    },
    Dialect {
        controls: "tool_calls_section_begin tool_call_begin im_end tool_call_argument_begin tool_call_end tool_calls_section_end im_system im_user im_assistant im_middle",
        reply: r#"So~a~bfunctions.f:0~d{"k": 1}~e~f~c"#,
    },
    Dialect {
        controls: "tool_call start_of_role end_of_text",
        reply: r#"~a[{"name": "f", "arguments": {"k": "é"}}]~c"#,
    },
    Dialect {
        controls: "<think> </think> eos <tool_call> </tool_call>",
        reply: "~a\nHm\n~b\n\nSo\n~d\n{\"name\": \"f\", \"arguments\": {\"k\": \"é\"}}\n~e~c",
    },
    Dialect {
        controls: "<think> </think> eos",
        reply: "~aHm~b<tool_call>\n<function=f>\n<parameter=k>\n[1]\n</parameter>\n</function>\n</tool_call>~c",
    },
    Dialect {
        controls: "<think> </think> eos <arg_key> </arg_key> <arg_value> </arg_value>",
        reply: "\n~aHm~b\n<tool_call>f\n~dk~e\n~f[1]~g\n</tool_call>~c",
    },
    Dialect {
        controls: "<think> </think> eos",
        reply: "So<tool_call>f<arg_key>j</arg_key><arg_value>None</arg_value></tool_call>~c",
    },
    Dialect {
        controls: "<think> </think> eos <minimax:tool_call> </minimax:tool_call>",
        reply: "So\n~d\n<invoke name=\"f\">\n<parameter name=\"k\">[1]</parameter>\n</invoke>\n~e~c",
    },
    Dialect {
        controls: "<think> </think> eos tool_calls_section_begin tool_call_begin tool_call_argument_begin tool_call_end tool_calls_section_end",
        reply: "~aHm~bSo~d~efunctions.f:0~f{\"k\": 1}~g~h~c",
    },
    Dialect {
        controls: "<think> </think> eos <｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> <｜tool▁sep｜> <｜tool▁call▁end｜> <｜tool▁calls▁end｜>",
        reply: "So~d~efunction~ff\n```json\n{\"k\": 1}\n```~g~h~c",
    },
    Dialect {
        controls: "<think> </think> eos <｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> <｜tool▁sep｜> <｜tool▁call▁end｜> <｜tool▁calls▁end｜>",
        reply: "So~d~ef~f{\"k\": 1}~g~h~c",
    },
    Dialect {
        controls: "<think> </think> eos ｜DSML｜",
        reply: "~aHm~bSo\n\n<~dtool_calls>\n<~dinvoke name=\"f\">\n<~dparameter name=\"k\" string=\"false\">[1]</~dparameter>\n</~dinvoke>\n</~dtool_calls>~c",
    },
    Dialect {
        controls: "<think> </think> eos ｜DSML｜",
        reply: "~aHm~bSo\n\n<~dfunction_calls>\n<~dinvoke name=\"f\">\n<~dparameter name=\"k\" string=\"false\">[1]</~dparameter>\n</~dinvoke>\n</~dfunction_calls>~c",
    },
    Dialect {
        controls: "<think> </think> eos ｜DSML｜",
        reply: "~aHm~bSo\n\n<~d calls>\n<~d invoke name=\"f\">\n<~d parameter name=\"k\" string=\"false\">[1]</~d parameter>\n</~d invoke>\n</~d calls>~c",
    },
    Dialect {
        controls: "channel message call start end constrain",
        reply: "~aanalysis~bHm~e~dassistant~acommentary to=functions.f ~fjson~b{\"k\": 1}~c",
    },
];

impl Dialect {
    fn tokenizer(&self, has_template: bool) -> Tokenizer {
        let name = |word: &str| match word.starts_with(['<', '｜']) {
            true => word.to_owned(),
            false => format!("<|{word}|>"),
        };
        let names: Vec<_> = self.controls.split(' ').map(name).collect();
        let special = |(name, id)| json!({"id": id, "text": name});
        let specials: Value = names.iter().zip(295..).map(special).collect();
        let template = format!(
            "{{# {} {} #}}{{% for m in messages %}}{{{{ m.content }}}}{}{{% endfor %}}",
            names.join(" "),
            self.reply,
            names[2],
        );
        let files = [
            ("tokenizer.model", CONTAINERS[1]["tokenizer.model"].clone()),
            ("specials.json", specials.to_string().into()),
        ];
        let template = has_template.then(|| ("chat_template.jinja", template.into()));
        Tokenizer::open(folder(files.into_iter().chain(template))).unwrap()
    }
}

/// Any sequence of tokens parses as a reply, and no event carries empty text.
pub fn reply(data: &[u8]) {
    static TOKENIZERS: LazyLock<[Tokenizer; DIALECTS.len()]> = LazyLock::new(|| {
        std::array::from_fn(|number| DIALECTS[number].tokenizer(number >= FIRST_WITH_TEMPLATE))
    });
    let mut input = Input(data);
    let number = *input.pick(&Vec::from_iter(0..DIALECTS.len()));
    let thinking = *input.pick(&[true, false]);
    let tool = json!({"name": "f", "parameters": {"properties": {"k": {"type": "array"}}}});
    let request = json!({"thinking": thinking, "tools": [tool]});
    let (mut parser, mut events) =
        (TOKENIZERS[number].reply_parser(&Request::new(&request)), Vec::new());
    let mut bytes = input.patch(DIALECTS[number].reply.as_bytes()).into_iter();
    while let Some(byte) = bytes.next() {
        let control = |letter: u8| 295 + u32::from(letter.wrapping_sub(b'a'));
        events.extend(parser.push(if byte == b'~' {
            bytes.next().map_or(u32::MAX, control)
        } else {
            byte.into()
        }));
    }
    parser.closing().unwrap();
    let has_call = events.iter().any(|event| matches!(event, Event::Call { .. }));
    assert!(has_call || data.len() > 2);
    for event in events.into_iter().chain(parser.finish()) {
        if let Event::Reasoning(text) | Event::Content(text) | Event::Call { name: text, .. } =
            event
        {
            assert!(!text.is_empty());
        }
    }
}

/// A grammar is refused, or lets a sampler choose only text tokens until the reply ends.
pub fn gbnf(data: &[u8]) {
    const VALID: &str = "root ::= \"[\" (item (\",\" item){0,3})? \"]\" # A list.\nitem ::= root | [^\\x00-/\\]]+ | \"\\u00e9\"* .";
    static GRAMMARS: LazyLock<Grammars> = LazyLock::new(|| {
        Grammars::new(&Model::open(folder(&CONTAINERS[1]), &options()).unwrap())
            .unwrap()
            .limit(8 << 20)
    });
    let Ok(mut constraint) =
        GRAMMARS.gbnf(&String::from_utf8_lossy(&Input(data).patch(VALID.as_bytes())))
    else {
        return assert!(!data.is_empty());
    };
    let mut sampler = Sampler::new(&Sampling::new().temperature(1.0).seed(1), 301).unwrap();
    let tokens = (0..16).map_while(|_| constraint.sample(&mut sampler, &[0.0; 301]).ok());
    assert!(tokens.take_while(|&token| token != 297).all(|token| token < 256));
}
