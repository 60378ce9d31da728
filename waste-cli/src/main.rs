//! The `waste` command.

fn main() {}
