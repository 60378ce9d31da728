//! One module per command.

mod bench;
mod chat;
mod convert;
mod download;
mod eval;
mod forecast;
mod info;
mod perplexity;
mod plan;
mod render;
mod run;
mod serve;
mod session_saver;
mod store;
mod talk;
mod tokens;
mod verify;
mod version;

use anyhow::Result;

use crate::args::Command;

pub fn dispatch(command: Command) -> Result<()> {
    match command {
        Command::Run(args) => run::run(&args),
        Command::Chat(args) => chat::chat(&args.shared),
        Command::Serve(args) => serve::serve(&args),
        Command::Eval(args) => eval::eval(&args),
        Command::Tokenize(args) => tokens::tokenize(&args),
        Command::Detokenize(args) => tokens::detokenize(&args),
        Command::Render(args) => render::render(&args),
        Command::Plan(args) => plan::plan(&args),
        Command::Info(args) => info::info(&args.shared),
        Command::Bench(args) => bench::bench(&args),
        Command::Perplexity(args) => perplexity::perplexity(&args),
        Command::Synth(args) => convert::synth(&args),
        Command::Convert(args) => convert::convert(&args),
        Command::Download(args) => download::download(&args),
        Command::List(args) => store::list(&args),
        Command::Remove(args) => store::remove(&args),
        Command::Verify(args) => verify::verify(&args),
        Command::Version(args) => version::version(&args),
        Command::Completions { shell } => crate::output::write(crate::args::completions(shell)),
    }
}
