//! Deciding whether and how hard the model thinks, from a request and the server's settings.

use waste_model::tokenizer::Effort;

use crate::api::{ErrorKind, Result, Thinking, invalid};
use crate::shared::Shared;

/// Returns the thinking switch and the effort, each unless it is left to the chat format.
pub(super) fn resolve_thinking(
    shared: &Shared,
    thinking: &Thinking,
) -> Result<(Option<bool>, Option<Effort>)> {
    let can_think = shared.tokenizer().can_think();
    Ok(match *thinking {
        Thinking::Default => (None, (!shared.settings.thinking).then_some(Effort::None)),
        // An effort gets the nearest that the model can do, whereas a template may refuse a switch.
        Thinking::Off | Thinking::Effort { effort: Effort::None, .. } => (None, Some(Effort::None)),
        Thinking::On { param } | Thinking::Effort { param, .. } if !can_think => {
            let error = invalid(param, "this model has no think channel");
            return Err(error.with_kind(ErrorKind::UnsupportedChatFormat));
        }
        Thinking::IfAble(_) if !can_think => (None, None),
        Thinking::On { .. } | Thinking::IfAble(None) => (Some(true), None),
        Thinking::Effort { effort, .. } | Thinking::IfAble(Some(effort)) => (None, Some(effort)),
    })
}
