//! The encoders, against plain decoders and brute force.

use half::f16;
use waste_kernels::encode::{Beam, Code, Fit, GROUP, Isa, Rvq, Vector, quantize_row};

fn bell(seed: u64, count: usize) -> Vec<f32> {
    let mut state = seed;
    let mut byte = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 56) as f32 - 127.5
    };
    (0..count).map(|_| (0..12).map(|_| byte()).sum::<f32>() / 256.0).collect()
}

fn error(exact: &[f32], rounded: &[f32]) -> f32 {
    let wrong: f32 = exact.iter().zip(rounded).map(|(a, b)| (a - b).powi(2)).sum();
    (wrong / exact.iter().map(|a| a * a).sum::<f32>()).sqrt()
}

fn half_at(bytes: &[u8], index: usize) -> f32 {
    f16::from_le_bytes(bytes.as_chunks().0[index]).to_f32()
}

fn fitted(stages: usize, entries: usize) -> Fit {
    let samples = bell(1, 8 * 16_384);
    let (samples, mut fit) = (samples.as_chunks().0, Fit::new(entries));
    let mut codes = vec![Code::default(); samples.len()];
    for _ in 0..stages {
        fit.add_stage(samples, &codes);
        for _ in 0..4 {
            fit.snap(Isa::detect()).search(Beam::Narrow, samples, &mut codes);
            fit.refit(samples, &codes, 1.0);
        }
    }
    fit
}

fn search(quantizer: &Rvq, beam: Beam, weights: &[f32]) -> Vec<Code> {
    let mut codes = vec![Code::default(); weights.len() / 8];
    quantizer.search(beam, weights.as_chunks().0, &mut codes);
    codes
}

#[test]
fn every_instruction_set_finds_the_same_codes() {
    let mut weights = bell(2, 8 * 301);
    // The corners of the range, where a key comes closest to overflowing.
    weights[..8].fill(1e30);
    weights[8..16].fill(-1e30);
    for (stages, entries) in [(3, 256), (2, 256), (4, 64), (1, 4), (8, 16)] {
        let fit = fitted(stages, entries);
        for beam in [Beam::Greedy, Beam::Narrow, Beam::Wide] {
            let found =
                Isa::available().into_iter().map(|isa| search(&fit.snap(isa), beam, &weights));
            let found: Vec<_> = found.collect();
            assert!(found.iter().all(|codes| *codes == found[0]), "{stages} x {entries}, {beam:?}");
            let corner = fit.snap(Isa::detect()).decode(found[0][0]);
            assert!(corner.iter().sum::<f32>() > 0.0);
        }
    }
}

#[test]
fn one_stage_nearly_always_finds_the_nearest_entry() {
    let (quantizer, weights) = (fitted(1, 256).snap(Isa::detect()), bell(3, 8 * 200));
    let distance = |vector: &Vector, k: u8| error(vector, &quantizer.decode([k; 8]));
    let excess = |(vector, code): (&Vector, Code)| {
        distance(vector, code[0]) / (0..=255).map(|k| distance(vector, k)).fold(f32::MAX, f32::min)
    };
    let codes = search(&quantizer, Beam::Wide, &weights);
    let excesses: Vec<f32> = weights.as_chunks().0.iter().zip(codes).map(excess).collect();
    // Targets are rounded and clamped, and a shortlist may lack the nearest entry.
    assert!(excesses.iter().filter(|&&excess| excess > 1.01).count() <= 20);
    assert!(excesses.iter().sum::<f32>() / 200.0 < 1.01);
}

#[test]
fn a_wider_beam_has_less_error() {
    let (quantizer, weights) = (fitted(3, 256).snap(Isa::detect()), bell(4, 8 * 2000));
    let [greedy, narrow, wide] = [Beam::Greedy, Beam::Narrow, Beam::Wide].map(|beam| {
        let codes = search(&quantizer, beam, &weights);
        error(&weights, &codes.into_iter().flat_map(|c| quantizer.decode(c)).collect::<Vec<_>>())
    });
    // No 3-bit code of normal values gets below 1/8.
    assert!(0.125 < wide && wide < narrow && narrow < greedy, "{greedy} {narrow} {wide}");
    assert!(wide < 0.18, "{wide}");
}

#[test]
fn stored_entries_add_up_within_a_signed_byte() {
    for (stages, entries) in [(3, 256), (2, 256), (4, 64)] {
        let stored = fitted(stages, entries).snap(Isa::detect()).stored_entries();
        let steps = |bits: u16| f16::from_bits(bits).to_f32().abs() * 32.0;
        assert!(stored.as_flattened().iter().all(|&bits| steps(bits).fract() == 0.0));
        let extent =
            |book: &[[u16; 8]], j: usize| book.iter().map(|e| steps(e[j])).fold(0.0, f32::max);
        let reach = (0..8).map(|j| stored.chunks(entries).map(|book| extent(book, j)).sum());
        assert!((120.0..=127.0).contains(&reach.fold(0.0, f32::max)));
    }
}

#[test]
fn a_block_decodes_by_the_formats_formula_and_keeps_each_rows_gain() {
    let (rows, cols) = (41, 200);
    let mut weights: Vec<f32> = bell(5, rows * cols).iter().map(|w| w * 0.02).collect();
    weights[..cols].fill(0.0);
    weights[cols + 7] = 0.56;
    for (stages, entries, bits, bound) in [(3, 256, 8, 0.19), (2, 256, 8, 0.36), (4, 64, 6, 0.2)] {
        let quantizer = fitted(stages, entries).snap(Isa::detect());
        let (bytes, books) = (stages * bits / 8, quantizer.stored_entries());
        let (mut indices, mut scales) = (vec![0xAA; 64 * cols / 8 * bytes], vec![0xAA; 2 * rows]);
        quantizer.encode_block(
            Beam::Wide,
            &weights,
            &vec![1.0; cols],
            bits,
            &mut indices,
            &mut scales,
        );

        let code = |row: usize, col: usize| &indices[(col / 8 * 64 + row) * bytes..][..bytes];
        let weight = |row: usize, col: usize| {
            let word = code(row, col).iter().rev().fold(0, |word, &b| word << 8 | usize::from(b));
            let entry = |s: usize| books[s * entries + (word >> (s * bits)) % entries][col % 8];
            half_at(&scales, row)
                * (0..stages).map(|s| f16::from_bits(entry(s)).to_f32()).sum::<f32>()
        };
        let decoded: Vec<f32> = (0..rows * cols).map(|i| weight(i / cols, i % cols)).collect();
        assert!(error(&weights[2 * cols..], &decoded[2 * cols..]) < bound);
        assert!(decoded[..cols].iter().all(|&w| w == 0.0));
        assert!((decoded[cols + 7] / 0.56 - 1.0).abs() < 0.15, "the outlier is kept");
        assert!((rows..64).all(|row| code(row, 8).iter().all(|&byte| byte == 0)));
        for (exact, decoded) in weights.chunks(cols).zip(decoded.chunks(cols)).skip(1) {
            let dot = |other: &[f32]| exact.iter().zip(other).map(|(a, b)| a * b).sum::<f32>();
            assert!((dot(decoded) / dot(exact) - 1.0).abs() < 2e-3);
        }
    }
}

#[test]
fn an_important_column_is_kept_more_exactly() {
    let (fit, weights) = (fitted(3, 256), bell(8, 64 * 64));
    let quantizer = fit.snap(Isa::detect());
    let books = quantizer.stored_entries();
    let encode = |quantizer: Rvq, weight: f32| {
        let (mut importance, mut indices, mut scales) = ([1.0; 64], [0; 64 * 8 * 3], [0; 128]);
        importance[2] = weight;
        quantizer.encode_block(Beam::Wide, &weights, &importance, 8, &mut indices, &mut scales);
        (indices, scales)
    };
    let column_error = |weight: f32| {
        let (indices, scales) = encode(quantizer.clone(), weight);
        assert!(Isa::available().into_iter().all(|isa| encode(fit.snap(isa), weight).0 == indices));
        let entry = |row: usize, s: usize| books[s * 256 + usize::from(indices[3 * row + s])][2];
        let sum = |row| (0..3).map(|s| f16::from_bits(entry(row, s)).to_f32()).sum::<f32>();
        let decoded: Vec<f32> = (0..64).map(|row| half_at(&scales, row) * sum(row)).collect();
        error(&weights.chunks(64).map(|row| row[2]).collect::<Vec<_>>(), &decoded)
    };
    assert!(column_error(64.0) < column_error(1.0) / 3.0);
}

/// The row, padding included, after a trip through `bits`. All instruction sets must agree.
fn round_trip(bits: usize, row: &[f32]) -> Vec<f32> {
    let groups = row.len().div_ceil(GROUP);
    let encode = |isa| {
        let mut values = vec![0xAA; groups * GROUP * bits / 8 + usize::from(bits == 3)];
        let mut scales = vec![0xAA; 2 * groups];
        quantize_row(isa, bits, row, &mut values, &mut scales);
        (values, scales)
    };
    let stored = encode(Isa::detect());
    assert!(Isa::available().into_iter().all(|isa| encode(isa) == stored));
    let (values, scales) = stored;
    let bit = |b: usize| i32::from(values[b / 8] >> (b % 8) & 1);
    let level = |i: usize| match bits {
        8 => i32::from(values[i] as i8),
        _ => (0..bits).map(|b| bit(i * bits + b) << b).sum::<i32>() - (1 << (bits - 1)),
    };
    (0..groups * GROUP).map(|i| level(i) as f32 * half_at(&scales, i / GROUP)).collect()
}

#[test]
fn searched_trunk_scales_beat_dividing_by_the_maximum() {
    let row = bell(6, 40 * GROUP + 37);
    for (bits, top, share) in [(8, 127.0, 1.02), (4, 7.0, 0.88), (3, 3.0, 0.75)] {
        let plain = row.chunks(GROUP).flat_map(|group| {
            let scale = group.iter().fold(0f32, |most, w| most.max(w.abs())) / top;
            group.iter().map(move |w| (w / scale).round() * scale)
        });
        let decoded = round_trip(bits, &row);
        assert!(error(&row, &decoded) < share * error(&row, &plain.collect::<Vec<_>>()), "{bits}");
        assert!(decoded[row.len()..].iter().all(|&padding| padding == 0.0));
    }
}

#[test]
fn trunk_rows_of_any_size_survive_or_get_a_scale_that_is_not_finite() {
    let scaled = |factor: f32| bell(7, GROUP).iter().map(|w| w * factor).collect::<Vec<_>>();
    for bits in [3, 4, 8] {
        for factor in [0.0, 1e-30, 1e-42] {
            assert!(round_trip(bits, &scaled(factor)).iter().all(|&w| w == 0.0));
        }
        let subnormal = scaled(4e-6);
        assert!(error(&subnormal, &round_trip(bits, &subnormal)) < 0.25);
        for factor in [1e9, 5e37] {
            assert!(!round_trip(bits, &scaled(factor))[0].is_finite());
        }
    }
}
