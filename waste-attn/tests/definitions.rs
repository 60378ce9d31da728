//! Each attention against its equations in f64, with the tokens cut into calls at random.

#[path = "definitions/compressed.rs"]
mod compressed;
#[path = "definitions/prefill.rs"]
mod prefill;
#[path = "definitions/sparse.rs"]
mod sparse;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use waste_attn::{
    DeltaNet, DeltaNetInputs, DeltaNetShape, DeltaNetWeights, Gqa, Kda, KdaInputs, KdaShape,
    KdaWeights, Mla, MlaInputs, WindowCache,
};
use waste_kernels::{Backend, Engine, Matrix, Method, Sizes};

#[path = "definitions/dense.rs"]
mod dense;
#[path = "definitions/rows.rs"]
mod rows;

/// Tokens that reach the third span of keys.
const LONG: usize = 1000;

fn noise(len: usize, seed: &mut u64) -> Vec<f32> {
    let mut next = || {
        *seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (*seed >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    (0..len).map(|_| next()).collect()
}

fn engine(backend: Backend, worker_floats: usize, worker_operand_bytes: usize) -> Engine {
    let mut sizes = Sizes::default();
    (sizes.worker_floats, sizes.worker_operand_bytes) = (worker_floats, worker_operand_bytes);
    Engine::new(backend, 2, sizes, |_| {}).unwrap()
}

fn wide(x: &[f32]) -> Vec<f64> {
    x.iter().map(|&x| x.into()).collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// The values' mean under the softmax of the scores.
fn attend(scores: &[f64], values: &[Vec<f64>]) -> Vec<f64> {
    let total: f64 = scores.iter().map(|s| s.exp()).sum();
    let channel = |c: usize| scores.iter().zip(values).map(|(s, v)| s.exp() / total * v[c]).sum();
    (0..values[0].len()).map(channel).collect()
}

/// A head turned to position `t` by halves, with a base of 10,000.
fn rotated(x: &[f32], t: usize) -> Vec<f64> {
    let d = x.len();
    let channel = |i: usize| {
        let (sin, cos) = (t as f64 * 1e4f64.powf(-2.0 * (i % (d / 2)) as f64 / d as f64)).sin_cos();
        let other = if i < d / 2 { -x[i + d / 2] } else { x[i - d / 2] };
        f64::from(x[i]) * cos + f64::from(other) * sin
    };
    (0..d).map(channel).collect()
}

/// Checks that `run` gives `expected` in one call, and the same bits in calls of `step` tokens.
fn check(expected: &[f64], step: usize, mut run: impl FnMut(usize) -> Vec<f32>) {
    let whole = run(usize::MAX >> 32);
    assert_eq!(whole.len(), expected.len());
    for (i, (&got, want)) in whole.iter().zip(expected).enumerate() {
        assert!((f64::from(got) - want).abs() < 2e-4, "output {i}: {got}, not {want}");
    }
    assert!(run(step) == whole);
}

fn kda_definition(shape: KdaShape, w: &KdaWeights, x: KdaInputs, gate: &[f32]) -> Vec<f64> {
    let (d, width) = (shape.head_dim, shape.heads * shape.head_dim);
    let (mut states, mut out) = (vec![vec![vec![0.0; d]; d]; shape.heads], Vec::new());
    for (t, head) in (0..gate.len() / d).map(|i| (i / shape.heads, i % shape.heads)) {
        let channels = || head * d..(head + 1) * d;
        let [q, k, v] = [0, 1, 2].map(|p| {
            let tap = |c: usize, back: usize| {
                w.convolutions[p][(c + 1) * shape.taps - 1 - back]
                    * x.qkv[p][(t - back) * width + c]
            };
            let sum = |c| (0..shape.taps.min(t + 1)).map(|back| f64::from(tap(c, back))).sum();
            channels().map(sum).map(|x: f64| x * sigmoid(x)).collect::<Vec<_>>()
        });
        let [q_length, k_length] = [&q, &k].map(|x| (dot(x, x) + 1e-6).sqrt());
        let (rate, beta) = (f64::from(w.log_rates[head]).exp(), x.beta[t * shape.heads + head]);
        let fade =
            |c: usize| match (f64::from(x.decay[t * width + c] + w.decay_bias[c]), w.lower_bound) {
                (z, Some(bound)) => (f64::from(bound) * sigmoid(rate * z)).exp(),
                (z, None) => (-rate * z.exp().ln_1p()).exp(),
            };
        let (fades, mut o): (Vec<f64>, Vec<f64>) = (channels().map(fade).collect(), Vec::new());
        for (column, v) in states[head].iter_mut().zip(v) {
            column.iter_mut().zip(&fades).for_each(|(s, fade)| *s *= fade);
            let change = sigmoid(beta.into()) * (v - dot(column, &k) / k_length);
            column.iter_mut().zip(&k).for_each(|(s, k)| *s += k / k_length * change);
            o.push(dot(column, &q) / q_length / (d as f64).sqrt());
        }
        let rms = (dot(&o, &o) / d as f64 + f64::from(w.epsilon)).sqrt();
        let gated = |(i, c): (usize, usize)| {
            f64::from(w.norm[i]) * o[i] / rms * sigmoid(gate[t * width + c].into())
        };
        out.extend(channels().enumerate().map(gated));
    }
    out
}

/// `x` has `qkv`, `z`, `b` and `a`, as four projections.
fn delta_net_definition(shape: DeltaNetShape, w: &DeltaNetWeights, x: [&[f32]; 4]) -> Vec<f64> {
    let DeltaNetShape { key_heads, key_dim, value_heads, value_dim, taps } = shape;
    let ([qkv, z, b, a], keys) = (x.map(wide), key_heads * key_dim);
    let width = 2 * keys + value_heads * value_dim;
    let (mut states, mut out) = (vec![vec![vec![0.0; key_dim]; value_dim]; value_heads], vec![]);
    for (i, (b, a)) in b.into_iter().zip(a).enumerate() {
        let (t, head) = (i / value_heads, i % value_heads);
        let convolved = |first: usize, len: usize| -> Vec<f64> {
            let tap = |c: usize, back: usize| {
                f64::from(w.convolution[(c + 1) * taps - 1 - back]) * qkv[(t - back) * width + c]
            };
            let sum = |c| (0..taps.min(t + 1)).map(|back| tap(c, back)).sum();
            (first..first + len).map(sum).map(|x: f64| x * sigmoid(x)).collect()
        };
        let [q, k] = [0, keys].map(|first| {
            let x = convolved(first + head / (value_heads / key_heads) * key_dim, key_dim);
            x.iter().map(|one| one / (dot(&x, &x) + 1e-6).sqrt()).collect::<Vec<_>>()
        });
        let v = convolved(2 * keys + head * value_dim, value_dim);
        let softplus = (a + f64::from(w.decay_bias[head])).exp().ln_1p();
        let (fade, mut o) = ((-f64::from(w.log_rates[head]).exp() * softplus).exp(), Vec::new());
        for (column, v) in states[head].iter_mut().zip(v) {
            column.iter_mut().for_each(|s| *s *= fade);
            let change = sigmoid(b) * (v - dot(column, &k));
            column.iter_mut().zip(&k).for_each(|(s, k)| *s += k * change);
            o.push(dot(column, &q) / (key_dim as f64).sqrt());
        }
        let rms = (dot(&o, &o) / value_dim as f64 + f64::from(w.epsilon)).sqrt();
        for ((o, weight), &z) in o.iter().zip(wide(&w.norm)).zip(&z[i * value_dim..]) {
            out.push(weight * o / rms * z * sigmoid(z));
        }
    }
    out
}

/// Cuts each of `parts` into so many runs, and takes one run of each in turn.
fn interleave(parts: &[&[f32]], runs: usize) -> Vec<f32> {
    let run = |number: usize| {
        parts.iter().flat_map(move |x| &x[number * x.len() / runs..][..x.len() / runs])
    };
    (0..runs).flat_map(run).copied().collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn kda_is_the_gated_delta_rule(
        backend in select(Backend::available()), heads in 1..4usize, taps in 1..5usize,
        head_dim in select(vec![5, 48, 128, 170]), bounded: bool, tokens in 1..9usize,
        step in 1..4usize, mut seed: u64,
    ) {
        let (shape, width, seed) = (KdaShape { heads, head_dim, taps }, heads * head_dim, &mut seed);
        let weights = KdaWeights {
            convolutions: [width * taps; 3].map(|len| noise(len, seed)),
            decay_bias: noise(width, seed),
            log_rates: noise(heads, seed),
            lower_bound: bounded.then_some(-5.0),
            norm: noise(head_dim, seed),
            epsilon: 1e-5,
        };
        let [q, k, v, decay, gate] = [tokens * width; 5].map(|len| noise(len, seed));
        let beta = noise(tokens * heads, seed);
        let from = |t: usize| KdaInputs {
            qkv: [&q, &k, &v].map(|x| &x[t * width..]), decay: &decay[t * width..], beta: &beta[t * heads..],
        };
        let (kda, mut engine) = (Kda::new(shape, weights.clone()), engine(backend, shape.worker_floats(), 0));
        check(&kda_definition(shape, &weights, from(0), &gate), step, |step| {
            let (mut state, mut out) = (kda.state().unwrap(), gate.clone());
            for (call, out) in out.chunks_mut(step * width).enumerate() {
                if call % 2 == 0 {
                    state.commit();
                    kda.forward(&mut engine, &mut state, from(0), &mut out.to_vec());
                    state.roll_back();
                }
                kda.forward(&mut engine, &mut state, from(call * step), out);
            }
            out
        });
    }

    #[test]
    fn delta_net_is_the_gated_delta_rule_in_both_layouts(
        backend in select(Backend::available()), key_heads in 1..4usize, group in 1..4usize, taps in 1..5usize,
        key_dim in select(vec![5, 32, 128]), value_dim in select(vec![7, 48, 128, 170]), tokens in 1..9usize,
        step in 1..4usize, mut seed: u64,
    ) {
        let (value_heads, seed) = (key_heads * group, &mut seed);
        let shape = DeltaNetShape { key_heads, key_dim, value_heads, value_dim, taps };
        let (keys, values) = (key_heads * key_dim, value_heads * value_dim);
        let weights = DeltaNetWeights {
            convolution: noise((2 * keys + values) * taps, seed),
            decay_bias: noise(value_heads, seed),
            log_rates: noise(value_heads, seed),
            norm: noise(value_dim, seed),
            epsilon: 1e-5,
        };
        let [q, k, v, z, b, a] = [keys, keys, values, values, value_heads, value_heads].map(|width| noise(tokens * width, seed));
        let qkv = interleave(&[&q, &k, &v], tokens);
        let (qkvz, ba) = (interleave(&[&q, &k, &v, &z], tokens * key_heads), interleave(&[&b, &a], tokens * key_heads));
        let expected = delta_net_definition(shape, &weights, [&qkv, &z, &b, &a]);
        let (net, mut engine) = (DeltaNet::new(shape, weights), engine(backend, shape.worker_floats(), 0));
        for is_separate in [true, false] {
            let from = |t: usize| {
                let [qkv, z, b, a, qkvz, ba] = [&qkv, &z, &b, &a, &qkvz, &ba].map(|x| &x[t * x.len() / tokens..]);
                if is_separate { DeltaNetInputs::Separate { qkv, z, b, a } } else { DeltaNetInputs::ByKeyHead { qkvz, ba } }
            };
            check(&expected, step, |step| {
                let (mut state, mut out) = (net.state().unwrap(), vec![f32::NAN; expected.len()]);
                let scratch = &mut vec![f32::NAN; shape.scratch_floats(tokens)];
                for (call, out) in out.chunks_mut(step * values).enumerate() {
                    if call % 2 == 0 {
                        state.commit();
                        net.forward(&mut engine, &mut state, from(0), scratch, out);
                        state.roll_back();
                    }
                    net.forward(&mut engine, &mut state, from(call * step), scratch, out);
                }
                out
            });
        }
    }

    #[test]
    fn mla_equals_attention_over_expanded_keys(
        backend in select(Backend::available()), heads in select(vec![1, 3, 18]), rank in 1..90usize,
        own_dim in 1..20usize, shared_dim in 0..5usize, value_dim in 1..9usize, tokens in 1..110usize,
        step in 1..60usize, long in prop::bool::weighted(0.2), mut seed: u64,
    ) {
        let (heads, tokens) = if long { (heads.min(2), tokens + LONG) } else { (heads, tokens) };
        let mla = Mla { heads, rank, own_dim, shared_dim, value_dim };
        let (key_dim, width, rows) = (own_dim + shared_dim, rank + shared_dim, own_dim + value_dim);
        let [w, q, latents] = [heads * rows * rank, tokens * heads * key_dim, tokens * width].map(|len| noise(len, &mut seed));
        let (mut keys, mut values, mut expected) = (vec![vec![]; heads], vec![vec![]; heads], vec![]);
        for (i, query) in wide(&q).chunks(key_dim).enumerate() {
            let (head, latent) = (i % heads, wide(&latents[i / heads * width..][..width]));
            let own = wide(&w[head * rows * rank..][..rows * rank]);
            let own: Vec<f64> = own.chunks(rank).map(|row| dot(row, &latent)).collect();
            keys[head].push([&own[..own_dim], &latent[rank..]].concat());
            values[head].push(own[own_dim..].to_vec());
            let scores: Vec<f64> = keys[head].iter().map(|k| dot(k, query) / (key_dim as f64).sqrt()).collect();
            expected.extend(attend(&scores, &values[head]));
        }
        let mut engine = engine(backend, mla.worker_floats(), mla.worker_operand_bytes());
        let projection = Matrix::f32(heads * rows, rank, &w);
        check(&expected, step, |step| {
            let (mut cache, mut scratch) = (mla.kv_cache(tokens).unwrap(), vec![0.0; mla.scratch_floats(tokens)]);
            let mut out = vec![0.0; expected.len()];
            let inputs = q.chunks(step * heads * key_dim).zip(latents.chunks(step * width));
            for ((q, latents), out) in inputs.zip(out.chunks_mut(step * heads * value_dim)) {
                let inputs = MlaInputs { q, latents, projection, method: Method::Exact };
                mla.attend(&mut engine, &mut cache, inputs, &mut scratch, out);
            }
            out
        });
    }

    #[test]
    fn gqa_is_causal_attention_with_rotary_positions(
        backend in select(Backend::available()), kv_heads in 1..3usize, group in select(vec![1, 2, 3, 70]),
        d in select(vec![2, 16, 64, 70]), tokens in 1..110usize, step in 1..60usize, long in prop::bool::weighted(0.2), mut seed: u64,
    ) {
        let (heads, tokens) = (kv_heads * group, if group > 64 { tokens % 8 + 1 } else { tokens });
        let (d, tokens) = if long && group < 3 { (d.min(16), tokens + LONG) } else { (d, tokens) };
        let gqa = Gqa::new(heads, kv_heads, d, 1e4, 0.3);
        let [q, k, v] = [heads, kv_heads, kv_heads].map(|heads| noise(tokens * heads * d, &mut seed));
        let keys: Vec<_> = k.chunks(d).enumerate().map(|(i, k)| rotated(k, i / kv_heads)).collect();
        let mut expected = Vec::new();
        for (i, query) in q.chunks(d).enumerate() {
            let (query, seen) = (rotated(query, i / heads), (0..=i / heads).map(|s| s * kv_heads + i % heads / group));
            let scores: Vec<f64> = seen.clone().map(|s| 0.3 * dot(&keys[s], &query)).collect();
            expected.extend(attend(&scores, &seen.map(|s| wide(&v[s * d..][..d])).collect::<Vec<_>>()));
        }
        let mut engine = engine(backend, gqa.worker_floats(), 0);
        check(&expected, step, |step| {
            let (mut cache, mut q, mut k) = (gqa.kv_cache(tokens).unwrap(), q.clone(), k.clone());
            let kv = k.chunks_mut(step * kv_heads * d).zip(v.chunks(step * kv_heads * d));
            for (q, (k, v)) in q.chunks_mut(step * heads * d).zip(kv) {
                gqa.forward(&mut engine, &mut cache, q, k, v);
            }
            q
        });
    }

    #[test]
    fn a_window_hides_older_positions_and_a_sink_takes_a_share(
        backend in select(Backend::available()), kv_heads in 1..3usize, group in select(vec![1, 3, 8]),
        d in select(vec![2, 16, 22]), window in select(vec![1, 5, 64, 128, 150, 600, usize::MAX]),
        tokens in select(vec![40, 300, 700, 1100]), step in select(vec![1, 7, 64, 65, 260]),
        has_sinks: bool, mut seed: u64,
    ) {
        let heads = if tokens > 700 { kv_heads } else { kv_heads * group };
        let (group, width, kv_width) = (heads / kv_heads, heads * d, kv_heads * d);
        let [q, k, v] = [width, kv_width, kv_width].map(|width| noise(tokens * width, &mut seed));
        let sinks: Vec<f32> = noise(heads, &mut seed).iter().map(|sink| 6.0 * sink).collect();
        let keys: Vec<_> = k.chunks(d).enumerate().map(|(i, k)| rotated(k, i / kv_heads)).collect();
        let mut expected = Vec::new();
        for (i, query) in q.chunks(d).enumerate() {
            let (t, head, query) = (i / heads, i % heads, rotated(query, i / heads));
            let seen = (0..=t).filter(|s| t - s < window).map(|s| s * kv_heads + head / group);
            let pairs = seen.map(|s| (0.3 * dot(&keys[s], &query), wide(&v[s * d..][..d])));
            let sink = has_sinks.then(|| (f64::from(sinks[head]), vec![0.0; d]));
            let (scores, values): (Vec<_>, Vec<_>) = pairs.chain(sink).unzip();
            expected.extend(attend(&scores, &values));
        }
        let gqa = Gqa::new(heads, kv_heads, d, 1e4, 0.3);
        let gqa = if has_sinks { gqa.with_sinks(sinks) } else { gqa };
        let mut engine = engine(backend, gqa.worker_floats(), 0);
        check(&expected, step, |step| {
            let (mut cache, mut q, mut k) = (gqa.window_cache(window, tokens + 200).unwrap(), q.clone(), k.clone());
            let mut stray = |cache: &mut WindowCache, engine: &mut Engine, tokens: usize| {
                let [mut q, mut k, v] = [width, kv_width, kv_width].map(|width| noise(tokens * width, &mut seed));
                gqa.forward_window(engine, cache, &mut q, &mut k, &v);
            };
            let kv = k.chunks_mut(step * kv_width).zip(v.chunks(step * kv_width));
            for (call, (q, (k, v))) in q.chunks_mut(step * width).zip(kv).enumerate() {
                gqa.forward_window(&mut engine, &mut cache, q, k, v);
                // Tokens that do not stand leave no trace, even if they went all around the ring.
                if call % 2 == 1 && call * step % 50 < 12 {
                    stray(&mut cache, &mut engine, WindowCache::SLACK);
                    cache.commit_all_but(WindowCache::SLACK);
                    stray(&mut cache, &mut engine, [3, 200][call / 2 % 2]);
                    cache = cache.try_clone().unwrap();
                    cache.roll_back();
                }
            }
            q
        });
        if window == usize::MAX {
            check(&expected, step, |_| {
                let (mut cache, mut q) = (gqa.kv_cache(tokens).unwrap(), q.clone());
                gqa.forward(&mut engine, &mut cache, &mut q, &mut k.clone(), &v);
                q
            });
        }
    }
}
