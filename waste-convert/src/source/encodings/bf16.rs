//! Weights in bfloat16, which most releases use.

use std::ops::Range;
use std::sync::Arc;

use safetensors::Dtype;
use waste_format::ExpertFormat;

use super::{Decoder, Encoding, Recognized, Sections};

pub(super) const ENCODING: Encoding = Encoding {
    stored_names: |name| vec![name.to_owned()],
    recognize: |stored, _| {
        (stored[0].dtype == Dtype::BF16)
            .then(|| Recognized { shape: stored[0].shape.clone(), decoder: Arc::new(Bf16) })
    },
    same_bytes_as: Some(ExpertFormat::Bf16),
};

pub(super) struct Bf16;

impl Decoder for Bf16 {
    fn locate(&self, weights: Range<usize>) -> Sections<Range<usize>> {
        Sections::unscaled(weights, 2)
    }

    fn decode(&self, _: Range<usize>, bytes: Sections<&[u8]>) -> Vec<f32> {
        let widen = |&pair| f32::from_bits(u32::from(u16::from_le_bytes(pair)) << 16);
        bytes.values.as_chunks().0.iter().map(widen).collect()
    }
}
