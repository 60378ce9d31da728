//! Renders a request through the model's own `chat.json`, or through a Jinja template that does not
//! write reasoning and tool calls itself.

use crate::Result;
use crate::chat::request::{Conversation, Request, Speaker, Turn};
use crate::chat::{Chat, Message, Prompt, Role};

/// Renders `conversation`. The dialect's `to_message` converts each turn, with its tool calls.
pub(super) fn render(
    chat: Chat,
    request: &Request,
    conversation: &Conversation,
    to_message: impl Fn(&Turn) -> Message,
) -> Result<Prompt> {
    let options = request.chat_options(conversation, chat)?;
    chat.render_repaired(conversation.turns.iter().map(to_message).collect(), &options)
}

/// Converts a turn's role and text, and leaves its tool calls out.
pub(super) fn message(turn: &Turn) -> Message {
    let role = match turn.speaker {
        Speaker::System => Role::System,
        Speaker::User => Role::User,
        Speaker::Assistant => Role::Assistant,
        Speaker::Tool => Role::Custom("tool".into()),
    };
    Message::new(role, turn.text())
}
