//! Finding back ends, and holding their integer arithmetic to its limits.

use half::f16;
use waste_kernels::{Backend, Engine, Grid, GridMut, Matrix, Method, Sizes};

#[test]
fn every_available_back_end_is_found_by_its_name() {
    let backends = Backend::available();
    let names: Vec<_> = backends.iter().map(|backend| backend.name()).collect();
    println!("back ends covered: {}", names.join(", "));
    for (&backend, name) in backends.iter().zip(names) {
        assert_eq!(Backend::named(name), Some(backend));
        assert_eq!(Backend::named(&name.to_uppercase().replace('-', "_")), Some(backend));
    }
    assert_eq!(backends.last(), Some(&Backend::portable()));
}

/// Random data rarely fills a 16-bit sum, so every weight and activation here is at its limit.
#[test]
fn the_largest_products_do_not_saturate() {
    const ROWS: usize = 2;
    const COLS: usize = 256;
    let halves = f16::ONE.to_le_bytes().repeat(ROWS * COLS / 128);
    let powers = [127; ROWS * COLS / 32];
    let rows = |bytes: [u8; ROWS], len| bytes.map(|byte| vec![byte; len]).concat();
    let (q8, q4) = (rows([0x80, 0x7f], COLS), rows([0x00, 0xff], COLS / 2));
    let mx = rows([0xff, 0x77], COLS / 2);
    let cases = [
        (Matrix::grouped([ROWS, COLS], 8, 128, &q8, &halves), [-128.0, 127.0]),
        (Matrix::grouped([ROWS, COLS], 4, 128, &q4, &halves), [-8.0, 7.0]),
        (Matrix::mxfp4(ROWS, COLS, &mx, &powers), [-6.0, 6.0]),
    ];
    let mut spiked = [1.0; COLS];
    spiked[..8].fill(127.0);
    let tokens = [[1.0; COLS], [-1.0; COLS], spiked, spiked.map(|x| -x)];
    for backend in Backend::available() {
        let mut engine = Engine::new(backend, 1, Sizes::for_columns(COLS), |_| {}).unwrap();
        for (matrix, weights) in cases {
            for method in [Method::Vector, Method::Tile] {
                let mut out = [[0.0; ROWS]; 4];
                engine.matmul(method, tokens.as_flattened(), [(matrix, out.as_flattened_mut())]);
                for (x, out) in tokens.iter().zip(out) {
                    for (weight, got) in weights.into_iter().zip(out) {
                        let want = weight * x.iter().sum::<f32>();
                        let name = backend.name();
                        assert!(
                            (got / want - 1.0).abs() < 1e-4,
                            "{name} {method:?}: {got}, {want}"
                        );
                    }
                }
            }
        }
    }
}

#[test]
fn a_transposed_product_adds_to_its_output() {
    let (rows, depth, cols) = (7, 5, 83);
    // Small whole numbers make every sum exact.
    let numbers = |len: usize| (0..len).map(|i| (i * 7 % 11) as f32 - 5.0).collect::<Vec<_>>();
    let [a, b, before] = [depth * rows, depth * cols, rows * cols].map(numbers);
    let term = |at: usize, i: usize| a[i * rows + at / cols] * b[i * cols + at % cols];
    let sum = |at: usize| before[at] + (0..depth).map(|i| term(at, i)).sum::<f32>();
    for backend in Backend::available() {
        let mut c = before.clone();
        let out = GridMut::new(&mut c, cols);
        backend.add_transposed_product(Grid::new(&a, rows), Grid::new(&b, cols), out);
        assert_eq!(c, (0..rows * cols).map(sum).collect::<Vec<_>>());
    }
}
