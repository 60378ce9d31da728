//! The error that rounding can explain in the int8 tile.
//!
//! The tile rounds activations, and the weights of MXFP4 and RVQ, to whole steps. It multiplies
//! those integers exactly. One bound on the sum would have to let every term err the same way,
//! which comes to tens of percent of a typical output and would hide real faults. So each factor is
//! read back through the tile and held to the bound of its own rounding, and the caller holds the
//! output to the product of the rounded factors, within the error of an `f32` sum.

use half::f16;
use waste_kernels::{Backend, Matrix, Method};

use crate::product;
use crate::support::{Format, Stored};

/// The columns whose activations share a step.
const GROUP: usize = 128;
/// The relative error of the few `f32` operations that scale one value.
const FLOAT_ERROR: f64 = 1e-6;

/// Whether the tile rounds the activations of such a matrix as they are given. It rotates them first
/// for trellis codes, and multiplies the other formats exactly.
pub fn rounds_plainly(format: Format) -> bool {
    match format {
        Format::F32 | Format::Bf16 | Format::Trellis { .. } => false,
        Format::Grouped { group, .. } => group == GROUP,
        Format::Mxfp4 => true,
        Format::Rvq { stages, bits, .. } => matches!((stages, bits), (2 | 3, 8) | (4, 6)),
    }
}

/// Returns the tokens of `x` as the tile rounds them, having checked that no value moved by more
/// than half a step. A product with the identity matrix, which Q8G holds exactly, shows them.
pub fn checked_activations(x: &[f32], cols: usize) -> Vec<f32> {
    let ones: Vec<u8> = (0..GROUP * GROUP).map(|i| u8::from(i / GROUP == i % GROUP)).collect();
    let scales = f16::ONE.to_le_bytes().repeat(GROUP);
    let identity = Matrix::grouped([GROUP, GROUP], 8, GROUP, &ones, &scales);

    let groups = || x.chunks(cols).flat_map(|token| token.chunks(GROUP));
    let pad = |group: &[f32]| std::array::from_fn(|i| group.get(i).copied().unwrap_or(0.0));
    let padded: Vec<[f32; GROUP]> = groups().map(pad).collect();
    let rounded = product(Backend::portable(), 1, Method::Tile, identity, padded.as_flattened());
    for (group, rounded) in padded.iter().zip(rounded.chunks(GROUP)) {
        let step = activation_step(group);
        for (&x, &rounded) in group.iter().zip(rounded) {
            let bound = step / 2.0 + FLOAT_ERROR * f64::from(x.abs());
            assert!(
                f64::from(rounded - x).abs() <= bound,
                "{x} became {rounded}, by steps of {step}"
            );
        }
    }
    groups()
        .zip(rounded.chunks(GROUP))
        .flat_map(|(x, rounded)| &rounded[..x.len()])
        .copied()
        .collect()
}

/// The largest step that a group of activations needs.
///
/// A run is the four even or the four odd values of eight columns. Its values must fit 127 steps,
/// and the sums of its first two and of its last two must fit 128. The two largest runs have a
/// second byte, which gives them 127 times that range.
fn activation_step(group: &[f32; GROUP]) -> f64 {
    let pair = |a: f32, b: f32| {
        f64::from(a.abs().max(b.abs()) / 127.0).max(f64::from(a + b).abs() / 128.0)
    };
    let run = |x: &[f32]| pair(x[0], x[2]).max(pair(x[4], x[6]));
    let mut steps: Vec<f64> = group.chunks(8).flat_map(|x| [run(x), run(&x[1..])]).collect();
    steps.sort_by(|a, b| b.total_cmp(a));
    // The kernel stays just under 128, and gives the last five bits of a peak to its run's number.
    steps[2].max(steps[0] / 127.0) * (1.0 + 2e-5)
}

/// Returns `weights` as the tile rounds them, having checked that each is within its format's bound.
/// A token with one value that is not zero shows one column.
pub fn checked_weights(stored: &Stored, format: Format, weights: &[f64]) -> Vec<f64> {
    let (rows, cols) = (stored.matrix().rows(), stored.matrix().cols());
    let bound: Box<dyn Fn(usize) -> f64> = match format {
        Format::F32 | Format::Bf16 | Format::Trellis { .. } | Format::Grouped { .. } => {
            return weights.to_vec();
        }
        Format::Mxfp4 => Box::new(move |at| {
            mxfp4_bound(&stored.scales[at / cols * (cols / 32)..][..cols / 32], at % cols / 32)
        }),
        Format::Rvq { stages, .. } => {
            let (unit, scales) = (rvq_bound(&stored.floats, stages), stored.scales.as_chunks().0);
            Box::new(move |at| unit * f16::from_le_bytes(scales[at / cols]).to_f64().abs())
        }
    };
    // With its last five bits set, a lone value is a whole number of its own steps.
    let probe = f32::from_bits(1f32.to_bits() | 31);
    let mut tokens = vec![0.0; cols * cols];
    tokens.iter_mut().step_by(cols + 1).for_each(|x| *x = probe);
    let columns = product(Backend::best(), 1, Method::Tile, stored.matrix(), &tokens);
    let check = |(at, &weight): (usize, &f64)| {
        let rounded = f64::from(columns[at % cols * rows + at / cols]) / f64::from(probe);
        let bound = bound(at) + FLOAT_ERROR * rounded.abs();
        assert!((rounded - weight).abs() <= bound, "{format:?}: {weight} became {rounded}");
        rounded
    };
    weights.iter().enumerate().map(check).collect()
}

/// Four MXFP4 blocks of a row share a step, which is a sixteenth of their largest scale. Values are multiples
/// of half their own scale, so a block within three powers of two of the largest is exact.
fn mxfp4_bound(scales: &[u8], block: usize) -> f64 {
    let top = *scales[block / 4 * 4..].iter().take(4).max().unwrap();
    if top - scales[block] <= 3 { 0.0 } else { 2f64.powi(i32::from(top) - 127) / 16.0 / 2.0 }
}

/// The bound for a row whose scale is 1. Each stage's entry is off by at most half a step, and the
/// largest possible sum of entries takes at least 120 steps.
fn rvq_bound(codebooks: &[f32], stages: usize) -> f64 {
    let largest_sum = |column: usize| -> f32 {
        let largest =
            |book: &[f32]| book[column..].iter().step_by(8).fold(0.0, |a, b| b.abs().max(a));
        codebooks.chunks(codebooks.len() / stages).map(largest).sum()
    };
    let step = f64::from((0..8).map(largest_sum).fold(0.0, f32::max)) / 120.0;
    stages as f64 * step / 2.0
}
