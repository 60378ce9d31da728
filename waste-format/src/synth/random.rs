//! Random stored weights of a chosen size, made at about the speed of a disk.

use half::{bf16, f16};

use crate::{ExpertFormat, Part, RecordLayout, Storage, TrunkEntry, VECTOR, Vq};

/// SplitMix64. It uses no library function, so a seed gives the same bytes on every system.
pub(super) struct Random(pub u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let z = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        z ^ (z >> 31)
    }

    fn fill(&mut self, bytes: &mut [u8]) {
        let (words, rest) = bytes.as_chunks_mut();
        words.fill_with(|| self.next().to_le_bytes());
        rest.copy_from_slice(&self.next().to_le_bytes()[..rest.len()]);
    }

    /// Bell-shaped, with mean 0 and variance 1: the sum of four uniform numbers.
    fn bell(&mut self) -> f32 {
        let bits = self.next();
        let sum = (bits & 0xFFFF) + (bits >> 16 & 0xFFFF) + (bits >> 32 & 0xFFFF) + (bits >> 48);
        (sum as f32 - 131_070.0) / 37_837.0
    }

    fn fill_bf16(&mut self, bytes: &mut [u8], mean: f32, std: f32) {
        bytes
            .as_chunks_mut()
            .0
            .fill_with(|| bf16::from_f32(mean + std * self.bell()).to_le_bytes());
    }

    fn fill_scales(&mut self, bytes: &mut [u8], size: f32) {
        let mut scale = || f16::from_f32(size * (1.0 + 0.1 * self.bell())).to_le_bytes();
        bytes.as_chunks_mut().0.fill_with(&mut scale);
    }

    /// One row of a trunk tensor. Quantized rows have mean 0.
    pub fn trunk_row(
        &mut self,
        entry: &TrunkEntry,
        (mean, std): (f32, f32),
        values: &mut [u8],
        scales: &mut [u8],
    ) {
        let (offset, spread) = match entry.storage {
            Storage::F32 => {
                return values
                    .as_chunks_mut()
                    .0
                    .fill_with(|| (mean + std * self.bell()).to_le_bytes());
            }
            Storage::Bf16 => return self.fill_bf16(values, mean, std),
            Storage::Q8G => (0, 73.5),
            Storage::Q4G => (8, 4.18),
            Storage::Q3G => (4, 1.87),
        };
        // Eight columns at a time. The lowest code has no positive twin, so it becomes zero; so do
        // the padding columns.
        let bits = entry.storage.bits();
        let ones = (0..8).fold(0u64, |ones, field| ones | 1 << (field * bits));
        let tops = ones << (bits - 1);
        let lows = tops - ones;
        for (column, bytes) in (0..).step_by(8).zip(values.chunks_exact_mut(bits)) {
            let live = entry.cols.saturating_sub(column).min(8);
            let mask = if live == 0 { 0 } else { u64::MAX >> (64 - live * bits) };
            let random = self.next() & mask;
            let signed = random & (lows | ((random & lows) + lows));
            bytes.copy_from_slice(&(signed ^ (offset * ones)).to_le_bytes()[..bits]);
        }
        self.fill_scales(scales, std / spread);
    }

    /// The codebooks of one part. Each stage is finer than the last; their sum has variance near 1.
    pub fn codebooks(&mut self, vq: Vq) -> Vec<[u16; VECTOR]> {
        let mut centroids = Vec::new();
        let mut std = 0.82;
        for _ in 0..vq.stages {
            let book: Vec<[f32; VECTOR]> =
                (0..vq.entries).map(|_| std::array::from_fn(|_| std * self.bell())).collect();
            let mean: [f32; VECTOR] =
                std::array::from_fn(|j| book.iter().map(|e| e[j]).sum::<f32>() / vq.entries as f32);
            let centred =
                |e: &[f32; VECTOR]| std::array::from_fn(|j| f16::from_f32(e[j] - mean[j]));
            centroids.extend(book.iter().map(|entry| centred(entry).map(f16::to_bits)));
            std *= 0.57;
        }
        centroids
    }

    /// The sections of a record, each matrix keeping the variance of its input.
    pub fn expert(&mut self, layout: &RecordLayout, record: &mut [u8]) {
        for part in Part::ALL {
            let std = (layout.shape(part).1 as f32).sqrt().recip();
            let (values, scales) = (layout.values(part), layout.scales(part));
            match layout.format() {
                ExpertFormat::Vq(vq) => {
                    self.fill(&mut record[values.clone()]);
                    if vq.entries < 1 << vq.index_bits {
                        record[values].iter_mut().for_each(|index| *index %= vq.entries as u8);
                    }
                    self.fill_scales(&mut record[scales], std);
                }
                ExpertFormat::Bf16 => self.fill_bf16(&mut record[values], 0.0, std),
                ExpertFormat::Mxfp4 => {
                    self.fill(&mut record[values]);
                    // Uniform nibbles have a spread of 2.93; blocks take the powers of two around it.
                    let exponent = ((std / 2.93).to_bits() >> 23) as u8;
                    record[scales].fill_with(|| exponent + (self.next() & 1) as u8);
                }
            }
        }
    }
}
