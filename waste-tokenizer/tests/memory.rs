//! The memory estimate against the kernel's count, on vocabularies as large as the real ones.
#![cfg(target_os = "linux")]

use std::fs;
use std::process::Command;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Map, json};
use waste_tokenizer::{ChatOptions, Message, Tokenizer};

/// Names the folder to measure. A process has one peak, so each folder gets a process of its own.
const FOLDER: &str = "WASTE_MEASURED_TOKENIZER";

fn status_bytes(key: &str) -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with(key)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() << 10
}

/// Every word of two to four letters over a small alphabet: short tokens cost most per file byte.
fn words(letters: &str) -> Vec<String> {
    let mut words: Vec<String> = letters.chars().map(String::from).collect();
    let mut next = 0;
    while words[next].len() < 4 {
        let longer: Vec<_> = letters.chars().map(|last| format!("{}{last}", words[next])).collect();
        words.extend(longer);
        next += 1;
    }
    words.split_off(letters.len())
}

fn ranks() -> String {
    let words = words("abcdefghijklmnopqrst").into_iter().map(String::into_bytes);
    let tokens = (0..=255).map(|byte| vec![byte]).chain(words);
    tokens.zip(0..).map(|(token, rank)| format!("{} {rank}\n", STANDARD.encode(token))).collect()
}

fn tokenizer_json() -> String {
    let words = words("abcdefghijklmno");
    let tokens = ('a'..='z').map(String::from).chain(words.iter().cloned());
    let vocab: Map<_, _> = tokens.zip(0..).map(|(token, id)| (token, json!(id))).collect();
    let merges: Vec<_> =
        words.iter().map(|word| format!("{} {}", &word[..1], &word[1..])).collect();
    json!({"pre_tokenizer": {"type": "ByteLevel"}, "model": {"vocab": vocab, "merges": merges}})
        .to_string()
}

#[test]
fn the_estimate_bounds_resident_memory() {
    if let Some(dir) = std::env::var_os(FOLDER) {
        let (options, longest) = (ChatOptions::new(), [Message::user("z".repeat(1 << 20))]);
        let before = status_bytes("VmRSS");
        let tokenizer = Tokenizer::open(&dir).unwrap();
        let prompt = tokenizer.chat().unwrap().render(&longest, &options).unwrap();
        let text_and_ids = (1 << 20) + size_of_val(prompt.ids()) as u64;
        let used = status_bytes("VmHWM") - before - text_and_ids;
        let estimate = Tokenizer::memory_estimate(&dir);
        assert!(used <= estimate, "{used} bytes used, {estimate} estimated");
        return;
    }
    for (name, contents) in [("tokenizer.model", ranks()), ("tokenizer.json", tokenizer_json())] {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join(name), contents).unwrap();
        fs::write(dir.path().join("chat.json"), r#"{"open": "z"}"#).unwrap();
        let run = Command::new(std::env::current_exe().unwrap()).env(FOLDER, dir.path()).output();
        let run = run.unwrap();
        assert!(run.status.success(), "{name}: {}", String::from_utf8_lossy(&run.stdout));
    }
}
