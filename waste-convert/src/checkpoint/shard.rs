//! The header of one safetensors file.

use std::sync::Arc;

use safetensors::Dtype;
use safetensors::tensor::Metadata;
use sha2::{Digest, Sha256};

use crate::error::CUT_SHORT;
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
    let (summary, start, metadata) = summarize(files, file)?;
    Ok(Shard::new(file, &summary, start, &metadata))
}

/// The bytes that stand for a shard: its start up to the weights, then a sample of those. With
/// them come the offset of the weights and the parsed header.
pub(crate) fn summarize(files: &Files, file: &str) -> Result<(Vec<u8>, u64, Metadata)> {
    let location = files.locate(file);
    let fault = |reason: String| Error::checkpoint(&location, reason);
    let (prefix, size) = files.read_range(file, 0..8)?;
    let length = u64::from_le_bytes(prefix[..].try_into().expect("eight bytes were read"));
    if &prefix == b"version " {
        return Err(fault("a Git LFS pointer, not the weights; run `git lfs pull`".into()));
    } else if !(2..=MAX_HEADER_BYTES).contains(&length) {
        return Err(fault("not a safetensors file".into()));
    }
    let start = 8 + length;
    let (header, _) = files.read_range(file, 8..start)?;
    let metadata = parse(&header, &location)?;
    let expected = start.saturating_add(metadata.data_len() as u64);
    if size != expected {
        let state = if size < expected { CUT_SHORT } else { "too long" };
        return Err(fault(format!("{state}: it has {size} bytes, and its header says {expected}")));
    }
    let middle = size / 2;
    let (sample, _) = files.read_range(file, middle..size.min(middle + SAMPLE_BYTES))?;
    Ok(([prefix, header, sample].concat(), start, metadata))
}

/// A shard of which only the summary at `location` is left.
pub(super) fn from_summary(file: &Arc<str>, summary: &[u8], location: &str) -> Result<Shard> {
    let header = summary
        .split_first_chunk()
        .and_then(|(length, rest)| rest.get(..usize::try_from(u64::from_le_bytes(*length)).ok()?));
    let header = header.ok_or_else(|| Error::checkpoint(location, CUT_SHORT))?;
    Ok(Shard::new(file, summary, 8 + header.len() as u64, &parse(header, location)?))
}

fn parse(header: &[u8], location: &str) -> Result<Metadata> {
    serde_json::from_slice(header).map_err(|cause| {
        Error::checkpoint(location, format!("not a valid safetensors header: {cause}"))
    })
}

impl Shard {
    fn new(file: &Arc<str>, summary: &[u8], start: u64, metadata: &Metadata) -> Self {
        let tensors = metadata.tensors().into_iter().map(|(name, info)| Stored {
            name: name.into(),
            file: file.clone(),
            offset: start + info.data_offsets.0 as u64,
            dtype: info.dtype,
            shape: info.shape.clone(),
        });
        Self { tensors: tensors.collect(), digest: Sha256::digest(&summary[8..]).into() }
    }
}
