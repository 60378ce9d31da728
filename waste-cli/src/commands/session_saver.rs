//! Saves a conversation to the `--session` file, which another process may write too.

use std::path::Path;

use anyhow::Result;
use waste_model::{Conversation, SessionFile};

use crate::interrupt;
use crate::output::notice;

pub struct SessionSaver {
    file: SessionFile,
    /// Whether the last save failed.
    pub is_behind: bool,
}

impl SessionSaver {
    pub fn new(path: &Path) -> Self {
        Self { file: SessionFile::new(path), is_behind: false }
    }

    pub fn path(&self) -> &Path {
        self.file.path()
    }

    /// Whether `path` names the file that this saves to.
    pub fn saves_to(&self, path: &Path) -> bool {
        let resolve = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path)).ok();
        resolve(path).is_some_and(|path| Some(path) == resolve(self.path()))
    }

    /// Saves the conversation. If another process has written the file meanwhile, both are kept.
    pub fn save(&mut self, conversation: &Conversation) -> Result<()> {
        let before = self.path().to_owned();
        // The Ctrl-C that ended the reply must not also cancel the save, so there is no observer.
        let result = interrupt::allow(|| conversation.save_shared(&mut self.file, &mut ()));
        if self.path() != before {
            let (taken, ours) = (before.display(), self.path().display());
            notice(format_args!("warning: {taken} has been written by another; saving to {ours}"));
        }
        self.is_behind = result.is_err();
        Ok(result?)
    }
}
