//! The `waste run` command.

use anyhow::Result;
use waste_model::{Ask, Finish};

use super::conversation::{self, ConversationRunner};
use crate::args::TextArgs;
use crate::failure::{EarlyExit, is_cancelled, with_advice};
use crate::input::Text;
use crate::models;
use crate::output::notice;

pub fn run(TextArgs { shared: flags, text }: &TextArgs) -> Result<()> {
    let mut prompt = Text::open_prompt(text.as_deref(), flags.file.as_deref())
        .map_err(|error| models::blame_missing(error, "run", flags, text.as_deref()))?;
    let (model, observer) = conversation::open(flags, |dir, options| {
        // Advice that left out these other parts of the sequence would fall short.
        let is_resumed = flags.session.as_ref().is_some_and(|path| path.exists());
        if !is_resumed && flags.image.is_empty() && flags.reply.system.is_none() {
            prompt.check_early(dir, &options, 1)?;
        }
        Ok(options)
    })?;
    let prompt = prompt.into_prompt(&model)?;
    let mut runner = ConversationRunner::new(&model, observer, flags)?;
    let echo = if runner.conversation.is_raw() { &prompt } else { "" };
    let reply = runner.turn(Ask::Message(&prompt), echo);
    if reply.as_ref().is_err_and(is_cancelled) && flags.session.is_some() && !flags.quiet {
        notice("stopped; the same command goes on from what has been saved");
    }
    let reply = reply.map_err(|error| with_advice(error, &model))?;
    runner.close()?;
    if reply.finish == Finish::Stopped { Err(EarlyExit::Interrupted.into()) } else { Ok(()) }
}
