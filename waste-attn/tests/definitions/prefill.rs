//! The integer path for prompts against the float path, which the other tests hold to the equations.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use waste_attn::{Gqa, GqaInputs, KvCache, Mla, MlaInputs, WindowCache};
use waste_kernels::{Backend, Engine, KvBits, Matrix, Method, Sizes};

use crate::noise;

const WIDTHS: &[KvBits] = &[KvBits::F32, KvBits::F16, KvBits::I8];

/// One way to run a sequence.
#[derive(Clone, Copy)]
struct Run {
    in_integers: bool,
    threads: usize,
    /// The tokens in each call.
    step: usize,
}

impl Run {
    fn engine(self, backend: Backend, worker_floats: usize, operand_bytes: usize) -> Engine {
        let mut sizes = Sizes::default();
        (sizes.worker_floats, sizes.worker_operand_bytes) = (worker_floats, operand_bytes);
        let mut engine = Engine::new(backend, self.threads, sizes, |_| {}).unwrap();
        engine.for_each(0..self.threads, |worker, _| worker.floats.fill(f32::NAN));
        engine
    }
}

/// Checks that integers come within `limit` of floats, and that neither calls nor threads change a bit.
fn check(tokens: usize, step: usize, limit: f32, run: impl Fn(Run) -> Vec<f32>) {
    let whole = Run { in_integers: true, threads: 1, step: tokens };
    let (got, expected) = (run(whole), run(Run { in_integers: false, ..whole }));
    for (i, (got, want)) in got.iter().zip(expected).enumerate() {
        assert!((got - want).abs() < limit, "output {i}: {got}, not {want}");
    }
    assert!(run(Run { threads: 3, step, ..whole }) == got);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn gqa_prefills_as_it_attends(
        backend in select(Backend::available()), bits in select(WIDTHS), kv_heads in 1..3usize,
        group in select(vec![1, 2, 7, 600]), d in select(vec![2, 22, 64]), tokens in 1..330usize,
        window in prop::option::of(select(vec![1, 5, 64, 150])), step in select(vec![1, 17, 64, 100]),
        has_sinks: bool, mut seed: u64,
    ) {
        let (heads, tokens) = (kv_heads * group, if group > 64 { tokens % 3 + 1 } else { tokens });
        let (width, kv_width) = (heads * d, kv_heads * d);
        let [q, k, v] = [width, kv_width, kv_width].map(|width| noise(tokens * width, &mut seed));
        let gqa = Gqa::new(heads, kv_heads, d, 1e4, 0.7);
        let sinks = noise(heads, &mut seed).iter().map(|sink| 6.0 * sink).collect();
        let gqa = if has_sinks { gqa.with_sinks(sinks) } else { gqa };
        check(tokens, step, 1e-3, |run| {
            let (engine, shape) = (&mut run.engine(backend, gqa.worker_floats(), 0), gqa.kv_shape().bits(bits));
            let mut cache = KvCache::new(shape, tokens).unwrap();
            (0..tokens).for_each(|_| cache.push(&vec![f32::NAN; 2 * kv_width]));
            cache.roll_back();
            let mut ring = window.map(|window| WindowCache::new(shape, window, tokens).unwrap());
            let (mut q, mut k) = (q.clone(), k.clone());
            let kv = k.chunks_mut(run.step * kv_width).zip(v.chunks(run.step * kv_width));
            for (q, (k, v)) in q.chunks_mut(run.step * width).zip(kv) {
                let inputs = GqaInputs { q, k, v };
                match (&mut ring, run.in_integers) {
                    (None, true) => gqa.prefill(engine, &mut cache, inputs),
                    (None, false) => gqa.attend(engine, &mut cache, inputs, &mut []),
                    (Some(ring), true) => gqa.prefill_window(engine, ring, inputs),
                    (Some(ring), false) => gqa.attend_window(engine, ring, inputs, &mut []),
                }
            }
            q
        });
    }

    #[test]
    fn mla_prefills_as_it_attends(
        backend in select(Backend::available()), bits in select(WIDTHS), heads in select(vec![1, 3, 18]),
        rank in 1..90usize, own_dim in 1..9usize, shared_dim in 0..20usize, tokens in 1..140usize,
        step in 1..60usize, mut seed: u64,
    ) {
        let mla = Mla { heads, rank, own_dim, shared_dim, value_dim: 3 };
        let (q_width, width, rows) = (heads * (own_dim + shared_dim), rank + shared_dim, heads * (own_dim + 3));
        let [w, q, latents] = [rows * rank, tokens * q_width, tokens * width].map(|len| noise(len, &mut seed));
        let (projection, method) = (Matrix::f32(rows, rank, &w), Method::Exact);
        // The value projection adds up the errors of the latent's channels.
        check(tokens, step, 1e-3 * (rank as f32).sqrt(), |run| {
            let engine = &mut run.engine(backend, mla.worker_floats(), mla.worker_operand_bytes());
            let mut cache = KvCache::new(mla.kv_shape().bits(bits), tokens).unwrap();
            let (scratch, mut out) = (&mut vec![f32::NAN; mla.scratch_floats(tokens)], vec![0.0; tokens * heads * 3]);
            let attend = if run.in_integers { Mla::prefill } else { Mla::attend };
            let inputs = q.chunks(run.step * q_width).zip(latents.chunks(run.step * width));
            for ((q, latents), out) in inputs.zip(out.chunks_mut(run.step * heads * 3)) {
                attend(&mla, engine, &mut cache, MlaInputs { q, latents, projection, method }, scratch, out);
            }
            out
        });
    }
}
