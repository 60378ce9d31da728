//! Normalizers, split patterns and added tokens against the `tokenizers` crate.

use std::sync::LazyLock;

use proptest::prelude::*;
use proptest::test_runner::Config;
use serde_json::{Map, Value, json};
use waste_tokenizer::{ChatOptions, Message, Mode, Tokenizer};

use crate::support::*;

const QWEN3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN3_5: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const GPT_OSS: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// The last one lists its signs singly, so that `*+` stands inside a class.
const DEEPSEEK: [&str; 3] = [
    r"\p{N}{1,3}",
    r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+",
    r##"[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"##,
];

const BITS: [&str; 40] = [
    "a", "b", "e", "B", " ", "  ", "\n", "\r\n", "\t", "\u{a0}", "'s", "'LL", "1", "23", "٣", "!",
    "/", ".", "_", "+", "漢", "か", "\u{3099}", "é", "\u{301}", "\u{323}", "\u{212b}", "한",
    "\u{1112}", "\u{1161}", "क", "\u{93f}", "\u{958}", "Ж", "ก", "🦀", "\u{1df6}", "\0", "<x>",
    "ab",
];

/// A vocabulary in which any two of [`BITS`] merge, so that a piece's end in a wrong place shows.
static MODEL: LazyLock<Value> = LazyLock::new(|| {
    let mut vocab: Map<_, _> = (0..=255).map(|byte| (spell(&[byte]), json!(byte))).collect();
    let mut merges = Vec::new();
    let mut merge = |left: &[u8], right: &[u8]| {
        let id = vocab.len();
        if *vocab.entry(spell(&[left, right].concat())).or_insert(id.into()) == id {
            merges.push([spell(left), spell(right)]);
        }
    };
    let bits = BITS.map(str::as_bytes);
    for bit in bits {
        (1..bit.len()).for_each(|len| merge(&bit[..len], &bit[len..=len]));
    }
    bits.iter().for_each(|left| bits.iter().for_each(|right| merge(left, right)));
    // Only `ignore_merges` can reach this word.
    vocab.insert("bee".into(), vocab.len().into());
    json!({"type": "BPE", "vocab": vocab, "merges": merges})
});

fn file(normalizer: Value, steps: &[Value]) -> Value {
    json!({"version": "1.0", "added_tokens": [], "normalizer": normalizer, "model": *MODEL,
           "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}})
}

fn split(pattern: &str, behavior: &str, invert: bool) -> Value {
    json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert})
}

fn isolating(patterns: &[&str]) -> Vec<Value> {
    let splits = patterns.iter().map(|pattern| split(pattern, "Isolated", false));
    splits.chain([byte_level(false)]).collect()
}

/// Adds a token with these `flags` set, as `tokenizers` would, and returns its id.
fn add(file: &mut Value, name: &str, flags: &str) -> u32 {
    let (vocab, added) = (&file["model"]["vocab"], file["added_tokens"].as_array().unwrap());
    let size = vocab.as_object().unwrap().len() as u64;
    let next = added.iter().map(|token| token["id"].as_u64().unwrap() + 1).fold(size, u64::max);
    let id = vocab[name].as_u64().unwrap_or(next);
    let mut token = json!({"id": id, "content": name});
    for flag in ["special", "normalized", "single_word", "lstrip", "rstrip"] {
        token[flag] = flags.contains(flag).into();
    }
    file["added_tokens"].as_array_mut().unwrap().push(token);
    id as u32
}

fn folder(file: &Value) -> Folder {
    Folder::empty().with("tokenizer.json", file.to_string())
}

/// Compares ids in both modes, on texts made of [`BITS`] and `names`.
fn compare(file: &Value, names: &[&'static str]) {
    let ours = folder(file).open().unwrap();
    let mut theirs: tokenizers::Tokenizer = file.to_string().parse().unwrap();
    let bit = prop::sample::select([&BITS, names, names, &[" ", " ", "\nbee\n"]].concat());
    let texts = prop::collection::vec(bit, 0..30).prop_map(|bits| bits.concat());
    for mode in [Mode::Markup, Mode::Text] {
        theirs.set_encode_special_tokens(mode == Mode::Text);
        proptest!(Config { cases: 100, ..seeded() }, |(text in &texts)| {
            let expected = theirs.encode(&*text, false).unwrap();
            prop_assert_eq!(ours.encode(&text, mode).unwrap(), expected.get_ids());
        });
    }
}

#[test]
fn each_family_splits_and_normalizes_as_tokenizers_does() {
    let nfc = json!({"type": "NFC"});
    let sequence = |steps| json!({"type": "Sequence", "normalizers": steps});
    let mut glm = file(Value::Null, &isolating(&[&QWEN3.replace(r"|\p{N}|", r"|\p{N}{1,3}|")]));
    glm["model"]["ignore_merges"] = true.into();
    let spec_form =
        DEEPSEEK[2].replace(r##"!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~"##, r"!-/:-@\[-`{-~");
    for file in [
        file(nfc.clone(), &isolating(&[QWEN3])),
        file(nfc.clone(), &isolating(&[QWEN3_5])),
        glm,
        file(Value::Null, &isolating(&[GPT_OSS])),
        file(sequence(json!([nfc])), &[split(GPT_OSS, "Removed", true), byte_level(false)]),
        file(sequence(json!([])), &isolating(&DEEPSEEK)),
        file(Value::Null, &isolating(&[DEEPSEEK[0], DEEPSEEK[1], &spec_form])),
    ] {
        compare(&file, &[]);
    }
}

#[test]
fn every_behavior_of_a_split_is_that_of_tokenizers() {
    for behavior in ["Isolated", "Removed", "Contiguous", "MergedWithPrevious", "MergedWithNext"] {
        for invert in [false, true] {
            compare(
                &file(Value::Null, &[split(r"\s|\p{N}|a", behavior, invert), byte_level(false)]),
                &[],
            );
        }
    }
    let mut literal = split("", "MergedWithNext", false);
    literal["pattern"] = json!({"String": "."});
    let nested = json!({"type": "Sequence", "pretokenizers": [literal]});
    for use_regex in [false, true] {
        let mut prefixing = byte_level(use_regex);
        prefixing["add_prefix_space"] = true.into();
        compare(&file(Value::Null, &[nested.clone(), prefixing]), &[]);
    }
}

#[test]
fn added_tokens_are_found_as_tokenizers_finds_them() {
    let tokens = [
        ("<s>", "special"),
        ("<s>a", ""),
        ("<l>", "special lstrip"),
        ("<r>", "special rstrip"),
        ("<n>", "special normalized"),
        ("<w>", "special single_word"),
        ("zorblet", "normalized"),
        ("zor", ""),
        ("n>", "normalized"),
        ("cafe\u{301}", "normalized"),
        ("ne\u{301}e", ""),
        ("solo", "single_word normalized"),
        ("wide", "lstrip rstrip"),
        ("   ", "normalized"),
        ("ab", "single_word"),
        ("漢", "single_word"),
    ];
    for (normalizer, ignore_merges) in [(json!({"type": "NFC"}), false), (Value::Null, true)] {
        let mut file = file(normalizer, &isolating(&[QWEN3]));
        file["model"]["ignore_merges"] = ignore_merges.into();
        tokens.iter().for_each(|(name, flags)| _ = add(&mut file, name, flags));
        compare(&file, &[&tokens.map(|(name, _)| name)[..], &["café", "née"]].concat());
    }
}

fn chat_ids(tokenizer: &Tokenizer, text: &str) -> Vec<u32> {
    let prompt = tokenizer.chat().unwrap().render(&[Message::user(text)], &ChatOptions::new());
    prompt.unwrap().into_ids()
}

#[test]
fn markers_are_control_tokens_though_not_special_and_words_are_not() {
    let mut file = file(json!({"type": "NFC"}), &isolating(&[QWEN3]));
    let markers =
        ["<think>", "</think>", "<call>", "</call>", "<|fim|>", "<｜User｜>", "END", "<K>"];
    let words = ["zorblet", "content", "<b>", "{{"];
    let marker_ids = markers.map(|name| add(&mut file, name, "normalized"));
    let word_ids = words.map(|name| add(&mut file, name, "normalized"));
    let template = "{% for m in messages %}<call>{{ m.content }}</think><K>{% endfor %}";
    let folder = folder(&file).with("tokenizer_config.json", r#"{"eos_token": "END"}"#);
    let tokenizer = folder.with("chat_template.jinja", template).open().unwrap();
    for (name, id) in markers.into_iter().zip(marker_ids) {
        assert_eq!(tokenizer.control_id(name), Some(id));
        assert_eq!(tokenizer.encode(name, Mode::Markup).unwrap(), [id]);
        assert!(!tokenizer.encode(name, Mode::Text).unwrap().contains(&id), "{name}");
        assert_eq!(tokenizer.decode(&[id]), name);
    }
    // The Kelvin sign is normalized to a K.
    assert!(!tokenizer.encode("<\u{212a}>", Mode::Text).unwrap().contains(&marker_ids[7]));
    for (name, id) in words.into_iter().zip(word_ids) {
        assert!(!tokenizer.is_control(id), "{name}");
        assert_eq!(chat_ids(&tokenizer, name), [marker_ids[2], id, marker_ids[1], marker_ids[7]]);
        assert_eq!(tokenizer.decode(&[id]), name);
    }
}

#[test]
fn a_template_s_tokens_swallow_the_blanks_of_a_message() {
    let mut file = file(Value::Null, &isolating(&[QWEN3]));
    add(&mut file, "<r>", "special rstrip");
    add(&mut file, "<l>", "special lstrip");
    let template = "{% for m in messages %}<r>\n{{ m.content }} <l> {% endfor %}";
    let ours = folder(&file).with("chat_template.jinja", template).open().unwrap();
    let theirs: tokenizers::Tokenizer = file.to_string().parse().unwrap();
    let expected = theirs.encode("<r>\n a b\t <l> ", false).unwrap();
    assert_eq!(chat_ids(&ours, " a b\t"), expected.get_ids());
}

#[test]
fn the_config_prevails_over_the_flags_of_tokenizer_json() {
    let mut file = file(Value::Null, &isolating(&[QWEN3]));
    let [word, flagged, listed] =
        ["word", "flagged", "listed"].map(|name| add(&mut file, name, ""));
    let config = json!({"extra_special_tokens": ["listed"], "added_tokens_decoder": {
        word.to_string(): {"content": "word"},
        flagged.to_string(): {"content": "flagged", "special": true},
    }});
    let tokenizer = folder(&file).with("tokenizer_config.json", config.to_string()).open().unwrap();
    assert_eq!([word, flagged, listed].map(|id| tokenizer.is_control(id)), [false, true, true]);
}

#[test]
fn kimi_k2_opens_from_its_ranks_and_its_config() {
    let first = tokens().len() as u32;
    let named = [(0, "[BOS]"), (1, "[EOS]"), (2, "<|im_end|>"), (22, "<think>"), (255, "[PAD]")];
    let entry = |(slot, name): (u32, &str)| {
        ((first + slot).to_string(), json!({"content": name, "special": name != "<think>"}))
    };
    let config = json!({"added_tokens_decoder": Map::from_iter(named.map(entry))});
    let folder = Folder::empty().with("tiktoken.model", ranks());
    let tokenizer = folder.with("tokenizer_config.json", config.to_string()).open().unwrap();
    tokenizer.check_fit(first as usize + 256).unwrap();
    assert_eq!(tokenizer.eos_id(), tokenizer.control_id("<|im_end|>"));
    assert_eq!(tokenizer.encode("<think>", Mode::Markup).unwrap(), [first + 22]);
    assert!(!tokenizer.encode("<think>", Mode::Text).unwrap().contains(&(first + 22)));
}
