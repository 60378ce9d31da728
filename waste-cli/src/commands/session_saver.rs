//! Saves a conversation to the `--session` file, which another process may write too.

use std::path::{Path, PathBuf};

use anyhow::Result;
use waste_model::Conversation;

use crate::interrupt;
use crate::output::notice;

pub struct SessionSaver {
    /// Where the user has last been told that saves go.
    path: PathBuf,
    /// Whether the last save failed.
    pub is_behind: bool,
    /// Whether the file holds a conversation that has been left, and stays until the next reply.
    pub holds_another: bool,
}

impl SessionSaver {
    pub fn new(path: &Path) -> Self {
        Self { path: path.into(), is_behind: false, holds_another: false }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether `path` names the file that this saves to.
    pub fn saves_to(&self, path: &Path) -> bool {
        let resolve = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path)).ok();
        resolve(path).is_some_and(|path| Some(path) == resolve(self.path()))
    }

    /// Saves the conversation. If another process has written the file meanwhile, both are kept.
    pub fn save(&mut self, conversation: &mut Conversation) -> Result<()> {
        // The Ctrl-C that ended the reply must not also cancel the save, so there is no observer.
        let result = interrupt::allow(|| conversation.save_turn(&mut ()));
        self.follow(conversation);
        (self.is_behind, self.holds_another) = (result.is_err(), false);
        Ok(result?)
    }

    /// Warns if the conversation has left the file to another process, as it may in a prefill too.
    pub fn follow(&mut self, conversation: &Conversation) {
        if let Some(file) = conversation.session_file().filter(|file| file.path() != self.path) {
            let (taken, ours) = (self.path.display(), file.path().display());
            notice(format_args!("warning: {taken} has been written by another; saving to {ours}"));
            self.path = file.path().into();
        }
    }
}
