//! Reads a text file that is to go with a message.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use encoding_rs::{Encoding, UTF_8};
use waste_model::Model;

use super::{BLOCK, Newlines, Text};

/// Returns the text of a file as `--file` would, unless it is no text or cannot fit the context.
pub fn read_attachment(path: &Path, model: &Model) -> Result<String> {
    let name = || path.display().to_string();
    // Reading a pipe or a terminal may never end.
    let found = path.metadata().with_context(name)?;
    ensure!(!found.is_dir(), "{}: a folder, not a file", name());
    ensure!(found.is_file(), "{}: not a regular file", name());
    let mut head = Vec::new();
    let read = File::open(path).and_then(|file| file.take(BLOCK as u64).read_to_end(&mut head));
    read.with_context(name)?;
    ensure!(
        !is_binary(&head),
        "{}: not a text file; /file takes UTF-8, or UTF-16 with a byte order mark, and /image takes \
         an image",
        name(),
    );
    // A file that is named `-` is not standard input here.
    let mut text =
        Text::from_file(if path == "-" { Path::new("./-") } else { path }, Newlines::Unix)?;
    let (plan, advise) = (model.plan(), |tokens| Ok(model.context_advice(tokens + 1)));
    text.check(model.tokenizer()?, plan, plan.ctx, advise)?;
    let text = text.into_whole()?;
    ensure!(!text.trim().is_empty(), "{}: it has no text", name());
    Ok(text)
}

/// Whether a file that starts with `head` is no text. A PDF may start without a NUL byte.
fn is_binary(head: &[u8]) -> bool {
    let is_utf16 = Encoding::for_bom(head).is_some_and(|(encoding, _)| encoding != UTF_8);
    !is_utf16 && (head.contains(&0) || head.starts_with(b"%PDF-"))
}
