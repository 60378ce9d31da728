//! How text gets in and out. A random container has one token per byte.

use std::fs::{self, File};

use serde_json::json;

use crate::support::{CommandExt, Sandbox};

#[test]
fn text_goes_to_ids_and_back() {
    let sandbox = Sandbox::new();
    assert_eq!(sandbox.waste(&["tokenize", "m", "--", "-é[BOS]"]).succeeds(), "45 195 169 314\n");
    let plain = sandbox.waste(&["tokenize", "m", "[BOS]", "--plain", "--json"]).json();
    assert_eq!(plain, json!({ "n": 5, "ids": b"[BOS]" }));
    let bytes = sandbox.waste(&["detokenize", "m", "27,0\t255\n314 "]).exits(0).stdout;
    assert_eq!(bytes, b"\x1b\0\xff[BOS]\n");
}

#[test]
fn a_file_wins_over_the_argument_which_wins_over_standard_input() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("file"), "f\r\n\n").unwrap();
    fs::write(sandbox.path("stdin"), "s\x01\n").unwrap();
    let cases = [
        (&["a", "--file", "file"][..], "102\n"),
        (&["a"], "97\n"),
        (&["-"], "115 1\n"),
        (&["--file", "-"], "115 1\n"),
        (&[], "115 1\n"),
    ];
    for (args, ids) in cases {
        let stdin = File::open(sandbox.path("stdin")).unwrap();
        assert_eq!(sandbox.waste(&["tokenize", "m"]).args(args).stdin(stdin).succeeds(), ids);
    }
}

#[test]
fn a_prompt_file_means_the_same_from_any_editor() {
    let sandbox = Sandbox::new();
    let expected = sandbox.waste(&["eval", "m", "café\n🦀 ok", "--json"]).json();
    let utf16 = |text: &str, unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect();
    let saved: [Vec<u8>; 4] = [
        "café\r🦀 ok\r".into(),
        "\u{feff}café\r\n🦀 ok\r\n".into(),
        utf16("\u{feff}café\r\n🦀 ok", u16::to_le_bytes),
        utf16("\u{feff}café\n🦀 ok\n", u16::to_be_bytes),
    ];
    for bytes in saved {
        fs::write(sandbox.path("prompt"), bytes).unwrap();
        assert_eq!(sandbox.waste(&["eval", "m", "--file", "prompt", "--json"]).json(), expected);
    }
}

#[test]
fn a_file_that_is_not_text_is_named() {
    let sandbox = Sandbox::new();
    let cases = [
        (&b"caf\xc3"[..], "prompt: not UTF-8 at byte 3"),
        (b"\xff\xfea\0b", "prompt: UTF-16 that is cut"),
        (b"\xff\xfea\0\x00\xd8b\0", "prompt: UTF-16 that is cut"),
        (b"\xff\xfe\0\0a\0\0\0", "prompt: holds a NUL byte"),
        (b"o\0k\0", "UTF-16 with a byte order mark"),
        (b"\0o\0k", "UTF-16 with a byte order mark"),
        (b"\xef\xbb\xbf\r\n", "prompt is empty"),
    ];
    for (bytes, message) in cases {
        fs::write(sandbox.path("prompt"), bytes).unwrap();
        sandbox.waste(&["run", "m", "--file", "prompt"]).fails(2, message);
    }
    File::create(sandbox.path("prompt")).unwrap().set_len(65 << 20).unwrap();
    sandbox.waste(&["run", "m", "--file", "prompt"]).fails(2, "prompt: over the limit of 64 MiB");
}

#[test]
fn characters_and_line_endings_survive_the_edges_of_blocks() {
    let sandbox = Sandbox::new();
    // With seven bytes to a line, some block ends at every position within a line.
    let lines = 70_000;
    fs::write(sandbox.path("text"), "🦀a\r\n".repeat(lines)).unwrap();
    let found = sandbox.waste(&["tokenize", "m", "--file", "text", "--json"]).json();
    assert!(found["ids"] == json!("🦀a\r\n".repeat(lines).trim_end().as_bytes()));
    let utf16 = format!("\u{feff}{}", "🦀a\r\n".repeat(lines));
    let utf16: Vec<_> = utf16.encode_utf16().flat_map(u16::to_be_bytes).collect();
    fs::write(sandbox.path("utf16"), utf16).unwrap();
    assert!(sandbox.waste(&["tokenize", "m", "--file", "utf16", "--json"]).json() == found);
    let tokens = format!("has {} tokens", 6 * lines - 1);
    sandbox
        .waste(&["perplexity", "m", "--file", "text", "--ctx", "500000", "--budget", "8G"])
        .fails(1, &tokens);
}

#[test]
fn a_request_is_rendered_with_its_text_kept_apart() {
    let sandbox = Sandbox::new();
    let request = r#"{"messages": [{"role": "user", "content": "<|sep|>"}], "thinking": false}"#;
    fs::write(sandbox.path("request"), format!("\u{feff}{request}\r\n")).unwrap();
    let prompt = sandbox.waste(&["render", "m", "--file", "request", "--json"]).json();
    assert_eq!(prompt["segments"][6], json!({ "text": "<|sep|>", "markup": true }));
    assert_eq!(prompt["segments"][7], json!({ "text": "<|sep|>", "markup": false }));
    assert_eq!(prompt["ids"][0], 317);
    assert!(sandbox.waste(&["render", "m", request]).succeeds().ends_with("response<|sep|>\n"));
    sandbox.waste(&["render", "m", "{"]).fails(2, "not valid JSON");
    sandbox.waste(&["render", "m", r#"{"messages": [{}]}"#]).fails(2, "messages[0].role");
}
