//! The `waste run` command.

use anyhow::Result;
use waste_model::Finish;

use super::conversation::{self, ConversationRunner};
use crate::args::TextArgs;
use crate::failure::EarlyExit;
use crate::input::Text;

pub fn run(TextArgs { shared: flags, text }: &TextArgs) -> Result<()> {
    let prompt = Text::open_prompt(text.as_deref(), flags.file.as_deref())?;
    let (model, observer) = conversation::open(flags, |_, options| options)?;
    let prompt = prompt.into_prompt(&model)?;
    let mut runner = ConversationRunner::new(&model, observer, flags)?;
    let reply = runner.turn(&prompt, if runner.conversation.is_raw() { &prompt } else { "" })?;
    runner.close()?;
    if reply.finish == Finish::Stopped { Err(EarlyExit::Interrupted.into()) } else { Ok(()) }
}
