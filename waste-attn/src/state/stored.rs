//! Rows that were stored at one width, for a cache of another.

use waste_kernels::{Backend, KvBits};

/// Copies a stored row of `width` channels, and rounds it anew if the two widths differ.
pub(super) fn convert_row(
    width: usize,
    (from, row): (KvBits, &[u8]),
    (to, out): (KvBits, &mut [u8]),
) {
    if from == to {
        return out.copy_from_slice(row);
    }
    let (backend, mut values) = (Backend::best(), vec![0.0; width]);
    backend.widen_row(from, row, &mut values);
    backend.narrow_row(to, &values, out);
}
