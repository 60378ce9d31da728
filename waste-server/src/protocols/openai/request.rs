//! Reading OpenAI's requests.

use std::sync::Arc;

use serde_json::{Value, json};
use waste_model::Sampling;

use super::response::{Endpoint, Envelope};
use super::stream::ChunkEncoder;
use crate::api::{Chat, Completion, Input, Prompt, Request, Result, invalid};
use crate::prepare::MAX_CHOICES;
use crate::protocols::fields::Fields;
use crate::protocols::protocol::{Encoder, Generation};
use crate::protocols::{sampling, thinking};
use crate::shared::Shared;

/// The most alternatives whose log probabilities are given with a token.
const MAX_TOP_LOGPROBS: usize = 20;

/// Reads a request for `/v1/chat/completions`.
pub(super) fn chat(shared: &Arc<Shared>, json: Value) -> Result<Generation> {
    let fields = Fields(&json);
    refuse_unsupported(fields)?;
    fields.refuse_unsupported(&[("echo", json!(false)), ("images", json!([]))])?;
    for name in ["add_generation_prompt", "chat_template_kwargs.add_generation_prompt"] {
        if fields.boolean(name)? == Some(false) && json["continue_final_message"] != true {
            return Err(invalid(name, "must be true, unless `continue_final_message` is"));
        }
    }
    let logprobs = chat_logprobs(fields)?;
    let options = Options::read(shared, fields, Endpoint::Chat)?;
    let thinking = thinking::read(fields)?;
    // The library's format for conversations has OpenAI's keys, and it ignores all others.
    Ok(options.generation(Input::Chat(Chat { conversation: json, thinking }), logprobs))
}

/// Reads a request for `/v1/completions`.
pub(super) fn completion(shared: &Arc<Shared>, mut json: Value) -> Result<Generation> {
    let fields = Fields(&json);
    refuse_unsupported(fields)?;
    fields.refuse_unsupported(&[
        ("tools", json!([])),
        ("response_format", json!({"type": "text"})),
        ("top_logprobs", Value::Null),
        ("chat_template_kwargs", json!({})),
        ("add_generation_prompt", json!(true)),
        ("continue_final_message", json!(false)),
    ])?;
    let logprobs = fields.count("logprobs", 0..=MAX_TOP_LOGPROBS)?;
    let echo = fields.boolean("echo")? == Some(true);
    if echo && logprobs.is_some() {
        return Err(invalid("echo", "cannot go with logprobs, since prompts are not scored"));
    }
    let options = Options::read(shared, fields, Endpoint::Completion)?;
    fields.get("images", "a list", Value::as_array)?;
    // The images and the prompt are moved, since the budget has no room for another copy of them.
    let images = json["images"].as_array_mut().map(std::mem::take).unwrap_or_default();
    let prompt = prompt(json["prompt"].take())?;
    Ok(options.generation(
        Input::Completion(Completion { images, echo, ..Completion::new(prompt) }),
        logprobs,
    ))
}

/// The fields that both routes have.
struct Options {
    max_tokens: Option<usize>,
    choices: usize,
    sampling: Sampling,
    stops: Vec<String>,
    encoder: Encoder,
}

impl Options {
    fn read(shared: &Arc<Shared>, fields: Fields, endpoint: Endpoint) -> Result<Self> {
        let limits = ["max_completion_tokens", "max_tokens", "n_predict"];
        let max_tokens = sampling::max_tokens(fields, &limits)?;
        let choices = fields.count("n", 1..=MAX_CHOICES)?.unwrap_or(1);
        fields.count("best_of", choices..=choices)?;
        let sampling = sampling::read(fields, shared)?;
        let stops = fields.strings("stop")?;
        let is_streamed = fields.boolean("stream")?.unwrap_or(false);
        let include_usage = fields.boolean("stream_options.include_usage")?.unwrap_or(false);

        let envelope = Envelope::new(shared.clone(), endpoint, is_streamed);
        let encoder = match is_streamed {
            true => Encoder::Stream(Box::new(ChunkEncoder::new(envelope, choices, include_usage))),
            false => Encoder::Whole(Box::new(move |state, replies| envelope.whole(state, replies))),
        };
        Ok(Self { max_tokens, choices, sampling, stops, encoder })
    }

    fn generation(self, input: Input, logprobs: Option<usize>) -> Generation {
        let Self { max_tokens, choices, sampling, stops, encoder } = self;
        let request =
            Request { max_tokens, stops, choices, logprobs, ..Request::new(input, sampling) };
        Generation { request, encoder }
    }
}

/// Refuses the fields that other servers know, and that neither route implements.
fn refuse_unsupported(fields: Fields) -> Result<()> {
    fields.refuse_unsupported(&[
        ("functions", json!([])),
        ("function_call", json!("none")),
        ("audio", Value::Null),
        ("modalities", json!(["text"])),
        ("web_search_options", Value::Null),
        ("verbosity", json!("medium")),
        ("suffix", json!("")),
        ("stop_token_ids", json!([])),
        ("grammar", json!("")),
        ("json_schema", Value::Null),
        ("structured_outputs", Value::Null),
        ("guided_json", Value::Null),
        ("guided_regex", Value::Null),
        ("guided_choice", Value::Null),
        ("guided_grammar", Value::Null),
    ])
}

fn chat_logprobs(fields: Fields) -> Result<Option<usize>> {
    match (fields.boolean("logprobs")?, fields.count("top_logprobs", 0..=MAX_TOP_LOGPROBS)?) {
        (Some(true), alternatives) => Ok(alternatives.or(Some(0))),
        (_, Some(1..)) => Err(invalid("top_logprobs", "needs `logprobs` to be true")),
        _ => Ok(None),
    }
}

/// A string or a list of token ids. Either may be wrapped in a list that holds nothing else.
fn prompt(mut given: Value) -> Result<Prompt> {
    let one = match given.as_array_mut().map(Vec::as_mut_slice) {
        Some([one @ (Value::String(_) | Value::Array(_))]) => one.take(),
        _ => given,
    };
    if let Value::String(text) = one {
        return Ok(Prompt::Text(text));
    }
    let ids = |list: &Vec<Value>| list.iter().map(|id| id.as_u64()?.try_into().ok()).collect();
    let wrong = || invalid("prompt", "must be one string or one list of token ids");
    one.as_array().and_then(ids).map(Prompt::Tokens).ok_or_else(wrong)
}
