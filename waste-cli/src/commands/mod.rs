//! The commands, with one module for each.

mod batch;
mod bench;
mod catalogue;
mod chat;
mod conversation;
mod convert;
mod download;
mod eval;
mod features;
mod forecast;
mod gpu;
mod info;
mod perplexity;
mod plan;
mod pull;
mod render;
mod reply_settings;
mod run;
mod scorecard;
mod seal;
mod serve;
mod session_saver;
mod store;
mod tokens;
mod verdict;
mod verify;
mod version;

use anyhow::Result;

use crate::args::Command;
use crate::input::warn_of_unused_stdin;

pub fn dispatch(command: Command) -> Result<()> {
    // The check does not wait for input, so a pipe that is still empty is checked again at the end.
    let may_fill_later = command.ignores_stdin() && !warn_of_unused_stdin();
    let result = execute(command);
    if may_fill_later {
        warn_of_unused_stdin();
    }
    result
}

fn execute(command: Command) -> Result<()> {
    match command {
        Command::Run(args) => run::run(&args),
        Command::Chat(args) => chat::chat(&args),
        Command::Serve(args) => serve::serve(&args),
        Command::Batch(args) => batch::batch(&args),
        Command::Eval(args) => eval::eval(&args),
        Command::Tokenize(args) => tokens::tokenize(&args),
        Command::Detokenize(args) => tokens::detokenize(&args),
        Command::Render(args) => render::render(&args),
        Command::Plan(args) => plan::plan(&args),
        Command::Info(args) => info::info(&args.shared),
        Command::Bench(args) => bench::bench(&args),
        Command::Scorecard(args) => scorecard::scorecard(&args),
        Command::Perplexity(args) => perplexity::perplexity(&args),
        Command::Synth(args) => convert::synth(&args),
        Command::Convert(args) => convert::convert(&args),
        Command::Download(args) => download::download(&args),
        Command::Models(args) => catalogue::models(&args),
        Command::Pull(args) => pull::pull(&args),
        Command::List(args) => store::list(&args),
        Command::Remove(args) => store::remove(&args),
        Command::Verify(args) => verify::verify(&args),
        Command::Seal(args) => seal::seal(&args),
        Command::Version(args) => version::version(&args),
        Command::Completions { shell } => crate::output::write(crate::args::completions(shell)),
    }
}
