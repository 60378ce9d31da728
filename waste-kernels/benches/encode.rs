//! The encoders on one core, in weights per second.

use criterion::{Criterion, Throughput};
use waste_kernels::Backend;
use waste_kernels::encode::{BAND_ROWS, BLOCK_ROWS, Beam, Fit, GROUP, Isa, Trellis, quantize_row};

/// The width of a Kimi K3 expert.
const COLS: usize = 3584;

fn main() {
    let mut state = 1u64;
    let mut bell = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        state.to_le_bytes()[4..].iter().map(|&byte| f32::from(byte) - 127.5).sum::<f32>() / 148.0
    };
    let weights: Vec<f32> = (0..BLOCK_ROWS * COLS).map(|_| bell()).collect();
    let vectors = weights.as_chunks().0;
    let (mut fit, mut codes) = (Fit::new(256), vec![[0; 8]; vectors.len()]);
    for _ in 0..3 {
        fit.add_stage(vectors, &codes);
        fit.snap(Isa::detect()).search(Beam::Greedy, vectors, &mut codes);
    }

    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group("encode");
    group.sample_size(10).throughput(Throughput::Elements(weights.len() as u64));
    for isa in Isa::available() {
        let quantizer = fit.snap(isa);
        let (mut indices, mut scales) = (vec![0; 3 * vectors.len()], [0; 2 * BLOCK_ROWS]);
        for beam in [Beam::Greedy, Beam::Wide] {
            group.bench_function(format!("vq3r/{beam:?}/{}", isa.name()), |b| {
                b.iter(|| {
                    quantizer.encode_block(
                        beam,
                        &weights,
                        &[1.0; COLS],
                        8,
                        &mut indices,
                        &mut scales,
                    )
                });
            });
        }
        for bits in [4, 8] {
            let mut values = vec![0; weights.len() * bits / 8];
            let mut scales = vec![0; 2 * weights.len() / GROUP];
            group.bench_function(format!("q{bits}g/{}", isa.name()), |b| {
                b.iter(|| quantize_row(isa, bits, &weights, &mut values, &mut scales));
            });
        }
    }
    let band: Vec<f32> = (0..BAND_ROWS * COLS).map(|_| bell()).collect();
    group.throughput(Throughput::Elements(band.len() as u64));
    for (backend, bits) in Backend::available().into_iter().flat_map(|b| [(b, 2), (b, 3), (b, 4)]) {
        let (mut values, mut scales) =
            (vec![0; band.len() * bits as usize / 8], [0; 2 * BAND_ROWS]);
        let row = |row| Ok::<_, ()>(band[row * COLS..][..COLS].to_vec());
        group.bench_function(format!("t{bits}/{}", backend.name()), |b| {
            b.iter(|| Trellis::new(backend, bits).encode_band(COLS, row, &mut values, &mut scales));
        });
    }
    group.finish();
    criterion.final_summary();
}
