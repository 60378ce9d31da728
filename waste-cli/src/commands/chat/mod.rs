//! The `waste chat` command.

mod attachments;
mod command;
mod completion;
mod reader;
mod settings;
mod terminal;
mod turns;

use std::path::Path;

use anyhow::{Result, bail, ensure};
use waste_model::Timing;
use waste_model::format::AtomicFile;

use self::attachments::Attachments;
use self::command::{Command, Input};
use self::reader::Reader;
use super::conversation::{self, ConversationRunner};
use crate::args::{Chat, Shared};
use crate::input::{self, Text, paths};
use crate::output::{self, notice};
use crate::{images, interrupt};

const PROMPT: &str = "> ";

/// A chat between two entries.
struct ChatLoop<'a> {
    runner: ConversationRunner<'a>,
    flags: &'a Shared,
    files: Attachments,
    /// The last message, if it was stopped or failed before it had a reply.
    unanswered: Option<String>,
    /// Why the model was opened without its vision tower.
    no_images_reason: Option<String>,
    /// The longest text that the budget has room for.
    max_bytes: usize,
    totals: Totals,
}

#[derive(Default)]
struct Totals {
    prefill: Timing,
    decode: Timing,
    generated: usize,
}

pub fn chat(args: &Chat) -> Result<()> {
    let flags = &args.shared;
    let file = flags.file.as_deref().map(|file| Text::open_prompt(None, Some(file))).transpose()?;
    let mut no_images_reason = None;
    let (model, observer) = conversation::open(flags, |dir, mut options| {
        (options, no_images_reason) = images::enable_if_room(dir, options);
        Ok(options)
    })?;
    let files = match flags.file.as_deref().zip(file) {
        Some((path, text)) => Attachments::from_option(path, text.into_prompt(&model)?),
        None => Attachments::default(),
    };
    let mut chat = ChatLoop {
        runner: ConversationRunner::for_chat(&model, observer, flags)?.resumable(),
        flags,
        files,
        unanswered: None,
        no_images_reason,
        max_bytes: input::max_bytes(model.tokenizer()?, model.plan()),
        totals: Totals::default(),
    };
    let raw = if chat.runner.conversation.is_raw() { ", no chat format" } else { "" };
    let name = match chat.runner.reporter.is_interactive {
        true => flags.model.display().to_string(),
        false => model.manifest().model().arch.to_string(),
    };
    let context = model.plan().ctx;
    chat.show(&format!("{name}, context {context}{raw}. /help lists the commands."))?;
    if !chat.files.is_empty() && !flags.quiet {
        notice("the text of --file goes with the first message");
    }
    chat.run(Reader::new(args)?)?;
    if let Some(source) = chat.files.clear() {
        notice(format_args!(
            "warning: the text of {source} was not sent, since no message was answered"
        ));
    }
    chat.runner.close()
}

impl ChatLoop<'_> {
    fn run(&mut self, mut reader: Reader) -> Result<()> {
        while !interrupt::is_terminated() {
            match reader.next(self.max_bytes)? {
                // A script that gives only a file wants the reply to it. Ctrl-D only wants to leave.
                None if matches!(reader, Reader::Pipe { .. }) && !self.files.is_empty() => {
                    return self.send(String::new());
                }
                None | Some(Input::Command(Command::Exit, _)) => break,
                Some(Input::Nothing) => {}
                Some(Input::Message(text)) => self.send(text)?,
                Some(Input::Command(Command::Retry, _)) => self.retry()?,
                Some(Input::Command(Command::Continue, _)) => self.go_on()?,
                Some(Input::Command(command, rest)) => match self.execute(command, &rest) {
                    Ok(Some(text)) => self.show(&text)?,
                    Ok(None) => {}
                    Err(error) => report_error(error),
                },
            }
        }
        Ok(())
    }

    /// Carries out a command that needs no reply, and returns any text to show. The chat outlives an error.
    fn execute(&mut self, command: Command, rest: &str) -> Result<Option<String>> {
        let (model, runner) = (self.runner.model, &mut self.runner);
        match command {
            Command::Help => return Ok(Some(command::help())),
            Command::Stats => return Ok(Some(self.statistics())),
            Command::System => return self.system(rest).map(Some),
            Command::Think => return self.think(rest).map(Some),
            Command::Set => return self.set(rest).map(Some),
            Command::Transcript if rest.is_empty() => {
                return Ok(Some(runner.conversation.transcript().trim_end_matches('\n').into()));
            }
            Command::Transcript => write_new(&paths::one(rest), &runner.conversation.transcript())?,
            Command::Undo => self.undo()?,
            Command::Reset => {
                runner.conversation.reset();
                notice("the conversation is forgotten");
                runner.warn_of_replacing();
                self.files.reset();
                self.unanswered = None;
            }
            Command::Image if self.no_images_reason.is_some() && !model.takes_images() => {
                bail!("{}", self.no_images_reason.as_deref().unwrap_or_default())
            }
            _ if rest.is_empty() => bail!("/{} needs the name of a file", command.name()),
            Command::Image => runner.attach(&paths::several(rest))?,
            Command::File => self.files.add(&paths::several(rest), model, self.max_bytes)?,
            Command::Save => runner.save(paths::one(rest))?,
            Command::Load => {
                runner.load(paths::one(rest))?;
                runner.warn_of_replacing();
                self.unanswered = None;
            }
            Command::Retry | Command::Continue | Command::Exit => {
                unreachable!("the loop has these")
            }
        }
        Ok(None)
    }

    /// Prints the result of a command. With `--json`, standard output has only the replies.
    fn show(&self, text: &str) -> Result<()> {
        if !self.flags.json {
            return output::line(text);
        }
        notice(text);
        Ok(())
    }

    fn statistics(&self) -> String {
        let (model, Totals { prefill, decode, generated }) = (self.runner.model, &self.totals);
        let stats = model.stats();
        let last = self.runner.reporter.withheld.as_ref();
        format!(
            "{}{}\n{} hits, {} misses; {} of {} positions in use",
            last.map_or(String::new(), |last| format!("last reply: {last}\nin all: ")),
            conversation::summary(*prefill, *decode, *generated, &stats),
            stats.hits,
            stats.misses,
            self.runner.conversation.tokens().len(),
            model.plan().ctx,
        )
    }
}

/// Writes a transcript to a file that only its owner can read, as a saved conversation is.
fn write_new(path: &Path, text: &str) -> Result<()> {
    ensure!(path.symlink_metadata().is_err(), "{}: exists, so it is not replaced", path.display());
    let mut file = AtomicFile::create_private(path)?;
    file.append(text.as_bytes())?;
    file.commit()?;
    notice(format_args!("wrote the transcript to {}", path.display()));
    Ok(())
}

fn report_error(error: anyhow::Error) {
    notice(format_args!("error: {error:#}"));
}
