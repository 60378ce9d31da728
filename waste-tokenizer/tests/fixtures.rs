//! The real Kimi and Granite vocabularies against the ids of their makers' tokenizers.

#[path = "fixtures/built_in.rs"]
mod built_in;
#[path = "fixtures/dialects.rs"]
mod dialects;
#[path = "offline/odd_histories.rs"]
mod odd_histories;
#[allow(dead_code, reason = "the offline tests use the rest")]
#[path = "offline/support.rs"]
mod support;
#[path = "fixtures/templates.rs"]
mod templates;

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use waste_tokenizer::{ChatOptions, Error, Message, Mode, Request, Role, Tokenizer, Utf8Decoder};

fn folder(variable: &str) -> PathBuf {
    std::env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set")).into()
}

fn fixture(path: &str) -> PathBuf {
    folder("WASTE_FIXTURES").join(path)
}

fn open(path: &str) -> Tokenizer {
    Tokenizer::open(fixture(path)).unwrap()
}

fn granite() -> Tokenizer {
    Tokenizer::open(folder("WASTE_GRANITE")).unwrap()
}

fn cases(path: &str) -> Vec<Value> {
    let cases: Vec<Value> = serde_json::from_slice(&fs::read(fixture(path)).unwrap()).unwrap();
    assert!(!cases.is_empty());
    cases
}

fn ids(list: &Value) -> Vec<u32> {
    serde_json::from_value(list.clone()).unwrap()
}

fn copy(from: &Path, names: &[&str], to: &Path) {
    for name in names {
        fs::write(to.join(name), fs::read(from.join(name)).unwrap()).unwrap();
    }
}

#[test]
fn kimi_gives_moonshots_ids_and_streams_the_text_back() {
    let kimi = open("public/kimi-tokenizer");
    assert_eq!(kimi.vocab_size(), 163_840);
    assert_eq!((kimi.bos_id(), kimi.eos_id()), (Some(163_584), Some(163_586)));
    for case in cases("public/kimi-tokenizer/tokens.json") {
        let text = case["text"].as_str().unwrap();
        let markup = case.get("markup_ids").unwrap_or(&case["ids"]);
        for (mode, expected) in [(Mode::Text, ids(&case["ids"])), (Mode::Markup, ids(markup))] {
            assert_eq!(kimi.encode(text, mode).unwrap(), expected, "{text:?} in {mode:?}");
            let mut decoder = Utf8Decoder::new();
            let push = |&id: &u32| decoder.push(kimi.token_bytes(id).unwrap()).to_owned();
            assert_eq!(expected.iter().map(push).collect::<String>(), text);
        }
    }
}

#[test]
fn granite_renders_as_transformers_does() {
    let granite = granite();
    let chat = granite.chat().unwrap();
    assert_eq!(chat.stop_ids(), [0]);
    for case in cases("generated/granite-chat.json") {
        let mut options = ChatOptions::new();
        if let Some(date) = case["date"].as_str() {
            let parts: Vec<i16> = date.split('-').map(|part| part.parse().unwrap()).collect();
            options = options.date(parts[0], parts[1] as i8, parts[2] as i8);
        }
        for (key, value) in case["request"].as_object().unwrap() {
            options = match key.as_str() {
                "messages" => options,
                "add_generation_prompt" => options.generation_prompt(value == true),
                _ => options.variable(key, value.clone()),
            };
        }
        let messages = case["request"]["messages"].as_array().unwrap().iter().map(|message| {
            let role = Role::Custom(message["role"].as_str().unwrap().into());
            let content = message["content"].as_str().unwrap();
            match content.strip_prefix("<|tool_call|>") {
                Some(calls) => Message::new(role, "").markup("<|tool_call|>").text(calls),
                None => Message::new(role, content),
            }
        });
        let prompt = chat.render(&messages.collect::<Vec<_>>(), &options).unwrap();
        assert_eq!(prompt.text(), case["text"], "{}", case["name"]);
        assert_eq!(prompt.ids(), ids(&case["ids"]), "{}", case["name"]);
    }
}

#[test]
fn requests_are_adapted_to_granites_template() {
    let granite = granite();
    // That case shows what the template makes of a request that nobody has adapted.
    let (raw, cases): (Vec<_>, Vec<_>) = cases("generated/granite-chat.json")
        .into_iter()
        .partition(|c| c["name"] == "tool_role_verbatim");
    for case in cases {
        let json =
            if case["name"] == "tool_result" { &raw[0]["request"] } else { &case["request"] };
        let date = case["date"].as_str().unwrap_or("2000-1-1").split('-');
        let date: Vec<i16> = date.map(|part| part.parse().unwrap()).collect();
        let request = Request::new(json).date(date[0], date[1] as i8, date[2] as i8);
        assert_eq!(granite.render(&request).unwrap().ids(), ids(&case["ids"]), "{}", case["name"]);
    }
}

#[test]
fn xtml_matches_moonshots_encoder_segment_for_segment() {
    let k3 = open("public/kimi-tokenizer");
    for case in cases("public/xtml/cases.json") {
        let mut request = Request::new(&case["request"]).placeholders(true);
        if let Some(blocks) = case["request"]["image_prompts"].as_array() {
            request = request.images(blocks.iter().map(|block| block.as_str().unwrap()));
        }
        let prompt = k3.render(&request).unwrap();
        let segments = prompt.segments().iter();
        let segments = segments.map(|s| json!({"text": s.text, "markup": s.mode == Mode::Markup}));
        assert_eq!(segments.collect::<Value>(), case["segments"], "{}", case["name"]);
    }
}

#[test]
fn granite_gives_the_ids_of_the_tokenizers_crate() {
    let path = folder("WASTE_GRANITE").join("tokenizer.json");
    let (ours, theirs) = (granite(), tokenizers::Tokenizer::from_file(path).unwrap());
    let prose = fs::read_to_string(fixture("public/wikitext-2/test-head.txt")).unwrap();
    let mixed = cases("public/kimi-tokenizer/tokens.json");
    for text in mixed.iter().map(|case| case["text"].as_str().unwrap()).chain(prose.lines()) {
        let ids = ours.encode(text, Mode::Markup).unwrap();
        assert_eq!(ids, theirs.encode(text, false).unwrap().get_ids(), "{text:?}");
        assert_eq!(ours.decode(&ids), text);
    }
}

#[test]
fn k3s_chat_json_gives_the_ids_of_moonshots_encoder() {
    let dir = tempfile::tempdir().unwrap();
    copy(&fixture("public/kimi-tokenizer"), &["tiktoken.model", "specials.json"], dir.path());
    copy(&fixture("generated/tiny-k3/container-vq3r"), &["chat.json"], dir.path());
    let k3 = Tokenizer::open(dir.path()).unwrap();
    let prompt = k3.chat().unwrap().render(&[Message::user("Hello.")], &ChatOptions::new());
    let user = [163587, 2778, 6244, 878, 2482, 1, 163589, 19180, 13, 163588, 2778, 163589, 163586];
    let response = k3.encode("response", Mode::Text).unwrap();
    let open = [&[163587, 2778, 6244, 878, 69702, 1, 163589, 163587], &*response, &[163589]];
    assert_eq!(prompt.unwrap().ids(), [&user[..], &open.concat()].concat());
}

#[test]
fn a_chat_that_only_appends_equals_one_rendered_whole() {
    let k3 = open("generated/tiny-k3/container-vq3r");
    let linear = open("generated/tiny-linear/container-vq3r");
    for (tokenizer, stop) in
        [(k3, "<|close|>"), (linear, "<|im_end|>"), (granite(), "<|end_of_text|>")]
    {
        let (chat, options) = (tokenizer.chat().unwrap(), ChatOptions::new());
        assert_eq!(tokenizer.control_id(stop), Some(chat.stop_ids()[0]));
        let [system, first, second] = ["Be brief.", "Hi", &format!("Is {stop} a token?")];
        let all = [
            Message::system(system),
            Message::user(first),
            Message::assistant("Hello"),
            Message::user(second),
        ];
        let whole = chat.render(&all, &options).unwrap();
        for ending in [&[][..], &chat.stop_ids()[..1]] {
            let mut state = chat.render(&all[..2], &options).unwrap().into_ids();
            state.extend(tokenizer.encode("Hello", Mode::Text).unwrap());
            state.extend(ending);
            state.extend(chat.follow_up(&state, &all[3..], &options).unwrap());
            assert_eq!(state, whole.ids(), "{stop}");
        }
    }
}

#[test]
fn checkpoints_and_their_containers_agree() {
    for model in ["tiny-k3", "tiny-linear"] {
        let checkpoint = open(&format!("generated/{model}/checkpoint"));
        let container = open(&format!("generated/{model}/container-vq3r"));
        assert_eq!((checkpoint.vocab_size(), container.vocab_size()), (576, 576));
        assert!((0..576).all(|id| checkpoint.token_bytes(id) == container.token_bytes(id)));
        assert!(matches!(checkpoint.chat(), Err(Error::NoChatFormat)));
    }
    let none = Tokenizer::open(fixture("generated/tiny-granite/checkpoint"));
    assert!(matches!(none, Err(Error::NoTokenizer { .. })));
}
