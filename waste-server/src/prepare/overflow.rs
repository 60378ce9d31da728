//! Refusing a prompt that does not fit the context, and saying what would hold it.

use std::ops::ControlFlow;

use waste_model::ContextAdvice;
use waste_model::tokenizer::Mode;

use super::tokens::tokenizer_error;
use crate::api::{ApiError, ErrorKind, Overflow, Remedy, Result, invalid};
use crate::memory::Budget;
use crate::shared::Shared;

/// Refuses texts that have far more tokens than the context, without keeping those tokens.
///
/// Rendering and encoding copy a text several times. The budget allows that only for one that nearly
/// fits.
pub(super) fn refuse_if_far_too_long(
    shared: &Shared,
    param: &str,
    texts: &[&str],
    mode: Mode,
) -> Result<()> {
    let limit = shared.request_memory.far_too_many_tokens();
    if texts.iter().map(|text| text.len()).sum::<usize>() <= limit {
        return Ok(());
    }
    // If a larger budget would help, the count goes on, in order to name one.
    let trained = shared.model.manifest().model().max_context.filter(|_| shared.model.plan().grows);
    let (most, mut tokens) = (limit.max(trained.unwrap_or(0)), 0);
    for text in texts {
        let count = |_| {
            tokens += 1;
            if tokens > most { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        let counted = shared.tokenizer().encode_each(text, mode, count);
        counted.map_err(|error| tokenizer_error(param, error))?;
        if tokens > most {
            break;
        }
    }
    if tokens > limit { Err(too_long(shared, param, tokens - 1, false)) } else { Ok(()) }
}

/// The error for a prompt of this many `tokens`, which do not fit the context. Unless the count
/// `is_exact`, the prompt has more.
pub(crate) fn too_long(shared: &Shared, param: &str, tokens: usize, is_exact: bool) -> ApiError {
    let (context, remedy) = (shared.limits.context, remedy(shared, tokens, is_exact));
    let over = if is_exact { "" } else { "over " };
    // Clients such as LiteLLM recognise an overflow by the first sentence, which is OpenAI's.
    let reason = format!(
        "This model's maximum context length is {context} tokens. However, the prompt has \
         {over}{tokens} tokens, which leaves no room for a reply. {remedy}"
    );
    let error = invalid(param, reason).with_kind(ErrorKind::ContextLengthExceeded);
    ApiError { overflow: Some(Overflow { tokens, is_exact, context, remedy }), ..error }
}

/// What would let a server take a prompt of this many `tokens`, or of more unless that `is_exact`.
pub(crate) fn remedy(shared: &Shared, tokens: usize, is_exact: bool) -> Remedy {
    let Shared { model, options, settings, .. } = shared;
    // Planning succeeded when the server opened, and no other budget makes it fail.
    let advice = Budget::advice(model, options, settings, tokens + 1);
    Remedy { advice: advice.unwrap_or(ContextAdvice::SetContext), is_exact }
}
