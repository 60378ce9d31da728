//! Turning a request into what the scheduler runs: token ids, decoded images and a grammar.
//!
//! Everything that can be wrong with a request is found here, so that nothing in the queue fails for
//! what it says.

mod attachments;
mod chat;
mod completion;
mod defaults;
mod gbnf;
mod grammar;
mod history;
mod images;
mod infill;
mod overflow;
mod prepared;
mod rules;
mod thinking;
mod token_log;
mod tokens;

pub(crate) use self::grammar::{Grammar, GrammarSource};
pub(crate) use self::overflow::{remedy, too_long};
pub(crate) use self::prepared::{PreparedPrompt, PreparedRequest};
pub(crate) use self::token_log::TokenLog;
pub(crate) use self::tokens::{encode_up_to, refuse_unknown_ids};
use crate::api::{ApiError, Input, Overflow, Request, Result, invalid};
use crate::shared::Shared;

/// The most replies to one request, and the most log probabilities that they have for each position.
pub(crate) const MAX_CHOICES: usize = 128;
/// The most bytes in all stop texts of a request.
const MAX_STOP_BYTES: usize = 64 << 10;

/// Checks and tokenizes a request.
///
/// If its replies must follow a grammar, the source of that is returned too. Compiling it can be
/// slow, so the caller does that on another thread and puts the result into the request.
pub(crate) fn prepare(
    shared: &Shared,
    mut request: Request,
) -> Result<(PreparedRequest, Option<GrammarSource>)> {
    let field_names = std::mem::take(&mut request.field_names);
    let (prepared, mut grammar) =
        check_and_tokenize(shared, request).map_err(|error| field_names.restate(error))?;
    if let Some(GrammarSource::Rules(rules)) = &mut grammar {
        rules.name_fields_as(&field_names);
    }
    Ok((prepared, grammar))
}

/// The number of tokens in the prompt of a request. The prompt may be somewhat longer than the context,
/// since clients count in order to learn whether it fits.
pub(crate) fn count_tokens(shared: &Shared, request: Request) -> Result<usize> {
    match prepare(shared, request) {
        Ok((prepared, _)) => Ok(prepared.prompt_tokens()),
        Err(ApiError { overflow: Some(Overflow { tokens, is_exact: true, .. }), .. }) => Ok(tokens),
        Err(error) => Err(error),
    }
}

fn check_and_tokenize(
    shared: &Shared,
    request: Request,
) -> Result<(PreparedRequest, Option<GrammarSource>)> {
    let Request {
        input,
        sampling,
        max_tokens,
        mut stops,
        choices,
        logprobs,
        encoder_bytes,
        gbnf,
        field_names: _,
    } = request;
    if choices.saturating_mul(logprobs.unwrap_or(0).saturating_add(1)) > MAX_CHOICES {
        let reason = format!("times the scores for each token is over the limit of {MAX_CHOICES}");
        return Err(invalid("n", reason));
    }
    if stops.iter().map(String::len).sum::<usize>() > MAX_STOP_BYTES {
        return Err(invalid("stop", format!("is over the limit of {} KiB", MAX_STOP_BYTES >> 10)));
    }
    if gbnf.is_some() {
        gbnf::refuse_conflicts(&input)?;
    }
    stops.retain(|stop| !stop.is_empty());
    stops.shrink_to_fit();
    let mut prepared = PreparedRequest {
        prompts: Vec::new(),
        choices,
        sampling,
        max_tokens: max_tokens.unwrap_or(shared.settings.max_tokens),
        stops,
        stop_ids: Vec::new(),
        logprobs,
        grammar: None,
        chat: None,
        origin: None,
        lasting: None,
        echo: false,
        token_log: None,
        encoder_bytes,
    };
    let grammar = match input {
        Input::Chat(mut chat) => {
            let added = defaults::apply(&shared.settings, &mut chat);
            chat::prepare(shared, chat, &mut prepared).map_err(|error| added.restate(error))?
        }
        Input::Completion(completion) => {
            completion::prepare(shared, completion, &mut prepared)?;
            None
        }
    };
    let grammar = gbnf.map(|gbnf| gbnf::source(shared, &prepared, gbnf)).transpose()?.or(grammar);
    Ok((prepared, grammar))
}
