//! Trying the side files out before any weight is converted.

use std::path::Path;

use waste_format::GenerationConfig;
use waste_model::tokenizer::{self, Tokenizer};

use super::{
    CHAT_FILE, GENERATION, RANKS, RELEASED_RANKS, SPECIALS, SideFiles, TEMPLATE, TOKENIZER,
    TOKENIZER_CONFIG,
};
use crate::source::SourceFiles;
use crate::{Error, Result};

/// Checks that a model with `vocab` token ids will open with these side files, made from `files`.
pub(crate) fn check(side_files: &SideFiles, files: &SourceFiles, vocab: usize) -> Result<()> {
    if let Some((_, text)) = side_files.iter().find(|(name, _)| *name == GENERATION) {
        let location = files.locate(GENERATION);
        let json = waste_format::parse_json(text, location.as_ref())?;
        let config =
            GenerationConfig::from_json(&json).map_err(|fault| fault.in_file(&location))?;
        if !config.unapplied.is_empty() {
            let names = config.unapplied.join(", ");
            tracing::warn!("{location}: not implemented, so replies are sampled without: {names}");
        }
    }
    let in_source = |error| in_source(files, error);
    let Some(tokenizer) = open_tokenizer(side_files)?.transpose().map_err(in_source)? else {
        return Ok(());
    };
    // As when the container is opened, a `tokenizer.json` may leave any number of rows unused.
    let is_json = side_files.iter().any(|(name, _)| *name == TOKENIZER);
    let rows = if is_json { vocab.min(tokenizer.vocab_size()) } else { vocab };
    tokenizer.check_fit(rows).map_err(in_source)?;
    if is_json && tokenizer.vocab_size() > vocab {
        tracing::warn!(
            "the model has no rows for the added tokens from id {vocab} on, so it cannot read them"
        );
    }
    Ok(())
}

/// An error of the tokenizer, told as one of the release in `files`.
pub(super) fn in_source(files: &SourceFiles, error: tokenizer::Error) -> Error {
    match error {
        tokenizer::Error::Damaged { path, reason, .. } => blame(files, &path, reason),
        tokenizer::Error::Unsupported { path, what, .. } => {
            blame(files, &path, format!("not supported: {what}"))
        }
        other => Error::checkpoint(files.locate(TOKENIZER), other),
    }
}

/// An error that names the file of the release which the side file at `path` is made from.
fn blame(files: &SourceFiles, path: &Path, reason: String) -> Error {
    let name = match path.file_name().and_then(|name| name.to_str()).unwrap_or(TOKENIZER) {
        SPECIALS | CHAT_FILE => TOKENIZER_CONFIG,
        RANKS if matches!(files.read(RELEASED_RANKS), Ok(Some(_))) => RELEASED_RANKS,
        TEMPLATE if matches!(files.read(TEMPLATE), Ok(None)) => TOKENIZER_CONFIG,
        same => same,
    };
    Error::checkpoint(files.locate(name), reason)
}

/// Tries to open the tokenizer in `side_files`, if they have one. It is read from a temporary
/// folder, because the output folder must stay as it is if the conversion is refused.
pub(crate) fn open_tokenizer(
    side_files: &SideFiles,
) -> Result<Option<tokenizer::Result<Tokenizer>>> {
    if !side_files.iter().any(|(name, _)| [RANKS, TOKENIZER].contains(name)) {
        return Ok(None);
    }
    let dir = tempfile::tempdir().map_err(Error::io(&std::env::temp_dir()))?;
    for (name, bytes) in side_files {
        let path = dir.path().join(name);
        std::fs::write(&path, bytes).map_err(Error::io(&path))?;
    }
    Ok(Some(Tokenizer::open(dir.path())))
}
