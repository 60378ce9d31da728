//! Weights in FP8 (E4M3), with a scale for each block, each row or the whole tensor.

use std::ops::Range;
use std::sync::Arc;

use safetensors::Dtype;

use super::scales::ScaleGrid;
use super::{DeclaredBlock, Decoder, Encoding, Recognized, Sections, StoredTensor, deepseek_names};

/// `X.weight` and `X.weight_scale_inv`, by which the weights are multiplied despite its name.
pub(super) const SCALE_INV: Encoding = Encoding {
    stored_names: |name| vec![name.to_owned(), format!("{name}_scale_inv")],
    recognize,
    same_bytes_as: None,
};

/// `X.weight` and `X.scale`.
pub(super) const DEEPSEEK: Encoding = Encoding { stored_names: deepseek_names, ..SCALE_INV };

/// `X.weight` and `X.weight_scale`.
pub(super) const COMPRESSED_TENSORS: Encoding =
    Encoding { stored_names: |name| vec![name.to_owned(), format!("{name}_scale")], ..SCALE_INV };

/// `X.shard_N.weight` and `X.weight_scale`: a part of an n-gram table, and the scale of all its parts.
pub(super) const TABLE_PART: Encoding = Encoding {
    stored_names: |name| {
        let table = name.rsplit_once(".shard_").map(|(table, _)| format!("{table}.weight"));
        vec![name.to_owned(), format!("{}_scale", table.as_deref().unwrap_or(name))]
    },
    recognize: |stored, block| {
        recognize(stored, block).filter(|_| stored[1].shape.iter().all(|&side| side == 1))
    },
    ..SCALE_INV
};

/// The value of each byte: a sign, four bits of exponent and three of fraction.
const VALUES: [f32; 256] = {
    let (mut values, mut code) = ([f32::NAN; 256], 0);
    // The largest code of either sign is NaN, and there is no infinity.
    while code < 127 {
        let (exponent, fraction) = (code >> 3, code & 7);
        let units = if exponent == 0 { fraction } else { (8 + fraction) << (exponent - 1) };
        values[code] = units as f32 / 512.0;
        values[128 + code] = -values[code];
        code += 1;
    }
    values
};

fn recognize(stored: &[&StoredTensor], block: DeclaredBlock) -> Option<Recognized> {
    let shape = (stored[0].dtype == Dtype::F8_E4M3).then(|| stored[0].shape.clone())?;
    let scales = ScaleGrid::new(&shape, stored[1], block)?;
    Some(Recognized { shape, decoder: Arc::new(Fp8(scales)) })
}

struct Fp8(ScaleGrid);

impl Decoder for Fp8 {
    fn locate(&self, weights: Range<usize>) -> Sections<Range<usize>> {
        Sections { scales: self.0.locate(&weights), values: weights }
    }

    fn decode(&self, weights: Range<usize>, bytes: Sections<&[u8]>) -> Vec<f32> {
        let mut values: Vec<_> =
            bytes.values.iter().map(|&code| VALUES[usize::from(code)]).collect();
        self.0.apply(weights, &mut values, bytes.scales);
        values
    }
}
