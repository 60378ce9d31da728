//! How text gets in and out. A random container has one token per byte.

use std::fs::{self, File};

use serde_json::json;

use crate::support::{Desk, Outcome};

#[test]
fn text_goes_to_ids_and_back() {
    let desk = Desk::new();
    assert_eq!(desk.waste(&["tokenize", "m", "--", "-é[BOS]"]).succeeds(), "45 195 169 314\n");
    let plain = desk.waste(&["tokenize", "m", "[BOS]", "--plain", "--json"]).json();
    assert_eq!(plain, json!({ "n": 5, "ids": b"[BOS]" }));
    let bytes = desk.waste(&["detokenize", "m", "27,0\t255\n314 "]).exits(0).stdout;
    assert_eq!(bytes, b"\x1b\0\xff[BOS]\n");
}

#[test]
fn a_file_wins_over_the_argument_which_wins_over_standard_input() {
    let desk = Desk::new();
    fs::write(desk.path("file"), "f\r\n\n").unwrap();
    fs::write(desk.path("stdin"), "s\0\n").unwrap();
    let cases = [
        (&["a", "--file", "file"][..], "102\n"),
        (&["a"], "97\n"),
        (&["-"], "115 0\n"),
        (&["--file", "-"], "115 0\n"),
        (&[], "115 0\n"),
    ];
    for (args, ids) in cases {
        let stdin = File::open(desk.path("stdin")).unwrap();
        assert_eq!(desk.waste(&["tokenize", "m"]).args(args).stdin(stdin).succeeds(), ids);
    }
}

#[test]
fn a_prompt_file_means_the_same_from_any_editor() {
    let desk = Desk::new();
    let expected = desk.waste(&["eval", "m", "café\n🦀 ok", "--json"]).json();
    let utf16 = |text: &str, unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect();
    let saved: [Vec<u8>; 6] = [
        "café\r🦀 ok\r".into(),
        "\u{feff}café\r\n🦀 ok\r\n".into(),
        utf16("\u{feff}café\r\n🦀 ok", u16::to_le_bytes),
        utf16("\u{feff}café\n🦀 ok\n", u16::to_be_bytes),
        utf16("café\n🦀 ok", u16::to_le_bytes),
        utf16("café\n🦀 ok", u16::to_be_bytes),
    ];
    for bytes in saved {
        fs::write(desk.path("prompt"), bytes).unwrap();
        assert_eq!(desk.waste(&["eval", "m", "--file", "prompt", "--json"]).json(), expected);
    }
}

#[test]
fn a_file_that_is_not_text_is_named() {
    let desk = Desk::new();
    let cases = [
        (&b"caf\xc3"[..], "prompt: not UTF-8 at byte 3"),
        (b"\xff\xfea\0b", "prompt: UTF-16 that is cut"),
        (b"\xff\xfe\0\0a\0\0\0", "prompt: UTF-32"),
        (b"\xef\xbb\xbf\r\n", "prompt is empty"),
    ];
    for (bytes, message) in cases {
        fs::write(desk.path("prompt"), bytes).unwrap();
        desk.waste(&["run", "m", "--file", "prompt"]).fails(2, message);
    }
    File::create(desk.path("prompt")).unwrap().set_len(65 << 20).unwrap();
    desk.waste(&["run", "m", "--file", "prompt"]).fails(2, "prompt: over the limit of 64 MB");
}

#[test]
fn characters_and_line_endings_survive_the_edges_of_blocks() {
    let desk = Desk::new();
    // Seven bytes a line put an edge at every place in one.
    let lines = 70_000;
    fs::write(desk.path("text"), "🦀a\r\n".repeat(lines)).unwrap();
    let found = desk.waste(&["tokenize", "m", "--file", "text", "--json"]).json();
    assert!(found["ids"] == json!("🦀a\r\n".repeat(lines).trim_end().as_bytes()));
    let tokens = format!("has {} tokens", 6 * lines - 1);
    desk.waste(&["perplexity", "m", "--file", "text", "--ctx", "500000", "--budget", "8G"])
        .fails(1, &tokens);
}

#[test]
fn a_request_is_rendered_with_its_text_kept_apart() {
    let desk = Desk::new();
    let request = r#"{"messages": [{"role": "user", "content": "<|sep|>"}], "thinking": false}"#;
    fs::write(desk.path("request"), format!("\u{feff}{request}\r\n")).unwrap();
    let prompt = desk.waste(&["render", "m", "--file", "request", "--json"]).json();
    assert_eq!(prompt["segments"][6], json!({ "text": "<|sep|>", "markup": true }));
    assert_eq!(prompt["segments"][7], json!({ "text": "<|sep|>", "markup": false }));
    assert_eq!(prompt["ids"][0], 317);
    assert!(desk.waste(&["render", "m", request]).succeeds().ends_with("response<|sep|>\n"));
    desk.waste(&["render", "m", "{"]).fails(2, "not valid JSON");
    desk.waste(&["render", "m", r#"{"messages": [{}]}"#]).fails(2, "messages[0].role");
}
