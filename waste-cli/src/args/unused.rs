//! Options that a command accepts, as the C engine's commands do, but has no use for. They are left
//! out of its help, and giving one brings a warning.

use std::path::PathBuf;

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command};

use super::sampling::REPLY;
use super::shared::ENGINE;
use crate::environment;

/// Keeps the options that `command` has no use for out of its help.
pub fn hide_unused(command: Command) -> Command {
    let name = command.get_name().to_owned();
    if !has_shared_options(&command) {
        return command;
    }
    command.mut_args(|arg| match (name.as_str(), arg.get_id().as_str()) {
        ("eval", "top_k") => arg.help("The number of rows; 0 gives 10").help_heading(None),
        ("perplexity", "ctx") => arg.help("The tokens in a window [default: 512]"),
        ("run" | "eval", "file") => {
            arg.help("Read text from a file, to follow the prompt if any; `-` is standard input")
        }
        ("chat", "file") => arg.help("Add the text of a file to the first message"),
        _ => {
            let used = uses(&name, &arg);
            arg.hide(!used)
        }
    })
}

fn has_shared_options(command: &Command) -> bool {
    command.get_arguments().any(|arg| arg.get_id() == "budget")
}

/// Whether one of the shared options can have an effect in `command`.
fn uses(command: &str, arg: &Arg) -> bool {
    // A batch has a file of requests in place of a socket, and otherwise takes what a server does.
    if command == "batch" {
        return arg.get_id() == "file" || uses("serve", arg);
    }
    let converses = matches!(command, "run" | "chat");
    let describes = matches!(command, "plan" | "info");
    let runs = converses || matches!(command, "eval" | "bench" | "perplexity" | "serve");
    match (arg.get_id().as_str(), arg.get_help_heading()) {
        ("file", _) => !describes && !matches!(command, "bench" | "serve"),
        ("image", _) => converses || describes || command == "eval",
        ("max_patches", _) => converses || describes || matches!(command, "eval" | "serve"),
        ("system" | "thinking" | "thinking_effort" | "no_thinking" | "chat_template_kwargs", _) => {
            converses || command == "serve"
        }
        ("max_tokens", _) if command == "serve" => true,
        ("top_k", _) if command == "eval" => true,
        ("quiet", _) => command != "info",
        ("yes", _) => !describes,
        ("session" | "stop" | "raw" | "learn", _) => converses,
        ("grammar" | "grammar_file" | "ignore_eos", _) => converses,
        ("budget" | "ctx" | "threads" | "cpus" | "chunk", _) => runs || describes,
        ("gpu" | "gpu_budget", _) => runs || describes,
        ("stream_trunk" | "experts_per_token" | "kv_bits" | "precision", _) => runs || describes,
        ("no_direct_io" | "verify" | "no_verify" | "mirror", _) => runs || command == "plan",
        ("no_drafts", _) => converses || describes || matches!(command, "eval" | "serve"),
        (_, Some(REPLY)) => converses || matches!(command, "bench" | "serve"),
        (_, Some(ENGINE)) => runs,
        _ => true,
    }
}

/// Returns a warning for each argument on the command line that will have no effect.
pub fn warnings(root: &Command, matches: &ArgMatches) -> Vec<String> {
    let Some((name, matches)) = matches.subcommand() else { return Vec::new() };
    let command = root.find_subcommand(name).expect("it has been parsed");
    let invocation = Invocation { command, matches };
    let given = command.get_arguments().filter(|arg| invocation.has(arg.get_id().as_str()));
    let warn = |arg: &Arg| {
        let what = arg.get_long().map_or("the argument".to_owned(), |long| format!("--{long}"));
        Some(format!("{what} has no effect {}", invocation.why_unused(arg)?))
    };
    given.filter_map(warn).collect()
}

/// A command with its arguments.
struct Invocation<'a> {
    command: &'a Command,
    matches: &'a ArgMatches,
}

impl Invocation<'_> {
    /// Whether this argument, which the command must accept, is on the command line.
    fn has(&self, id: &str) -> bool {
        self.matches.value_source(id) == Some(ValueSource::CommandLine)
    }

    /// If `arg` has no effect, returns the words that complete "it has no effect ...".
    fn why_unused(&self, arg: &Arg) -> Option<String> {
        let (name, id) = (self.command.get_name(), arg.get_id().as_str());
        let without = |other| (!self.has(other)).then(|| format!("without {}", flag(other)));
        let beside = |other| self.has(other).then(|| format!("together with {}", flag(other)));
        match (name, id) {
            // These ask for what the command does in any case.
            (_, "quiet") | ("bench", "ignore_eos") => None,
            // A hub id is converted first, on these threads.
            (_, "threads") if self.may_convert() => None,
            _ if has_shared_options(self.command) && !uses(name, arg) => {
                Some(format!("in `waste {name}`"))
            }
            (_, "gpu_budget") if environment::text("WASTE_GPU").is_none() => without("gpu"),
            ("run" | "eval", "max_patches") => without("image"),
            ("plan", "no_direct_io" | "verify" | "no_verify") => without("measure"),
            ("serve", "json") => without("plan"),
            ("serve" | "batch", "state_limit") => without("state_dir"),
            ("serve" | "batch", "allow_local_images" | "max_patches") => without("vision"),
            ("tokenize" | "render", "text") | ("detokenize", "ids") => beside("file"),
            ("convert", "trunk_bits") => beside("trunk8"),
            ("convert", "effort") if self.keeps_experts() => {
                Some("on experts that are kept as released".to_owned())
            }
            ("download", "jobs" | "min_free" | "yes") => beside("check"),
            _ => None,
        }
    }

    fn may_convert(&self) -> bool {
        let model = self.matches.try_get_one::<PathBuf>("model");
        model.is_ok_and(|model| model.is_some_and(|model| !model.exists()))
    }

    fn keeps_experts(&self) -> bool {
        let format = self.matches.get_one("expert_format");
        self.has("lossless") || matches!(format, Some(waste_convert::Experts::Native))
    }
}

fn flag(id: &str) -> String {
    format!("--{}", id.replace('_', "-"))
}
