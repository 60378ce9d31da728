//! Finds out which part of the model's last turn a request asks it to go on with.

use super::Request;
use super::conversation::Turn;
use super::fields::Object;

pub(super) const CONTINUE: &str = "continue_final_message";

/// The part of the last message in which the prompt ends, with `continue_final_message`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Continued {
    /// The message has thoughts and no content, so the reply starts with more thoughts.
    Thought,
    /// The reply starts with more of the message's content.
    Answer,
}

impl<'a> Request<'a> {
    /// The part of the last message that the reply goes on with. It is `None` if the reply starts a
    /// turn, as it also does where that message is empty.
    pub fn continued(&self) -> Option<Continued> {
        let turn = self.continued_turn()?;
        if !turn.text().is_empty() {
            return Some(Continued::Answer);
        }
        (!turn.reasoning.is_empty() && self.allows_thinking()).then_some(Continued::Thought)
    }

    /// Returns the last turn, if the request asks to go on with it.
    pub(crate) fn continued_turn(&self) -> Option<Turn<'a>> {
        let json =
            self.json["messages"].as_array()?.last().filter(|_| self.json[CONTINUE] == true)?;
        self.within_limits(|| Turn::read(Object { json, path: "" }, false)).ok()
    }
}
