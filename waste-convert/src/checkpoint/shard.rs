//! The header of one safetensors file.

use std::sync::Arc;

use safetensors::Dtype;
use safetensors::tensor::Metadata;
use sha2::{Digest, Sha256};

use crate::source::Files;
use crate::{Error, Result};

/// The limit of the safetensors format.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// How much of the middle of a file goes into its digest.
const SAMPLE_BYTES: u64 = 1 << 16;

/// Where a tensor lies.
#[derive(Clone)]
pub(super) struct Stored {
    pub name: Arc<str>,
    pub file: Arc<str>,
    pub offset: u64,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

pub(super) struct Shard {
    pub tensors: Vec<Stored>,
    pub digest: [u8; 32],
}

pub(super) fn read(files: &Files, file: &Arc<str>) -> Result<Shard> {
    let fault = |reason: String| Error::checkpoint(files.locate(file), reason);
    let (prefix, size) = files.read_range(file, 0..8)?;
    let length = u64::from_le_bytes(prefix[..].try_into().expect("eight bytes were read"));
    if &prefix == b"version " {
        return Err(fault("a Git LFS pointer, not the weights; run `git lfs pull`".into()));
    } else if !(2..=MAX_HEADER_BYTES).contains(&length) {
        return Err(fault("not a safetensors file".into()));
    }
    let start = 8 + length;
    let (header, _) = files.read_range(file, 8..start)?;
    let metadata: Metadata = serde_json::from_slice(&header)
        .map_err(|cause| fault(format!("not a valid safetensors header: {cause}")))?;
    let expected = start.saturating_add(metadata.data_len() as u64);
    if size != expected {
        let state = if size < expected { "cut short" } else { "too long" };
        return Err(fault(format!("{state}: it has {size} bytes, and its header says {expected}")));
    }

    let middle = size / 2;
    let (sample, _) = files.read_range(file, middle..size.min(middle + SAMPLE_BYTES))?;
    let tensors = metadata.tensors().into_iter().map(|(name, info)| Stored {
        name: name.into(),
        file: file.clone(),
        offset: start + info.data_offsets.0 as u64,
        dtype: info.dtype,
        shape: info.shape.clone(),
    });
    let digest = Sha256::new().chain_update(header).chain_update(sample).finalize().into();
    Ok(Shard { tensors: tensors.collect(), digest })
}
