//! `waste run`.

use anyhow::Result;
use waste_model::Finish;

use super::talk::{self, Talk};
use crate::args::WithText;
use crate::failure::Ending;
use crate::input::Text;

pub fn run(WithText { shared: flags, text }: &WithText) -> Result<()> {
    let prompt = Text::open_prompt(text.as_deref(), flags.file.as_deref())?;
    let (model, watcher) = talk::open(flags, |_, options| options)?;
    let prompt = prompt.into_prompt(&model)?;
    let mut talk = Talk::new(&model, watcher, flags)?;
    let reply = talk.turn(&prompt, if talk.conversation.is_raw() { &prompt } else { "" })?;
    talk.close()?;
    if reply.finish == Finish::Stopped { Err(Ending::Interrupted.into()) } else { Ok(()) }
}
