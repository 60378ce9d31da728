//! The indexers and sparse attention, at the sizes of GLM-5.3-Flash and Qwen3.8-Flash-Next.

use criterion::{Criterion, Throughput};
use waste_attn::{
    Gqa, Indexer, KvCache, Mla, MlaInputs, RowCache, SparseGqa, SparseGqaInputs, Sparsity,
};
use waste_kernels::{Backend, Engine, KvBits, Matrix, Method, Sizes};

use super::{noise, wave};

const CONTEXT: usize = 16_384;
const TOKENS: usize = 96;

pub fn sparse_attention(criterion: &mut Criterion) {
    for bits in [KvBits::F32, KvBits::F16, KvBits::I8] {
        at_width(criterion, bits);
    }
}

fn at_width(criterion: &mut Criterion, bits: KvBits) {
    let (sparsity, context) = (Sparsity::new(4, 512), CONTEXT + TOKENS);
    let indexers = [32, 4].map(|heads| (heads, Indexer::new(heads, 128, sparsity)));
    let mla = Mla { heads: 64, rank: 512, own_dim: 256, shared_dim: 0, value_dim: 256 };
    let gqa = SparseGqa::new(Gqa::new(24, 2, 256, 1e7, 0.0625));

    let mut sizes = Sizes::default();
    (sizes.worker_floats, sizes.worker_operand_bytes) =
        (mla.sparse_worker_floats(), mla.worker_operand_bytes());
    let engine = &mut Engine::new(Backend::best(), 1, sizes, |_| {}).unwrap();
    let (x, mut out, mut k) = (noise(context * 1024), wave(TOKENS * 16_384), wave(TOKENS * 512));
    let (codes, scales) = (vec![0x97; 32_768 * 256], vec![0x20; 32_768 * 8]);
    let projection = Matrix::grouped([32_768, 512], 4, 128, &codes, &scales);
    let mut scratch = vec![0.0; mla.sparse_scratch_floats(TOKENS)];
    let [mut latents, mut cache] = [mla.kv_shape(), gqa.kv_shape()].map(|shape| {
        let mut cache = KvCache::new(shape.bits(bits), context).unwrap();
        x.chunks(shape.position_floats()).take(CONTEXT).for_each(|row| cache.push(row));
        cache.commit();
        cache
    });

    let mut group = criterion.benchmark_group(format!("{}/{bits:?}", Backend::best().name()));
    for tokens in [1, TOKENS] {
        let mut keys = RowCache::new(128, 4, context, bits).unwrap();
        keys.extend(CONTEXT + tokens, &x[x.len() - (CONTEXT + tokens) / 4 * 128..]);
        let mut chosen = vec![0; tokens * sparsity.choice_width()];
        group.throughput(Throughput::Elements(tokens as u64));
        for (heads, indexer) in &indexers {
            let mut q = noise(tokens * heads * 128);
            let mut choose =
                || indexer.choose(engine, &keys, &mut q, None, &mut scratch, &mut chosen);
            // The rows below need a choice, even if a filter skips this one.
            choose();
            group
                .bench_function(format!("indexer_{heads}_heads/{tokens}"), |b| b.iter(&mut choose));
        }
        let (chosen, out) = (sparsity.chosen(&chosen), &mut out[..tokens * 16_384]);
        group.bench_function(format!("sparse_mla/{tokens}"), |b| {
            let (q, method) =
                (&x[..out.len()], if tokens > 1 { Method::Tile } else { Method::Vector });
            let inputs = MlaInputs { q, latents: &x[..tokens * 512], projection, method };
            b.iter(|| {
                mla.attend_sparse(engine, &mut latents, inputs, chosen, &mut scratch, out);
                latents.roll_back();
            });
        });
        group.bench_function(format!("sparse_gqa/{tokens}"), |b| {
            b.iter(|| {
                let (q, k) = (&mut out[..tokens * 6144], &mut k[..tokens * 512]);
                let inputs = SparseGqaInputs { q, v: &x[..k.len()], k };
                gqa.forward(engine, &mut cache, inputs, chosen, &mut scratch);
                cache.roll_back();
            });
        });
    }
}
