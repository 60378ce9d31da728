//! Keeping the work on a message that is not answered.

use super::Conversation;
use crate::{Observer, Result, SessionFile};

impl Conversation<'_> {
    /// Keeps the work on a message that is stopped or fails, as [`Generator::resumable`] does.
    ///
    /// A chat template may put the date in the prompt. A message that is sent again then keeps the date
    /// on which it was begun, unless [`options`](Self::options) sets one.
    ///
    /// [`Generator::resumable`]: crate::Generator::resumable
    #[must_use]
    pub fn resumable(self, file: Option<SessionFile>) -> Self {
        Self { generator: self.generator.resumable(file), ..self }
    }

    /// The file that [`resumable`](Self::resumable) was given.
    pub fn session_file(&self) -> Option<&SessionFile> {
        self.generator.session_file()
    }

    /// Saves to the [`session_file`](Self::session_file), if there is one, as
    /// [`save_shared`](Self::save_shared) does.
    pub fn save_turn(&mut self, observer: &mut dyn Observer) -> Result<()> {
        self.generator.save_turn_with_note(self.note(), observer)
    }

    /// The tokens that `render` gives, or gave on the day when the same message was begun.
    pub(super) fn render_as_begun(
        &mut self,
        render: impl Fn(&Self) -> Result<Vec<u32>>,
    ) -> Result<Vec<u32>> {
        let (prompt, is_template) = (render(self)?, self.format.is_template());
        if !is_template || self.format.options.has_date() || !self.generator.is_resumable() {
            return Ok(prompt);
        }
        let options = self.format.options.clone();
        self.format.options = options.clone().date(2000, 1, 1);
        let undated = render(self);
        self.format.options = options;
        Ok(self.generator.prompt_as_begun(prompt, &undated?))
    }

    /// Prepares for a prefill whose work may have to start a new file.
    pub(super) fn note_turn(&mut self) {
        if self.session_file().is_some() {
            self.generator.note_turn(self.note());
        }
    }
}
