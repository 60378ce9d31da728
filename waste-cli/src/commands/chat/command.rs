//! The commands of a chat, and how they are told from messages.

use anyhow::{Result, bail};

use crate::input::{nearest, paths};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    Retry,
    Continue,
    Undo,
    System,
    Think,
    Set,
    File,
    Image,
    Reset,
    Save,
    Load,
    Transcript,
    Stats,
    Help,
    Exit,
}

/// Each command with its name, what follows that, and what it does.
pub const COMMANDS: [(Command, &str, &str, &str); 15] = [
    (Command::Retry, "retry", "", "answer the last message again"),
    (Command::Continue, "continue", "", "go on with a reply that was cut or stopped"),
    (Command::Undo, "undo", "", "take back the last message and its reply"),
    (Command::System, "system", "[TEXT|off]", "show, set or remove the system text"),
    (Command::Think, "think", "[on|off|EFFORT]", "show or set whether the model thinks first"),
    (Command::Set, "set", "[NAME VALUE]", "show or change the sampling and the token limit"),
    (Command::File, "file", "FILE", "add the text of a file to the next message"),
    (Command::Image, "image", "FILE", "attach an image to the next message"),
    (Command::Reset, "reset", "", "forget the conversation"),
    (Command::Save, "save", "FILE", "write the conversation to a file"),
    (Command::Load, "load", "FILE", "go on with the one in a file"),
    (Command::Transcript, "transcript", "[FILE]", "show all its text, or write that to a new file"),
    (Command::Stats, "stats", "", "tokens, speed and reads since the start"),
    (Command::Help, "help", "", "this list"),
    (Command::Exit, "exit", "", "leave, as Ctrl-D does"),
];

/// The names that other chats have for some of them.
const ALIASES: [(Command, &str); 4] = [
    (Command::Exit, "quit"),
    (Command::Exit, "bye"),
    (Command::Reset, "clear"),
    (Command::Help, "?"),
];

/// What may follow `/think`.
pub const THINKING: [&str; 7] = ["on", "off", "low", "medium", "high", "xhigh", "max"];

const KEYS: &str = r#"For several lines, paste them, use Alt-Enter, end a line with \, or put them between """.
Up and Ctrl-R recall what you have typed, and Tab completes commands and files.
Ctrl-C stops a reply. To send a line that starts with /, start it with //."#;

impl Command {
    /// The command that `word` names, with its slash.
    pub fn named(word: &str) -> Option<Self> {
        let name = word.strip_prefix('/')?;
        names().find(|(_, known)| known.eq_ignore_ascii_case(name)).map(|(command, _)| command)
    }

    pub fn name(self) -> &'static str {
        names().find(|&(command, _)| command == self).map_or("", |(_, name)| name)
    }

    pub fn takes_file(self) -> bool {
        matches!(self, Self::File | Self::Image | Self::Save | Self::Load | Self::Transcript)
    }
}

fn names() -> impl Iterator<Item = (Command, &'static str)> {
    COMMANDS.into_iter().map(|(command, name, ..)| (command, name)).chain(ALIASES)
}

pub fn help() -> String {
    let row =
        |(_, name, argument, effect)| format!("{:23} {effect}\n", format!("/{name} {argument}"));
    COMMANDS.map(row).concat() + KEYS
}

/// What the user has entered.
#[derive(Debug, PartialEq, Eq)]
pub enum Input {
    Nothing,
    Message(String),
    /// A command, and the text that follows it.
    Command(Command, String),
}

impl Input {
    /// Reads an entry. One that looks like a mistaken command is an error, so that it is not sent.
    pub fn parse(entry: String) -> Result<Self> {
        let text = entry.trim();
        let (word, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
        let (rest, has_lines) = (rest.trim(), text.contains('\n'));
        if let Some(command) = Command::named(word) {
            let takes_nothing =
                matches!(command, Command::Retry | Command::Continue | Command::Undo);
            if has_lines && command != Command::System {
                bail!("{word} takes one line; to send this text, put it between \"\"\"");
            } else if takes_nothing && !rest.is_empty() {
                bail!("{word} takes nothing after it");
            }
            return Ok(Self::Command(command, rest.into()));
        }
        let Some(name) = word.strip_prefix('/').map(str::to_lowercase) else {
            return Ok(if text.is_empty() { Self::Nothing } else { Self::Message(entry) });
        };
        let near = name.starts_with(char::is_alphabetic).then(|| names().map(|(_, name)| name));
        let advice = match near.and_then(|names| nearest(&name, names)) {
            Some(near) => format!("did you mean /{near}?"),
            // Code that is pasted often starts with a comment.
            None if has_lines => return Ok(Self::Message(entry)),
            None if name.starts_with('/') => return Ok(Self::Message(entry.replacen('/', "", 1))),
            None if paths::one(text).is_file() => "to attach that file, use /file or /image".into(),
            None => "/help lists them".into(),
        };
        bail!("unknown command `/{name:.60}`; {advice}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_is_a_message_a_command_or_a_mistake() {
        let parse = |entry: &str| Input::parse(entry.into()).map_err(|error| error.to_string());
        for (entry, sent) in
            [(" a ", " a "), ("//a", "/a"), ("// a\nb", "// a\nb"), ("/*\n*/", "/*\n*/")]
        {
            assert_eq!(parse(entry), Ok(Input::Message(sent.into())));
        }
        assert_eq!(parse(" /SYSTEM  a\nb "), Ok(Input::Command(Command::System, "a\nb".into())));
        for (entry, advice) in [
            ("/rerty", "mean /retry?"),
            ("/sytem a\nb", "mean /system?"),
            ("/trans", "mean /transcript?"),
            ("/thinking", "mean /think?"),
            ("/", "/help lists"),
            ("/undo 2", "takes nothing"),
            ("/reset\nthe clock", "takes one line"),
        ] {
            assert!(parse(entry).unwrap_err().contains(advice), "{entry}");
        }
    }
}
