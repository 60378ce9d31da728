//! Weights in IEEE half precision.

use std::ops::Range;
use std::sync::Arc;

use safetensors::Dtype;

use super::{Decoder, Encoding, Recognized, Sections};

pub(super) const ENCODING: Encoding = Encoding {
    stored_names: |name| vec![name.to_owned()],
    recognize: |stored, _| {
        (stored[0].dtype == Dtype::F16)
            .then(|| Recognized { shape: stored[0].shape.clone(), decoder: Arc::new(F16) })
    },
    same_bytes_as: None,
};

pub(super) struct F16;

impl Decoder for F16 {
    fn locate(&self, weights: Range<usize>) -> Sections<Range<usize>> {
        Sections::unscaled(weights, 2)
    }

    fn decode(&self, _: Range<usize>, bytes: Sections<&[u8]>) -> Vec<f32> {
        bytes
            .values
            .as_chunks()
            .0
            .iter()
            .map(|&pair| half::f16::from_le_bytes(pair).to_f32())
            .collect()
    }
}
