//! Telling whether stored weights are sound.

use std::path::Path;

use waste_format::{Storage, TrunkEntry};

use crate::supported::refused;
use crate::{Error, Result};

/// The size of a float, and the exponent bits of its last two bytes. Integers have none.
pub(super) type Floats = Option<(usize, u16)>;

/// The floats among a matrix's values, and among its scales.
pub(super) fn floats(entry: &TrunkEntry) -> [Floats; 2] {
    let values = match entry.storage {
        Storage::F32 => Some((4, 0x7f80)),
        Storage::Bf16 => Some((2, 0x7f80)),
        Storage::Q3G | Storage::Q4G | Storage::Q8G => None,
        other => refused(&other),
    };
    [values, Some((2, 0x7c00))]
}

/// Whether no float has all its exponent bits set. Without an early exit, the loops compile to
/// vector code.
pub(super) fn is_finite(bytes: &[u8], floats: Floats) -> bool {
    let Some((size, exponent)) = floats else { return true };
    let sound = |top: [u8; 2]| u16::from_le_bytes(top) & exponent != exponent;
    match size {
        2 => bytes.as_chunks().0.iter().fold(true, |all, &top| all & sound(top)),
        _ => bytes.as_chunks().0.iter().fold(true, |all, &[_, _, a, b]| all & sound([a, b])),
    }
}

/// Checks the values and the scales of a whole matrix.
pub(super) fn matrix(path: &Path, entry: &TrunkEntry, parts: [&[u8]; 2]) -> Result<()> {
    if !parts.iter().zip(floats(entry)).all(|(bytes, floats)| is_finite(bytes, floats)) {
        return Err(not_finite(path, entry));
    }
    let mut crc = crc32fast::Hasher::new();
    parts.iter().filter(|_| entry.crc.is_some()).for_each(|bytes| crc.update(bytes));
    Ok(entry.check_crc(path, crc.finalize())?)
}

pub(crate) fn not_finite(path: &Path, entry: &TrunkEntry) -> Error {
    Error::Tensor { path: path.to_owned(), tensor: entry.name.clone() }
}
