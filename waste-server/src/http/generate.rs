//! Taking a prepared request through the queue to its response.

use axum::response::Response;

use super::app::{App, Context};
use super::body::count_values;
use super::respond::{self, Permits};
use crate::api::{ApiError, Result, invalid};
use crate::memory::Purpose;
use crate::prepare::{Grammar, GrammarSource, PreparedRequest};
use crate::protocols::Encoder;

/// Queues a request, and starts to send its response.
pub(super) async fn generate(
    cx: &Context,
    mut request: PreparedRequest,
    grammar: Option<GrammarSource>,
    encoder: Encoder,
) -> Result<Response> {
    let permits = admit(&cx.app, &mut request, grammar).await?;
    let events = cx.app.queue.submit(request)?;
    match encoder {
        Encoder::Whole(encoder) => respond::whole(cx, events, encoder, permits).await,
        Encoder::Stream(encoder) => Ok(respond::stream(cx, events, encoder, permits)),
    }
}

/// Finds room for a request and compiles its grammar, so that it can be queued.
pub(super) async fn admit(
    app: &App,
    request: &mut PreparedRequest,
    grammar: Option<GrammarSource>,
) -> Result<Permits> {
    let limits = app.shared.limits;
    if request.response_bytes() > limits.bytes(Purpose::Responses) {
        return Err(response_too_large(request));
    }
    let slots_for = |bytes: usize| bytes.div_ceil(limits.slot_bytes()).min(limits.queue_slots);
    let (bytes, reserved) = (request.bytes(), app.shared.request_memory.reserved);
    let slots = slots_for(bytes);
    let permits = Permits {
        _queue_slots: app.take_slots(slots, bytes.next_multiple_of(reserved.slot_bytes())).await?,
        _response_memory: app.take_response_memory(request.response_bytes()).await?,
    };
    if let Some(source) = grammar {
        // The grammar's text takes room in the queue until it has been compiled.
        let more_slots = slots_for(bytes + source.bytes()) - slots;
        let permit = app.take_slots(more_slots, source.bytes()).await?;
        let (shared, replies) = (app.shared.clone(), request.replies());
        let compiled = app.workers.grammars.run(move || {
            let _permit = permit;
            tracing::debug!("compiling a grammar of {} bytes", source.bytes());
            let values = source.texts().iter().map(|text| count_values(text.as_bytes())).sum();
            shared.request_memory.cover(Purpose::Compiling, limits.compiling_bytes(values));
            Grammar::compile(&shared, &source, replies)
        });
        request.grammar = compiled.await?;
    }
    Ok(permits)
}

/// Blames the limit of the replies, unless the prompts that the response repeats are the larger part.
pub(crate) fn response_too_large(request: &PreparedRequest) -> ApiError {
    let generated: usize = request.prompts.iter().map(|prompt| prompt.max_tokens).sum();
    if request.echo && request.prompt_tokens() > generated {
        invalid(
            "prompt",
            "the RAM budget has no room to echo this much; send fewer prompts at once",
        )
    } else {
        invalid(
            "max_tokens",
            "with this many replies and scores, the RAM budget needs a lower limit",
        )
    }
}
