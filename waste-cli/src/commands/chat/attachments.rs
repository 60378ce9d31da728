//! The texts of `--file` and `/file`, which wait for the next message.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use waste_model::Model;
use waste_model::io::{format_size, format_size_down};
use waste_model::tokenizer::Mode;

use crate::input::{self, SEPARATOR};
use crate::output::notice;

struct Attachment {
    /// The name that the model is told if there are several files.
    name: String,
    text: String,
    is_from_option: bool,
}

#[derive(Default)]
pub struct Attachments(Vec<Attachment>);

impl Attachments {
    /// Holds the `text` of `--file`.
    pub fn from_option(path: &Path, text: String) -> Self {
        Self(vec![Attachment { name: name_of(path), text, is_from_option: true }])
    }

    /// Adds all of the files, or none. Together with those that wait they may have `max_bytes`.
    pub fn add(&mut self, paths: &[PathBuf], model: &Model, max_bytes: usize) -> Result<()> {
        let (mut added, mut bytes) =
            (Vec::new(), self.0.iter().map(|own| own.text.len()).sum::<usize>());
        for path in paths {
            let text = input::read_attachment(path, model)?;
            bytes += text.len();
            ensure!(
                bytes <= max_bytes,
                "{}: the files of one message may have {} together",
                path.display(),
                format_size_down(max_bytes as u64),
            );
            added.push(Attachment { name: name_of(path), text, is_from_option: false });
        }
        for (path, file) in paths.iter().zip(&added) {
            let (path, size) = (path.display(), format_size(file.text.len() as u64));
            notice(format_args!("{path}: {size} of text go with the next message"));
        }
        self.0.extend(added);
        Ok(())
    }

    /// Fails if a text of `/file` would not stay text in a raw conversation, whose messages are markup.
    pub fn require_no_markup(&self, model: &Model) -> Result<()> {
        let tokenizer = model.tokenizer()?;
        for Attachment { name, text, .. } in self.0.iter().filter(|own| !own.is_from_option) {
            let whole = [&name[..], text].join(SEPARATOR);
            ensure!(
                tokenizer.encode(&whole, Mode::Markup)? == tokenizer.encode(&whole, Mode::Text)?,
                "{name} spells a control token, which would not stay text without a chat format",
            );
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `message` and the texts, with a blank line between each two. Several files have their names above them.
    pub fn after(&self, message: &str) -> String {
        let mut whole = message.to_owned();
        for Attachment { name, text, .. } in &self.0 {
            if !whole.is_empty() {
                whole += SEPARATOR;
            }
            if self.0.len() > 1 {
                whole += &format!("{name}:\n");
            }
            whole += text;
        }
        whole
    }

    /// Forgets the texts, and returns where they came from if there were any.
    pub fn clear(&mut self) -> Option<&'static str> {
        let is_option = self.0.drain(..).next_back()?.is_from_option;
        Some(if is_option { "--file" } else { "/file" })
    }

    /// Forgets the texts of `/file`. That of `--file` waits for the first message that is answered.
    pub fn reset(&mut self) {
        self.0.retain(|own| own.is_from_option);
    }
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
