//! Shows the tokens of a text.

use waste_tokenizer::{Mode, Tokenizer};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [dir, text] = &arguments[..] else { return Err("usage: tokens FOLDER TEXT".into()) };
    let tokenizer = Tokenizer::open(dir)?;
    for id in tokenizer.encode(text, Mode::Text)? {
        println!("{id:7} {:?}", tokenizer.decode(&[id]));
    }
    Ok(())
}
