//! Turning text into token ids and back, for the clients of both llama.cpp and vLLM.

use std::iter::once;
use std::sync::Arc;

use serde_json::{Value, json};
use waste_model::Sampling;
use waste_model::tokenizer::{Mode, Tokenizer, Utf8Decoder};

use super::calls::CallFormat;
use super::logprobs::name;
use super::request::token_ids;
use crate::api::{Chat, FieldNames, Input, Request, Result, invalid};
use crate::prepare::{encode_up_to, prepare, refuse_unknown_ids};
use crate::protocols::fields::Fields;
use crate::protocols::protocol::{JsonParts, Listing};
use crate::protocols::thinking;
use crate::shared::Shared;

/// The number of tokens in each part of an answer.
const PART_TOKENS: usize = 128;

/// Answers `/tokenize`, for a text or for a conversation.
pub(super) fn tokenize(shared: &Arc<Shared>, json: Value) -> Result<Listing> {
    let fields = Fields(&json);
    let with_pieces = fields.boolean("with_pieces")? == Some(true);
    let with_names = fields.boolean("return_token_strs")? == Some(true);
    let ids: Arc<[u32]> = match json["messages"] {
        Value::Null => encode(shared, fields)?.into(),
        _ => render(shared, json)?.into(),
    };

    let (count, context) = (ids.len(), shared.limits.context);
    let head = format!(r#"{{"count":{count},"max_model_len":{context},"tokens":"#);
    let tokens = list(shared, &ids, if with_pieces { piece } else { |_, id| id.into() });
    let names = match with_names {
        true => list(shared, &ids, |tokenizer, id| name(tokenizer, id).into()),
        false => Box::new(once("null".into())),
    };
    let parts = once(head).chain(tokens).chain([r#","token_strs":"#.into()]).chain(names);
    Ok(Listing { bytes: size_of_val(&*ids), parts: Box::new(parts.chain(["}".into()])) })
}

/// Answers `/detokenize`. The text is given twice, under llama.cpp's name and under vLLM's.
pub(super) fn detokenize(shared: &Arc<Shared>, json: Value) -> Result<Listing> {
    let ids = Fields(&json).get("tokens", "a list of token ids", token_ids)?;
    let ids: Arc<[u32]> = ids.ok_or_else(|| invalid("tokens", "is required"))?.into();
    refuse_unknown_ids(shared, "tokens", &ids)?;
    let parts = once(r#"{"content":""#.into()).chain(escaped_text(shared, &ids));
    let parts = parts.chain([r#"","prompt":""#.into()]).chain(escaped_text(shared, &ids));
    Ok(Listing { bytes: size_of_val(&*ids), parts: Box::new(parts.chain([r#""}"#.into()])) })
}

/// Answers `/tokenizer_info`, from which lm-evaluation-harness learns how a text starts and ends.
pub(super) fn info(shared: &Shared) -> Value {
    let tokenizer = shared.tokenizer();
    let [bos, eos] =
        [tokenizer.bos_id(), tokenizer.eos_id()].map(|id| Some(tokenizer.decode(&[id?])));
    json!({"bos_token": bos, "eos_token": eos, "model_max_length": shared.limits.context})
}

/// The tokens of a request's text. As in both other servers, it can name control tokens by default.
fn encode(shared: &Shared, fields: Fields) -> Result<Vec<u32>> {
    let param = if fields.0["content"].is_null() { "prompt" } else { "content" };
    let text = fields.get(param, "a string", Value::as_str)?;
    let text =
        text.ok_or_else(|| invalid(param, "is required, or else `content` or `messages`"))?;
    let is_text = fields.boolean("parse_special")? == Some(false);
    let mode = if is_text { Mode::Text } else { Mode::Markup };
    let limit = shared.limits.body_bytes() / size_of::<u32>();
    // A list of tokens doubles as it grows, and is then copied once.
    shared.request_memory.cover_body(6 * text.len().min(limit), 0);
    let ids = encode_up_to(shared, param, text, mode, limit)?;
    ids.ok_or_else(|| invalid(param, format!("has more tokens than the limit of {limit}")))
}

/// The prompt that a chat with the same fields would have.
fn render(shared: &Shared, mut conversation: Value) -> Result<Vec<u32>> {
    let mut field_names = FieldNames::default();
    CallFormat::read(&mut conversation, &mut field_names)?;
    let thinking = thinking::read(Fields(&conversation))?;
    let request = Request::new(Input::Chat(Chat { conversation, thinking }), Sampling::new());
    let (mut prepared, _) =
        prepare(shared, Request { max_tokens: Some(0), field_names, ..request })?;
    Ok(prepared.prompts.swap_remove(0).tokens)
}

/// A token with its text, or with its bytes if those are not valid UTF-8.
fn piece(tokenizer: &Tokenizer, id: u32) -> Value {
    let bytes = tokenizer.token_bytes(id).unwrap_or_default();
    json!({"id": id, "piece": str::from_utf8(bytes).map_or_else(|_| json!(bytes), Value::from)})
}

/// A JSON list with one item for each token.
fn list(shared: &Arc<Shared>, ids: &Arc<[u32]>, item: fn(&Tokenizer, u32) -> Value) -> JsonParts {
    let mut comma = "";
    let items = write_parts(shared, ids, move |tokenizer, ids, _| {
        let write = |&id| format!("{}{}", std::mem::replace(&mut comma, ","), item(tokenizer, id));
        ids.iter().map(write).collect()
    });
    Box::new(once("[".into()).chain(items).chain(["]".into()]))
}

/// The text of the tokens, as it stands between the quotes of a JSON string.
fn escaped_text(shared: &Arc<Shared>, ids: &Arc<[u32]>) -> JsonParts {
    let mut decoder = Utf8Decoder::new();
    write_parts(shared, ids, move |tokenizer, ids, is_last| {
        let mut text = decoder.push(&tokenizer.decode_bytes(ids)).to_owned();
        if is_last {
            text += decoder.finish();
        }
        let quoted = Value::from(text).to_string();
        quoted[1..quoted.len() - 1].into()
    })
}

/// Has `write` turn each run of the tokens into a part. It is told whether the run is the last.
fn write_parts(
    shared: &Arc<Shared>,
    ids: &Arc<[u32]>,
    mut write: impl FnMut(&Tokenizer, &[u32], bool) -> String + Send + 'static,
) -> JsonParts {
    let (shared, ids) = (shared.clone(), ids.clone());
    Box::new((0..ids.len()).step_by(PART_TOKENS).map(move |start| {
        let end = ids.len().min(start + PART_TOKENS);
        write(shared.tokenizer(), &ids[start..end], end == ids.len())
    }))
}
