//! An output head that a checkpoint stores although its config ties the head to the embeddings.
//!
//! It is often a plain copy of the embeddings, and is then left out. But fine-tuning can train the
//! two apart and leave the config as it was. The stored head is then used, as transformers does.

use std::path::Path;
use std::sync::Arc;

use waste_format::{Manifest, Model, TRUNK_FILE};

use crate::Result;
use crate::disk::file_size;
use crate::progress::Reporter;
use crate::source::{Checkpoint, Prefetch, Shards, SourceFiles, Span};

const TIE_KEY: &str = "tie_word_embeddings";
/// About this many weights of each tensor are compared at a time.
const CHUNK_ELEMENTS: usize = 1 << 21;

/// A head that the config does not call for.
pub(super) struct StoredHead {
    /// The model with a head of its own. Its config says so too, so every reader of the manifest
    /// looks for the head.
    pub untied: Model,
    /// Where the head lies, or `None` while its shard is pending.
    pub span: Option<Span>,
}

/// What a [`StoredHead`] is judged by.
pub(super) struct HeadComparison<'a> {
    pub files: &'a Arc<SourceFiles>,
    pub shards: &'a Shards,
    pub embedding: &'a Span,
    /// The layout of the container without the head.
    pub tied: &'a Manifest,
    /// The output folder.
    pub out: &'a Path,
    /// Whether this run leaves the trunk to another.
    pub skips_trunk: bool,
}

impl StoredHead {
    /// Binds the head, if `model` is tied and the checkpoint has one of the right shape.
    pub fn bind(model: &Model, checkpoint: &Checkpoint) -> Option<Self> {
        if model.head.is_some() {
            return None;
        }
        let mut config = model.config().clone();
        config[TIE_KEY] = false.into();
        if let Some(flag) = config.get_mut("_outer").and_then(|outer| outer.get_mut(TIE_KEY)) {
            *flag = false.into();
        }
        let untied = Model::from_config(&config).ok()?;
        let head = untied.head.as_ref()?;
        let span = match checkpoint.bind_if_pending(&head.name) {
            true => None,
            false => Some(checkpoint.bind(head).ok()?),
        };
        Some(Self { untied, span })
    }

    /// Whether the container must hold the head, because it differs from the embeddings.
    pub fn is_needed(&self, comparison: &HeadComparison, reporter: &mut Reporter) -> Result<bool> {
        let &HeadComparison { files, shards, embedding, tied, out, skips_trunk } = comparison;
        let trunk_bytes = file_size(&out.join(TRUNK_FILE)).unwrap_or_default();
        // A run that neither writes the trunk nor finds one cannot finish, so it need not know.
        let Some(head) = self.span.as_ref().filter(|_| !skips_trunk || trunk_bytes.is_some())
        else {
            return Ok(false);
        };
        if head.shards().chain(embedding.shards()).any(|name| shards.reclaimed.contains(name)) {
            // Shards are reclaimed only after the trunk is written, so its size shows the answer.
            let is_tied = trunk_bytes == Some(tied.trunk_file_bytes());
            if is_tied {
                tracing::warn!(
                    "the trunk has no {}, which can no longer be compared with the embeddings",
                    head.name
                );
            }
            return Ok(!is_tied);
        }

        let step = CHUNK_ELEMENTS.next_multiple_of(self.untied.hidden);
        let pair = |first: usize| {
            [embedding, head].map(|span| span.slice(first, step.min(head.elements - first)))
        };
        let pairs: Vec<_> = (0..head.elements).step_by(step).map(pair).collect();
        // A trained head differs from its first rows on, so those are read before all others.
        for pairs in [&pairs[..1], &pairs[1..]] {
            let mut results = Prefetch::start(files, pairs.to_vec(), 1, differ)?;
            for _ in pairs {
                if results.next(reporter)? {
                    tracing::warn!(
                        "the config ties the head to the embeddings, but {} differs from them, so \
                         it is used",
                        head.name
                    );
                    return Ok(true);
                }
                reporter.report()?;
            }
        }
        Ok(false)
    }
}

/// Whether two spans of the same length have other values, whatever their encodings.
fn differ(files: &SourceFiles, pair: &[Span; 2]) -> Result<bool> {
    let (weights, count) = (Span::read_all(files, pair)?, pair[0].elements);
    Ok(weights[0].decode(0, count)? != weights[1].decode(0, count)?)
}
