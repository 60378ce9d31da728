//! A batch of a long prompt, in integers and in floats, at the sizes of Granite and Kimi-Linear.

use criterion::{Criterion, Throughput};
use waste_attn::{Gqa, GqaInputs, KvCache, Mla, MlaInputs};
use waste_kernels::{Backend, Engine, KvBits, Matrix, Method, Sizes};

use crate::noise;

/// The positions before the batch.
const DEPTH: usize = 8192;

pub fn long_prompts(criterion: &mut Criterion) {
    let gqa = Gqa::new(16, 8, 64, 1.5e6, 0.125);
    let mla = Mla { heads: 32, rank: 512, own_dim: 128, shared_dim: 64, value_dim: 128 };
    let (gqa_tokens, mla_tokens) = (256, 24);

    let mut sizes = Sizes::default();
    sizes.worker_floats = gqa.worker_floats().max(mla.worker_floats());
    sizes.worker_operand_bytes = mla.worker_operand_bytes();
    let engine = &mut Engine::new(Backend::best(), 1, sizes, |_| {}).unwrap();
    let (x, mut out) = (noise(DEPTH * 1024), noise(gqa_tokens * 1024));
    let (mut k, scratch) =
        (noise(gqa_tokens * 512), &mut vec![0.0; mla.scratch_floats(mla_tokens)]);
    let (codes, scales) = (vec![0x97; 8192 * 256], vec![0x20; 8192 * 8]);
    let projection = Matrix::grouped([8192, 512], 4, 128, &codes, &scales);
    let [mut cache, mut latents] = [gqa.kv_shape(), mla.kv_shape()].map(|shape| {
        let mut cache = KvCache::new(shape.bits(KvBits::F16), DEPTH + gqa_tokens).unwrap();
        x.chunks(shape.position_floats()).take(DEPTH).for_each(|row| cache.push(row));
        cache.commit();
        cache
    });

    let mut group = criterion.benchmark_group(Backend::best().name());
    for (name, in_integers) in [("int16", true), ("f32", false)] {
        group.throughput(Throughput::Elements(gqa_tokens as u64));
        group.bench_function(format!("long_prompt/gqa/{name}"), |b| {
            b.iter(|| {
                out.copy_from_slice(&x[..gqa_tokens * 1024]);
                let inputs = GqaInputs { q: &mut out, v: &x[..k.len()], k: &mut k };
                match in_integers {
                    true => gqa.prefill(engine, &mut cache, inputs),
                    false => gqa.attend(engine, &mut cache, inputs, scratch),
                }
                cache.roll_back();
            });
        });
        group.throughput(Throughput::Elements(mla_tokens as u64));
        group.bench_function(format!("long_prompt/mla/{name}"), |b| {
            let (q, method) = (&x[..mla_tokens * 6144], Method::Tile);
            let inputs = MlaInputs { q, latents: &x[..mla_tokens * 576], projection, method };
            let attend = if in_integers { Mla::prefill } else { Mla::attend };
            b.iter(|| {
                attend(&mla, engine, &mut latents, inputs, scratch, &mut out[..mla_tokens * 4096]);
                latents.roll_back();
            });
        });
    }
}
