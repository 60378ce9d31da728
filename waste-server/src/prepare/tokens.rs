//! Holding the tokens of a prompt to the model's context and vocabulary.

use std::ops::ControlFlow;

use waste_model::tokenizer::{self, Mode};
use waste_model::vision::Picture;

use super::prepared::{PreparedPrompt, PreparedRequest};
use crate::api::{ApiError, ErrorKind, Overflow, Result, invalid};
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
    let context = shared.model.plan().ctx;
    if prompt.is_empty() {
        return Err(invalid(param, "is empty"));
    } else if prompt.len() + request.max_tokens.min(1) > context {
        return Err(too_long(shared, param, prompt.len(), true));
    }
    refuse_unknown_ids(shared, param, &prompt)?;
    let token_len = |&id: &u32| shared.tokenizer().token_bytes(id).map_or(0, <[u8]>::len);
    request.prompts.push(PreparedPrompt {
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

/// The number of tokens above which a prompt is refused without being counted to its end.
pub(super) fn far_too_many(shared: &Shared) -> usize {
    2 * shared.model.plan().ctx + 1024
}

/// Refuses texts that have far more tokens than the context, without keeping those tokens.
///
/// Rendering and encoding copy a text several times. The budget allows that only for one that nearly
/// fits.
pub(super) fn refuse_if_far_too_long(shared: &Shared, param: &str, texts: &[&str]) -> Result<()> {
    let (limit, mut tokens) = (far_too_many(shared), 0);
    if texts.iter().map(|text| text.len()).sum::<usize>() <= limit {
        return Ok(());
    }
    for text in texts {
        let count = |_| {
            tokens += 1;
            if tokens > limit { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        let counted = shared.tokenizer().encode_each(text, Mode::Text, count);
        counted.map_err(|error| tokenizer_error(param, error))?;
        if tokens > limit {
            return Err(too_long(shared, param, limit, false));
        }
    }
    Ok(())
}

/// The error for a prompt of this many `tokens`, which do not fit the context. Unless the count
/// `is_exact`, the prompt has more.
pub(super) fn too_long(shared: &Shared, param: &str, tokens: usize, is_exact: bool) -> ApiError {
    let context = shared.model.plan().ctx;
    let over = if is_exact { "" } else { "over " };
    // Clients such as LiteLLM recognise an overflow by the first sentence, which is OpenAI's.
    let reason = format!(
        "This model's maximum context length is {context} tokens. However, the prompt has \
         {over}{tokens} tokens, which leaves no room for a reply. Shorten it, or raise \
         the server's --ctx."
    );
    let error = invalid(param, reason).with_kind(ErrorKind::ContextLengthExceeded);
    ApiError { overflow: Some(Overflow { tokens, is_exact, context }), ..error }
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
