//! Every format, method and back end against the definition of a matrix product.

mod support;
#[path = "support/tile_rounding.rs"]
mod tile_rounding;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use support::{Format, Q3G, Q4G, Q8G, Random, Stored, T2, T3, T4, VQ2R, VQ3R, VQ4P};
use waste_kernels::{Backend, Engine, Form, Matrix, Method, Sizes};

const METHODS: [Method; 3] = [Method::Exact, Method::Vector, Method::Tile];
const FORMATS: [Format; 16] = [
    Format::F32,
    Format::Bf16,
    Format::Mxfp4,
    Format::Grouped { bits: 4, group: 6 },
    Format::Grouped { bits: 8, group: 96 },
    Format::Rvq { stages: 6, entries: 16, bits: 8 },
    Format::Rvq { stages: 3, entries: 128, bits: 8 },
    Q3G,
    Q4G,
    Q8G,
    VQ2R,
    VQ3R,
    VQ4P,
    T2,
    T3,
    T4,
];

fn product(backend: Backend, threads: usize, method: Method, m: Matrix, x: &[f32]) -> Vec<f32> {
    let mut engine = Engine::new(backend, threads, Sizes::for_columns(m.cols()), |_| {}).unwrap();
    let mut out = vec![f32::NAN; x.len() / m.cols() * m.rows()];
    engine.matmul(method, x, [(m, &mut out)]);
    out
}

/// Each output in f64, with the size that a sum of its terms typically has.
fn definition(weights: &[f64], x: &[f32], cols: usize) -> Vec<(f64, f64)> {
    let output = |x: &[f32], row: &[f64]| {
        let dot = row.iter().zip(x).map(|(w, &x)| w * f64::from(x)).sum();
        let energy = row.iter().map(|w| w * w).sum::<f64>() / cols as f64;
        (dot, (energy * x.iter().map(|&x| f64::from(x * x)).sum::<f64>()).sqrt())
    };
    x.chunks(cols).flat_map(|x| weights.chunks(cols).map(move |row| output(x, row))).collect()
}

fn check(stored: &Stored, format: Format, x: &[f32]) {
    let (rows, cols) = (stored.matrix().rows(), stored.matrix().cols());
    let weights: Vec<f64> = (0..rows * cols).map(|i| stored.weight(i / cols, i % cols)).collect();
    let is_rvq = matches!(format, Format::Rvq { .. });
    for method in METHODS {
        // The tile may round its two factors, each within its bound, and nothing else.
        let expected = if method == Method::Tile && tile_rounding::rounds_plainly(format) {
            let weights = tile_rounding::checked_weights(stored, format, &weights);
            definition(&weights, &tile_rounding::checked_activations(x, cols), cols)
        } else {
            definition(&weights, x, cols)
        };
        let portable = product(Backend::portable(), 1, method, stored.matrix(), x);
        let tolerance = match method {
            Method::Vector if is_rvq => 0.01,
            Method::Vector => 0.03,
            Method::Tile if matches!(format, Format::Trellis { .. }) => 0.04,
            _ => 1e-5,
        };
        for backend in Backend::available() {
            // A back end without tables multiplies RVQ vectors exactly.
            let rounding = if is_rvq && method == Method::Vector { tolerance } else { 1e-5 };
            let got = product(backend, 1, method, stored.matrix(), x);
            for (i, (want, size)) in expected.iter().enumerate() {
                let what = (backend.name(), format, method, i, got[i]);
                assert!((f64::from(got[i]) - want).abs() <= tolerance * size, "{what:?}: {want}");
                let apart = f64::from(got[i] - portable[i]).abs();
                assert!(apart <= rounding * size, "{what:?}: portable has {}", portable[i]);
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 96, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn products_match_the_definition_and_the_portable_kernels(
        format in select(&FORMATS[..]), rows in 1..200usize, cols in 17..700usize,
        tokens in 1..15usize, seed: u64,
    ) {
        let mut random = Random::new(seed);
        let stored = Stored::random(format, rows, cols, &mut random);
        check(&stored, format, &random.floats(tokens * stored.matrix().cols()));
    }

    #[test]
    fn threads_and_other_tokens_change_no_bit(
        format in select(&FORMATS[..]), method in select(&METHODS[..]),
        backend in select(Backend::available()), rows in 1..400usize, cols in 1..1300usize,
        tokens in 2..15usize, seed: u64,
    ) {
        let mut random = Random::new(seed);
        let stored = Stored::random(format, rows, cols, &mut random);
        let (m, cols) = (stored.matrix(), stored.matrix().cols());
        let x = random.floats(tokens * cols);
        let alone: Vec<f32> = x.chunks(cols).flat_map(|x| product(backend, 1, method, m, x)).collect();
        prop_assert_eq!(product(backend, 3, method, m, &x), alone);
    }
}

#[test]
fn long_rows_and_tall_matrices_are_summed_whole() {
    let mut random = Random::new(2);
    for format in FORMATS {
        for (rows, cols, tokens) in [(3, 4200, 13), (4200, 136, 1)] {
            let stored = Stored::random(format, rows, cols, &mut random);
            check(&stored, format, &random.floats(tokens * stored.matrix().cols()));
        }
    }
}

/// The number of tokens chooses between kernels with panels, without them, and on AMX. The rows cross a
/// band, and each width ends a span in another way.
#[test]
fn every_kernel_for_trellis_tiles_gives_the_same_bits() {
    let mut random = Random::new(13);
    for (format, cols) in [(T2, 288), (T3, 160), (T4, 512)] {
        let stored = Stored::random(format, 275, cols, &mut random);
        let x = random.floats(70 * cols);
        check(&stored, format, &x[..20 * cols]);
        for backend in Backend::available().into_iter().filter(|&b| b != Backend::portable()) {
            let all = product(backend, 1, Method::Tile, stored.matrix(), &x);
            for tokens in (1..=17).chain([33, 64]) {
                let some = product(backend, 2, Method::Tile, stored.matrix(), &x[..tokens * cols]);
                assert!(all.starts_with(&some), "{backend:?} {format:?} with {tokens} tokens");
            }
        }
    }
}

#[test]
fn trellis_codes_may_be_cut_before_any_row() {
    let mut random = Random::new(14);
    let (stored, x) = (Stored::random(T3, 290, 64, &mut random), random.floats(70 * 64));
    for (backend, method) in Backend::available().into_iter().flat_map(|b| METHODS.map(|m| (b, m)))
    {
        for x in [&x[..64], &x] {
            let whole = product(backend, 1, method, stored.matrix(), x);
            for first in [225, 242, 251, 258] {
                let part = product(backend, 1, method, stored.matrix().slice_rows(first..290), x);
                let expected = whole.chunks(290).flat_map(|token| &token[first..]);
                assert!(part.iter().eq(expected), "{backend:?} {method:?} from row {first}");
            }
        }
    }
}

#[test]
fn few_long_rows_are_shared_among_threads_without_changing_a_bit() {
    let mut random = Random::new(12);
    for format in FORMATS {
        for (rows, cols, tokens) in [(24, 8300, 1), (70, 2100, 2), (22, 520, 50)] {
            let stored = Stored::random(format, rows, cols, &mut random);
            let (m, x) = (stored.matrix(), random.floats(tokens * stored.matrix().cols()));
            for method in METHODS {
                let [one, many] = [1, 5].map(|n| product(Backend::best(), n, method, m, &x));
                assert!(one == many, "{format:?} {method:?} with {rows} rows");
            }
        }
    }
}

#[test]
fn no_width_of_a_released_model_leaves_the_integer_kernels() {
    let mut random = Random::new(10);
    for cols in [512, 576, 768, 1408, 1536, 2880, 7168, 10_944, 18_432] {
        for format in [Q3G, Q4G, Q8G, Format::Mxfp4, VQ2R, VQ3R, VQ4P, T2, T3, T4] {
            let stored = Stored::random(format, 1, cols, &mut random);
            assert_eq!(stored.matrix().cols(), cols);
            for backend in Backend::available() {
                let [exact, vector, tile] =
                    METHODS.map(|method| Form::new(backend, method, &stored.matrix()));
                assert!(vector != exact && tile != exact, "{format:?} of {cols} columns");
            }
        }
    }
}

#[test]
fn mxfp4_rows_may_end_with_any_number_of_blocks() {
    let mut random = Random::new(11);
    for cols in [32, 64, 96, 160, 576, 608, 2880] {
        let stored = Stored::random(Format::Mxfp4, 67, cols, &mut random);
        check(&stored, Format::Mxfp4, &random.floats(3 * cols));
    }
}

#[test]
fn outliers_do_not_coarsen_the_tile_s_other_activations() {
    let mut x = Random::new(9).floats(40 * 256);
    for (token, x) in x.chunks_mut(256).enumerate() {
        for outlier in 0..token % 4 {
            x[(token * 7 + outlier * 41) % 128] *= (10 * token) as f32;
        }
    }
    tile_rounding::checked_activations(&x, 256);
}

#[test]
fn decoded_rows_are_the_stored_weights() {
    for format in FORMATS {
        let stored = Stored::random(format, 67, 203, &mut Random::new(3));
        let mut row = vec![0.0; stored.matrix().cols()];
        for backend in Backend::available() {
            backend.decode_row(&stored.matrix(), 66, &mut row);
            for (col, &got) in row.iter().enumerate() {
                let want = stored.weight(66, col);
                // A rotated weight is a sum of many terms of this size, however small it comes out.
                let least = if matches!(format, Format::Trellis { .. }) { 4.0 } else { 1.0 };
                assert!((f64::from(got) - want).abs() < 1e-6 * want.abs().max(least), "{format:?}");
            }
        }
    }
}

#[test]
fn every_finite_half_is_an_exact_scale_in_every_kernel() {
    let halves: Vec<half::f16> =
        (0..=u16::MAX).map(half::f16::from_bits).filter(|h| h.is_finite()).collect();
    for format in [Q4G, Q8G, VQ3R] {
        let mut stored = Stored::random(format, halves.len(), 8, &mut Random::new(4));
        let x = Random::new(5).floats(8);
        for backend in Backend::available() {
            for method in METHODS {
                stored.scales = half::f16::ONE.to_le_bytes().repeat(halves.len());
                let unit = product(backend, 1, method, stored.matrix(), &x);
                stored.scales = halves.iter().flat_map(|h| h.to_le_bytes()).collect();
                let scaled = product(backend, 1, method, stored.matrix(), &x);
                for ((half, unit), scaled) in halves.iter().zip(unit).zip(scaled) {
                    let slack = 2e-4 * half.to_f32().abs();
                    assert!((scaled - unit * half.to_f32()).abs() <= slack, "{format:?} {half}");
                }
            }
        }
    }
}

#[test]
fn an_input_that_is_not_finite_spoils_the_output() {
    for format in FORMATS {
        let stored = Stored::random(format, 5, 256, &mut Random::new(6));
        for bad in [f32::NAN, f32::INFINITY] {
            let mut x = Random::new(7).floats(256);
            x[100] = bad;
            for backend in Backend::available() {
                for method in METHODS {
                    let out = product(backend, 1, method, stored.matrix(), &x);
                    assert!(out.iter().all(|y| !y.is_finite()), "{format:?} {method:?} {bad}");
                }
            }
        }
    }
}

#[test]
fn inputs_along_the_longest_entries_do_not_overflow_a_table() {
    let entries = [[1.0f32; 8], [-1.0; 8]].concat().repeat(3);
    let books = waste_kernels::Codebooks::new(3, 8, &entries);
    let indices = [[0u8; 3], [1; 3]].concat().repeat(32 * 32);
    let scales = half::f16::ONE.to_le_bytes().repeat(2);
    let m = Matrix::rvq([2, 256], &books, &indices, &scales);
    for backend in Backend::available() {
        for method in METHODS {
            let out = product(backend, 1, method, m, &[1.0; 256]);
            assert!((out[0] - 768.0).abs() < 0.2 && (out[1] + 768.0).abs() < 0.2, "{out:?}");
        }
    }
}

#[test]
fn the_largest_weights_and_inputs_saturate_no_pair() {
    let (bytes, nibbles, scales) = ([127; 128], [0xFF; 64], half::f16::ONE.to_le_bytes());
    for (bits, values, weight) in [(8, &bytes[..], 127.0), (4, &nibbles[..], 7.0)] {
        let m = Matrix::grouped([1, 128], bits, 128, values, &scales);
        // With outliers of every size, both of their bytes take every value.
        for (eighths, sign) in (8..2000).zip([1.0, -1.0].into_iter().cycle()) {
            let input = |i| sign * if i < 8 { eighths as f32 / 8.0 } else { 1.0 };
            let x: Vec<f32> = (0..128).map(input).collect();
            let portable = product(Backend::portable(), 1, Method::Tile, m, &x)[0];
            assert!((portable / (weight * x.iter().sum::<f32>()) - 1.0).abs() < 0.01);
            for backend in Backend::available() {
                let got = product(backend, 1, Method::Tile, m, &x)[0];
                assert!((got / portable - 1.0).abs() < 1e-6, "{bits} bits, {eighths} eighths");
            }
        }
    }
}

#[test]
fn matrices_of_different_formats_share_one_call() {
    let mut random = Random::new(8);
    let [a, b, c] = [Q4G, Format::F32, Q4G].map(|f| Stored::random(f, 130, 256, &mut random));
    let x = random.floats(600 * 256);
    let mut engine = Engine::new(Backend::best(), 2, Sizes::for_columns(256), |_| {}).unwrap();
    let [mut p, mut q, mut r] = [0; 3].map(|_| vec![0.0; 600 * 130]);
    engine.matmul(
        Method::Tile,
        &x,
        [(a.matrix(), &mut p), (b.matrix(), &mut q), (c.matrix(), &mut r)],
    );
    for (stored, out) in [(a, p), (b, q), (c, r)] {
        let alone = |x| product(Backend::best(), 1, Method::Tile, stored.matrix(), x);
        assert_eq!(out, x.chunks(100 * 256).flat_map(alone).collect::<Vec<_>>());
    }
}

#[test]
fn a_block_diagonal_product_multiplies_each_input_by_its_own_rows() {
    const BLOCKS: usize = 3;
    let (backend, mut random) = (Backend::best(), Random::new(10));
    for format in FORMATS {
        let height = if matches!(format, Format::Rvq { .. }) { 64 } else { 40 };
        let stored = Stored::random(format, BLOCKS * height, 160, &mut random);
        let matrix = stored.matrix();
        let x = random.floats(3 * BLOCKS * matrix.cols());
        for method in METHODS {
            let all = product(backend, 1, method, matrix, &x);
            let own_rows =
                |(input, y): (usize, &[f32])| y[input % BLOCKS * height..][..height].to_vec();
            let expected: Vec<f32> =
                all.chunks(matrix.rows()).enumerate().flat_map(own_rows).collect();
            // The operand has room for some of the tokens, for some of the blocks, and for everything.
            for room in [2, 7, 9] {
                let mut sizes = Sizes::default();
                sizes.operand_bytes = room * Form::new(backend, method, &matrix).bytes();
                let mut engine = Engine::new(backend, 2, sizes, |_| {}).unwrap();
                let mut out = vec![0.0; expected.len()];
                engine.block_diagonal_matmul(method, matrix, BLOCKS, &x, &mut out);
                assert_eq!(out, expected, "{format:?} {method:?} with room for {room}");
            }
        }
    }
}
