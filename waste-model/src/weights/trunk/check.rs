//! Telling whether stored weights are sound.

use std::path::Path;

use waste_format::TrunkEntry;

use crate::weights::formats::{FloatLayout, TrunkFormat};
use crate::{Error, Result};

/// Whether no float has all its exponent bits set. Without an early exit, the loops compile to
/// vector code.
pub(super) fn is_finite(bytes: &[u8], floats: Option<FloatLayout>) -> bool {
    let Some(FloatLayout { bytes: size, exponent }) = floats else { return true };
    let sound = |top: [u8; 2]| u16::from_le_bytes(top) & exponent != exponent;
    match size {
        2 => bytes.as_chunks().0.iter().fold(true, |all, &top| all & sound(top)),
        _ => bytes.as_chunks().0.iter().fold(true, |all, &[_, _, a, b]| all & sound([a, b])),
    }
}

/// Checks the values and the scales of a whole matrix.
pub(super) fn matrix(path: &Path, entry: &TrunkEntry, parts: [&[u8]; 2]) -> Result<()> {
    let floats = TrunkFormat::of(entry)?.floats();
    if !parts.iter().zip(floats).all(|(bytes, floats)| is_finite(bytes, floats)) {
        return Err(not_finite(path, entry));
    }
    let mut crc = crc32fast::Hasher::new();
    parts.iter().filter(|_| entry.crc.is_some()).for_each(|bytes| crc.update(bytes));
    Ok(entry.check_crc(path, crc.finalize())?)
}

pub(crate) fn not_finite(path: &Path, entry: &TrunkEntry) -> Error {
    Error::Tensor { path: path.to_owned(), tensor: entry.name.clone() }
}
