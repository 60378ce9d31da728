//! The scores of tokens, in the form that each route has for them.

use std::iter::once;
use std::sync::Arc;

use serde_json::{Map, Value, json};
use waste_model::tokenizer::{Tokenizer, Utf8Decoder};

use super::{Pieces, Replies};
use crate::api::{Logprob, TokenLogprobs};

/// Writes the scores of one reply, all at once or in parts.
#[derive(Default)]
pub(super) struct Scores {
    /// The characters before the next token.
    offset: usize,
    decoder: Utf8Decoder,
}

impl Scores {
    /// As JSON they take ten times the memory, so each piece is written only when it is sent.
    pub fn json(&mut self, replies: &Replies, tokens: Vec<TokenLogprobs>) -> Pieces {
        let tokens = Arc::new(tokens);
        let list = |before: &str, each: fn(&Tokenizer, &TokenLogprobs) -> Value| {
            let (shared, tokens) = (replies.shared.clone(), tokens.clone());
            once(before.to_owned()).chain((0..tokens.len()).map(move |number| {
                let comma = if number == 0 { "" } else { "," };
                format!("{comma}{}", each(shared.tokenizer(), &tokens[number]))
            }))
        };
        if !replies.is_scored {
            return Box::new(once("null".into()));
        } else if replies.is_chat {
            let content = list(r#"{"content":["#, |tokenizer, TokenLogprobs { chosen, top }| {
                let mut json = entry(tokenizer, *chosen);
                json["top_logprobs"] = top.iter().map(|&other| entry(tokenizer, other)).collect();
                json
            });
            return Box::new(content.chain([r#"],"refusal":null}"#.into()]));
        }
        let names =
            list(r#"{"tokens":["#, |tokenizer, token| name(tokenizer, token.chosen.id).into());
        let scores = list(r#"],"token_logprobs":["#, |_, token| token.chosen.logprob.into());
        let top = list(r#"],"top_logprobs":["#, |tokenizer, TokenLogprobs { chosen, top }| {
            let all = top.iter().chain([chosen]);
            all.map(|&Logprob { id, logprob: score }| (name(tokenizer, id), score.into()))
                .collect::<Map<_, _>>()
                .into()
        });
        let offset = |token: &TokenLogprobs| {
            let bytes = replies.shared.tokenizer().token_bytes(token.chosen.id).unwrap_or_default();
            let end = self.offset + self.decoder.push(bytes).chars().count();
            std::mem::replace(&mut self.offset, end)
        };
        let offsets: Vec<_> = tokens.iter().map(offset).collect();
        Box::new(
            names.chain(scores).chain(top).chain([format!(r#"],"text_offset":{offsets:?}}}"#)]),
        )
    }
}

fn entry(tokenizer: &Tokenizer, Logprob { id, logprob: score }: Logprob) -> Value {
    json!({"token": name(tokenizer, id), "logprob": score, "bytes": tokenizer.token_bytes(id)})
}

/// A token that is not whole characters is spelled in escapes, so that no two share a name.
fn name(tokenizer: &Tokenizer, id: u32) -> String {
    let bytes = tokenizer.token_bytes(id).unwrap_or_default();
    let escapes = |_| bytes.iter().fold("bytes:".into(), |all, byte| format!("{all}\\x{byte:02x}"));
    str::from_utf8(bytes).map_or_else(escapes, str::to_owned)
}
