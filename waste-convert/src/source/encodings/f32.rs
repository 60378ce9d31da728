//! Weights in IEEE single precision.

use std::ops::Range;
use std::sync::Arc;

use safetensors::Dtype;
use waste_format::ExpertFormat;

use super::{Decoder, Encoding, Recognized, Sections};

pub(super) const ENCODING: Encoding = Encoding {
    stored_names: |name| vec![name.to_owned()],
    recognize: |stored, _| {
        (stored[0].dtype == Dtype::F32)
            .then(|| Recognized { shape: stored[0].shape.clone(), decoder: Arc::new(F32) })
    },
    same_bytes_as: Some(ExpertFormat::F32),
};

pub(super) struct F32;

impl Decoder for F32 {
    fn locate(&self, weights: Range<usize>) -> Sections<Range<usize>> {
        Sections::unscaled(weights, 4)
    }

    fn decode(&self, _: Range<usize>, bytes: Sections<&[u8]>) -> Vec<f32> {
        bytes.values.as_chunks().0.iter().map(|&four| f32::from_le_bytes(four)).collect()
    }
}
