//! The indexer and both kinds of sparse attention against their equations.

use waste_attn::{
    Gqa, Indexer, IndexerState, KeyPooling, KvCache, Mla, MlaInputs, Rope, RowCache, RowWindow,
    SparseGqa, SparseGqaInputs, Sparsity,
};
use waste_kernels::{Backend, Engine, KvBits, Matrix, Method, Sizes};

use super::rows::{WIDTHS, rounded};
use super::{attend, check, dot, engine, noise, rotated, wide};

/// A choice for each of some tokens, and the positions that each then sees.
struct Lists {
    sparsity: Sparsity,
    choices: Vec<u32>,
    positions: Vec<Vec<usize>>,
}

impl Lists {
    fn random(block: usize, top_k: usize, past: usize, tokens: usize, seed: &mut u64) -> Self {
        let (sparsity, mut choices, mut positions) = (Sparsity::new(block, top_k), vec![], vec![]);
        for end in past + 1..=past + tokens {
            let (ranks, mut blocks) = (noise(end / block, seed), Vec::from_iter(0..end / block));
            blocks.sort_by(|&a, &b| ranks[a].total_cmp(&ranks[b]));
            blocks.truncate(top_k);
            blocks.sort_unstable();
            choices.push(blocks.len() as u32);
            choices.extend((0..top_k).map(|at| blocks.get(at).map_or(u32::MAX, |&b| b as u32)));
            let chosen = blocks.iter().flat_map(|b| b * block..(b + 1) * block);
            positions.push(Vec::from_iter(chosen.chain(end / block * block..end)));
            assert_eq!(positions[end - past - 1].len(), sparsity.positions_seen(end - 1));
        }
        Self { sparsity, choices, positions }
    }

    fn from(&self, token: usize) -> waste_attn::Chosen<'_> {
        self.sparsity.chosen(&self.choices[token * self.sparsity.choice_width()..])
    }

    /// Fills the rows that no token has chosen with NaN, which would show if they were read.
    fn poison(&self, rows: &mut [f32], width: usize) {
        let mut is_chosen = vec![false; rows.len() / width];
        self.positions.iter().flatten().for_each(|&position| is_chosen[position] = true);
        let unchosen = rows.chunks_mut(width).zip(is_chosen).filter(|(_, is_chosen)| !is_chosen);
        unchosen.for_each(|(row, _)| row.fill(f32::NAN));
    }
}

fn at_every_width<T: Copy>(
    cases: impl IntoIterator<Item = T>,
) -> impl Iterator<Item = (T, KvBits)> {
    cases.into_iter().flat_map(|case| WIDTHS.map(|bits| (case, bits)))
}

/// One thread takes a call whole, and three take it in steps.
fn engine_for(backend: Backend, step: usize, floats: usize, operand_bytes: usize) -> Engine {
    let mut sizes = Sizes::default();
    (sizes.worker_floats, sizes.worker_operand_bytes) = (floats, operand_bytes);
    Engine::new(backend, if step > 1000 { 1 } else { 3 }, sizes, |_| {}).unwrap()
}

#[test]
fn sparse_mla_attends_to_the_chosen_positions_alone() {
    let seed = &mut 1;
    let cases =
        [(3, 21, 2, 1, 5, 0, 30, 7), (20, 80, 0, 4, 13, 90, 2, 1), (70, 16, 4, 1, 50, 70, 1, 1)];
    // This one is there for the merging of many spans, which no width changes.
    let long = ((1, 5, 0, 4, 800, 4000, 2, 1), KvBits::F32);
    for ((heads, rank, shared_dim, block, top_k, past, tokens, step), bits) in
        at_every_width(cases).chain([long])
    {
        let (own_dim, value_dim) = (4, 3);
        let mla = Mla { heads, rank, own_dim, shared_dim, value_dim };
        let (key_dim, width, rows) = (own_dim + shared_dim, rank + shared_dim, own_dim + value_dim);
        let [w, q, mut latents] =
            [heads * rows * rank, tokens * heads * key_dim, (past + tokens) * width]
                .map(|len| noise(len, seed));
        let lists = Lists::random(block, top_k, past, tokens, seed);
        lists.poison(&mut latents, width);
        let (all_w, all_latents, mut expected) =
            (wide(&w), wide(&rounded(bits, &latents, width)), vec![]);
        for (i, query) in wide(&q).chunks(key_dim).enumerate() {
            let w = &all_w[i % heads * rows * rank..][..rows * rank];
            let pair = |&position: &usize| {
                let latent = &all_latents[position * width..][..width];
                let own = Vec::from_iter(w.chunks(rank).map(|row| dot(row, latent)));
                let key = [&own[..own_dim], &latent[rank..]].concat();
                (dot(&key, query) / (key_dim as f64).sqrt(), own[own_dim..].to_vec())
            };
            let (scores, values): (Vec<_>, Vec<_>) =
                lists.positions[i / heads].iter().map(pair).unzip();
            expected.extend(attend(&scores, &values));
        }
        let (earlier, latents) = latents.split_at(past * width);
        let mut cache = KvCache::new(mla.kv_shape().bits(bits), past + tokens).unwrap();
        earlier.chunks(width).for_each(|latent| cache.push(latent));
        cache.commit();
        let projection = Matrix::f32(heads * rows, rank, &w);
        for backend in Backend::available() {
            check(&expected, step, |step| {
                let (floats, bytes) = (mla.sparse_worker_floats(), mla.worker_operand_bytes());
                let engine = &mut engine_for(backend, step, floats, bytes);
                let scratch = &mut vec![f32::NAN; mla.sparse_scratch_floats(tokens)];
                let mut out = vec![f32::NAN; expected.len()];
                let inputs = q.chunks(step * heads * key_dim).zip(latents.chunks(step * width));
                let calls = inputs.zip(out.chunks_mut(step * heads * value_dim));
                cache.roll_back();
                for (call, ((q, latents), out)) in calls.enumerate() {
                    let inputs = MlaInputs { q, latents, projection, method: Method::Exact };
                    mla.attend_sparse(
                        engine,
                        &mut cache,
                        inputs,
                        lists.from(call * step),
                        scratch,
                        out,
                    );
                }
                out
            });
        }
    }
}

#[test]
fn sparse_gqa_attends_to_the_chosen_positions_alone() {
    let seed = &mut 2;
    // At 8 bits, the values of the first two start inside a group of channels that share a scale.
    let cases = [(2, 3, 22, 4, 3, 55, 7, true), (1, 2, 80, 3, 2, 12, 5, false)];
    let others = [
        ((2, 8, 16, 3, 2, 12, 1, false), KvBits::F32),
        ((1, 1, 2, 4, 50, 215, 1, false), KvBits::F32),
    ];
    for ((kv_heads, group, d, block, top_k, tokens, step, has_sinks), bits) in
        at_every_width(cases).chain(others)
    {
        let (heads, kv_width) = (kv_heads * group, kv_heads * d);
        let [q, k, v] = [heads, kv_heads, kv_heads].map(|heads| noise(tokens * heads * d, seed));
        let (lists, sinks) = (Lists::random(block, top_k, 0, tokens, seed), noise(heads, seed));
        let dense = Gqa::new(heads, kv_heads, d, 1e4, 3.0);
        let gqa = SparseGqa::new(if has_sinks { dense.with_sinks(sinks.clone()) } else { dense });
        // Gives the outputs and the rotated keys.
        let run = |backend: Backend, step: usize| {
            let engine = &mut engine_for(backend, step, gqa.worker_floats(), 0);
            let cache = &mut KvCache::new(gqa.kv_shape().bits(bits), tokens).unwrap();
            let scratch = &mut vec![f32::NAN; gqa.scratch_floats(tokens)];
            let (mut q, mut k) = (q.clone(), k.clone());
            let kv = k.chunks_mut(step * kv_width).zip(v.chunks(step * kv_width));
            for (call, (q, (k, v))) in q.chunks_mut(step * heads * d).zip(kv).enumerate() {
                let chosen = lists.from(call * step);
                gqa.forward(engine, cache, SparseGqaInputs { q, k, v }, chosen, scratch);
            }
            (q, k)
        };
        let keys = k.chunks(d).enumerate().flat_map(|(i, k)| rotated(k, i / kv_heads));
        let keys = match bits {
            KvBits::F32 => Vec::from_iter(keys.map(|x| x as f32)),
            // The last bit of a key may decide how it rounds, so these are the engine's own keys.
            _ => run(Backend::best(), tokens).1,
        };
        let rows =
            Vec::from_iter(keys.chunks(d).zip(v.chunks(d)).flat_map(|(k, v)| [k, v].concat()));
        let (rows, mut expected) = (wide(&rounded(bits, &rows, 2 * d)), Vec::new());
        for (i, query) in q.chunks(d).enumerate() {
            let (head, query) = (i % heads, rotated(query, i / heads));
            let seen = lists.positions[i / heads].iter().map(|s| s * kv_heads + head / group);
            let seen = seen.map(|s| rows[s * 2 * d..][..2 * d].split_at(d));
            let pairs = seen.map(|(key, value)| (3.0 * dot(key, &query), value.to_vec()));
            let sink = has_sinks.then(|| (f64::from(sinks[head]), vec![0.0; d]));
            let (scores, values): (Vec<_>, Vec<_>) = pairs.chain(sink).unzip();
            expected.extend(attend(&scores, &values));
        }
        let backends =
            if bits == KvBits::F32 { vec![Backend::best()] } else { Backend::available() };
        for backend in backends {
            check(&expected, step, |step| run(backend, step).0);
        }
    }
}

/// The key of one block, before it is rotated.
fn pooled(pooling: Option<&KeyPooling>, raw: &[f32], gates: &[f32], d: usize) -> Vec<f32> {
    let places = || 0..raw.len() / d;
    match pooling {
        Some(KeyPooling::Softmax { position_bias }) => {
            let channel = |c: usize| {
                let logit = |i: usize| f64::from(gates[i * d + c] + position_bias[i * d + c]);
                let values = Vec::from_iter(places().map(|i| vec![f64::from(raw[i * d + c])]));
                attend(&Vec::from_iter(places().map(logit)), &values)[0] as f32
            };
            (0..d).map(channel).collect()
        }
        Some(KeyPooling::NormedMean { weight, epsilon }) => {
            let mean =
                |c: usize| places().map(|i| raw[i * d + c]).sum::<f32>() / places().len() as f32;
            let rms = ((0..d).map(|c| mean(c).powi(2)).sum::<f32>() / d as f32 + epsilon).sqrt();
            (0..d).map(|c| weight[c] * mean(c) / rms).collect()
        }
        _ => raw.to_vec(),
    }
}

#[test]
fn the_indexer_pools_rotates_and_chooses_the_best_blocks() {
    let (seed, tokens, heads, top_k, turned) = (&mut 3, 45, 5, 4, 8);
    let softmax = KeyPooling::Softmax { position_bias: noise(4 * 136, seed) };
    let mean = KeyPooling::NormedMean { weight: noise(16, seed), epsilon: 0.01 };
    for (d, block, pooling, gate_dim) in
        [(20, 1, None, 0), (136, 4, Some(softmax), 136), (16, 3, Some(mean), 0)]
    {
        let [q, raw, gates, weights] =
            [heads * d, d, d, heads].map(|width| noise(tokens * width, seed));
        let turn =
            |x: &[f32], position| [rotated(&x[..turned], position), wide(&x[turned..])].concat();
        let blocks = raw.chunks_exact(block * d).zip(gates.chunks(block * d)).enumerate();
        let keys =
            Vec::from_iter(blocks.map(|(j, (raw, gates))| {
                turn(&pooled(pooling.as_ref(), raw, gates, d), j * block)
            }));
        let best_blocks = |keys: &[f32], token: usize| {
            let own = token * heads..(token + 1) * heads;
            let queries =
                Vec::from_iter(own.map(|h| (turn(&q[h * d..][..d], token), f64::from(weights[h]))));
            let score = |key| queries.iter().map(|(q, w)| w * dot(q, key).max(0.0)).sum::<f64>();
            let seen = wide(&keys[..(token + 1) / block * d]);
            let scores = Vec::from_iter(seen.chunks(d).map(score));
            let mut best = Vec::from_iter(0..scores.len() as u32);
            best.sort_by(|&a, &b| scores[b as usize].partial_cmp(&scores[a as usize]).unwrap());
            best.truncate(top_k);
            best.sort_unstable();
            best
        };

        let sparsity = Sparsity::new(block, top_k);
        let indexer = Indexer::new(heads, d, sparsity).with_rope(Rope::new(turned, 1e4));
        let indexer = pooling.iter().cloned().fold(indexer, Indexer::with_pooling);
        let engine = &mut engine(Backend::best(), indexer.worker_floats(), 0);
        let scratch = &mut vec![f32::NAN; indexer.scratch_floats(tokens)];
        let mut run = |bits: KvBits, step: usize| {
            let keys = &mut RowCache::new(d, block, tokens, bits).unwrap();
            let window = RowWindow::new(d + gate_dim, block - 1, tokens, KvBits::F32);
            let mut window = window.filter(|_| block > 1);
            let (mut state, mut choices) =
                (IndexerState { keys, unfinished: window.as_mut() }, vec![]);
            for first in (0..tokens).step_by(step) {
                let count = step.min(tokens - first);
                let own = |x: &[f32], width: usize| x[first * width..][..count * width].to_vec();
                indexer.add_keys(engine, &mut state, &own(&raw, d), &mut own(&gates, d));
                let mut chosen = vec![0; count * sparsity.choice_width()];
                let (mut q, weights) = (own(&q, heads * d), own(&weights, heads));
                indexer.choose(engine, state.keys, &mut q, Some(&weights), scratch, &mut chosen);
                choices.append(&mut chosen);
            }
            let mut keys = vec![0.0; tokens / block * d];
            state.keys.read(0, &mut keys);
            for (token, row) in choices.chunks(sparsity.choice_width()).enumerate() {
                assert_eq!(row[1..][..row[0] as usize], best_blocks(&keys, token));
            }
            keys
        };
        check(&keys.concat(), 2, |step| run(KvBits::F32, step));
        let exact = run(KvBits::F32, tokens);
        for &bits in &WIDTHS[1..] {
            check(&wide(&rounded(bits, &exact, d)), 2, |step| run(bits, step));
        }
    }
}
