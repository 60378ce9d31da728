//! Checking a request, so that nothing in the queue can fail for what it says.

mod chat;
mod completion;
mod fields;
mod grammar;
mod images;
mod prepared;

use std::ops::ControlFlow;

use serde_json::Value;
use waste_model::Sampling;
use waste_model::tokenizer::Mode;
use waste_model::vision::Picture;

pub(crate) use self::chat::chat;
pub(crate) use self::completion::completion;
use self::fields::Fields;
pub(crate) use self::grammar::{Grammar, GrammarPool, GrammarSource};
pub(crate) use self::prepared::PreparedRequest;
use crate::api::{ApiError, Result, invalid};
use crate::shared::Shared;

const MOST_ALTERNATIVES: usize = 20;
/// The most replies to one request, and the most scores that they have for each position.
const MOST_CHOICES: usize = 128;
const STOP_BYTES: usize = 64 << 10;

pub(crate) struct Checked {
    pub order: PreparedRequest,
    pub style: Style,
    /// It has yet to be compiled, and put into the order.
    pub grammar: Option<GrammarSource>,
}

/// How the replies are to be sent.
pub(crate) struct Style {
    pub stream: bool,
    pub include_usage: bool,
    /// The text that goes before each.
    pub echo: String,
}

/// The fields that both routes have. The order has no prompt yet.
fn common(shared: &Shared, fields: Fields, logprobs: Option<usize>) -> Result<Checked> {
    let any = 1..=usize::MAX;
    let limits =
        [fields.count("max_completion_tokens", any.clone())?, fields.count("max_tokens", any)?];
    let choices = fields.count("n", 1..=MOST_CHOICES)?.unwrap_or(1);
    if choices * (1 + logprobs.unwrap_or(0)) > MOST_CHOICES {
        let reason = format!("times the scores for each token is over the limit of {MOST_CHOICES}");
        return Err(invalid("n", reason));
    }
    fields.count("best_of", choices..=choices)?;
    let order = PreparedRequest {
        prompt: Vec::new(),
        images: Vec::new(),
        choices,
        sampling: sampling(fields, shared.vocab())?,
        max_tokens: limits.into_iter().flatten().next().unwrap_or(shared.settings.max_tokens),
        stops: stops(fields)?,
        logprobs,
        grammar: None,
        chat: None,
    };
    let style = Style {
        stream: fields.switch("stream")?.unwrap_or(false),
        include_usage: fields.switch("stream_options.include_usage")?.unwrap_or(false),
        echo: String::new(),
    };
    Ok(Checked { order, style, grammar: None })
}

fn sampling(fields: Fields, vocab: usize) -> Result<Sampling> {
    let penalty = |name| Ok(fields.number(name, -2.0..=2.0)?.unwrap_or(0.0));
    let mut sampling = Sampling::new()
        .temperature(fields.number("temperature", 0.0..=2.0)?.unwrap_or(0.0))
        // The least share still keeps the likeliest token.
        .top_p(fields.number("top_p", 0.0..=1.0)?.unwrap_or(1.0).max(f32::MIN_POSITIVE))
        .top_k(fields.count("top_k", 0..=usize::MAX)?.unwrap_or(0))
        .penalties(penalty("presence_penalty")?, penalty("frequency_penalty")?);
    sampling.seed = fields.get("seed", "a whole number", |seed| {
        // Beyond 64 bits JSON is read as floats, whose low bits are gone.
        let vast = || seed.as_f64().filter(|n| n.fract() == 0.0).map(|n| n as i128);
        seed.as_number()?.as_i128().or_else(vast).map(|seed| seed as u64)
    })?;
    for (key, bias) in
        fields.get("logit_bias", "an object", Value::as_object)?.into_iter().flatten()
    {
        let id = key.parse().ok().filter(|&id: &u32| (id as usize) < vocab);
        let (Some(id), Some(bias @ -100.0..=100.0)) = (id, bias.as_f64()) else {
            let reason = format!("must map token ids below {vocab} to numbers from -100 to 100");
            return Err(invalid("logit_bias", reason));
        };
        sampling = sampling.bias(id, bias as f32);
    }
    Ok(sampling)
}

fn stops(fields: Fields) -> Result<Vec<String>> {
    let stops: Option<Vec<_>> = fields.get("stop", "a string or a list of strings", |stop| {
        let all = stop.as_array().map_or(std::slice::from_ref(stop), Vec::as_slice);
        all.iter().map(Value::as_str).collect()
    })?;
    let stops = stops.iter().flatten().filter(|stop| !stop.is_empty());
    if stops.clone().map(|stop| stop.len()).sum::<usize>() > STOP_BYTES {
        return Err(invalid("stop", format_args!("is over the limit of {} KiB", STOP_BYTES >> 10)));
    }
    Ok(stops.map(|stop| (*stop).to_owned()).collect())
}

fn too_long(shared: &Shared, param: &str, tokens: impl std::fmt::Display) -> ApiError {
    let context = shared.model.plan().ctx;
    // Clients such as LiteLLM know an overflow by OpenAI's first sentence.
    let reason = format!(
        "This model's maximum context length is {context} tokens. However, the prompt has {tokens} \
         tokens, which leaves no room for a reply. Shorten it, or raise the server's --ctx."
    );
    invalid(param, reason).code("context_length_exceeded")
}

/// Encoding copies a text several times, which the budget allows only for one that nearly fits.
fn refuse_if_far_too_long(shared: &Shared, param: &str, texts: &[&str]) -> Result<()> {
    let (limit, mut tokens) = (2 * shared.model.plan().ctx + 1024, 0);
    if texts.iter().map(|text| text.len()).sum::<usize>() <= limit {
        return Ok(());
    }
    for text in texts {
        let count = |_| {
            tokens += 1;
            if tokens > limit { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        let counted = shared.tokenizer().encode_each(text, Mode::Text, count);
        counted.map_err(|error| ApiError::of_text(param, error))?;
        if tokens > limit {
            return Err(too_long(shared, param, format_args!("over {limit}")));
        }
    }
    Ok(())
}

impl PreparedRequest {
    fn set_prompt(
        &mut self,
        shared: &Shared,
        param: &str,
        prompt: &[u32],
        pictures: Vec<Picture>,
    ) -> Result<()> {
        let positions: Vec<_> = pictures.iter().map(Picture::positions).collect();
        let expanded = shared.model.expand_images(prompt, &positions);
        let (prompt, starts) = expanded.map_err(|error| invalid(param, error))?;
        self.images = starts.into_iter().zip(pictures).collect();
        let (room, vocab) = (shared.model.plan().ctx.saturating_sub(prompt.len()), shared.vocab());
        if prompt.is_empty() {
            return Err(invalid(param, "is empty"));
        } else if room == 0 {
            return Err(too_long(shared, param, prompt.len()));
        } else if let Some(id) = prompt.iter().find(|&&id| id as usize >= vocab) {
            return Err(invalid(param, format!("token {id} is outside the vocabulary of {vocab}")));
        }
        (self.prompt, self.max_tokens) = (prompt, self.max_tokens.min(room));
        Ok(())
    }
}
