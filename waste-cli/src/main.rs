//! The `waste` command. It parses its arguments, calls the libraries and prints the results.
//!
//! [`args`] defines the command line, and [`commands`] has a module for each command. [`input`]
//! reads prompts, and [`output`] and [`progress`] write to the terminal.

mod args;
mod commands;
mod environment;
mod exit;
mod failure;
mod images;
mod input;
mod interrupt;
mod markdown;
mod models;
mod observer;
mod output;
mod progress;
mod reply_printer;
mod units;

use std::process::ExitCode;

use waste_model::io::{disable_power_throttling, raise_open_file_limit};

/// This is far more than a large model on several drives and a server's connections need together.
const OPEN_FILES: u64 = 1 << 16;

fn main() -> ExitCode {
    // Most work runs as well without any of these, so a system that refuses one is no error.
    let _ = raise_open_file_limit(OPEN_FILES);
    let _ = disable_power_throttling();
    #[cfg(unix)]
    let _ = interrupt::survive_file_size_limit();
    output::show_warnings();
    let result = args::parse().and_then(|command| {
        interrupt::install();
        commands::dispatch(command)
    });
    progress::clear();
    result.map_or_else(|error| exit::report(&error), |()| ExitCode::SUCCESS)
}
