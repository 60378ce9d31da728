//! Ids against `tiktoken-rs` and `tokenizers`, and text back from ids.

use std::ops::ControlFlow;

use proptest::prelude::*;
use serde_json::json;
use tiktoken_rs::CoreBPE;
use waste_tokenizer::{Error, Mode, Tokenizer, Utf8Decoder};

use crate::support::*;

const KIMI: [&str; 8] = [
    r"[\p{Han}]+",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
];

fn texts() -> impl Strategy<Value = String> {
    const BITS: &[&str] = &[
        "a", "aa", "b", "A", "B", " ", "  ", "\n", "\r\n", "\t", "the", "'s", "'LL", "12", "34",
        "漢", "字", "é", "!", "\0", "\u{feff}", "\u{a0}", "\u{1c}", "٣", "🦀", "한", "\u{301}",
        "<|end|>", "<|open", "[BOS]",
    ];
    let bit = prop_oneof![
        20 => prop::sample::select(BITS).prop_map(String::from),
        1 => any::<char>().prop_map(String::from),
    ];
    prop::collection::vec(bit, 0..40).prop_map(|bits| bits.concat())
}

#[test]
fn ranks_give_the_ids_of_tiktoken() {
    let ours = Folder::tiktoken().open().unwrap();
    let specials = CONTROLS.into_iter().map(|name| (name.into(), control(name))).collect();
    let ranks = tokens().into_iter().zip(0..).collect();
    let theirs = CoreBPE::new(ranks, specials, &KIMI.join("|")).unwrap();
    proptest!(seeded(), |(text in texts())| {
        let ids = ours.encode(&text, Mode::Markup).unwrap();
        prop_assert_eq!(&ids, &theirs.encode_with_special_tokens(&text));
        prop_assert_eq!(ours.encode(&text, Mode::Text).unwrap(), theirs.encode_ordinary(&text));
        prop_assert_eq!(ours.decode(&ids), text);
    });
}

#[test]
fn tokenizer_json_gives_the_ids_of_tokenizers() {
    let split = |pattern: &str, behavior, invert| {
        let pattern = json!({"Regex": pattern});
        json!({"type": "Split", "pattern": pattern, "behavior": behavior, "invert": invert})
    };
    let digits = |each| json!({"type": "Digits", "individual_digits": each});
    for (steps, ignore_merges) in [
        (json!([byte_level(true)]), false),
        (json!([digits(true), byte_level(true)]), false),
        (json!([digits(false), byte_level(false)]), true),
        (json!([split(&KIMI.join("|"), "Isolated", false), byte_level(false)]), true),
        (json!([split(&KIMI.join("|"), "Removed", true), byte_level(false)]), false),
    ] {
        let mut file = tokenizer_json();
        file["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": steps});
        file["model"]["ignore_merges"] = ignore_merges.into();
        let ours = Folder::empty().with("tokenizer.json", file.to_string()).open().unwrap();
        let mut theirs: tokenizers::Tokenizer = file.to_string().parse().unwrap();
        for mode in [Mode::Markup, Mode::Text] {
            theirs.set_encode_special_tokens(mode == Mode::Text);
            proptest!(seeded(), |(text in texts())| {
                let (ids, expected) = (ours.encode(&text, mode), theirs.encode(&*text, false));
                let (ids, expected) = (ids.unwrap(), expected.unwrap());
                prop_assert_eq!(&ids, expected.get_ids());
                prop_assert_eq!(ours.decode(&ids), text);
            });
        }
    }
}

#[test]
fn merges_may_be_written_as_strings() {
    let mut file = tokenizer_json();
    for merge in file["model"]["merges"].as_array_mut().unwrap() {
        *merge = format!("{} {}", merge[0].as_str().unwrap(), merge[1].as_str().unwrap()).into();
    }
    let tokenizer = Folder::empty().with("tokenizer.json", file.to_string()).open().unwrap();
    assert_eq!(pieces(&tokenizer, "ab the"), ["ab", " the"]);
}

#[test]
fn merges_cannot_build_a_control_token() {
    let mut file = tokenizer_json();
    let id = file["model"]["vocab"]["ab"].clone();
    file["added_tokens"].as_array_mut().unwrap().push(json!({"id": id, "content": "ab"}));
    let tokenizer = Folder::empty().with("tokenizer.json", file.to_string()).open().unwrap();
    assert_eq!(pieces(&tokenizer, "ab"), ["a", "b"]);
    assert_eq!(json!(tokenizer.encode("ab", Mode::Markup).unwrap()), json!([id]));
}

fn pieces(tokenizer: &Tokenizer, text: &str) -> Vec<String> {
    let ids = tokenizer.encode(text, Mode::Text).unwrap();
    ids.iter().map(|&id| tokenizer.decode(&[id])).collect()
}

#[test]
fn kimi_cuts_long_runs_and_windows() {
    let kimi = Folder::tiktoken().open().unwrap();
    let ending = |before: String| pieces(&kimi, &(before + "ab")).pop().unwrap();
    assert_eq!(ending("x".repeat(24_998)), "ab");
    assert_eq!(ending("x".repeat(24_999)), "b");
    assert_eq!(ending("x".repeat(24_999) + "\u{1c}"), "ab");
    assert_eq!(ending(" ".to_owned() + &"x".repeat(24_998)), "ab");
    assert_eq!(ending(" ".to_owned() + &"x".repeat(399_998)), "b");
}

#[test]
fn a_million_spaces_are_encoded_whole() {
    let spaces = " ".repeat(1_000_000);
    for folder in [Folder::tiktoken(), Folder::hugging_face()] {
        let tokenizer = folder.open().unwrap();
        let pair = tokenizer.encode("  ", Mode::Text).unwrap();
        let ids = tokenizer.encode(&spaces, Mode::Text).unwrap();
        assert!(ids.len() <= 500_000 && pair.len() == 1);
        assert!(tokenizer.decode(&ids) == spaces);
    }
}

#[test]
fn text_that_cannot_be_encoded_is_an_error() {
    let mut file = tokenizer_json();
    file["model"]["vocab"].as_object_mut().unwrap().remove("ñ");
    let tokenizer = Folder::empty().with("tokenizer.json", file.to_string()).open().unwrap();
    let unspellable = tokenizer.encode("a\u{40000}", Mode::Text).unwrap_err();
    assert!(unspellable.to_string().contains("U+40000"), "{unspellable}");
    let too_long = tokenizer.encode(&"a".repeat((1 << 20) + 1), Mode::Text);
    assert!(matches!(too_long, Err(Error::RunTooLong { len: 1_048_577, .. })));
}

#[test]
fn reserved_ids_have_names_and_others_no_bytes() {
    let kimi = Folder::tiktoken().open().unwrap();
    let last = control("[BOS]") + 255;
    let name = format!("<|reserved_token_{last}|>");
    assert_eq!(kimi.decode(&[last, last + 1, u32::MAX]), name);
    assert_eq!((kimi.control_id(&name), kimi.control_id("<|end|> ")), (Some(last), None));
    assert_eq!(kimi.token_bytes(last + 1), None);
}

#[test]
fn threads_share_a_tokenizer() {
    let tokenizer = std::sync::Arc::new(Folder::tiktoken().open().unwrap());
    let thread = std::thread::spawn(move || pieces(&tokenizer, "ab the"));
    assert_eq!(thread.join().unwrap(), ["ab", " the"]);
}

#[test]
fn streaming_equals_lossy_decoding_however_bytes_are_cut() {
    let byte = prop::sample::select(&b"a\x80\x9f\xa6\xbf\xc0\xc3\xe0\xed\xf0\xf4\xff"[..]);
    let chunks = prop::collection::vec(prop::collection::vec(byte, 0..5), 0..12);
    proptest!(seeded(), |(chunks in chunks)| {
        let mut decoder = Utf8Decoder::new();
        let text: String = chunks.iter().map(|chunk| decoder.push(chunk).to_owned()).collect();
        let whole = chunks.concat();
        prop_assert_eq!(text + decoder.finish(), String::from_utf8_lossy(&whole));
    });
}

#[test]
fn ids_are_handed_over_until_the_caller_has_enough() {
    let text = "aaaa the<|end|>漢字 1234\n\n".repeat(3);
    for folder in [Folder::tiktoken(), Folder::hugging_face()] {
        let tokenizer = folder.open().unwrap();
        for mode in [Mode::Text, Mode::Markup] {
            let all = tokenizer.encode(&text, mode).unwrap();
            for wanted in 1..=all.len() + 1 {
                let mut ids = Vec::new();
                let take = |id| {
                    ids.push(id);
                    if ids.len() < wanted {
                        ControlFlow::Continue(())
                    } else {
                        ControlFlow::Break(())
                    }
                };
                tokenizer.encode_each(&text, mode, take).unwrap();
                assert_eq!(ids, all[..wanted.min(all.len())]);
            }
        }
    }
}

#[test]
fn a_model_has_every_needed_id_and_at_most_some_padding() {
    let folders = [
        (Folder::tiktoken(), "tokenizer.model", tokens().len() + CONTROLS.len()),
        (Folder::hugging_face(), "tokenizer.json", tokens().len()),
    ];
    for (folder, file, named) in folders {
        let tokenizer = folder.open().unwrap();
        for rows in [named, named + 250, 1024] {
            tokenizer.check_fit(rows).unwrap();
        }
        for rows in [named - 1, 49_155] {
            assert!(tokenizer.check_fit(rows).unwrap_err().to_string().contains(file));
        }
    }
}
