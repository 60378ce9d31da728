//! Products with single matrices.

use proptest::prelude::*;
use proptest::test_runner::TestRunner;
use waste_gpu::{Adapter, Gpu, Resident, Weights, Workload};
use waste_kernels::{Encoding, Matrix, Method};

use crate::support::*;

/// What rounding floats may cost, and what rounding the inputs to bytes may.
const FLOAT_ERROR: f32 = 1e-5;
const BYTE_ERROR: f32 = 0.01;

fn workload() -> Workload {
    Workload::new(70).matrix([700, 2200], 700 * 2200 * 4)
}

fn product(gpu: &mut Gpu, method: Method, weights: Weights, x: &[f32], outputs: usize) -> Vec<f32> {
    let mut out = vec![f32::NAN; outputs];
    gpu.matmul(method, x, [(weights, &mut out[..])]).unwrap();
    out
}

fn host_product(gpu: &mut Gpu, method: Method, matrix: Matrix, x: &[f32]) -> Vec<f32> {
    product(gpu, method, Weights::Host(matrix), x, x.len() / matrix.cols() * matrix.rows())
}

/// Holds one method to the definition, for every encoding, on slices of matrices of any shape.
fn check_method(adapter: &Adapter, method: Method, most_tokens: usize, tolerance: f32) {
    let gpu = std::cell::RefCell::new(open(adapter, workload()));
    for encoding in ENCODINGS {
        let cols = prop_oneof![1..200usize, 900..2170usize];
        let cases = (0..270usize, 8..140usize, cols, 1..=most_tokens, any::<u64>());
        let check = |(top, rows, cols, tokens, seed)| {
            let (cols, random) = (width(encoding, cols), &mut Random::new(seed));
            let mut stored = Stored::random(encoding, [top + rows, cols], random);
            if seed % 2 == 0 {
                stored.add_column_scales(random);
            }
            let (matrix, x) =
                (stored.matrix().slice_rows(top..top + rows), random.floats(tokens * cols));
            let error = error(
                &host_product(&mut gpu.borrow_mut(), method, matrix, &x),
                &expected(matrix, &x),
            );
            prop_assert!(error <= tolerance, "{encoding:?} is off by {error}");
            Ok(())
        };
        TestRunner::new(config(8)).run(&cases, check).unwrap();
    }
    assert_eq!(gpu.borrow().counters().products, 8 * ENCODINGS.len() as u64);
}

#[test]
fn tiles_of_floats_match_the_definition() {
    let Some(adapter) = adapter() else { return };
    check_method(&adapter, Method::Exact, 70, FLOAT_ERROR);
}

#[test]
fn packed_tiles_are_near_the_definition() {
    let Some(adapter) = adapter() else { return };
    check_method(&adapter, Method::Tile, 70, BYTE_ERROR);
}

#[test]
fn single_tokens_match_the_definition() {
    let Some(adapter) = adapter() else { return };
    check_method(&adapter, Method::Vector, 3, FLOAT_ERROR);
}

#[test]
fn single_tokens_match_the_definition_without_subgroups() {
    let Some(adapter) = adapter() else { return };
    check_method(&adapter.plain(), Method::Vector, 3, FLOAT_ERROR);
}

/// Whole numbers whose largest is 127 lose nothing as bytes, so no wrong weight can hide in the rounding.
#[test]
fn packed_tiles_are_exact_for_inputs_that_are_bytes() {
    let Some(adapter) = adapter() else { return };
    let (mut gpu, random) = (open(&adapter, workload()), &mut Random::new(1));
    for encoding in ENCODINGS.into_iter().filter(|it| !matches!(it, Encoding::Trellis { .. })) {
        let mut x = random.floats(37 * 416);
        for (block, exponent) in x.chunks_mut(32).zip((-2..3).cycle()) {
            block[random.below(32)] = -1.0;
            block.iter_mut().for_each(|x| *x = (*x * 127.0).round() * 2f32.powi(exponent));
        }
        let stored = Stored::random(encoding, [70, 416], random);
        let got = host_product(&mut gpu, Method::Tile, stored.matrix(), &x);
        assert!(error(&got, &expected(stored.matrix(), &x)) <= FLOAT_ERROR, "{encoding:?}");
    }
}

#[test]
fn no_bit_depends_on_buffers_residence_or_other_tokens() {
    let Some(adapter) = adapter() else { return };
    let ([rows, cols], tokens) = ([600, 1100], 45);
    let mut roomy = open(&adapter, workload());
    let mut small = open(&cramped(&adapter, 330 << 10), Workload::new(20).matrix([rows, cols], 0));
    let random = &mut Random::new(2);
    for encoding in [Encoding::Trellis { bits: 4 }, Encoding::Grouped { bits: 3, group: 128 }] {
        let mut stored = Stored::random(encoding, [rows, cols], random);
        stored.add_column_scales(random);
        let (matrix, mut resident) = (stored.matrix(), Resident::default());
        for rows in [0..3, 3..rows] {
            small.extend(&mut resident, matrix.slice_rows(rows)).unwrap();
        }
        for (method, tokens) in
            [(Method::Tile, tokens), (Method::Exact, tokens), (Method::Vector, 3)]
        {
            let x = random.floats(tokens * cols);
            let whole = host_product(&mut roomy, method, matrix, &x);
            assert!(
                whole == host_product(&mut small, method, matrix, &x),
                "{encoding:?} {method:?}"
            );
            assert!(
                whole == product(&mut small, method, Weights::Resident(&resident), &x, whole.len())
            );
            let last = host_product(&mut roomy, method, matrix, &x[(tokens - 1) * cols..]);
            assert!(whole.ends_with(&last), "{encoding:?} {method:?}");
        }
    }
    assert!(small.counters().submissions > 3 * roomy.counters().submissions / 2);
}

#[test]
fn several_matrices_share_one_submission() {
    let Some(adapter) = adapter() else { return };
    let (mut gpu, random) = (open(&adapter, workload()), &mut Random::new(3));
    let stored =
        [T3, T3, Encoding::Bf16].map(|encoding| Stored::random(encoding, [50, 100], random));
    let (x, mut outs) = (random.floats(200), [[0.0; 100]; 3]);
    let products =
        stored.iter().zip(&mut outs).map(|(it, out)| (Weights::Host(it.matrix()), &mut out[..]));
    gpu.matmul(Method::Vector, &x, products).unwrap();
    for (stored, out) in stored.iter().zip(outs) {
        assert!(error(&out, &expected(stored.matrix(), &x)) <= FLOAT_ERROR);
    }
    let counters = gpu.counters();
    assert_eq!([counters.submissions, counters.waits, counters.multiply_adds], [1, 1, 30_000]);
}

#[test]
fn each_block_of_a_diagonal_takes_its_own_input() {
    let Some(adapter) = adapter() else { return };
    let (mut gpu, random) = (open(&adapter, workload()), &mut Random::new(4));
    let (blocks, height, cols, tokens) = (3, 101, 72, 35);
    let (stored, x) = (
        Stored::random(T3, [blocks * height, cols], random),
        random.floats(tokens * blocks * cols),
    );
    let mut out = vec![0.0; tokens * blocks * height];
    gpu.block_diagonal_matmul(Method::Exact, Weights::Host(stored.matrix()), blocks, &x, &mut out)
        .unwrap();
    for ((x, out), block) in x.chunks(cols).zip(out.chunks(height)).zip((0..blocks).cycle()) {
        let matrix = stored.matrix().slice_rows(block * height..(block + 1) * height);
        assert!(error(out, &expected(matrix, x)) <= FLOAT_ERROR);
    }
}

#[test]
fn nan_reaches_its_own_token_and_no_other() {
    let Some(adapter) = adapter() else { return };
    let (mut gpu, random) = (open(&adapter, workload()), &mut Random::new(5));
    let (stored, mut x) = (Stored::random(T3, [9, 200], random), random.floats(600));
    x[333] = f32::NAN;
    for method in [Method::Tile, Method::Exact, Method::Vector] {
        let out = host_product(&mut gpu, method, stored.matrix(), &x);
        assert!(
            out.iter().enumerate().all(|(at, out)| out.is_nan() == (at / 9 == 1)),
            "{method:?}"
        );
    }
}
