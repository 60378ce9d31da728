//! How a chat format marks its turns, which says where a later prompt may branch off.

use waste_model::Model;
use waste_model::tokenizer::{ChatOptions, Message, Tokenizer};

/// What trial renderings show of a model's chat format. The default is for a model without one.
#[derive(Default)]
pub(crate) struct TurnFormat {
    /// The control token that closes a user's turn. It need not be one that ends a reply.
    closing: Option<u32>,
    /// Whether the next prompt lacks some of the tokens that opened a reply, such as `<think>`.
    pub rewrites_opening: bool,
}

impl TurnFormat {
    pub fn of(tokenizer: &Tokenizer) -> Option<Self> {
        let chat = tokenizer.chat().ok()?;
        let turns = [Message::user("Why?"), Message::assistant("Because."), Message::user("So?")];
        let render = |count: usize, opens_reply: bool| {
            let options = ChatOptions::new().date(2000, 1, 1).generation_prompt(opens_reply);
            Some(chat.render(&turns[..count], &options).ok()?.into_ids())
        };
        Some(Self {
            closing: render(1, false)?.into_iter().rfind(|&id| tokenizer.is_control(id)),
            rewrites_opening: !render(3, true)?.starts_with(&render(1, true)?),
        })
    }

    /// The position after each turn of `prompt`.
    pub fn ends(&self, model: &Model, prompt: &[u32]) -> Vec<usize> {
        let ends_turn = |id| model.is_eos(id) || self.closing == Some(id);
        (1..=prompt.len()).filter(|&end| ends_turn(prompt[end - 1])).collect()
    }
}
