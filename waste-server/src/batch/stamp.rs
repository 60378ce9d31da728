//! The `waste` member of a row, from which a later run learns what the row answers.
//!
//! Each row carries all of that, so the output is the only record of what is done, and no kill can
//! leave it at odds with another file.

use std::path::Path;

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};
use waste_model::format::{self, Manifest};
use waste_model::{Observer, Sampling};

use super::digest::Digest;
use super::error::ask;
use super::spool::Entry;
use super::{Error, Shard};
use crate::Settings;
use crate::memory::Budget;

pub(super) const VERSION: u32 = 1;

/// What a row was made from.
#[derive(Serialize, Deserialize)]
pub(super) struct Stamp {
    pub version: u32,
    pub model: Digest,
    pub shard: String,
    /// The settings that a request has unless it gives its own.
    pub defaults: Digest,
    /// The text of the line. In an error row it also covers whatever else may have caused the error.
    pub input: Digest,
}

/// Makes the stamps of one run.
pub(super) struct Stamper {
    pub model: Digest,
    pub shard: Shard,
    pub defaults: Digest,
    /// The most bytes in a line.
    pub line_bytes: usize,
    /// Whether a line may be refused for what is in another file, which no stamp covers.
    pub reads_files: bool,
    /// The limits and the release, under which a line that was refused may pass.
    limits: Digest,
}

impl Stamper {
    pub fn new(
        dir: &Path,
        settings: &Settings,
        budget: &Budget,
        shard: Shard,
        observer: &mut dyn Observer,
    ) -> Result<Self, Error> {
        let model = identify(dir, observer).map_err(|error| match error {
            format::Error::Cancelled => waste_model::Error::Cancelled,
            other => other.into(),
        })?;
        let Settings { system, template_variables, thinking, effort, parse_special, .. } = settings;
        let sampling = (settings.sampling)(Sampling::default());
        let defaults = (sampling, system, template_variables, thinking, effort, parse_special);
        let mut defaults = format!("{defaults:?}");
        // So no run goes on from replies that were begun with another preference for cached experts.
        if budget.plan.prefer_cached() > 0.0 {
            defaults += &format!(" {}", budget.plan.prefer_cached());
        }
        let (limits, takes_images) = (budget.limits, budget.plan.decoding_bytes > 0);
        let sizes = (limits.context, limits.body_bytes(), limits.constraint_bytes);
        let all = (sizes, settings.max_tokens, takes_images, env!("CARGO_PKG_VERSION"));
        Ok(Self {
            model,
            shard,
            defaults: Digest::of(defaults),
            line_bytes: limits.body_bytes(),
            reads_files: settings.local_images,
            limits: Digest::of(format!("{all:?}")),
        })
    }

    /// The stamp for the answer to a line, or for its error row.
    pub fn stamp(&self, entry: &Entry, is_error: bool) -> Stamp {
        let input = if is_error { self.error_digest(entry) } else { entry.digest };
        let Self { model, shard, defaults, .. } = *self;
        Stamp { version: VERSION, model, shard: shard.to_string(), defaults, input }
    }

    /// Whose the work of this `model` and `shard` is, if it is not this batch's, and what would go on
    /// from it.
    pub fn mismatch(&self, model: Digest, shard: &str) -> Option<String> {
        let ours = self.shard.to_string();
        if model != self.model {
            Some("another model; go on with that model".into())
        } else if shard != ours {
            Some(format!("shard {shard}, and this is shard {ours}; go on with that shard"))
        } else {
            None
        }
    }

    /// A digest of all that can make a line fail. Its error row stands as long as this is the same.
    pub fn error_digest(&self, entry: &Entry) -> Digest {
        let fault = entry.fault.as_ref().map_or("", |fault| &fault.message);
        Digest::of(format!("{} {} {} {fault}", entry.digest, self.defaults, self.limits))
    }

    /// A digest of all that the replies to a line depend on.
    pub fn reply_digest(&self, entry: &Entry) -> Digest {
        Digest::of(format!("{} {} {}", entry.digest, self.defaults, self.model))
    }
}

/// A digest of a container's config and weights, which a copy of it shares.
fn identify(dir: &Path, observer: &mut dyn Observer) -> Result<Digest, format::Error> {
    let manifest = Manifest::load(dir)?;
    let mut config = manifest.model().config().clone();
    config.sort_all_objects();
    let mut hasher = Sha256::new_with_prefix(config.to_string());
    for checksum in manifest.weight_checksums(dir, || ask(observer))? {
        hasher.update(checksum.to_le_bytes());
    }
    Ok(Digest::finish(hasher))
}
