//! Finding and reading a folder's tokenizer files.

mod config;
mod read;
mod tiktoken;
mod tokenizer_json;

use std::fs;
use std::path::{Path, PathBuf};

pub(crate) use config::Config;
pub(crate) use read::{read_json, read_text};

use crate::text::bpe::{MAX_PIECE, Scratch};
use crate::text::encoder::Encoder;
use crate::text::split::RUN;
use crate::{Error, Result};

/// The memory that does not depend on the files: code, automata and their caches, the template
/// engine and the time zone.
const FIXED_BYTES: u64 = 8 << 20;

/// What a vocabulary file and its companions define.
pub(crate) struct LoadedVocabulary {
    pub encoder: Encoder,
    pub bos: Option<u32>,
    pub eos: Option<u32>,
    /// The fewest token ids that a model with this vocabulary can have.
    pub min_rows: usize,
}

/// Returns the built-in chat template for a vocabulary, given whether it has an added token of each name.
type BuiltInTemplate = fn(&dyn Fn(&str) -> bool) -> Option<&'static str>;

enum Vocabulary {
    Ranks(PathBuf),
    Json(PathBuf),
}

/// The tokenizer files that a folder has.
pub(crate) struct Files {
    vocabulary: Vocabulary,
    specials: Option<PathBuf>,
    pub config: Option<PathBuf>,
    pub chat_json: Option<PathBuf>,
    pub template: Option<PathBuf>,
}

impl Files {
    pub fn find(dir: &Path) -> Result<Self> {
        let entries = fs::read_dir(dir).map_err(|cause| Error::io(dir, cause))?;
        let names = entries.map(|entry| entry.map(|entry| entry.file_name()));
        let names: Vec<_> = names.collect::<Result<_, _>>().map_err(|e| Error::io(dir, e))?;
        let find = |wanted: &str| {
            // The lower-case spelling sorts last, so it wins over any other.
            let name = names.iter().filter(|name| name.eq_ignore_ascii_case(wanted)).max();
            name.map(|name| dir.join(name))
        };
        let specials = find("specials.json");
        let tiktoken = find("tiktoken.model");
        // Beside tokenizer.json alone, tokenizer.model is usually a SentencePiece model.
        let is_kimi = specials.is_some() || tiktoken.is_some();
        let vocabulary = match (find("tokenizer.model").or(tiktoken), find("tokenizer.json")) {
            (Some(ranks), json) if is_kimi || json.is_none() => Vocabulary::Ranks(ranks),
            (_, Some(json)) => Vocabulary::Json(json),
            _ => return Err(Error::NoTokenizer { dir: dir.into() }),
        };
        Ok(Self {
            vocabulary,
            specials,
            config: find("tokenizer_config.json"),
            chat_json: find("chat.json"),
            template: find("chat_template.jinja"),
        })
    }

    pub fn vocabulary_path(&self) -> &Path {
        let (Vocabulary::Ranks(path) | Vocabulary::Json(path)) = &self.vocabulary;
        path
    }

    /// Whether any file gives the names of the control tokens.
    pub fn names_controls(&self) -> bool {
        matches!(self.vocabulary, Vocabulary::Json(_))
            || self.specials.is_some()
            || self.config.is_some()
    }

    pub fn read_config(&self) -> Result<Config> {
        self.config.as_deref().map_or_else(|| Ok(Config::default()), read_json)
    }

    pub fn read_vocabulary(
        &self,
        config: &Config,
        built_in_template: BuiltInTemplate,
    ) -> Result<LoadedVocabulary> {
        match &self.vocabulary {
            Vocabulary::Json(path) => {
                tokenizer_json::read(path, config, &self.chat_text(config), built_in_template)
            }
            Vocabulary::Ranks(path) => match (&self.specials, &self.config) {
                (Some(specials), _) => {
                    tiktoken::read(path, tiktoken::read_specials(specials)?, specials)
                }
                (None, Some(source)) => tiktoken::read(path, config.added_tokens(), source),
                (None, None) => tiktoken::read(path, Vec::new(), path),
            },
        }
    }

    /// The text of all the folder's chat formats. Their faults are left for their readers to report.
    fn chat_text(&self, config: &Config) -> String {
        let json =
            self.chat_json.as_deref().and_then(|path| read_json::<serde_json::Value>(path).ok());
        let template = self.template.as_deref().and_then(|path| read_text(path).ok());
        let texts =
            [json.map(|json| json.to_string()), template, config.chat_template().map(Into::into)];
        texts.into_iter().flatten().collect()
    }

    /// Returns an upper bound on the memory that the tokenizer takes.
    ///
    /// A file is in memory whole beside the tables built from it, and the allocator need not give
    /// it back before the longest piece is merged. The factors cover files without indentation.
    pub fn memory_estimate(&self) -> u64 {
        let size = |path: &PathBuf| fs::metadata(path).map_or(0, |m| m.len().min(read::MAX_BYTES));
        let vocabulary = match &self.vocabulary {
            Vocabulary::Ranks(path) => 4 * size(path) + Scratch::bytes(RUN * char::MAX_LEN_UTF8),
            Vocabulary::Json(path) => 5 * size(path) + Scratch::bytes(MAX_PIECE),
        };
        let small = [&self.specials, &self.config, &self.chat_json, &self.template];
        FIXED_BYTES + vocabulary + 32 * small.into_iter().flatten().map(size).sum::<u64>()
    }
}
