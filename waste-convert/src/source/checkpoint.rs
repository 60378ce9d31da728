//! The tensors of a safetensors checkpoint, bound by name and shape.

use std::cell::Cell;
use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use waste_format::model::Moe;
use waste_format::{ExpertFormat, Model, Part, Role, Tensor, decode_text};

use super::encodings::{ENCODINGS, Encoding, Recognized, stacked};
use super::shard_header::{Shard, StoredTensor};
use super::{
    INDEX_FILE, Index, MissingShards, Prefetch, SINGLE_FILE, Shards, SourceFiles, Span,
    UnboundTensors,
};
use crate::progress::Reporter;
use crate::{Error, Result};

/// The headers of every shard. They take about 300 bytes a tensor, so they are dropped once the
/// tensors are bound.
pub(crate) struct Checkpoint<'a> {
    /// The model that the checkpoint's config describes.
    model: &'a Model,
    /// The path or address of the index, or of the only shard, for errors.
    location: String,
    tensors: HashMap<Arc<str>, Entry>,
    pub shards: Shards,
}

/// What is known of one stored tensor.
struct Entry {
    /// It is `None` if the tensor's shard is pending.
    stored: Option<StoredTensor>,
    is_bound: Cell<bool>,
}

/// A tensor of the model, as the checkpoint stores it.
struct Found<'a> {
    span: Span,
    /// Its shape, counted in weights.
    shape: Vec<usize>,
    /// The stored tensors that make it up.
    entries: Vec<&'a Entry>,
}

impl<'a> Checkpoint<'a> {
    /// Reads and checks the header of every shard, so that a missing or short one fails now, unless
    /// `missing` allows it.
    pub fn open(
        files: &Arc<SourceFiles>,
        model: &'a Model,
        missing: MissingShards,
        reporter: &mut Reporter,
    ) -> Result<Self> {
        let index_at = files.locate(INDEX_FILE);
        let bytes = Prefetch::one(files, |files| files.read(INDEX_FILE), reporter)?;
        let text = bytes.as_deref().map(|bytes| decode_text(bytes, Path::new(&index_at)));
        let text = text.transpose()?;
        let index = text.as_deref().map(|text| Index::parse(text, &index_at)).transpose()?;
        let (names, missing) = match &index {
            Some(index) => (index.shards(), missing),
            None => ([SINGLE_FILE].into(), MissingShards::Refuse),
        };

        let names: Vec<Arc<str>> = names.into_iter().map(Arc::from).collect();
        let read = |files: &SourceFiles, name: &Arc<str>| Ok(Shard::read(files, name));
        let mut headers = Prefetch::start(files, names.clone(), 1, read)?;
        // The table is sized at the start, because growing it would need its memory twice.
        let count = index.as_ref().map_or(0, |index| index.entries().len());
        let (mut tensors, mut shards) = (HashMap::with_capacity(count), Shards::default());
        for name in &names {
            let shard = shards.add(files, name, headers.next(reporter)?, missing)?;
            for stored in shard.into_iter().flat_map(|shard| shard.tensors) {
                // If a tensor is in two shards, only the copy that the index names counts.
                if !index.as_ref().is_some_and(|index| index.has_elsewhere(&stored.name, name)) {
                    tensors.insert(stored.name.clone(), Entry::new(Some(stored)));
                }
            }
        }
        let entries = index.iter().flat_map(Index::entries);
        for (tensor, _) in entries.filter(|(_, shard)| shards.pending.contains(*shard)) {
            tensors.insert(tensor.into(), Entry::new(None));
        }
        let location = if index.is_some() { index_at } else { files.locate(SINGLE_FILE) };
        Ok(Self { model, location, tensors, shards })
    }

    /// Whether any part of the tensor `name` lies in a pending shard. If so, all of its parts count
    /// as bound.
    pub fn bind_if_pending(&self, name: &str) -> bool {
        if self.shards.pending.is_empty() {
            return false;
        }
        let names = self.candidates(name).flat_map(|(_, names)| names);
        let entries: Vec<_> = names.filter_map(|name| self.tensors.get(&*name)).collect();
        let is_pending = entries.iter().any(|entry| entry.stored.is_none());
        if is_pending {
            mark_bound(&entries);
        }
        is_pending
    }

    /// Binds the whole of a trunk tensor.
    pub fn bind(&self, tensor: &Tensor) -> Result<Span> {
        let found = self.find(&tensor.name)?;
        let fits = match tensor.role {
            Role::DecayLog => found.span.elements >= tensor.elements(),
            role if role.is_matrix() && role != Role::Vision => found.shape == tensor.shape,
            _ => found.span.elements == tensor.elements(),
        };
        if !fits {
            return Err(self.wrong_shape(&found, &tensor.shape));
        }
        mark_bound(&found.entries);
        Ok(found.span.slice(0, tensor.elements()))
    }

    /// Binds one matrix of one expert.
    pub fn bind_expert(&self, moe: &Moe, expert: usize, part: Part) -> Result<Span> {
        let source = moe.source(expert, part);
        let found = self.find(&source.name)?;
        if found.shape != source.shape {
            return Err(self.wrong_shape(&found, &source.shape));
        }
        mark_bound(&found.entries);
        let weights = stacked::matrix_weights(moe, &source);
        Ok(found.span.slice(weights.start, weights.len()))
    }

    /// The weight format that keeps the routed experts as they are released, going by the first.
    pub fn released_format(&self) -> ExpertFormat {
        let name = self.model.moe().source(0, Part::Gate).name;
        let format = match self.find(&name) {
            Ok(found) => found.span.same_bytes_as(),
            // Its shard is pending, so only names are known. If they fit several encodings, the
            // config decides.
            Err(_) => self
                .candidates(&name)
                .filter(|(_, names)| names.iter().all(|name| self.tensors.contains_key(&**name)))
                .map(|(encoding, _)| encoding.same_bytes_as)
                .min_by_key(|&format| format != Some(self.model.released_experts()))
                .flatten(),
        };
        format.unwrap_or(ExpertFormat::Bf16)
    }

    /// The tensors that have not been bound, judged by the family's list and the user's `patterns`.
    pub fn unbound(&self, patterns: &[String]) -> UnboundTensors {
        let unbound = self.tensors.iter().filter(|(_, entry)| !entry.is_bound.get());
        UnboundTensors::new(unbound.map(|(name, _)| &**name), self.model, patterns, &self.location)
    }

    /// Each encoding, with the names that it would store the tensor `name` under. They come first
    /// in the model's own spelling, and then in the family's alternative one.
    fn candidates(&self, name: &str) -> impl Iterator<Item = (&'static Encoding, Vec<String>)> {
        let alternative = std::iter::once_with(move || self.model.alternative_name(name));
        let spellings = std::iter::once(name.to_owned()).chain(alternative);
        spellings.flat_map(|name| {
            ENCODINGS.iter().map(move |encoding| (encoding, (encoding.stored_names)(&name)))
        })
    }

    /// Finds a tensor in whichever encoding it is stored.
    fn find(&self, name: &str) -> Result<Found<'_>> {
        // If no encoding fits, the error tells of the one that found the most tensors.
        let (mut reason, mut most) = (None, 0);
        for (encoding, names) in self.candidates(name) {
            let entries: Vec<_> =
                names.iter().map_while(|name| self.tensors.get(&**name)).collect();
            let stored: Vec<_> = entries.iter().map_while(|entry| entry.stored.as_ref()).collect();
            let absent = names.get(stored.len());
            if absent.is_none()
                && let Some(Recognized { shape, decoder }) = (encoding.recognize)(&stored)
            {
                let span = Span::new(&stored, encoding, decoder, shape.iter().product());
                return Ok(Found { span, shape, entries });
            }
            if stored.len() > most {
                most = stored.len();
                reason =
                    Some(absent.map_or_else(
                        || unsupported(&stored),
                        |name| format!("has no tensor {name}"),
                    ));
            }
        }
        let reason = reason.unwrap_or_else(|| format!("has no tensor {name}"));
        Err(Error::checkpoint(&self.location, reason))
    }

    fn wrong_shape(&self, found: &Found, expected: &[usize]) -> Error {
        let Found { span, shape, .. } = found;
        let reason =
            format!("{} has shape {shape:?}, but the config calls for {expected:?}", span.name);
        Error::checkpoint(&self.location, reason)
    }
}

impl Entry {
    fn new(stored: Option<StoredTensor>) -> Self {
        Self { stored, is_bound: Cell::new(false) }
    }
}

fn mark_bound(entries: &[&Entry]) {
    entries.iter().for_each(|entry| entry.is_bound.set(true));
}

/// Describes stored tensors that no encoding recognizes.
fn unsupported(stored: &[&StoredTensor]) -> String {
    let describe =
        |t: &&StoredTensor| format!("{} is {:?} of shape {:?}", t.name, t.dtype, t.shape);
    let descriptions: Vec<_> = stored.iter().map(describe).collect();
    format!("{}, which is not supported", descriptions.join(" and "))
}
