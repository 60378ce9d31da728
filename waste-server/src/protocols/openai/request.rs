//! Reading OpenAI's requests.

use std::sync::Arc;

use serde_json::{Value, json};
use waste_model::Sampling;

use super::calls::CallFormat;
use super::response::{Endpoint, Envelope};
use super::stream::ChunkEncoder;
use crate::api::{
    Chat, Completion, FieldNames, Input, Prompt, Request, Result, invalid, unsupported,
};
use crate::memory::MAX_ALTERNATIVES;
use crate::prepare::MAX_CHOICES;
use crate::protocols::fields::Fields;
use crate::protocols::protocol::{Encoder, Generation};
use crate::protocols::{sampling, thinking};
use crate::shared::Shared;

/// Reads a request for `/v1/chat/completions`.
pub(super) fn chat(shared: &Arc<Shared>, mut json: Value) -> Result<Generation> {
    let mut field_names = FieldNames::default();
    let calls = CallFormat::read(&mut json, &mut field_names)?;
    let fields = Fields(&json);
    refuse_unsupported(fields)?;
    fields.refuse_unsupported(&[
        ("echo", json!(false)),
        ("images", json!([])),
        ("suffix", json!("")),
        ("parse_special", json!(false)),
    ])?;
    for name in ["add_generation_prompt", "chat_template_kwargs.add_generation_prompt"] {
        if fields.boolean(name)? == Some(false) && json["continue_final_message"] != true {
            return Err(invalid(name, "must be true, unless `continue_final_message` is"));
        }
    }
    let logprobs = chat_logprobs(fields)?;
    let options = Options::read(shared, fields, Endpoint::Chat, calls)?;
    let thinking = thinking::read(fields)?;
    // The library's format for conversations has OpenAI's keys, and it ignores all others.
    let mut generation =
        options.generation(Input::Chat(Chat { conversation: json, thinking }), logprobs);
    generation.request.field_names = field_names;
    Ok(generation)
}

/// Reads a request for `/v1/completions`.
pub(super) fn completion(shared: &Arc<Shared>, mut json: Value) -> Result<Generation> {
    let fields = Fields(&json);
    refuse_unsupported(fields)?;
    fields.refuse_unsupported(&[
        ("tools", json!([])),
        ("functions", json!([])),
        ("response_format", json!({"type": "text"})),
        ("top_logprobs", Value::Null),
        ("chat_template_kwargs", json!({})),
        ("add_generation_prompt", json!(true)),
        ("continue_final_message", json!(false)),
    ])?;
    let logprobs = match fields.0["logprobs"] {
        Value::Bool(is_wanted) => is_wanted.then_some(0),
        _ => fields.count("logprobs", 0..=MAX_ALTERNATIVES)?,
    };
    let echo = fields.boolean("echo")? == Some(true);
    let parse_special = fields.boolean("parse_special")?;
    let suffix = fields.get("suffix", "a string", Value::as_str)?.map(str::to_owned);
    let options = Options::read(shared, fields, Endpoint::Completion, CallFormat::default())?;
    fields.get("images", "a list", Value::as_array)?;
    // The images and the prompts are moved, since the budget has no room for another copy of them.
    let images = json["images"].as_array_mut().map(std::mem::take).unwrap_or_default();
    let prompts = prompts(json["prompt"].take())?;
    let completion = Completion { prompts, images, echo, suffix, parse_special };
    Ok(options.generation(Input::Completion(completion), logprobs))
}

/// The fields that both routes have.
struct Options {
    max_tokens: Option<usize>,
    choices: usize,
    sampling: Sampling,
    stops: Vec<String>,
    gbnf: Option<String>,
    encoder: Encoder,
}

impl Options {
    fn read(
        shared: &Arc<Shared>,
        fields: Fields,
        endpoint: Endpoint,
        calls: CallFormat,
    ) -> Result<Self> {
        let limits = ["max_completion_tokens", "max_tokens", "n_predict"];
        // A completion without a reply is how clients ask for the scores of a prompt alone.
        let first = limits.iter().map(|name| &fields.0[name]).find(|limit| !limit.is_null());
        let max_tokens = match first.and_then(Value::as_f64) {
            Some(0.0) if endpoint == Endpoint::Completion => Some(0),
            _ => sampling::max_tokens(fields, &limits)?,
        };
        let choices = fields.count("n", 1..=MAX_CHOICES)?.unwrap_or(1);
        if fields.count("best_of", 1..=usize::MAX)? > Some(choices) {
            return Err(unsupported(
                "best_of",
                "cannot be above `n`, since replies are not ranked",
            ));
        }
        let sampling = sampling::read(fields, shared)?;
        let stops = fields.strings("stop")?;
        if !stops.is_empty() {
            fields.refuse_unsupported(&[("include_stop_str_in_output", json!(false))])?;
        }
        let gbnf = sampling::gbnf(fields)?;
        let is_streamed = fields.boolean("stream")?.unwrap_or(false);
        let include_usage = fields.boolean("stream_options.include_usage")?.unwrap_or(false);

        let envelope = Envelope::new(shared.clone(), endpoint, calls, is_streamed);
        let encoder = match is_streamed {
            true => Encoder::Stream(Box::new(ChunkEncoder::new(envelope, include_usage))),
            false => Encoder::Whole(Box::new(move |state, replies| envelope.whole(state, replies))),
        };
        Ok(Self { max_tokens, choices, sampling, stops, gbnf, encoder })
    }

    fn generation(self, input: Input, logprobs: Option<usize>) -> Generation {
        let Self { max_tokens, choices, sampling, stops, gbnf, encoder } = self;
        let request =
            Request { max_tokens, stops, choices, logprobs, gbnf, ..Request::new(input, sampling) };
        Generation { request, encoder }
    }
}

/// Refuses the fields that OpenAI or other servers know, and that neither route implements.
fn refuse_unsupported(fields: Fields) -> Result<()> {
    fields.refuse_unsupported(&[
        ("audio", Value::Null),
        ("modalities", json!(["text"])),
        ("web_search_options", Value::Null),
        ("verbosity", json!("medium")),
        ("moderation", Value::Null),
        ("prompt_embeds", Value::Null),
        ("truncate_prompt_tokens", json!(-1)),
        ("chat_template", json!("")),
        ("stop_token_ids", json!([])),
        ("json_schema", Value::Null),
        ("structured_outputs", Value::Null),
        ("guided_json", Value::Null),
        ("guided_regex", Value::Null),
        ("guided_choice", Value::Null),
        ("guided_grammar", Value::Null),
    ])
}

fn chat_logprobs(fields: Fields) -> Result<Option<usize>> {
    match (fields.boolean("logprobs")?, fields.count("top_logprobs", 0..=MAX_ALTERNATIVES)?) {
        (Some(true), alternatives) => Ok(alternatives.or(Some(0))),
        (_, Some(1..)) => Err(invalid("top_logprobs", "needs `logprobs` to be true")),
        _ => Ok(None),
    }
}

/// Reads one prompt or a list of them. Each is a string or a list of token ids.
fn prompts(given: Value) -> Result<Vec<Prompt>> {
    let read = |one: Value| match one {
        Value::String(text) => Some(Prompt::Text(text)),
        other => token_ids(&other).map(Prompt::Tokens),
    };
    let all = match given {
        Value::Array(all) if all.first().is_some_and(|first| !first.is_number()) => all,
        one => vec![one],
    };
    let wrong = || invalid("prompt", "must be a string, a list of token ids, or a list of those");
    all.into_iter().map(read).collect::<Option<_>>().ok_or_else(wrong)
}

pub(super) fn token_ids(list: &Value) -> Option<Vec<u32>> {
    list.as_array()?.iter().map(|id| id.as_u64()?.try_into().ok()).collect()
}
