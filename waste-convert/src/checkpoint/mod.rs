//! The tensors of a safetensors checkpoint, bound by name and shape.

mod shard;
mod stacks;
mod weights;

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;

use safetensors::Dtype;
use serde::Deserialize;
use sha2::{Digest, Sha256};
use waste_format::model::Moe;
use waste_format::{Model, Part, Role, Tensor, decode_text};

use crate::prefetch::Prefetch;
use crate::progress::Reporter;
use crate::source::Files;
use crate::{Error, Result};
use shard::Stored;
use stacks::Stacks;
pub(crate) use weights::{Encoding, Span, Weights};

const INDEX_FILE: &str = "model.safetensors.index.json";
const SINGLE_FILE: &str = "model.safetensors";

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
    /// Tells one release from another of the same shape, without reading it all.
    pub digest: Sha256,
}

#[derive(Deserialize)]
struct Index<'a> {
    #[serde(borrow)]
    weight_map: HashMap<Name<'a>, Name<'a>>,
}

/// Borrows from the index's text, which names half a million tensors for Kimi K3.
#[derive(Deserialize, PartialEq, Eq, Hash)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

impl Checkpoint {
    /// Reads and checks the header of every shard, so that a missing or short one fails now.
    pub fn open(files: &Arc<Files>, reporter: &mut Reporter) -> Result<Self> {
        let index_at = files.locate(INDEX_FILE);
        let bytes = Prefetch::one(files, |files| files.read(INDEX_FILE), reporter)?;
        let text = bytes.as_deref().map(|bytes| decode_text(bytes, Path::new(&index_at)));
        let text = text.transpose()?;
        let index: Option<Index> = (text.as_deref().map(serde_json::from_slice).transpose())
            .map_err(|cause| Error::checkpoint(&index_at, format!("not a valid index: {cause}")))?;
        let shards: BTreeSet<&str> = match &index {
            Some(index) => index.weight_map.values().map(|shard| &*shard.0).collect(),
            None => [SINGLE_FILE].into(),
        };
        if let Some(shard) = shards.iter().find(|shard| shard.contains(['/', '\\', ':'])) {
            return Err(Error::checkpoint(index_at, format!("{shard:?} is not a bare file name")));
        }

        let names = shards.iter().map(|&name| Arc::<str>::from(name)).collect();
        let mut headers = Prefetch::start(files, names, 1, shard::read)?;
        // A table that grows is in memory twice while it moves.
        let count = index.as_ref().map_or(0, |index| index.weight_map.len());
        let (mut tensors, mut digest) = (HashMap::with_capacity(count), Sha256::new());
        for _ in &shards {
            let shard = headers.next(reporter)?;
            digest.update(shard.digest);
            for stored in shard.tensors {
                // A stale copy in another shard must not outrank the one that the index names.
                let home = index
                    .as_ref()
                    .and_then(|i| i.weight_map.get(&Name(stored.name.to_string().into())));
                if home.is_none_or(|home| home.0 == *stored.file) {
                    tensors.insert(stored.name.clone(), (stored, false));
                }
            }
        }
        let location = if index.is_some() { index_at } else { files.locate(SINGLE_FILE) };
        Ok(Self { location, tensors, digest })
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
        let alias = || ALIASES.iter().fold(name.to_owned(), |name, (a, b)| name.replace(a, b));
        let name = if self.tensors.contains_key(name) { name.to_owned() } else { alias() };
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
