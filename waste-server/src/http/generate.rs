//! Taking a prepared request through the queue to its response.

use std::sync::Arc;

use axum::response::Response;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::app::Context;
use super::respond::{self, Permits};
use crate::api::{ApiError, ErrorKind, Result, invalid};
use crate::prepare::{Grammar, GrammarSource, PreparedRequest};
use crate::protocols::Encoder;

/// Finds room for a request, compiles its grammar, queues it, and starts to send its response.
pub(super) async fn generate(
    cx: &Context,
    mut request: PreparedRequest,
    grammar: Option<GrammarSource>,
    encoder: Encoder,
) -> Result<Response> {
    let (app, limits) = (&cx.app, cx.app.shared.limits);
    if request.response_bytes() > limits.response_bytes {
        return Err(response_too_large(&request));
    }
    let slots_for = |bytes: usize| bytes.div_ceil(limits.slot_bytes).min(limits.queue_slots);
    let slots = slots_for(request.bytes());
    let permits = Permits {
        _queue_slots: acquire(&app.queue_slots, slots)?,
        _response_memory: acquire(&app.response_memory, request.response_bytes() >> 10)?,
    };
    if let Some(source) = grammar {
        // The grammar's text takes room in the queue until it has been compiled.
        let more_slots = slots_for(request.bytes() + source.bytes()) - slots;
        let permit = acquire(&app.queue_slots, more_slots)?;
        let (shared, replies) = (app.shared.clone(), request.replies());
        let compiled = app.workers.grammars.run(move || {
            let _permit = permit;
            tracing::debug!("compiling a grammar of {} bytes", source.bytes());
            Grammar::compile(&shared, &source, replies)
        });
        request.grammar = compiled.await?;
    }
    let events = app.queue.submit(request)?;
    match encoder {
        Encoder::Whole(encoder) => respond::whole(cx, events, encoder, permits).await,
        Encoder::Stream(encoder) => Ok(respond::stream(cx, events, encoder, permits)),
    }
}

/// Blames the limit of the replies, unless the prompts that the response repeats are the larger part.
fn response_too_large(request: &PreparedRequest) -> ApiError {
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

/// Takes `count` permits, or refuses the request if they are not free now.
pub(super) fn acquire(permits: &Arc<Semaphore>, count: usize) -> Result<OwnedSemaphorePermit> {
    let full = |_| ApiError::new(ErrorKind::QueueFull, "the queue is full");
    permits.clone().try_acquire_many_owned(count as u32).map_err(full)
}
