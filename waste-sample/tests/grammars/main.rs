//! Grammars, against a vocabulary in which each ordinary token is one byte.

mod dialects;
mod gbnf;
mod limits;
mod loosening;
mod models;
mod random_schemas;

use std::fs;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use waste_sample::Grammars;
use waste_tokenizer::Tokenizer;

/// The number of logits.
const VOCAB: usize = 320;
/// The end-of-text token.
const END: u32 = 258;

fn grammars() -> Grammars {
    let dir = tempfile::tempdir().unwrap();
    let ranks = (0..=255u8).map(|byte| format!("{} {byte}\n", STANDARD.encode([byte])));
    fs::write(dir.path().join("tokenizer.model"), ranks.collect::<String>()).unwrap();
    let control = |id| serde_json::json!({"id": id, "text": format!("<|{id}|>")});
    let controls: serde_json::Value = (256..VOCAB).map(control).collect();
    fs::write(dir.path().join("specials.json"), controls.to_string()).unwrap();
    Grammars::new(Tokenizer::open(&dir).unwrap().into(), VOCAB, &[END]).unwrap()
}
