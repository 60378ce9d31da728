//! The `waste` command: it parses, calls the libraries and prints.

mod args;
mod commands;
mod environment;
mod failure;
mod images;
mod input;
mod interrupt;
mod models;
mod output;
mod progress;
mod units;
mod watcher;

use std::process::ExitCode;

fn main() -> ExitCode {
    output::show_warnings();
    let result = args::parse().and_then(|command| {
        interrupt::install();
        commands::dispatch(command)
    });
    progress::clear();
    result.map_or_else(|error| failure::report(&error), |()| ExitCode::SUCCESS)
}
