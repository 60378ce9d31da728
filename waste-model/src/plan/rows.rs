//! The memory for reading n-gram tables by row.

use waste_format::Manifest;

use super::LEAST_BATCH;
use crate::weights::tables::row_shape;

/// A larger cache would gain little, since most n-grams of a text are new.
const MOST_CACHE_BYTES: u64 = 64 << 20;

/// The reader for batches of `tokens`, with its buffers and stacks, but without its cache.
pub(super) fn reader_bytes(manifest: &Manifest, tokens: usize) -> u64 {
    row_shape(manifest, tokens).map_or(0, |shape| shape.memory())
}

/// The least cache, which holds the rows of a small batch, and the largest that is of use.
pub(super) fn cache_bytes(manifest: &Manifest) -> [u64; 2] {
    let Some(shape) = row_shape(manifest, LEAST_BATCH) else { return [0; 2] };
    let all_rows = manifest.tables().iter().map(|table| table.rows).sum();
    let most = shape.cache_bytes_for(all_rows).min(MOST_CACHE_BYTES);
    [shape.cache_bytes_for(shape.request_rows as u64).min(most), most]
}
