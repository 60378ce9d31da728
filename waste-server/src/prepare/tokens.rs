//! Holding the tokens of a prompt to the model's context and vocabulary.

use std::ops::ControlFlow;

use waste_model::tokenizer::{self, Mode};
use waste_model::vision::Picture;

use super::overflow::too_long;
use super::prepared::{PreparedPrompt, PreparedRequest};
use crate::api::{ApiError, ErrorKind, Result, invalid};
use crate::memory::Purpose;
use crate::shared::Shared;

/// Gives a request a prompt, in which each image's placeholder is expanded to all of its positions.
/// The limit of its replies is lowered to the room that is left. Errors name the field `param`.
pub(super) fn set_prompt(
    shared: &Shared,
    request: &mut PreparedRequest,
    param: &str,
    prompt: &[u32],
    pictures: Vec<Picture>,
) -> Result<()> {
    let positions: Vec<_> = pictures.iter().map(Picture::positions).collect();
    let expanded = shared.model.expand_images(prompt, &positions);
    let (prompt, starts) = expanded.map_err(|error| invalid(param, error))?;
    let context = shared.limits.context;
    if prompt.is_empty() {
        return Err(invalid(param, "is empty"));
    } else if prompt.len() + request.max_tokens.min(1) > context {
        return Err(too_long(shared, param, prompt.len(), true));
    }
    refuse_unknown_ids(shared, param, &prompt)?;
    if request.prompt_logprobs().is_some() {
        let scores = shared.limits.with_context(prompt.len()).bytes(Purpose::Scores);
        shared.request_memory.cover(Purpose::Scores, scores);
    }
    let token_len = |&id: &u32| shared.tokenizer().token_bytes(id).map_or(0, <[u8]>::len);
    request.prompts.push(PreparedPrompt {
        outline: Default::default(),
        images: starts.into_iter().zip(pictures).collect(),
        max_tokens: request.max_tokens.min(context - prompt.len()),
        echo_bytes: if request.echo { prompt.iter().map(token_len).sum() } else { 0 },
        tokens: prompt,
    });
    Ok(())
}

/// Refuses the field `param` if any of its `ids` is outside the vocabulary.
pub(crate) fn refuse_unknown_ids(shared: &Shared, param: &str, ids: &[u32]) -> Result<()> {
    let vocab = shared.vocab();
    match ids.iter().find(|&&id| id as usize >= vocab) {
        Some(id) => Err(invalid(param, format!("token {id} is outside the vocabulary of {vocab}"))),
        None => Ok(()),
    }
}

/// The tokens of `text`, or `None` if it has more than `limit`. Errors name the field `param`.
pub(crate) fn encode_up_to(
    shared: &Shared,
    param: &str,
    text: &str,
    mode: Mode,
    limit: usize,
) -> Result<Option<Vec<u32>>> {
    let (mut ids, mut fits) = (Vec::new(), true);
    let keep = |id| {
        fits = ids.len() < limit;
        ids.extend(fits.then_some(id));
        if fits { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    };
    let encoded = shared.tokenizer().encode_each(text, mode, keep);
    encoded.map_err(|error| tokenizer_error(param, error))?;
    Ok(fits.then_some(ids))
}

/// Converts an error of the tokenizer. It is blamed on `param`, unless it names a field itself.
pub(super) fn tokenizer_error(param: &str, error: tokenizer::Error) -> ApiError {
    use tokenizer::Error::{NoChatFormat, Request, Unsupported};
    match error {
        Request { field, reason, is_unsupported: true, .. } => {
            invalid(field, reason).with_kind(ErrorKind::UnsupportedChatFormat)
        }
        Request { field, reason, .. } => invalid(field, reason),
        NoChatFormat | Unsupported { .. } => {
            invalid(param, format_args!("{error}; /v1/completions needs none"))
                .with_kind(ErrorKind::UnsupportedChatFormat)
        }
        other => invalid(param, other),
    }
}
