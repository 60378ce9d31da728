//! Whole numbers of 64 or 32 bits, which a table of expert ids has. No weight is read in this way.

use std::ops::Range;
use std::sync::Arc;

use safetensors::Dtype;

use super::{Decoder, Encoding, Recognized, Sections};

pub(in crate::source) const ENCODING: Encoding = Encoding {
    stored_names: |name| vec![name.to_owned()],
    recognize: |stored, _| {
        let bytes = match stored[0].dtype {
            Dtype::I64 => 8,
            Dtype::I32 => 4,
            _ => return None,
        };
        Some(Recognized { shape: stored[0].shape.clone(), decoder: Arc::new(Integers { bytes }) })
    },
    same_bytes_as: None,
};

struct Integers {
    bytes: usize,
}

impl Decoder for Integers {
    fn locate(&self, numbers: Range<usize>) -> Sections<Range<usize>> {
        Sections::unscaled(numbers, self.bytes)
    }

    /// Only numbers beyond 2²⁴ are rounded, and those are not the id of any expert either way.
    fn decode(&self, _: Range<usize>, Sections { values, .. }: Sections<&[u8]>) -> Vec<f32> {
        match self.bytes {
            8 => values.as_chunks().0.iter().map(|&id| i64::from_le_bytes(id) as f32).collect(),
            _ => values.as_chunks().0.iter().map(|&id| i32::from_le_bytes(id) as f32).collect(),
        }
    }
}
