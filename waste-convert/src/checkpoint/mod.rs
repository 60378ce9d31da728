//! The tensors of a safetensors checkpoint, bound by name and shape.

mod index;
mod shard;
mod shards;
mod stacks;
mod weights;

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use safetensors::Dtype;
use waste_format::model::Moe;
use waste_format::{Model, Part, Role, Tensor, decode_text};

use crate::prefetch::Prefetch;
use crate::progress::Reporter;
use crate::source::Files;
use crate::{Error, Result};
pub(crate) use index::{INDEX_FILE, Index, SINGLE_FILE};
use shard::Stored;
pub(crate) use shard::summarize;
pub(crate) use shards::{Patience, Shards};
use stacks::Stacks;
pub(crate) use weights::{Encoding, Span, Weights};

/// How checkpoints with DeepSeek's names spell the Kimi ones.
const ALIASES: [(&str, &str); 4] = [
    (".block_sparse_moe.", ".mlp."),
    (".w1.", ".gate_proj."),
    (".w3.", ".up_proj."),
    (".w2.", ".down_proj."),
];

/// The headers of every shard: about 300 bytes a tensor, dropped once the tensors are bound.
pub(crate) struct Checkpoint {
    location: String,
    /// With whether something has been bound to it.
    tensors: HashMap<Arc<str>, (Stored, bool)>,
    /// The tensors of the shards that are awaited.
    awaited: HashSet<Box<str>>,
    pub shards: Shards,
}

impl Checkpoint {
    /// Reads and checks the header of every shard, so that a missing or short one fails now.
    pub fn open(files: &Arc<Files>, reporter: &mut Reporter) -> Result<Self> {
        Self::open_part(files, Patience::None, reporter)
    }

    /// As [`open`](Self::open), but passes over the shards that `patience` allows.
    pub fn open_part(
        files: &Arc<Files>,
        patience: Patience,
        reporter: &mut Reporter,
    ) -> Result<Self> {
        let index_at = files.locate(INDEX_FILE);
        let bytes = Prefetch::one(files, |files| files.read(INDEX_FILE), reporter)?;
        let text = bytes.as_deref().map(|bytes| decode_text(bytes, Path::new(&index_at)));
        let text = text.transpose()?;
        let index = text.as_deref().map(|text| Index::parse(text, &index_at)).transpose()?;
        let (names, patience) = match &index {
            Some(index) => (index.shards(), patience),
            None => ([SINGLE_FILE].into(), Patience::None),
        };

        let names: Vec<Arc<str>> = names.into_iter().map(Arc::from).collect();
        let read = |files: &Files, name: &Arc<str>| Ok(shard::read(files, name));
        let mut headers = Prefetch::start(files, names.clone(), 1, read)?;
        // A table that grows is in memory twice while it moves.
        let count = index.as_ref().map_or(0, |index| index.entries().len());
        let (mut tensors, mut shards) = (HashMap::with_capacity(count), Shards::default());
        for name in &names {
            let shard = shards.admit(files, name, headers.next(reporter)?, patience)?;
            for stored in shard.into_iter().flat_map(|shard| shard.tensors) {
                // A stale copy in another shard must not outrank the one that the index names.
                if !index.as_ref().is_some_and(|index| index.has_elsewhere(&stored.name, name)) {
                    tensors.insert(stored.name.clone(), (stored, false));
                }
            }
        }
        let entries = index.iter().flat_map(Index::entries);
        let awaited = entries.filter(|(_, shard)| shards.awaited.contains(*shard));
        let awaited = awaited.map(|(tensor, _)| tensor.into()).collect();
        let location = if index.is_some() { index_at } else { files.locate(SINGLE_FILE) };
        Ok(Self { location, tensors, awaited, shards })
    }

    /// Whether any of a tensor lies in an awaited shard. The rest of it then counts as used.
    pub fn awaits(&mut self, name: &str) -> bool {
        if self.awaited.is_empty() {
            return false;
        }
        let parts = ["", "_packed", "_scale"].map(|suffix| format!("{name}{suffix}"));
        let is_awaited =
            |part: &String| self.awaited.contains(&**part) || self.awaited.contains(&*alias(part));
        let is_awaited = parts.iter().any(is_awaited);
        if is_awaited {
            parts.iter().for_each(|part| drop(self.find(part)));
        }
        is_awaited
    }

    /// Whether a tensor is stored as an MXFP4 pair.
    pub fn is_packed(&self, name: &str) -> bool {
        let has = |name: &str| self.tensors.contains_key(name) || self.awaited.contains(name);
        !has(name) && !has(&alias(name))
    }

    /// The whole of a trunk tensor.
    pub fn bind(&mut self, tensor: &Tensor) -> Result<Span> {
        let (span, shape) = self.take(&tensor.name)?;
        let fits = match tensor.role {
            Role::DecayLog => span.elements >= tensor.elements(),
            role if role.is_matrix() && role != Role::Vision => shape == tensor.shape,
            _ => span.elements == tensor.elements(),
        };
        if fits {
            Ok(span.slice(0, tensor.elements()))
        } else {
            Err(self.misfit(&span, &shape, &tensor.shape))
        }
    }

    /// One matrix of one expert.
    pub fn bind_expert(&mut self, moe: &Moe, expert: usize, part: Part) -> Result<Span> {
        let source = moe.source(expert, part);
        let (span, shape) = self.take(&source.name)?;
        if shape != source.shape {
            return Err(self.misfit(&span, &shape, &source.shape));
        }
        Ok(span.slice(source.first_row * shape[shape.len() - 1], moe.width * moe.inner))
    }

    /// Refuses tensors that would change the result of those that were bound, and mentions the rest.
    pub fn check_leftovers(&self, model: &Model) -> Result<()> {
        let unused = || self.tensors.iter().filter(|(_, (_, used))| !used).map(|(name, _)| &**name);
        let modifies = |name: &&str| {
            let sibling = name.rsplit_once('.').map(|(module, _)| format!("{module}.weight"));
            sibling.and_then(|name| self.tensors.get(&*name)).is_some_and(|(_, used)| *used)
        };
        let stacks = Stacks::of(model);
        if let Some(name) = unused().filter(|name| stacks.needs(name) || modifies(name)).min() {
            let reason = format!("has {name}, which the config does not call for");
            return Err(Error::checkpoint(&self.location, reason));
        }
        if let Some(name) = unused().min() {
            tracing::warn!("leaving out {} unused tensors, such as {name}", unused().count());
        }
        Ok(())
    }

    fn misfit(&self, span: &Span, found: &[usize], expected: &[usize]) -> Error {
        let reason =
            format!("{} has shape {found:?}, but the config calls for {expected:?}", span.name);
        Error::checkpoint(&self.location, reason)
    }

    fn find(&mut self, name: &str) -> Option<Stored> {
        let name = if self.tensors.contains_key(name) { name.to_owned() } else { alias(name) };
        let (stored, used) = self.tensors.get_mut(&*name)?;
        *used = true;
        Some(stored.clone())
    }

    /// A tensor and its shape in weights, whether it is stored plainly or as an MXFP4 pair.
    fn take(&mut self, name: &str) -> Result<(Span, Vec<usize>)> {
        let location = self.location.clone();
        let fault = |reason: String| Error::checkpoint(&location, reason);
        if let Some(stored) = self.find(name) {
            let encoding = match stored.dtype {
                Dtype::BF16 => Encoding::Bf16,
                Dtype::F16 => Encoding::F16,
                Dtype::F32 => Encoding::F32,
                other => return Err(fault(format!("{name} is {other:?}, which is not supported"))),
            };
            let span = Span::new(&stored, None, encoding, stored.shape.iter().product());
            return Ok((span, stored.shape));
        }
        let mut half = |suffix| self.find(&format!("{name}_{suffix}"));
        let (packed, scales) = match (half("packed"), half("scale")) {
            (Some(packed), Some(scales)) => (packed, scales),
            (Some(_), None) => return Err(fault(format!("has no tensor {name}_scale"))),
            (None, _) => return Err(fault(format!("has no tensor {name}"))),
        };
        match (packed.dtype, &packed.shape[..], scales.dtype, &scales.shape[..]) {
            (Dtype::U8, &[rows, bytes], Dtype::U8 | Dtype::F8_E8M0, &[scale_rows, blocks])
                if rows > 0 && rows == scale_rows && blocks.checked_mul(16) == Some(bytes) =>
            {
                let span = Span::new(&packed, Some(&scales), Encoding::Mxfp4, rows * bytes * 2);
                Ok((span, vec![rows, bytes * 2]))
            }
            _ => Err(fault(format!("{name} is packed, but not as MXFP4"))),
        }
    }
}

fn alias(name: &str) -> String {
    ALIASES.iter().fold(name.to_owned(), |name, (a, b)| name.replace(a, b))
}
