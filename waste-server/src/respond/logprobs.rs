//! The scores of tokens, in the form that each route has for them.

use serde_json::{Map, Value, json};
use waste_model::tokenizer::{Tokenizer, Utf8Decoder};

use super::Replies;
use crate::order::Scored;

/// Writes the scores of one reply, all at once or in parts.
#[derive(Default)]
pub(super) struct Scores {
    /// The characters before the next token.
    offset: usize,
    decoder: Utf8Decoder,
}

impl Scores {
    pub fn json(&mut self, replies: &Replies, tokens: &[Scored]) -> String {
        let tokenizer = replies.shared.tokenizer();
        let list = |each: &mut dyn FnMut(&Scored) -> Value| {
            tokens.iter().map(|token| each(token).to_string()).collect::<Vec<_>>().join(",")
        };
        if !replies.is_scored {
            return "null".into();
        } else if replies.is_chat {
            let content = list(&mut |Scored { chosen, top }| {
                let mut json = entry(tokenizer, *chosen);
                json["top_logprobs"] = top.iter().map(|&other| entry(tokenizer, other)).collect();
                json
            });
            return format!(r#"{{"content":[{content}],"refusal":null}}"#);
        }
        let names = list(&mut |token| name(tokenizer, token.chosen.0).into());
        let scores = list(&mut |token| token.chosen.1.into());
        let top = list(&mut |Scored { chosen, top }| {
            let all = top.iter().chain([chosen]);
            all.map(|&(id, score)| (name(tokenizer, id), score.into()))
                .collect::<Map<_, _>>()
                .into()
        });
        let offsets = list(&mut |token| {
            let text = self.decoder.push(tokenizer.token_bytes(token.chosen.0).unwrap_or_default());
            let end = self.offset + text.chars().count();
            std::mem::replace(&mut self.offset, end).into()
        });
        format!(
            r#"{{"tokens":[{names}],"token_logprobs":[{scores}],"top_logprobs":[{top}],"text_offset":[{offsets}]}}"#
        )
    }
}

fn entry(tokenizer: &Tokenizer, (id, score): (u32, f32)) -> Value {
    json!({"token": name(tokenizer, id), "logprob": score, "bytes": tokenizer.token_bytes(id)})
}

/// A token that is not whole characters is spelled in escapes, so that no two share a name.
fn name(tokenizer: &Tokenizer, id: u32) -> String {
    let bytes = tokenizer.token_bytes(id).unwrap_or_default();
    let escapes = |_| bytes.iter().fold("bytes:".into(), |all, byte| format!("{all}\\x{byte:02x}"));
    str::from_utf8(bytes).map_or_else(escapes, str::to_owned)
}
