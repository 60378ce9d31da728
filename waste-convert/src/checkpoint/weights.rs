//! Runs of source weights: where they are, and their values once read.

use std::collections::HashMap;
use std::sync::Arc;

use half::{bf16, f16};

use super::shard::Stored;
use crate::source::Files;
use crate::{Error, Result};

const MX_BLOCK: usize = 32;
const MX_VALUES: [f32; 16] =
    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];

/// How a checkpoint stores a weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Encoding {
    Bf16,
    F16,
    F32,
    Mxfp4,
}

impl Encoding {
    fn bytes(self, elements: usize) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 2 * elements,
            Self::F32 => 4 * elements,
            Self::Mxfp4 => elements / 2,
        }
    }
}

/// Consecutive weights of one tensor. In MXFP4 they are whole blocks.
#[derive(Clone)]
pub(crate) struct Span {
    pub name: Arc<str>,
    pub encoding: Encoding,
    pub elements: usize,
    values: (Arc<str>, u64),
    scales: Option<(Arc<str>, u64)>,
}

impl Span {
    pub(super) fn new(
        values: &Stored,
        scales: Option<&Stored>,
        encoding: Encoding,
        elements: usize,
    ) -> Self {
        let place = |stored: &Stored| (stored.file.clone(), stored.offset);
        let name = values.name.clone();
        Self { name, encoding, elements, values: place(values), scales: scales.map(place) }
    }

    pub fn slice(&self, first: usize, elements: usize) -> Self {
        let mut slice = Self { elements, ..self.clone() };
        slice.values.1 += self.encoding.bytes(first) as u64;
        if let Some((_, offset)) = &mut slice.scales {
            *offset += (first / MX_BLOCK) as u64;
        }
        slice
    }

    /// Its size in the source.
    pub fn bytes(&self) -> u64 {
        let scales = self.scales.as_ref().map_or(0, |_| self.elements / MX_BLOCK);
        (self.encoding.bytes(self.elements) + scales) as u64
    }

    /// The files that it lies in.
    pub fn shards(&self) -> impl Iterator<Item = &Arc<str>> {
        std::iter::once(&self.values).chain(&self.scales).map(|(file, _)| file)
    }

    /// Where its values lie, then its scales if it has any.
    fn extents(&self) -> impl Iterator<Item = Extent<'_>> {
        let values = (&self.values, self.encoding.bytes(self.elements));
        let scales = self.scales.iter().map(|place| (place, self.elements / MX_BLOCK));
        let all = std::iter::once(values).chain(scales);
        all.map(|((file, start), bytes)| (&**file, *start, start + bytes as u64))
    }

    /// Reads spans with one request for each run of neighbours in a file, since a hub charges more
    /// time for a request than for a megabyte.
    pub fn read_all(files: &Files, spans: &[Self]) -> Result<Vec<Weights>> {
        let mut extents: Vec<Extent> = spans.iter().flat_map(Self::extents).collect();
        extents.sort_unstable();
        let mut pieces = HashMap::new();
        for run in extents.chunk_by(|a, b| (a.0, a.2) == (b.0, b.1)) {
            let (file, start, _) = run[0];
            let (mut bytes, _) = files.read_range(file, start..run[run.len() - 1].2)?;
            for &extent in run[1..].iter().rev() {
                pieces.insert(extent, bytes.split_off((extent.1 - start) as usize));
            }
            bytes.shrink_to_fit();
            pieces.insert(run[0], bytes);
        }
        let weights = spans.iter().map(|span| {
            let mut parts = span.extents().map(|at| pieces.remove(&at).expect("spans are apart"));
            let (values, scales) =
                (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
            Weights { span: span.clone(), values, scales, location: files.locate(&span.values.0) }
        });
        Ok(weights.collect())
    }
}

/// A file, and the start and end of some of its bytes.
type Extent<'a> = (&'a str, u64, u64);

/// The bytes of a span.
pub(crate) struct Weights {
    pub span: Span,
    pub values: Vec<u8>,
    pub scales: Vec<u8>,
    location: String,
}

impl Weights {
    /// An error that names the file and the tensor.
    pub fn fault(&self, reason: &str) -> Error {
        Error::checkpoint(&self.location, format!("{} {reason}", self.span.name))
    }

    /// `count` weights from number `first` on, all finite.
    pub fn decode(&self, first: usize, count: usize) -> Result<Vec<f32>> {
        let encoding = self.span.encoding;
        let bytes = &self.values[encoding.bytes(first)..encoding.bytes(first + count)];
        let halves = bytes.as_chunks().0.iter().map(|&pair| u16::from_le_bytes(pair));
        let weights: Vec<f32> = match encoding {
            Encoding::Bf16 => halves.map(|bits| f32::from_bits(u32::from(bits) << 16)).collect(),
            Encoding::F16 => halves.map(|bits| f16::from_bits(bits).to_f32()).collect(),
            Encoding::F32 => bytes.as_chunks().0.iter().map(|&b| f32::from_le_bytes(b)).collect(),
            Encoding::Mxfp4 => decode_mxfp4(bytes, &self.scales[first / MX_BLOCK..]),
        };
        if weights.iter().fold(true, |finite, weight| finite & weight.is_finite()) {
            Ok(weights)
        } else {
            Err(self.fault("holds a weight that is NaN or infinite"))
        }
    }

    /// Stores weights from number `first` on as bfloat16. With `exact`, rounding is an error.
    pub fn to_bf16(&self, first: usize, output: &mut [u8], exact: bool) -> Result<()> {
        let weights = self.decode(first, output.len() / 2)?;
        if self.span.encoding == Encoding::Bf16 {
            output.copy_from_slice(&self.values[2 * first..][..output.len()]);
            return Ok(());
        }
        for (pair, weight) in output.as_chunks_mut().0.iter_mut().zip(weights) {
            let rounded = bf16::from_f32(weight);
            if !rounded.is_finite() || (exact && rounded.to_f32() != weight) {
                return Err(self.fault("holds a weight that bfloat16 cannot keep"));
            }
            *pair = rounded.to_le_bytes();
        }
        Ok(())
    }

    /// Refuses weights whose encoder could not fit a scale into f16.
    pub fn check_scales(&self, scales: &[u8]) -> Result<()> {
        if scales.as_chunks().0.iter().all(|&pair| f16::from_le_bytes(pair).is_finite()) {
            Ok(())
        } else {
            Err(self.fault("holds a weight that is too large to quantize"))
        }
    }
}

fn decode_mxfp4(bytes: &[u8], exponents: &[u8]) -> Vec<f32> {
    let mut weights = vec![0.0; 2 * bytes.len()];
    let blocks = weights.chunks_mut(MX_BLOCK).zip(bytes.chunks(MX_BLOCK / 2));
    for ((weights, bytes), &exponent) in blocks.zip(exponents) {
        let scale = match exponent {
            0 => f32::MIN_POSITIVE / 2.0,
            255 => f32::NAN,
            _ => f32::from_bits(u32::from(exponent) << 23),
        };
        for (pair, byte) in weights.as_chunks_mut().0.iter_mut().zip(bytes) {
            *pair = [byte & 15, byte >> 4].map(|nibble| MX_VALUES[usize::from(nibble)] * scale);
        }
    }
    weights
}
