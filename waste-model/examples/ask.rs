//! Asks a model one question after another, and streams its replies:
//!
//! `cargo run --release --example ask -- CONTAINER "Why is the sky blue?" "And at sunset?"`

use std::error::Error;
use std::io::{self, Write};
use std::ops::ControlFlow;

use waste_model::{Conversation, Generation, Model, Options};

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let container = arguments.next().ok_or("give a container, then questions")?;

    // The default options choose a RAM budget, the threads and the kernels for this machine.
    let model = Model::open(container, &Options::default())?;
    let mut conversation = Conversation::new(&model)?;
    let generation = Generation::new().max_tokens(256);

    let mut out = io::stdout();
    for question in arguments {
        // `()` watches nothing. An `Observer` in its place would see the prompt's progress.
        let reply = conversation.say(&question, &generation, &mut (), |piece| {
            match write!(out, "{}", piece.text).and_then(|()| out.flush()) {
                Ok(()) => ControlFlow::Continue(()),
                Err(_) => ControlFlow::Break(()),
            }
        })?;
        writeln!(out, "\n[{} tokens, {:.1} a second]", reply.tokens.len(), reply.decode.rate())?;
    }
    Ok(())
}
