//! Weights in MXFP4: 4-bit floats (E2M1), two to a byte with the first in the low nibble, and a
//! power of two (E8M0) for each block of 32.

use std::ops::Range;
use std::sync::Arc;

use safetensors::Dtype;
use waste_format::ExpertFormat;
use waste_kernels::{Backend, Matrix};

use super::{Decoder, Encoding, Recognized, Sections, StoredTensor, deepseek_names};

/// The layout of the compressed-tensors library: `X.weight_packed` and `X.weight_scale`.
pub(super) const PACKED: Encoding = Encoding {
    stored_names: |name| vec![format!("{name}_packed"), format!("{name}_scale")],
    recognize: |stored, _| recognize(stored, Dtype::U8, &stored[0].shape),
    same_bytes_as: Some(ExpertFormat::Mxfp4),
};

/// DeepSeek's layout: `X.weight`, whose bytes are declared to be signed, and `X.scale`.
pub(super) const DEEPSEEK: Encoding = Encoding {
    stored_names: deepseek_names,
    recognize: |stored, _| recognize(stored, Dtype::I8, &stored[0].shape),
    ..PACKED
};

/// The layout of gpt-oss: `X_blocks`, whose last dimension is one block, and `X_scales`.
pub(super) const BLOCKS: Encoding = Encoding {
    stored_names: |name| vec![format!("{name}_blocks"), format!("{name}_scales")],
    recognize: |stored, _| match &stored[0].shape[..] {
        [rows @ .., blocks, bytes] if *bytes == BLOCK / 2 => {
            recognize(stored, Dtype::U8, &[rows, &[blocks.checked_mul(*bytes)?]].concat())
        }
        _ => None,
    },
    ..PACKED
};

/// The weights that share a scale.
const BLOCK: usize = 32;

/// The values must be of `dtype`. `packed` is their shape, with a row's bytes as its last dimension.
fn recognize(stored: &[&StoredTensor], dtype: Dtype, packed: &[usize]) -> Option<Recognized> {
    let ((&bytes, rows), (&blocks, scale_rows)) =
        (packed.split_last()?, stored[1].shape.split_last()?);
    let fits = stored[0].dtype == dtype
        && matches!(stored[1].dtype, Dtype::U8 | Dtype::F8_E8M0)
        && !rows.is_empty()
        && !packed.contains(&0)
        && rows == scale_rows
        && blocks.checked_mul(BLOCK / 2) == Some(bytes);
    fits.then(|| Recognized { shape: [rows, &[2 * bytes]].concat(), decoder: Arc::new(Mxfp4) })
}

/// Decodes whole blocks, as every row is.
struct Mxfp4;

impl Decoder for Mxfp4 {
    fn locate(&self, Range { start, end }: Range<usize>) -> Sections<Range<usize>> {
        Sections { values: start / 2..end / 2, scales: start / BLOCK..end.div_ceil(BLOCK) }
    }

    fn decode(&self, _: Range<usize>, bytes: Sections<&[u8]>) -> Vec<f32> {
        let mut weights = vec![0.0; 2 * bytes.values.len()];
        let row = Matrix::mxfp4(1, weights.len(), bytes.values, bytes.scales);
        Backend::best().decode_row(&row, 0, &mut weights);
        weights
    }
}
