//! Deciding whether and how hard the model thinks, from a request and the server's settings.

use waste_model::tokenizer::Effort;

use crate::api::{ErrorKind, Result, Thinking, invalid};
use crate::shared::Shared;

/// Returns the thinking switch and the effort, each unless it is left to the chat format.
pub(super) fn resolve_thinking(
    shared: &Shared,
    thinking: &Thinking,
) -> Result<(Option<bool>, Option<Effort>)> {
    let (settings, can_think) = (&shared.settings, shared.tokenizer().can_think());
    // An effort gets the nearest that the model can do, whereas a template may refuse a switch.
    let off = (None, Some(Effort::None));
    let on = |effort: Option<Effort>| match effort.or(settings.effort) {
        _ if !can_think => (None, None),
        Some(effort) => (None, Some(effort)),
        None => (Some(true), None),
    };
    Ok(match *thinking {
        Thinking::Default => {
            settings.thinking.map_or((None, None), |is_on| if is_on { on(None) } else { off })
        }
        Thinking::Off | Thinking::Effort { effort: Effort::None, .. } => off,
        Thinking::On { param } | Thinking::Effort { param, .. } if !can_think => {
            let error = invalid(param, "this model has no think channel");
            return Err(error.with_kind(ErrorKind::UnsupportedChatFormat));
        }
        Thinking::On { .. } => on(None),
        Thinking::IfAble(effort) => on(effort),
        Thinking::Effort { effort, .. } => on(Some(effort)),
    })
}
