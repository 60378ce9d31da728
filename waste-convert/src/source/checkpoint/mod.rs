//! The tensors of a safetensors checkpoint, bound by name and shape.

mod tables;

use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use safetensors::Dtype;
use waste_format::model::{ExpertSource, Moe, TensorSource};
use waste_format::{ExpertFormat, Model, Part, Role, Tensor, decode_text};

use super::encodings::stacked::Spread;
use super::encodings::{DeclaredBlock, ENCODINGS, Encoding, Recognized, integers};
use super::shard_header::{Shard, StoredTensor};
use super::{
    INDEX_FILE, Index, MissingShards, Prefetch, SINGLE_FILE, Shards, SourceFiles, Span,
    UnboundTensors, unused_shards,
};
use crate::progress::Reporter;
use crate::{Error, Result};

/// The headers of every shard. They take about 300 bytes a tensor, so they are dropped once the
/// tensors are bound.
pub(crate) struct Checkpoint<'a> {
    /// The model that the checkpoint's config describes.
    model: &'a Model,
    block: DeclaredBlock,
    /// The path or address of the index, or of the only shard, for errors.
    location: String,
    tensors: HashMap<Arc<str>, Entry>,
    pub shards: Shards,
}

/// What is known of one stored tensor.
struct Entry {
    /// It is `None` if the tensor's shard is pending or unused.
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
    /// Reads and checks the header of every shard that is used, so that a missing or short one fails
    /// now, unless `missing` allows it.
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

        let unused = index.as_ref().map(|index| unused_shards(index, model)).unwrap_or_default();
        let names: Vec<Arc<str>> = names.difference(&unused).copied().map(Arc::from).collect();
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
        let is_unread = |shard: &str| shards.pending.contains(shard) || unused.contains(shard);
        for (tensor, _) in entries.filter(|(_, shard)| is_unread(shard)) {
            tensors.insert(tensor.into(), Entry::new(None));
        }
        shards.unused = unused.into_iter().map(Arc::from).collect();
        let location = if index.is_some() { index_at } else { files.locate(SINGLE_FILE) };
        Ok(Self { model, block: model.released_fp8_block(), location, tensors, shards })
    }

    /// Whether any part of the tensor `name` lies in a pending shard. If so, all of its parts count
    /// as bound.
    pub fn bind_if_pending(&self, name: &str) -> bool {
        !self.shards.pending.is_empty()
            && self.source_of(name).is_some_and(|source| self.bind_pending_parts(&source.name))
    }

    /// The same as [`bind_if_pending`](Self::bind_if_pending), for one matrix of one expert.
    pub fn bind_expert_if_pending(&self, moe: &Moe, expert: usize, part: Part) -> bool {
        !self.shards.pending.is_empty()
            && self.bind_pending_parts(&self.expert_source(moe, expert, part).name)
    }

    fn bind_pending_parts(&self, name: &str) -> bool {
        let names = candidates(name).flat_map(|(_, names)| names);
        let entries: Vec<_> = names.filter_map(|name| self.tensors.get(&*name)).collect();
        let is_pending = entries.iter().any(|entry| entry.stored.is_none());
        if is_pending {
            mark_bound(&entries);
        }
        is_pending
    }

    /// Binds the whole of a trunk tensor.
    pub fn bind(&self, tensor: &Tensor) -> Result<Span> {
        let source = self.source_of(&tensor.name);
        let name = source.as_ref().map_or(&tensor.name, |source| &source.name);
        let found = match tensor.role {
            Role::ExpertIds => self.find_among(&[integers::ENCODING], name)?,
            _ => self.find(name)?,
        };
        let (part, parts) = source.map_or((0, 1), |source| (source.part, source.parts));
        let mut shape = tensor.shape.clone();
        shape[0] *= parts;
        let fits = match tensor.role {
            Role::DecayLog => found.span.elements >= parts * tensor.elements(),
            Role::ExpertIds => found.shape == shape,
            role if role.is_matrix() && role != Role::Vision => found.shape == shape,
            _ => found.span.elements == parts * tensor.elements(),
        };
        if !fits {
            return Err(self.wrong_shape(&found, &shape));
        }
        mark_bound(&found.entries);
        Ok(found.span.slice(part * tensor.elements(), tensor.elements()))
    }

    /// Binds one matrix of one expert.
    pub fn bind_expert(&self, moe: &Moe, expert: usize, part: Part) -> Result<Span> {
        let source = self.expert_source(moe, expert, part);
        let (found, mut shape) = (self.find(&source.name)?, source.shape);
        let (span, cols, step) = (&found.span, shape[shape.len() - 1], source.row_step);
        let (rows, phase) = (moe.width * moe.inner / cols, source.first_row % step);
        let is_transposed = source.transposed_when_unquantized && span.is_unquantized();
        if is_transposed {
            shape.swap(1, 2);
        } else if source.transposed_when_unquantized
            && span.same_bytes_as() != Some(ExpertFormat::Mxfp4)
        {
            let reason = format!("{} is supported only in MXFP4 or as plain floats", span.name);
            return Err(Error::checkpoint(&self.location, reason));
        }
        if found.shape != shape {
            return Err(self.wrong_shape(&found, &shape));
        }
        mark_bound(&found.entries);
        let first = (source.first_row - phase) * cols;
        Ok(match is_transposed || step > 1 {
            true => span.spread(first, Spread { rows, cols, step, phase, is_transposed }),
            false => span.slice(first, rows * cols),
        })
    }

    /// The narrowest weight format that keeps the routed experts as they are released, going by the
    /// first expert of each layer that is here.
    pub fn released_format(&self) -> ExpertFormat {
        let spans = self.model.moe_layers().flat_map(|(_, moe)| {
            self.find(&self.expert_source(moe, 0, Part::Gate).name).map(|found| found.span)
        });
        let formats = spans.map(|span| span.same_bytes_as().unwrap_or(ExpertFormat::F32));
        let wider = |a, b| match (a, b) {
            _ if a == b => a,
            (ExpertFormat::F32, _) | (_, ExpertFormat::F32) => ExpertFormat::F32,
            _ => ExpertFormat::Bf16,
        };
        formats.reduce(wider).unwrap_or_else(|| self.pending_format())
    }

    /// The same for experts of which only the names are known. The encoding that explains the most
    /// names counts, and among several the config decides.
    fn pending_format(&self) -> ExpertFormat {
        let name = self.expert_source(self.model.moe(), 0, Part::Gate).name;
        let declared = self.model.released_experts();
        candidates(&name)
            .filter(|(_, names)| names.iter().all(|name| self.tensors.contains_key(&**name)))
            .map(|(encoding, names)| (encoding.same_bytes_as.unwrap_or(ExpertFormat::F32), names))
            .min_by_key(|(format, names)| (Reverse(names.len()), *format != declared))
            .map_or(declared, |(format, _)| format)
    }

    /// The tensors that have not been bound, judged by the family's list and the user's `patterns`.
    pub fn unbound(&self, patterns: &[String]) -> UnboundTensors {
        let unbound = self.tensors.iter().filter(|(_, entry)| !entry.is_bound.get());
        UnboundTensors::new(unbound.map(|(name, _)| &**name), self.model, patterns, &self.location)
    }

    /// The first of the places for the tensor `name` that this checkpoint uses.
    fn source_of(&self, name: &str) -> Option<TensorSource> {
        let has_values = |names: Vec<String>| self.tensors.contains_key(&*names[0]);
        let mut sources = self.model.tensor_sources(name);
        sources.find(|source| candidates(&source.name).any(|(_, names)| has_values(names)))
    }

    /// Where this checkpoint has a matrix of an expert, or else where a release would have it.
    fn expert_source(&self, moe: &Moe, expert: usize, part: Part) -> ExpertSource {
        let spell = |mut source: ExpertSource| {
            source.name = self.source_of(&source.name)?.name;
            Some(source)
        };
        moe.sources(expert, part).find_map(spell).unwrap_or_else(|| moe.source(expert, part))
    }

    /// Finds a tensor in whichever encoding it is stored.
    fn find(&self, name: &str) -> Result<Found<'_>> {
        self.find_among(ENCODINGS, name)
    }

    fn find_among(&self, encodings: &'static [Encoding], name: &str) -> Result<Found<'_>> {
        // If no encoding fits, the error tells of the one that found the most tensors.
        let (mut reason, mut most) = (None, 0);
        for encoding in encodings {
            let names = (encoding.stored_names)(name);
            let entries: Vec<_> =
                names.iter().map_while(|name| self.tensors.get(&**name)).collect();
            let stored: Vec<_> = entries.iter().map_while(|entry| entry.stored.as_ref()).collect();
            let absent = names.get(stored.len());
            if absent.is_none()
                && let Some(Recognized { shape, decoder }) =
                    (encoding.recognize)(&stored, self.block)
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

/// Each encoding, with the names that it would store the tensor `name` under.
fn candidates(name: &str) -> impl Iterator<Item = (&'static Encoding, Vec<String>)> {
    ENCODINGS.iter().map(move |encoding| (encoding, (encoding.stored_names)(name)))
}

fn mark_bound(entries: &[&Entry]) {
    entries.iter().for_each(|entry| entry.is_bound.set(true));
}

/// Describes stored tensors that no encoding recognizes.
fn unsupported(stored: &[&StoredTensor]) -> String {
    if let [StoredTensor { name, dtype: Dtype::F8_E4M3, .. }] = stored {
        return format!("{name} is F8_E4M3, but has no scales such as {name}_scale_inv");
    }
    let describe =
        |t: &&StoredTensor| format!("{} is {:?} of shape {:?}", t.name, t.dtype, t.shape);
    let descriptions: Vec<_> = stored.iter().map(describe).collect();
    format!("{}, which is not supported", descriptions.join(" and "))
}
