//! A tiny vocabulary for each dialect, and a random model that writes whatever a grammar allows.

use std::sync::Arc;

use serde_json::{Map, Value, json};
use waste_sample::{Constraint, Grammars, Sampler, Sampling};
use waste_tokenizer::{Event, Mode, Request, Tokenizer};

const GLM: &str = "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>";
const DEEPSEEK: &str = "<｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜>";
/// Each dialect's markers, and other text that identifies its template.
pub const DIALECTS: [(&str, &str); 12] = [
    ("<tool_call> </tool_call>", ""),
    ("<tool_call> </tool_call>", "<function="),
    (GLM, ""),
    (GLM, "</arg_key><arg_value>"),
    ("<minimax:tool_call> </minimax:tool_call>", ""),
    (
        "<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> \
         <|tool_call_argument_begin|> <|tool_call_end|>",
        "",
    ),
    (DEEPSEEK, "```json"),
    (DEEPSEEK, ""),
    ("｜DSML｜", "tool_calls>"),
    ("｜DSML｜", "function_calls>"),
    ("｜DSML｜", " calls>"),
    ("<|start|> <|channel|> <|message|> <|constrain|> <|end|>", ""),
];
/// The same for the dialects that are recognised by their control tokens, and not by a template.
const BUILT_IN: [(&str, &str); 3] = [
    GRANITE,
    ("<|open|> <|close|> <|sep|> <|end_of_msg|>", ""),
    (
        "<|im_system|> <|im_user|> <|im_assistant|> <|im_middle|> <|im_end|> \
         <|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> \
         <|tool_call_argument_begin|> <|tool_call_end|>",
        "",
    ),
];
pub const GRANITE: (&str, &str) = ("<|tool_call|>", "");
/// Ordinary tokens that let a random model end its free text, and that look like other types.
const WORDS: [&str; 5] = ["</parameter>", "</", "null", "12", "None"];
/// The same for DSML, whose markers have text around its one token.
const DSML_WORDS: [&str; 5] = [
    "</｜DSML｜parameter>",
    "</｜DSML｜ parameter>",
    "<｜DSML｜tool_calls>",
    "<｜DSML｜function_calls>",
    "<｜DSML｜ calls>",
];
pub const END: u32 = 256;

pub struct Model {
    pub tokenizer: Arc<Tokenizer>,
    pub grammars: Grammars,
    logits: Vec<f32>,
}

impl Model {
    /// The tokens are the bytes, the end of text, [`WORDS`] and the markers. Markers that are not
    /// special stand for plain text too, since a grammar sees only the bytes of an ordinary token.
    pub fn new((markers, hint): (&str, &str), is_special: bool) -> Self {
        let is_printable = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..);
        let letter = |byte: u8| match is_printable(&byte) {
            true => u32::from(byte),
            false => 256 + (0..byte).filter(|other| !is_printable(other)).count() as u32,
        };
        let spell = |bytes: &[u8]| -> String {
            bytes.iter().map(|&byte| char::from_u32(letter(byte)).unwrap()).collect()
        };
        let names = markers.split_whitespace().chain(["<think>", "</think>"]);
        let (mut controls, mut words) = (vec!["<|eos|>"], WORDS.to_vec());
        words.extend(DSML_WORDS.iter().filter(|word| !is_special && word.contains(markers)));
        if is_special {
            controls.extend(names)
        } else {
            words.extend(names)
        }
        let control = |(name, id)| json!({"id": id, "content": name, "special": true});
        let added: Vec<_> = controls.iter().zip(END..).map(control).collect();
        let bytes = (0..=255).map(|byte| (spell(&[byte]), json!(byte)));
        let words = words.iter().zip(END as usize + controls.len()..);
        let words = words.map(|(word, id)| (spell(word.as_bytes()), json!(id)));
        let level = json!({"type": "ByteLevel", "add_prefix_space": false, "use_regex": true});
        let vocab: Map<_, _> = bytes.chain(words).collect();
        let json = json!({"added_tokens": added, "pre_tokenizer": level, "decoder": level,
            "model": {"type": "BPE", "vocab": vocab, "merges": []}});
        let is_built_in = BUILT_IN.contains(&(markers, hint));
        let signs = if is_built_in { String::new() } else { format!("<think> {markers} {hint}") };
        let template = format!(
            "{{# {signs} #}}\
             {{% for m in messages %}}{{{{ m.content }}}}<|eos|>{{% endfor %}}"
        );
        let dir = tempfile::tempdir().unwrap();
        let write = |name, text: String| std::fs::write(dir.path().join(name), text).unwrap();
        write("tokenizer.json", json.to_string());
        write("tokenizer_config.json", json!({"eos_token": "<|eos|>"}).to_string());
        write("chat_template.jinja", template);

        let tokenizer = Arc::new(Tokenizer::open(&dir).unwrap());
        let logit = |id: usize| match u8::try_from(id) {
            Ok(b'"' | b']' | b'}' | b'\n' | b'<' | b',') | Err(_) => 5.0,
            Ok(_) => 0.0,
        };
        let logits: Vec<_> = (0..tokenizer.vocab_size()).map(logit).collect();
        let grammars = Grammars::new(tokenizer.clone(), logits.len(), &[END]).unwrap();
        // This is the least memory that a server gives a grammar.
        let grammars = grammars.limit(7680 << 10);
        Self { tokenizer, grammars, logits }
    }

    /// The request for `json`, after a prompt that ends with `opening`.
    pub fn request<'a>(&self, json: &'a Value, opening: &str) -> Request<'a> {
        Request::new(json).prompt(&self.tokenizer.encode(opening, Mode::Markup).unwrap())
    }

    /// The constraint for `request`, and the number of grammars that were compiled to get it.
    pub fn compile(&self, request: &Request) -> waste_tokenizer::Result<(Constraint, usize)> {
        let mut trials = 0;
        let constraint = self.tokenizer.compile_reply_grammar(request, |grammar| {
            trials += 1;
            self.grammars.lark(grammar).inspect_err(|error| println!("trial {trials}: {error}"))
        })?;
        Ok((constraint.unwrap(), trials))
    }

    /// Writes a random reply and parses it. The bytes of `script` are taken in turn, each as soon as
    /// the grammar allows it.
    pub fn walk(&self, request: &Request, start: &Constraint, seed: u64, script: &str) -> Reply {
        let sampling = Sampling::new().temperature(1.0).seed(seed);
        let mut sampler = Sampler::new(&sampling, self.logits.len()).unwrap();
        let (mut constraint, mut script) = (start.clone(), script.bytes().peekable());
        let mut ids = Vec::new();
        while ids.last() != Some(&END) {
            let mut logits = self.logits.clone();
            script.peek().into_iter().for_each(|&byte| logits[usize::from(byte)] = 50.0);
            let id = constraint.sample(&mut sampler, &logits);
            let text = || self.tokenizer.decode(&ids);
            assert!(ids.len() < 20_000, "{}", text());
            let id = id.unwrap_or_else(|error| panic!("{error}\n{}", text()));
            script.next_if(|&byte| u32::from(byte) == id);
            ids.push(id);
        }
        self.parse(request, &ids)
    }

    /// Parses the reply `markup`, or returns `None` if the grammar forbids it.
    pub fn follow(&self, request: &Request, start: &Constraint, markup: &str) -> Option<Reply> {
        let ids = [self.tokenizer.encode(markup, Mode::Markup).unwrap(), vec![END]].concat();
        let mut constraint = start.clone();
        ids.iter().all(|&id| constraint.accept(id).is_ok()).then(|| self.parse(request, &ids))
    }

    fn parse(&self, request: &Request, ids: &[u32]) -> Reply {
        let mut parser = self.tokenizer.reply_parser(request);
        let text = self.tokenizer.decode(ids);
        let mut reply = Reply { text, answer: String::new(), calls: Vec::new() };
        for event in ids.iter().flat_map(|&id| parser.push(id)) {
            match event {
                Event::Content(more) => reply.answer += &more,
                Event::Call { name, arguments, .. } => reply.calls.push((name, arguments)),
                _ => {}
            }
        }
        reply
    }
}

#[derive(Debug)]
pub struct Reply {
    /// All that the model has written.
    pub text: String,
    pub answer: String,
    /// The name and the arguments of each call.
    pub calls: Vec<(String, String)>,
}

/// Runs `check` for each dialect, with its markers as control tokens and, if it can, as text.
pub fn for_models(mut check: impl FnMut(&Model)) {
    for dialect in DIALECTS {
        [true, false].into_iter().for_each(|is_special| check(&Model::new(dialect, is_special)));
    }
    BUILT_IN.into_iter().for_each(|dialect| check(&Model::new(dialect, true)));
}

/// Runs `check` for one dialect of each way to write arguments: as JSON in a list and between markers,
/// as elements with untyped and with typed values, and as Kimi K3's.
pub fn for_kinds_of_models(mut check: impl FnMut(&Model)) {
    for dialect in [GRANITE, DIALECTS[0], DIALECTS[1], DIALECTS[8], BUILT_IN[1]] {
        check(&Model::new(dialect, true));
    }
}
