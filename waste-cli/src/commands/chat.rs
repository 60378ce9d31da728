//! The `waste chat` command.

use std::io::{self, IsTerminal};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use rustyline::config::Behavior;
use rustyline::error::ReadlineError;
use rustyline::{Config, DefaultEditor};
use waste_model::format::AtomicFile;
use waste_model::{Error, Model, Timing};

use super::conversation::{self, ConversationRunner};
use crate::args::Shared;
use crate::failure::{advice_for, is_cancelled};
use crate::input::{self, Lines, SEPARATOR, Text};
use crate::output::{self, notice};
use crate::{images, interrupt};

const PROMPT: &str = "> ";
const HELP: &str = "\
/reset              forget the conversation
/image FILE         attach an image to the next message
/save FILE          write the conversation to a file
/load FILE          go on with the one in a file
/transcript [FILE]  show all its text, with the turns that were dropped, or write that to a new file
/stats              tokens, speed and reads since the start
/help               this list
/exit               leave, as Ctrl-D does
Ctrl-C stops a reply. To send a line that starts with /, start it with //.";

#[derive(Default)]
struct Totals {
    prefill: Timing,
    decode: Timing,
    generated: usize,
}

pub fn chat(flags: &Shared) -> Result<()> {
    let file = flags.file.as_deref().map(|file| Text::open_prompt(None, Some(file))).transpose()?;
    let mut no_images_reason = None;
    let (model, observer) = conversation::open(flags, |dir, mut options| {
        (options, no_images_reason) = images::enable_if_room(dir, options);
        Ok(options)
    })?;
    // This holds the text of `--file` until it has been sent with a message.
    let mut attached = file.map(|text| text.into_prompt(&model)).transpose()?;
    let mut runner = ConversationRunner::dropping(&model, observer, flags)?.resumable();
    let show = |text: &str| {
        if !flags.json {
            return output::line(text);
        }
        notice(text);
        Ok(())
    };
    let raw = if runner.conversation.is_raw() { ", no chat format" } else { "" };
    let (arch, context) = (&model.manifest().model().arch, model.plan().ctx);
    show(&format!("{arch}, context {context}{raw}. /help lists the commands."))?;
    if attached.is_some() && !flags.quiet {
        notice("the text of --file goes with the first message");
    }

    let (mut reader, mut totals) = (Reader::new(flags.json)?, Totals::default());
    let max_bytes = input::max_bytes(model.tokenizer()?, model.plan());
    while !interrupt::is_terminated() {
        let Some(line) = reader.line(max_bytes)? else {
            // A script that gives only a file wants the reply to it. Ctrl-D only wants to leave.
            if matches!(reader, Reader::Pipe { .. })
                && let Some(text) = attached.take()
            {
                turn(&mut runner, &text, &mut None, &mut totals)?;
            }
            break;
        };
        let command = line.split_whitespace().next().unwrap_or_default().to_lowercase();
        match command.as_str() {
            "" => {}
            "/exit" | "/quit" => break,
            "/help" => show(HELP)?,
            "/stats" => show(&statistics(&model, &runner, &totals))?,
            "/transcript" => match (runner.conversation.transcript(), path(&line)) {
                (text, None) => show(text.trim_end_matches('\n'))?,
                (text, Some(path)) => write_new(path.as_ref(), &text).unwrap_or_else(report_error),
            },
            "/reset" => {
                runner.conversation.reset();
                notice("the conversation is forgotten");
                runner.warn_of_replacing();
            }
            "/image" if no_images_reason.is_some() && !model.takes_images() => {
                no_images_reason.iter().for_each(|reason| notice(format_args!("error: {reason}")));
            }
            "/image" | "/save" | "/load" => match (command.as_str(), path(&line)) {
                (_, None) => Err(anyhow!("{command} needs the name of a file")),
                ("/image", Some(path)) => runner.attach(&[path]),
                ("/save", Some(path)) => runner.save(path),
                (_, Some(path)) => runner.load(path).map(|()| runner.warn_of_replacing()),
            }
            .unwrap_or_else(report_error),
            _ if command.starts_with("//") => {
                turn(&mut runner, &line.replacen('/', "", 1), &mut attached, &mut totals)?
            }
            _ if command.starts_with('/') => {
                notice(format_args!("unknown command `{command}`; /help lists them"));
            }
            _ => turn(&mut runner, &line, &mut attached, &mut totals)?,
        }
    }
    if attached.is_some() {
        notice("warning: the text of --file was not sent, since no message was answered");
    }
    runner.close()
}

/// Returns the file name after a command. A terminal may quote a file that is dragged onto it.
fn path(line: &str) -> Option<&str> {
    let rest = line.trim().split_once(char::is_whitespace)?.1.trim();
    Some(
        ['"', '\'']
            .iter()
            .find_map(|&mark| rest.strip_prefix(mark)?.strip_suffix(mark))
            .unwrap_or(rest),
    )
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

/// Sends `text`, followed by the `attached` text if any. Only a failure to print ends the chat.
fn turn(
    runner: &mut ConversationRunner,
    text: &str,
    attached: &mut Option<String>,
    totals: &mut Totals,
) -> Result<()> {
    let joined = attached.as_ref().map(|attached| format!("{text}{SEPARATOR}{attached}"));
    match runner.turn(joined.as_deref().unwrap_or(text), "") {
        Ok(reply) => {
            *attached = None;
            totals.prefill += reply.prefill;
            totals.decode += reply.decode;
            totals.generated += reply.tokens.len();
        }
        Err(error) if is_cancelled(&error) => {
            notice("stopped; that message is dropped, and goes on from here if it is sent again")
        }
        Err(error) => match error.downcast::<Error>()? {
            Error::ContextFull { needed, context, .. } => {
                let what = match runner.conversation.has_system_turn() {
                    true => "that message and the system turn need",
                    false => "that message alone needs",
                };
                notice(format_args!(
                    "error: {what} at least {needed} positions, more than the context of {context}; {}",
                    advice_for(runner.model, needed),
                ));
                if !runner.conversation.detach().is_empty() {
                    notice("the images of that message are dropped");
                }
                if attached.take().is_some() {
                    notice("the text of --file is dropped");
                }
            }
            error => notice(format_args!("error: {error}; that message is dropped")),
        },
    }
    Ok(())
}

fn statistics(model: &Model, runner: &ConversationRunner, totals: &Totals) -> String {
    let stats = model.stats();
    format!(
        "{}\n{} hits, {} misses; {} of {} positions in use",
        conversation::summary(totals.prefill, totals.decode, totals.generated, &stats),
        stats.hits,
        stats.misses,
        runner.conversation.tokens().len(),
        model.plan().ctx,
    )
}

/// Where the user's lines come from.
enum Reader {
    Terminal(Box<DefaultEditor>),
    /// `lines` is opened after the first prompt is printed, since opening it waits for input.
    Pipe {
        lines: Option<Lines>,
        prompt: &'static str,
    },
}

impl Reader {
    fn new(json: bool) -> Result<Self> {
        if !io::stdin().is_terminal() {
            return Ok(Self::Pipe { lines: None, prompt: if json { "" } else { PROMPT } });
        }
        // Editing stays on the terminal even when the replies go to a file.
        let config = Config::builder().behavior(Behavior::PreferTerm).auto_add_history(true);
        Ok(Self::Terminal(DefaultEditor::with_config(config.build())?.into()))
    }

    /// Reads the next line, which is empty if it was abandoned or unreadable.
    fn line(&mut self, max_bytes: usize) -> Result<Option<String>> {
        let line = match self {
            Self::Terminal(editor) => match editor.readline(PROMPT) {
                Ok(line) => Ok(Some(line)),
                Err(ReadlineError::Eof) => Ok(None),
                Err(ReadlineError::Interrupted) => {
                    notice("Ctrl-D or /exit leaves");
                    Ok(Some(String::new()))
                }
                Err(ReadlineError::Io(error)) => Err(error),
                Err(error) => Err(io::Error::other(error)),
            },
            Self::Pipe { lines, prompt } => {
                output::write(*prompt)?;
                let lines = match lines {
                    Some(lines) => lines,
                    None => lines.insert(Lines::new().context("standard input")?),
                };
                let line = lines.next(max_bytes);
                if matches!(line, Ok(None)) && !prompt.is_empty() {
                    output::write("\n")?;
                }
                line
            }
        };
        match line {
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                notice(format_args!("error: {error}; that line is dropped"));
                Ok(Some(String::new()))
            }
            other => other.context("standard input"),
        }
    }
}
