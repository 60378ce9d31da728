//! The trellis format's encoder against its definition, and its kernels at their limits.

#[expect(dead_code, reason = "the other formats are tested in products.rs")]
mod support;

use std::convert::Infallible;

use half::f16;
use support::{Random, trellis};
use waste_kernels::encode::{BAND_ROWS, Trellis};
use waste_kernels::{Backend, Engine, Matrix, Method, Sizes};

/// The codes and the scales of a matrix.
fn encode(backend: Backend, bits: usize, cols: usize, weights: &[f32]) -> (Vec<u8>, Vec<u8>) {
    let (rows, row_bytes) = (weights.len() / cols, Trellis::rotated_cols(cols) * bits / 8);
    let (mut values, mut scales) = (vec![0xaa; rows * row_bytes], vec![0xaa; 2 * rows]);
    let outputs = values.chunks_mut(BAND_ROWS * row_bytes).zip(scales.chunks_mut(2 * BAND_ROWS));
    for (band, (values, scales)) in weights.chunks(BAND_ROWS * cols).zip(outputs) {
        let row = |row| Ok::<_, Infallible>(band[row * cols..][..cols].to_vec());
        let Ok(()) = Trellis::new(backend, bits as u32).encode_band(cols, row, values, scales);
    }
    (values, scales)
}

fn dot(a: &[f32], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(&a, b)| f64::from(a) * b).sum()
}

fn relative_error(exact: &[f32], rounded: &[f64]) -> f64 {
    let wrong: f64 = exact.iter().zip(rounded).map(|(&a, b)| (f64::from(a) - b).powi(2)).sum();
    (wrong / exact.iter().map(|&a| f64::from(a).powi(2)).sum::<f64>()).sqrt()
}

#[test]
fn weights_with_heavy_tails_are_encoded_as_well_as_the_code_allows() {
    let (rows, cols) = (300, 1120);
    let weights: Vec<f32> =
        Random::new(1).floats(rows * cols).iter().map(|w| w * w.abs() / 50.0).collect();
    // A search in floats reaches 10.77, 16.40 and 22.12 dB on normal values. Keeping the products from
    // shrinking adds the square of that error.
    for (bits, most) in [(2, 0.305), (3, 0.155), (4, 0.080)] {
        let (values, scales) = encode(Backend::portable(), bits, cols, &weights);
        let rounded = trellis::weights([rows, cols], bits, &values, &scales);
        let error = relative_error(&weights, &rounded);
        assert!(error < most, "{bits} bits: {error}");
        for (exact, rounded) in weights.chunks(cols).zip(rounded.chunks(cols)) {
            let gain = dot(exact, rounded) / exact.iter().map(|&w| f64::from(w * w)).sum::<f64>();
            assert!((gain - 1.0).abs() < 5e-3, "{bits} bits: a gain of {gain}");
        }
        for backend in Backend::available() {
            assert!(
                encode(backend, bits, cols, &weights) == (values.clone(), scales.clone()),
                "{backend:?}"
            );
        }
    }
}

#[test]
fn rows_of_any_shape_are_encoded_and_zeros_stay_zero() {
    for (rows, cols) in [(1, 1), (3, 40), (7, 136), (258, 33)] {
        let mut weights = Random::new(2).floats(rows * cols);
        weights[cols * (rows / 2)..][..cols].fill(0.0);
        let (values, scales) = encode(Backend::best(), 3, cols, &weights);
        let rounded = trellis::weights([rows, cols], 3, &values, &scales);
        assert!(rounded[cols * (rows / 2)..][..cols].iter().all(|&weight| weight == 0.0));
        assert!(rows == 1 || relative_error(&weights, &rounded) < 0.3, "{rows} x {cols}");
    }
}

#[test]
fn columns_that_are_rounded_in_turn_are_stored_as_they_were_rounded() {
    let (rows, cols) = (600, 64);
    let weights = Random::new(3).floats(rows * cols);
    for bits in [2, 3, 4] {
        let (encoder, mut rotated) = (Trellis::new(Backend::best(), bits as u32), weights.clone());
        for (row, rotated) in weights.chunks(cols).zip(rotated.chunks_mut(cols)) {
            encoder.rotate(row, rotated);
        }
        let halves: Vec<f16> =
            rotated.chunks(cols).map(|row| f16::from_f32(encoder.row_scale(row))).collect();
        let mut columns =
            encoder.by_columns(halves.iter().map(|half| half.to_f32()).collect(), cols);
        let mut claimed = vec![0.0; rows * cols];
        for col in (0..cols).rev() {
            let mut targets: Vec<f32> = rotated[col..].iter().step_by(cols).copied().collect();
            columns.round(col, &mut targets);
            claimed[col..].iter_mut().step_by(cols).zip(targets).for_each(|(c, t)| *c = t.into());
        }
        let mut values = vec![0; rows * cols * bits / 8];
        columns.store(&mut values);
        let scales: Vec<u8> = halves.iter().flat_map(|half| half.to_le_bytes()).collect();
        let stored =
            relative_error(&weights, &trellis::weights([rows, cols], bits, &values, &scales));
        assert!(
            (stored - relative_error(&rotated, &claimed)).abs() < 1e-5
                && stored < 1.3 / f64::from(1 << bits)
        );
    }
}

/// The sums of 16 bits are fullest when every weight is the lowest or the highest level, and every
/// rotated activation is as large as its neighbours. The weights of such a row are such a token.
#[test]
fn no_sum_overflows_on_the_worst_input() {
    let (rows, cols) = (40, 1024);
    let scales = f16::ONE.to_le_bytes().repeat(rows);
    for (bits, byte) in [2, 3, 4].into_iter().flat_map(|bits| [(bits, 0), (bits, 255)]) {
        let values = vec![byte; rows * cols * bits / 8];
        let weights = trellis::weights([rows, cols], bits, &values, &scales);
        let x: Vec<f32> =
            weights[(rows - 1) * cols..].iter().map(|&weight| weight as f32).collect();
        for (backend, method) in
            Backend::available().into_iter().flat_map(|b| [(b, Method::Vector), (b, Method::Tile)])
        {
            let mut engine = Engine::new(backend, 1, Sizes::for_columns(cols), |_| {}).unwrap();
            let mut out = vec![0.0; rows];
            engine.matmul(
                method,
                &x,
                [(Matrix::trellis([rows, cols], bits as u32, &values, &scales), &mut out)],
            );
            let expected: Vec<f64> = weights.chunks(cols).map(|row| dot(&x, row)).collect();
            assert!(relative_error(&out, &expected) < 0.01, "{bits} bits, {backend:?}, {method:?}");
        }
    }
}

/// A block of the rotation spreads a massive activation over its own columns only. Those of other blocks
/// must keep their precision, unless both blocks are so small that they share 256 columns.
#[test]
fn a_massive_activation_coarsens_only_its_own_block() {
    let (rows, cols, kept) = (16, 2880, 2816);
    let mut random = Random::new(4);
    let mut weights = random.floats(rows * cols);
    weights.chunks_mut(cols).for_each(|row| row[kept..].fill(0.0));
    let (values, scales) = encode(Backend::best(), 4, cols, &weights);
    let matrix = Matrix::trellis([rows, cols], 4, &values, &scales);
    let mut engine = Engine::new(Backend::best(), 1, Sizes::for_columns(cols), |_| {}).unwrap();
    let mut product = |x: &[f32]| {
        let mut out = vec![0.0; rows];
        engine.matmul(Method::Tile, x, [(matrix, &mut out)]);
        out
    };
    let (mut x, mut massive) = (random.floats(cols), vec![0.0; cols]);
    x[kept..].fill(0.0);
    let alone: Vec<f64> = product(&x).into_iter().map(f64::from).collect();
    (x[cols - 1], massive[cols - 1]) = (3000.0, 3000.0);
    let rest: Vec<f32> = product(&x).iter().zip(product(&massive)).map(|(a, b)| a - b).collect();
    assert!(relative_error(&rest, &alone) < 1e-4);
}
