//! The header of one safetensors file.

use std::sync::Arc;

use safetensors::Dtype;
use safetensors::tensor::Metadata;
use sha2::{Digest, Sha256};

use super::SourceFiles;
use crate::error::CUT_SHORT;
use crate::{Error, Result};

/// The limit of the safetensors format.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// How much of the middle of a file goes into its digest.
const SAMPLE_BYTES: u64 = 1 << 16;

/// One entry of a header: the type and shape of a tensor, and where its bytes start.
pub(super) struct StoredTensor {
    pub name: Arc<str>,
    pub file: Arc<str>,
    pub offset: u64,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

/// The tensors of one safetensors file.
pub(super) struct Shard {
    pub tensors: Vec<StoredTensor>,
    /// The SHA-256 of its [`ShardSummary`], which tells it from other files of the same shape.
    pub digest: [u8; 32],
}

/// The part of a shard that identifies it. A copy of it stands in for a shard that is reclaimed.
pub(crate) struct ShardSummary {
    /// The file's length prefix and header, followed by a sample from the middle of the file.
    pub bytes: Vec<u8>,
    /// The offset of the weights in the file.
    data_start: u64,
    metadata: Metadata,
}

impl ShardSummary {
    /// Reads the summary of `file`, and checks that the file has the size which its header implies.
    pub fn read(files: &SourceFiles, file: &str) -> Result<Self> {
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
            return Err(fault(format!(
                "{state}: it has {size} bytes, and its header says {expected}"
            )));
        }
        let middle = size / 2;
        let (sample, _) = files.read_range(file, middle..size.min(middle + SAMPLE_BYTES))?;
        Ok(Self { bytes: [prefix, header, sample].concat(), data_start: start, metadata })
    }

    /// Parses the `bytes` of a summary that was saved at `location`.
    pub(super) fn from_saved(bytes: Vec<u8>, location: &str) -> Result<Self> {
        let header = bytes.split_first_chunk().and_then(|(length, rest)| {
            rest.get(..usize::try_from(u64::from_le_bytes(*length)).ok()?)
        });
        let header = header.ok_or_else(|| Error::checkpoint(location, CUT_SHORT))?;
        let (data_start, metadata) = (8 + header.len() as u64, parse(header, location)?);
        Ok(Self { bytes, data_start, metadata })
    }
}

fn parse(header: &[u8], location: &str) -> Result<Metadata> {
    serde_json::from_slice(header).map_err(|cause| {
        Error::checkpoint(location, format!("not a valid safetensors header: {cause}"))
    })
}

impl Shard {
    pub fn read(files: &SourceFiles, file: &Arc<str>) -> Result<Self> {
        Ok(Self::new(file, &ShardSummary::read(files, file)?))
    }

    pub fn new(file: &Arc<str>, summary: &ShardSummary) -> Self {
        let tensors = summary.metadata.tensors().into_iter().map(|(name, info)| StoredTensor {
            name: name.into(),
            file: file.clone(),
            offset: summary.data_start + info.data_offsets.0 as u64,
            dtype: info.dtype,
            shape: info.shape.clone(),
        });
        Self { tensors: tensors.collect(), digest: Sha256::digest(&summary.bytes[8..]).into() }
    }
}
