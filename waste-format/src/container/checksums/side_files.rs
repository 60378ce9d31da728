//! Checksums of the tokenizer, chat, sampling and vision files.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::json::{hash_value, select};
use crate::files::fields::Fields;
use crate::files::file_size;
use crate::{Error, FieldError, GenerationConfig, Manifest, decode_text, read_json};

const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
/// The side files that decide what a token id means, and are therefore checked at open.
const VOCABULARY_FILES: [&str; 3] = ["tokenizer.model", "specials.json", "tokenizer.json"];
/// The side files that hold a chat format.
const CHAT_FILES: [&str; 2] = ["chat.json", "chat_template.jinja"];
/// The side files that people may edit. Their checksums only show whether they did.
const SETTINGS_FILES: [&str; 5] =
    [TOKENIZER_CONFIG, CHAT_FILES[0], CHAT_FILES[1], "vision.json", GenerationConfig::FILE_NAME];
/// The keys of `tokenizer_config.json` that belong to the vocabulary.
const TOKEN_KEYS: [&str; 5] =
    ["added_tokens_decoder", "bos_token", "eos_token", "pad_token", "unk_token"];
const MAX_SIDE_FILE_BYTES: u64 = 256 << 20;

/// The checksums of the side files that a container had when it was sealed.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct SideFiles {
    files: Vec<(&'static str, u32)>,
    /// The checksum of the [`TOKEN_KEYS`].
    special_tokens: Option<u32>,
}

impl SideFiles {
    /// Reads them from a manifest's `checksums`.
    pub fn parse(checksums: &Fields) -> Result<Self, FieldError> {
        let mut files = Vec::new();
        if let Some(listed) = checksums.object("side_files")? {
            for name in VOCABULARY_FILES.into_iter().chain(SETTINGS_FILES) {
                files.extend(listed.crc(name)?.map(|crc| (name, crc)));
            }
        }
        Ok(Self { files, special_tokens: checksums.crc("special_tokens")? })
    }

    /// Adds them to a manifest's `checksums`.
    pub fn write(&self, checksums: &mut Value) {
        checksums["side_files"] = self.files.iter().copied().collect();
        super::set_crc(checksums, "special_tokens", self.special_tokens);
    }

    /// Computes them from the files in `dir`.
    pub fn record(dir: &Path) -> Result<Self, Error> {
        let mut files = Vec::new();
        for name in VOCABULARY_FILES.into_iter().chain(SETTINGS_FILES) {
            if let Some(path) = find(dir, name)? {
                files.push((name, hash_text(&path)?));
            }
        }
        let config = find(dir, TOKENIZER_CONFIG)?;
        Ok(Self { files, special_tokens: config.as_deref().map(hash_special_tokens).transpose()? })
    }

    fn crc(&self, name: &str) -> Option<u32> {
        self.files.iter().find(|(listed, _)| *listed == name).map(|&(_, crc)| crc)
    }

    /// The recorded files that decide what a token id means.
    pub fn vocabulary(&self) -> impl Iterator<Item = &'static str> {
        let files = VOCABULARY_FILES.into_iter().filter(|name| self.crc(name).is_some());
        files.chain(self.special_tokens.map(|_| TOKENIZER_CONFIG))
    }

    /// Checks one of the [`vocabulary`](Self::vocabulary) files, if it is there.
    pub fn check(&self, dir: &Path, name: &str) -> Result<(), Error> {
        let Some(path) = find(dir, name)? else { return Ok(()) };
        let (what, is_intact) = match name {
            TOKENIZER_CONFIG => {
                ("its special tokens", self.special_tokens == Some(hash_special_tokens(&path)?))
            }
            _ => ("its text", self.crc(name) == Some(hash_text(&path)?)),
        };
        if is_intact {
            return Ok(());
        }
        let reason = format!(
            "the checksum of {what} is not the manifest's, so the file is damaged or from another \
             container; copy it again, or repeat the conversion. {}",
            super::how_to_seal(dir)
        );
        Err(Error::invalid(&path, reason))
    }

    /// Fails if the [`vocabulary`](Self::vocabulary) file `name` is missing.
    pub fn require(&self, dir: &Path, name: &str) -> Result<(), Error> {
        let reason = || format!("missing; copy it again. {}", super::how_to_seal(dir));
        find(dir, name)?.map(drop).ok_or_else(|| Error::invalid(&dir.join(name), reason()))
    }

    /// Fails if the tokenizer is there but lacks one of its files. A container with no tokenizer at
    /// all still runs token ids.
    pub fn check_complete(&self, dir: &Path) -> Result<(), Error> {
        if find(dir, "tokenizer.model")?.or(find(dir, "tokenizer.json")?).is_none() {
            return Ok(());
        }
        self.vocabulary().try_for_each(|name| self.require(dir, name))
    }
}

impl Manifest {
    /// Whether the container had the side file `name` when its checksums were recorded.
    pub fn has_side_file(&self, name: &str) -> bool {
        self.checksums.side_files.crc(name).is_some()
    }

    /// The files in `dir` that people may edit, and that have changed or gone since their checksums
    /// were recorded.
    pub fn edited_files(&self, dir: impl AsRef<Path>) -> Vec<PathBuf> {
        let (dir, recorded) = (dir.as_ref(), &self.checksums.side_files);
        let is_edited = |name: &&str| {
            let now = || hash_text(&find(dir, name).ok()??).ok();
            recorded.crc(name).is_some_and(|crc| now() != Some(crc))
        };
        SETTINGS_FILES.into_iter().filter(is_edited).map(|name| dir.join(name)).collect()
    }

    /// A file with the chat format that the container in `dir` was made with, and no longer has.
    pub fn missing_chat_file(&self, dir: impl AsRef<Path>) -> Option<PathBuf> {
        let (dir, recorded) = (dir.as_ref(), &self.checksums.side_files);
        let is_missing =
            |name: &&str| recorded.crc(name).is_some() && matches!(find(dir, name), Ok(None));
        CHAT_FILES.into_iter().find(is_missing).map(|name| dir.join(name))
    }
}

fn hash_special_tokens(path: &Path) -> Result<u32, Error> {
    Ok(hash_value(&select(&read_json(path)?, &TOKEN_KEYS)))
}

/// The CRC of a text as UTF-8 without white space, which is the same however an editor saves it.
fn hash_text(path: &Path) -> Result<u32, Error> {
    if file_size(path)? > MAX_SIDE_FILE_BYTES {
        return Err(Error::invalid(path, "larger than the 256 MiB allowed for a side file"));
    }
    let bytes = fs::read(path).map_err(Error::io(path))?;
    // Whether the file is sound text is for its reader to say.
    let mut text = decode_text(&bytes, path).map_or_else(|_| bytes.clone(), Into::into);
    text.retain(|byte| !matches!(byte, b' ' | b'\t' | b'\r' | b'\n'));
    Ok(crc32fast::hash(&text))
}

/// A side file in any letter case. Lower case sorts last and wins, as it does for the tokenizer.
pub(in crate::container) fn find(dir: &Path, name: &str) -> Result<Option<PathBuf>, Error> {
    let mut found = None;
    for entry in fs::read_dir(dir).map_err(Error::io(dir))? {
        let spelling = entry.map_err(Error::io(dir))?.file_name();
        if spelling.eq_ignore_ascii_case(name) {
            found = found.max(Some(spelling));
        }
    }
    Ok(found.map(|spelling| dir.join(spelling)))
}
