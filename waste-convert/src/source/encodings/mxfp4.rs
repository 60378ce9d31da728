//! Weights in MXFP4: 4-bit floats (E2M1), two to a byte with the first in the low nibble, and a
//! power of two (E8M0) for each block of 32.

use std::ops::Range;
use std::sync::Arc;

use safetensors::Dtype;
use waste_format::ExpertFormat;

use super::{Decoder, Encoding, Recognized, Sections, StoredTensor};

/// The layout of the compressed-tensors library: `X.weight_packed` and `X.weight_scale`.
pub(super) const ENCODING: Encoding = Encoding {
    stored_names: |name| vec![format!("{name}_packed"), format!("{name}_scale")],
    recognize,
    same_bytes_as: Some(ExpertFormat::Mxfp4),
};

/// The weights that share a scale.
const BLOCK: usize = 32;
const VALUES: [f32; 16] =
    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];

fn recognize(stored: &[&StoredTensor]) -> Option<Recognized> {
    let (packed, scales) = (stored[0], stored[1]);
    match (packed.dtype, &packed.shape[..], scales.dtype, &scales.shape[..]) {
        (Dtype::U8, &[rows, bytes], Dtype::U8 | Dtype::F8_E8M0, &[scale_rows, blocks])
            if rows > 0 && rows == scale_rows && blocks.checked_mul(BLOCK / 2) == Some(bytes) =>
        {
            Some(Recognized { shape: vec![rows, bytes * 2], decoder: Arc::new(Mxfp4) })
        }
        _ => None,
    }
}

/// Decodes whole blocks, as every row is.
struct Mxfp4;

impl Decoder for Mxfp4 {
    fn locate(&self, Range { start, end }: Range<usize>) -> Sections<Range<usize>> {
        Sections { values: start / 2..end / 2, scales: start / BLOCK..end.div_ceil(BLOCK) }
    }

    fn decode(&self, _: Range<usize>, bytes: Sections<&[u8]>) -> Vec<f32> {
        let mut weights = vec![0.0; 2 * bytes.values.len()];
        let blocks = weights.chunks_mut(BLOCK).zip(bytes.values.chunks(BLOCK / 2));
        for ((weights, packed), &exponent) in blocks.zip(bytes.scales) {
            let scale = match exponent {
                0 => f32::MIN_POSITIVE / 2.0,
                255 => f32::NAN,
                _ => f32::from_bits(u32::from(exponent) << 23),
            };
            for (pair, byte) in weights.as_chunks_mut().0.iter_mut().zip(packed) {
                *pair = [byte & 15, byte >> 4].map(|nibble| VALUES[usize::from(nibble)] * scale);
            }
        }
        weights
    }
}
