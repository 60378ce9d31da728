//! The log probabilities of tokens, in the form that each route has for them.

use std::iter::once;
use std::sync::Arc;

use serde_json::{Map, Value, json};
use waste_model::tokenizer::{Tokenizer, Utf8Decoder};
use waste_model::{ScoredToken, TokenLogprob};

use crate::protocols::protocol::JsonParts;
use crate::shared::Shared;

/// The `logprobs` of a chat's choice.
pub(super) fn chat(shared: &Arc<Shared>, tokens: Vec<ScoredToken>) -> JsonParts {
    let content = once(r#"{"content":"#.into()).chain(scored_tokens(shared, &tokens.into()));
    Box::new(content.chain([r#","refusal":null}"#.into()]))
}

/// A list of tokens, each with its log probability and its alternatives.
pub(in crate::protocols) fn scored_tokens(
    shared: &Arc<Shared>,
    tokens: &Arc<Vec<ScoredToken>>,
) -> JsonParts {
    let entries = list(shared, tokens, "[", |tokenizer, token| {
        let mut json = entry(tokenizer, token.chosen);
        json["top_logprobs"] = token.top.iter().map(|&other| entry(tokenizer, other)).collect();
        json
    });
    Box::new(entries.chain(["]".into()]))
}

/// The `logprobs` of a completion's choice. `offsets` has counted the reply's earlier tokens.
pub(super) fn completion(
    shared: &Arc<Shared>,
    tokens: Vec<ScoredToken>,
    offsets: &mut TextOffsets,
) -> JsonParts {
    let tokens = Arc::new(tokens);
    let names = list(shared, &tokens, r#"{"tokens":["#, |tokenizer, token| {
        name(tokenizer, token.chosen.id).into()
    });
    let chosen =
        list(shared, &tokens, r#"],"token_logprobs":["#, |_, token| token.chosen.logprob.into());
    let top = list(shared, &tokens, r#"],"top_logprobs":["#, |tokenizer, token| {
        // The first token of a prompt has no score, and so no alternatives.
        if token.chosen.logprob.is_nan() {
            return Value::Null;
        }
        let all = token.top.iter().chain([&token.chosen]);
        let named = all.map(|other| (name(tokenizer, other.id), other.logprob.into()));
        named.collect::<Map<_, _>>().into()
    });
    let offsets: Vec<_> =
        tokens.iter().map(|token| offsets.advance(shared.tokenizer(), token.chosen.id)).collect();
    Box::new(names.chain(chosen).chain(top).chain([format!(r#"],"text_offset":{offsets:?}}}"#)]))
}

/// Counts the characters of one reply, to say where each of its tokens starts.
#[derive(Default)]
pub(super) struct TextOffsets {
    characters: usize,
    decoder: Utf8Decoder,
}

impl TextOffsets {
    /// Counts the next token, and returns the number of characters before it.
    fn advance(&mut self, tokenizer: &Tokenizer, id: u32) -> usize {
        let text = self.decoder.push(tokenizer.token_bytes(id).unwrap_or_default());
        let end = self.characters + text.chars().count();
        std::mem::replace(&mut self.characters, end)
    }
}

/// The text `before`, and then one JSON value for each token, with commas between those. As JSON
/// they take ten times the memory, so each is written only when it is about to be sent.
fn list(
    shared: &Arc<Shared>,
    tokens: &Arc<Vec<ScoredToken>>,
    before: &str,
    to_json: fn(&Tokenizer, &ScoredToken) -> Value,
) -> JsonParts {
    let (shared, tokens) = (shared.clone(), tokens.clone());
    Box::new(once(before.to_owned()).chain((0..tokens.len()).map(move |number| {
        let comma = if number == 0 { "" } else { "," };
        format!("{comma}{}", to_json(shared.tokenizer(), &tokens[number]))
    })))
}

fn entry(tokenizer: &Tokenizer, TokenLogprob { id, logprob, .. }: TokenLogprob) -> Value {
    let bytes = tokenizer.token_bytes(id).unwrap_or_default();
    json!({"token": name(tokenizer, id), "logprob": logprob, "bytes": bytes})
}

/// A token's text. If it is not valid UTF-8 it is spelled in escapes, so that no two share a name.
pub(super) fn name(tokenizer: &Tokenizer, id: u32) -> String {
    let bytes = tokenizer.token_bytes(id).unwrap_or_default();
    let escapes = |_| bytes.iter().fold("bytes:".into(), |all, byte| format!("{all}\\x{byte:02x}"));
    str::from_utf8(bytes).map_or_else(escapes, str::to_owned)
}
