//! Weights in the packed int4 of the compressed-tensors library: eight to a word with the first in
//! the lowest bits, each offset by 8, and a scale for each group of columns.

use std::ops::Range;
use std::sync::Arc;

use safetensors::Dtype;

use super::scales::ScaleGrid;
use super::{Decoder, Encoding, Recognized, Sections, StoredTensor};

/// `X.weight_packed`, `X.weight_scale` and `X.weight_shape`. The last need not be read, because the
/// config gives the shape too.
pub(super) const ENCODING: Encoding = Encoding {
    stored_names: |name| ["packed", "scale", "shape"].map(|end| format!("{name}_{end}")).into(),
    recognize: |stored, _| recognize(stored[0], stored[1]),
    same_bytes_as: None,
};

fn recognize(packed: &StoredTensor, scales: &StoredTensor) -> Option<Recognized> {
    let (words, rows) = packed.shape.split_last().filter(|_| packed.dtype == Dtype::I32)?;
    let (cols, groups) = (words.checked_mul(8)?, scales.shape.last().copied().unwrap_or(1));
    let shape = [rows, &[cols]].concat();
    let group = cols.checked_div(groups).filter(|_| cols.is_multiple_of(groups));
    let scales = ScaleGrid::new(&shape, scales, group.map(|group| [1, group]))?;
    Some(Recognized { shape, decoder: Arc::new(Int4(scales)) })
}

struct Int4(ScaleGrid);

impl Decoder for Int4 {
    fn locate(&self, weights: Range<usize>) -> Sections<Range<usize>> {
        let values = weights.start / 2..weights.end.div_ceil(2);
        Sections { values, scales: self.0.locate(&weights) }
    }

    fn decode(&self, weights: Range<usize>, bytes: Sections<&[u8]>) -> Vec<f32> {
        let unpack = |byte: &u8| [byte & 15, byte >> 4].map(|nibble| f32::from(nibble) - 8.0);
        let mut values = bytes.values.iter().map(unpack).collect::<Vec<_>>().into_flattened();
        values.drain(..weights.start % 2);
        values.truncate(weights.len());
        self.0.apply(weights, &mut values, bytes.scales);
        values
    }
}
