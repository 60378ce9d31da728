//! Matrix products on one thread, at the size of a Kimi K3 expert's matrix.
//!
//! One token is reported in bytes of weights a second, and more in multiply-adds a second. The
//! matrices take turns, so that the weights come from RAM.

#![allow(missing_docs)]

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use waste_kernels::{Backend, Codebooks, Engine, Matrix, Method, Sizes};

const ROWS: usize = 3072;
const COLS: usize = 3584;

fn noise(len: usize) -> impl Iterator<Item = u8> {
    let next = |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
    std::iter::successors(Some(1), next).map(|state| (state >> 56) as u8).take(len)
}

fn products(criterion: &mut Criterion) {
    let floats = |len| noise(len).map(|byte| f32::from(byte) / 128.0 - 1.0).collect::<Vec<_>>();
    let codes: Vec<u8> = noise(256 << 20).collect();
    let tame: Vec<u8> = codes.iter().map(|byte| byte & 7 | 0x38).collect();
    let scales = vec![0x38; ROWS * COLS / 32];
    let books = [(3, 256, 8), (2, 256, 8), (4, 64, 6)]
        .map(|(stages, entries, bits)| Codebooks::new(stages, bits, &floats(stages * entries * 8)));
    let cut = |bits: usize| codes.chunks_exact(ROWS * COLS * bits / 8);
    let rvq = |books, bits| -> Vec<_> {
        cut(bits).map(|c| Matrix::rvq([ROWS, COLS], books, c, &scales[..ROWS * 2])).collect()
    };
    let grouped = |bits: usize| -> Vec<_> {
        let scales = &scales[..ROWS * COLS / 64];
        cut(bits).map(|c| Matrix::grouped([ROWS, COLS], bits as u32, 128, c, scales)).collect()
    };
    let trellis = |bits: usize| -> Vec<_> {
        cut(bits)
            .map(|c| Matrix::trellis([ROWS, COLS], bits as u32, c, &scales[..ROWS * 2]))
            .collect()
    };
    let formats = [
        ("t2", trellis(2)),
        ("t3", trellis(3)),
        ("t4", trellis(4)),
        ("vq3r", rvq(&books[0], 3)),
        ("vq2r", rvq(&books[1], 2)),
        ("vq4p", rvq(&books[2], 3)),
        ("q4g", grouped(4)),
        ("q8g", grouped(8)),
        ("mxfp4", cut(4).map(|c| Matrix::mxfp4(ROWS, COLS, c, &scales)).collect()),
        ("bf16", tame.chunks_exact(ROWS * COLS * 2).map(|c| Matrix::bf16(ROWS, COLS, c)).collect()),
    ];
    let cases = [
        ("vector", Method::Vector, 1),
        ("exact", Method::Exact, 1),
        ("tile", Method::Tile, 1),
        ("tile", Method::Tile, 32),
        ("tile", Method::Tile, 256),
        ("exact", Method::Exact, 256),
    ];
    for backend in Backend::available() {
        let mut engine = Engine::new(backend, 1, Sizes::for_columns(COLS), |_| {}).unwrap();
        let mut group = criterion.benchmark_group(backend.name());
        for (format, matrices) in &formats {
            for (name, method, tokens) in cases {
                let (x, mut out) = (floats(tokens * COLS), vec![0.0; tokens * ROWS]);
                let mut turns = matrices.iter().cycle();
                group.throughput(match tokens {
                    1 => Throughput::BytesDecimal(matrices[0].bytes() as u64),
                    _ => Throughput::Elements((tokens * ROWS * COLS) as u64),
                });
                group.bench_function(format!("{format}/{name}/{tokens}"), |bencher| {
                    bencher
                        .iter(|| engine.matmul(method, &x, [(*turns.next().unwrap(), &mut out)]));
                });
            }
        }
    }
}

/// The cost of one parallel step, beside a work-stealing pool's, after 50 µs of serial work.
fn steps(criterion: &mut Criterion) {
    use rayon::prelude::*;
    use std::time::{Duration, Instant};

    let busy = |micros| {
        let start = Instant::now();
        while start.elapsed() < Duration::from_micros(micros) {}
    };
    let mut engine = Engine::new(Backend::best(), 2, Sizes::default(), |_| {}).unwrap();
    criterion.bench_function("step/team", |bencher| {
        bencher.iter(|| (busy(50), engine.for_each(0..8, |_, _| busy(5))));
    });
    let pool = rayon::ThreadPoolBuilder::new().num_threads(2).build().unwrap();
    criterion.bench_function("step/rayon", |bencher| {
        let rounds = |count| {
            let start = Instant::now();
            for _ in 0..count {
                busy(50);
                (0..8).into_par_iter().for_each(|_| busy(5));
            }
            start.elapsed()
        };
        bencher.iter_custom(|count| pool.install(|| rounds(count)));
    });
}

criterion_group!(benches, products, steps);
criterion_main!(benches);
