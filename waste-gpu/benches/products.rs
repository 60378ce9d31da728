//! The speed of each kernel on each adapter, transfers included.

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use waste_gpu::{Adapter, Gpu, Resident, Sizes, Weights, Workload};
use waste_kernels::{Matrix, Method};

/// The shape of the gate of one of Kimi K3's experts.
const SHAPE: [usize; 2] = [3072, 3584];
const TOKENS: usize = 128;

/// An element is a multiply-add.
fn products(c: &mut Criterion) {
    let [rows, cols] = SHAPE;
    let codes = Vec::from_iter((0..rows * cols).map(|i| ((i * i) >> 7) as u8));
    let scales = [0, 0x20].repeat(rows * cols / 128);
    let formats = [
        ("T3", Matrix::trellis(SHAPE, 3, &codes[..rows * cols * 3 / 8], &scales[..2 * rows])),
        ("Q8G", Matrix::grouped(SHAPE, 8, 128, &codes, &scales)),
    ];
    let x = Vec::from_iter(codes[..TOKENS * cols].iter().map(|&code| f32::from(code as i8)));
    let mut out = vec![0.0; TOKENS * rows];
    for adapter in Adapter::all() {
        let workload = Workload::new(TOKENS).matrix(SHAPE, codes.len());
        let mut gpu = Gpu::open(&adapter, Sizes::new(&adapter, &workload).unwrap()).unwrap();
        let mut group = c.benchmark_group(adapter.to_string());
        for (name, matrix) in formats {
            let mut resident = Resident::default();
            gpu.extend(&mut resident, matrix).unwrap();
            for (case, method, weights, tokens) in [
                ("uploaded", Method::Tile, Weights::Host(matrix), TOKENS),
                ("resident", Method::Tile, Weights::Resident(&resident), TOKENS),
                ("floats", Method::Exact, Weights::Resident(&resident), TOKENS),
                ("single", Method::Vector, Weights::Resident(&resident), 1),
            ] {
                let (x, out) = (&x[..tokens * cols], &mut out[..tokens * rows]);
                group.throughput(Throughput::Elements((tokens * rows * cols) as u64));
                group.bench_function(format!("{name} {case}"), |b| {
                    b.iter(|| gpu.matmul(method, x, [(weights, &mut *out)]).unwrap());
                });
            }
        }
    }
}

criterion_group!(benches, products);
criterion_main!(benches);
