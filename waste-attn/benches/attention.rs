//! One layer of each attention on one thread, at the sizes of Kimi-Linear, Qwen3-Next and Granite.
#![allow(missing_docs)]

#[path = "attention/compressed.rs"]
mod compressed;
#[path = "attention/prefill.rs"]
mod prefill;
#[path = "attention/sparse.rs"]
mod sparse;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use waste_attn::{
    DeltaNet, DeltaNetInputs, DeltaNetShape, DeltaNetWeights, Gqa, Kda, KdaInputs, KdaShape,
    KdaWeights, Mla, MlaInputs,
};
use waste_kernels::{Backend, Engine, Matrix, Method, Sizes};

const CONTEXT: usize = 2048;

fn wave(len: usize) -> Vec<f32> {
    (0..len).map(|i| (i as f32 * 0.37).sin() * 0.1).collect()
}

fn attention(criterion: &mut Criterion) {
    let shape = KdaShape { heads: 32, head_dim: 128, taps: 4 };
    let weights = KdaWeights {
        convolutions: [4096 * 4; 3].map(wave),
        decay_bias: wave(4096),
        log_rates: wave(32),
        lower_bound: None,
        norm: wave(128),
        epsilon: 1e-5,
    };
    let kda = Kda::new(shape, weights);
    let shape =
        DeltaNetShape { key_heads: 16, key_dim: 128, value_heads: 32, value_dim: 128, taps: 4 };
    let weights = DeltaNetWeights {
        convolution: wave(8192 * 4),
        decay_bias: wave(32),
        log_rates: wave(32),
        norm: wave(128),
        epsilon: 1e-6,
    };
    let net = DeltaNet::new(shape, weights);
    let (mut net_state, qkvz) = (net.state().unwrap(), wave(CONTEXT * 12288));
    let mla = Mla { heads: 32, rank: 512, own_dim: 128, shared_dim: 64, value_dim: 128 };
    let gqa = Gqa::new(16, 8, 64, 1.5e6, 0.125);

    let mut sizes = Sizes::default();
    (sizes.worker_floats, sizes.worker_operand_bytes) =
        (mla.worker_floats(), mla.worker_operand_bytes());
    let engine = &mut Engine::new(Backend::best(), 1, sizes, |_| {}).unwrap();
    let (x, mut out, mut keys) = (wave(CONTEXT * 6144), wave(CONTEXT * 4096), wave(CONTEXT * 512));
    let (codes, scales) = (vec![0x97; 8192 * 256], vec![0x20; 8192 * 8]);
    let projection = Matrix::grouped([8192, 512], 4, 128, &codes, &scales);
    let mut scratch = vec![0.0; mla.scratch_floats(CONTEXT).max(shape.scratch_floats(CONTEXT))];
    let (mut state, mut latents, mut cache) = (
        kda.state().unwrap(),
        mla.kv_cache(2 * CONTEXT).unwrap(),
        gqa.kv_cache(2 * CONTEXT).unwrap(),
    );

    let mut run = |kind: &str, tokens: usize, keep: bool| {
        let out = &mut out[..tokens * 4096];
        match kind {
            "kda" => kda.forward(
                engine,
                &mut state,
                KdaInputs { qkv: [&x; 3], decay: &x, beta: &x },
                out,
            ),
            "delta_net" => {
                let inputs = DeltaNetInputs::ByKeyHead { qkvz: &qkvz, ba: &x };
                net.forward(engine, &mut net_state, inputs, &mut scratch, out);
            }
            "mla" => {
                let inputs = MlaInputs {
                    q: &x[..tokens * 6144],
                    latents: &x[..tokens * 576],
                    projection,
                    method: Method::Tile,
                };
                mla.attend(engine, &mut latents, inputs, &mut scratch, out);
            }
            _ => gqa.forward(engine, &mut cache, &mut out[..tokens * 1024], &mut keys, &x),
        }
        for cache in [&mut latents, &mut cache] {
            if keep { cache.commit() } else { cache.roll_back() }
        }
    };
    let mut group = criterion.benchmark_group(Backend::best().name());
    for kind in ["kda", "delta_net", "mla", "gqa"] {
        run(kind, CONTEXT, true);
        for tokens in [1, 96] {
            group.throughput(Throughput::Elements(tokens as u64));
            group.bench_function(format!("{kind}/{tokens}"), |b| {
                b.iter(|| run(kind, tokens, false))
            });
        }
    }
}

/// Unlike a wave, this spreads an indexer's choice over the whole context.
fn noise(len: usize) -> Vec<f32> {
    let hash = |i: u64| i.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29).wrapping_mul(i | 1);
    (0..len as u64).map(|i| (hash(i) >> 40) as f32 / (1 << 24) as f32 - 0.5).collect()
}

criterion_group!(
    benches,
    attention,
    prefill::long_prompts,
    sparse::sparse_attention,
    compressed::compressed_attention
);
criterion_main!(benches);
