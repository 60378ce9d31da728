//! Dense attention and its caches at every width. A few tokens follow a long history, and the
//! definition reads the rows as the cache has rounded them.

use std::convert::Infallible;

use waste_attn::{Gqa, GqaInputs, KvCache, KvShape, Mla, MlaInputs, WindowCache};
use waste_kernels::{Backend, Engine, KvBits, Matrix, Method, Sizes};

use super::{attend, dot, noise, rotated, wide};

/// Each width, with the most that it moves a number below 1.5.
const WIDTHS: [(KvBits, f64); 3] = [(KvBits::F32, 0.0), (KvBits::F16, 5e-4), (KvBits::I8, 6e-3)];
const TOKENS: usize = 5;

/// Checks that `run` gives `expected` on every back end, and the same bits whatever the threads and the
/// tokens in a call.
fn check(expected: &[f64], sizes: Sizes, run: impl Fn(&mut Engine, usize) -> Vec<f32>) {
    for backend in Backend::available() {
        let run =
            |threads, step| run(&mut Engine::new(backend, threads, sizes, |_| {}).unwrap(), step);
        let whole = run(1, TOKENS);
        assert_eq!(whole.len(), expected.len());
        for (i, (&got, want)) in whole.iter().zip(expected).enumerate() {
            let name = backend.name();
            assert!((f64::from(got) - want).abs() < 2e-5, "{name}, output {i}: {got}, not {want}");
        }
        assert!(run(2, 1) == whole && run(3, TOKENS) == whole && run(7, 2) == whole);
    }
}

/// A cache of `past` positions of noise, behind which lie NaNs that were rolled back.
fn history(shape: KvShape, past: usize, seed: &mut u64) -> KvCache {
    let (mut cache, floats) = (KvCache::new(shape, past + 70).unwrap(), shape.position_floats());
    noise(past + floats, seed).windows(floats).take(past).for_each(|row| cache.push(row));
    cache.commit();
    (0..70).for_each(|_| cache.push(&vec![f32::NAN; floats]));
    cache.roll_back();
    cache
}

fn rows(cache: &KvCache) -> Vec<Vec<f64>> {
    let mut row = vec![0.0; cache.position_floats()];
    let read = |position| {
        cache.read(position, &mut row);
        wide(&row)
    };
    (0..cache.positions()).map(read).collect()
}

fn assert_near(got: &[f64], want: &[f64], limit: f64) {
    assert_eq!(got.len(), want.len());
    assert!(got.iter().zip(want).all(|(got, want)| (got - want).abs() <= limit));
}

/// The tokens straddle the end of a block, and for `past` near a multiple of 512 that of a span too.
fn check_gqa(kv_heads: usize, group: usize, d: usize, past: usize, window: Option<usize>) {
    let (heads, seed) = (kv_heads * group, &mut (d as u64));
    let [q, k, v] = [heads, kv_heads, kv_heads].map(|heads| noise(TOKENS * heads * d, seed));
    let sinks: Vec<f32> = noise(heads, seed).iter().map(|sink| 6.0 * sink).collect();
    // Without a rotation the angles of far positions, which are rounded to f32, do not enter.
    let gqa = Gqa::new(heads, kv_heads, d, 1e4, 0.5).with_rope(waste_attn::Rope::new(0, 1e4));
    let (gqa, mut sizes) = (gqa.with_sinks(sinks.clone()), Sizes::default());
    sizes.worker_floats = gqa.worker_floats();
    for (bits, step) in WIDTHS {
        let before = history(gqa.kv_shape().bits(bits), past, seed);
        let mut after = before.try_clone().unwrap();
        for (k, v) in k.chunks(kv_heads * d).zip(v.chunks(kv_heads * d)) {
            after.push(&[k, v].concat());
        }
        let (rows, mut expected) = (rows(&after), Vec::new());
        assert_near(&rows[past][..kv_heads * d], &wide(&k[..kv_heads * d]), step);
        for (i, query) in wide(&q).chunks(d).enumerate() {
            let (end, head) = (past + i / heads + 1, i % heads);
            let seen = rows[end.saturating_sub(window.unwrap_or(end))..end].iter();
            let [key, value] = [0, kv_heads].map(|first| (first + head / group) * d);
            let pairs = seen.map(|row| (0.5 * dot(query, &row[key..]), row[value..][..d].to_vec()));
            let (scores, values): (Vec<_>, Vec<_>) =
                pairs.chain([(sinks[head].into(), vec![0.0; d])]).unzip();
            expected.extend(attend(&scores, &values));
        }
        let ring = window.map(|window| {
            let mut ring = WindowCache::new(before.shape(), window, past + 70).unwrap();
            let mut held = ring.held(past);
            let Ok(()) = ring.restore_stored(past, bits, |stored| {
                before.read_stored(held.next().unwrap(), stored);
                Ok::<_, Infallible>(())
            });
            ring
        });
        check(&expected, sizes, |engine, step| {
            let mut cache = before.try_clone().unwrap();
            let mut ring = ring.as_ref().map(|ring| ring.try_clone().unwrap());
            let (mut q, mut k) = (q.clone(), k.clone());
            let scratch = &mut vec![f32::NAN; gqa.scratch_floats()];
            let kv = k.chunks_mut(step * kv_heads * d).zip(v.chunks(step * kv_heads * d));
            for (q, (k, v)) in q.chunks_mut(step * heads * d).zip(kv) {
                match &mut ring {
                    Some(ring) => gqa.attend_window(engine, ring, GqaInputs { q, k, v }, scratch),
                    None => gqa.attend(engine, &mut cache, GqaInputs { q, k, v }, scratch),
                }
            }
            q
        });
    }
}

#[test]
fn gqa_attends_to_the_rounded_rows() {
    check_gqa(2, 2, 64, 1022, None);
    check_gqa(1, 7, 80, 126, None);
    check_gqa(3, 1, 22, 0, None);
    // A tile has several key heads, and the last one fewer.
    check_gqa(11, 2, 16, 62, None);
    check_gqa(9, 1, 16, 1022, None);
    // These keys are too wide to be multiplied all at once.
    check_gqa(1, 13, 160, 60, None);
    // There are more spans than partials, so that they take several rounds.
    check_gqa(1, 1, 16, 2557, None);
}

#[test]
fn a_window_attends_to_the_rounded_rows() {
    check_gqa(2, 3, 32, 190, Some(128));
    check_gqa(1, 1, 16, 1541, Some(1032));
}

#[test]
fn mla_attends_to_the_rounded_latents() {
    for (heads, rank, shared_dim, past) in [(2, 32, 16, 1022), (37, 64, 16, 62), (3, 21, 2, 62)] {
        let (mla, seed) = (Mla { heads, rank, own_dim: 2, shared_dim, value_dim: 2 }, &mut 1);
        let (key_dim, width, mut sizes) = (2 + shared_dim, rank + shared_dim, Sizes::default());
        (sizes.worker_floats, sizes.worker_operand_bytes) =
            (mla.worker_floats(), mla.worker_operand_bytes());
        let [w, q, latents] = [heads * 4 * rank, TOKENS * heads * key_dim, TOKENS * width]
            .map(|len| noise(len, seed));
        let projection = Matrix::f32(heads * 4, rank, &w);
        for (bits, _) in WIDTHS {
            let before = history(mla.kv_shape().bits(bits), past, seed);
            let mut after = before.try_clone().unwrap();
            latents.chunks(width).for_each(|row| after.push(row));
            let (rows, mut expected) = (rows(&after), Vec::new());
            let expand = |w: &[f64]| -> (Vec<_>, Vec<_>) {
                let pair = |row: &Vec<f64>| {
                    let own: Vec<f64> = w.chunks(rank).map(|w| dot(w, row)).collect();
                    ([&own[..2], &row[rank..]].concat(), own[2..].to_vec())
                };
                rows.iter().map(pair).unzip()
            };
            let expanded: Vec<_> = wide(&w).chunks(4 * rank).map(expand).collect();
            for (i, query) in wide(&q).chunks(key_dim).enumerate() {
                let ((keys, values), end) = (&expanded[i % heads], past + i / heads + 1);
                let score = |key: &Vec<f64>| dot(key, query) / (key_dim as f64).sqrt();
                expected.extend(attend(&keys[..end].iter().map(score).collect::<Vec<_>>(), values));
            }
            check(&expected, sizes, |engine, step| {
                let (mut cache, mut out) = (before.try_clone().unwrap(), vec![0.0; expected.len()]);
                let scratch = &mut vec![f32::NAN; mla.scratch_floats(step)];
                let inputs = q.chunks(step * heads * key_dim).zip(latents.chunks(step * width));
                for ((q, latents), out) in inputs.zip(out.chunks_mut(step * heads * 2)) {
                    let inputs = MlaInputs { q, latents, projection, method: Method::Exact };
                    mla.attend(engine, &mut cache, inputs, scratch, out);
                }
                out
            });
        }
    }
}

#[test]
fn a_later_token_of_the_call_leaves_no_trace() {
    let (gqa, mut sizes) = (Gqa::new(2, 1, 32, 1e4, 0.5), Sizes::default());
    sizes.worker_floats = gqa.worker_floats();
    let engine = &mut Engine::new(Backend::best(), 1, sizes, |_| {}).unwrap();
    for (bits, step) in WIDTHS {
        let cache = &mut KvCache::new(gqa.kv_shape().bits(bits), 3).unwrap();
        let [mut q, mut k, mut v] = [192, 96, 96].map(|len| noise(len, &mut (len as u64)));
        let key = rotated(&k[32..64], 1);
        (k[64], v[64]) = (f32::NAN, f32::NAN);
        gqa.forward(engine, cache, &mut q, &mut k, &v);
        assert!(q[..128].iter().all(|x| x.is_finite()) && q[128..].iter().all(|x| x.is_nan()));
        assert_near(&rows(cache)[1], &[key, wide(&v[32..64])].concat(), step + 1e-6);
    }
}

#[test]
fn stored_positions_enter_a_cache_of_any_width() {
    let shape = Gqa::new(2, 2, 40, 1e4, 1.0).kv_shape();
    for ((from, _), (to, _)) in WIDTHS.into_iter().flat_map(|from| WIDTHS.map(|to| (from, to))) {
        let source = history(shape.bits(from), 70, &mut 1);
        let [mut cache, mut pushed] = [(); 2].map(|()| KvCache::new(shape.bits(to), 70).unwrap());
        let (mut stored, mut floats) = (vec![0; source.position_bytes()], vec![0.0; 160]);
        for position in 0..70 {
            source.read_stored(position, &mut stored);
            cache.push_stored(&stored, from);
            source.read(position, &mut floats);
            pushed.push(&floats);
        }
        assert!(rows(&cache) == rows(if from == to { &source } else { &pushed }));
    }
}

#[test]
fn a_cache_keeps_its_positions_as_it_shrinks_and_grows() {
    let shape = Gqa::new(4, 4, 64, 1e4, 1.0).kv_shape().bits(KvBits::F16);
    assert_eq!(KvCache::bytes(shape, 65), 128 * 1024);
    assert!(KvCache::new(shape, usize::MAX).is_none());
    let mut cache = history(shape, 130, &mut 1);
    let mut expected = rows(&cache)[..64].to_vec();
    cache.truncate(64);
    for value in [1.0, 2.0] {
        cache.push(&[value; 512]);
        expected.push(vec![value.into(); 512]);
        cache.shrink_to_fit();
    }
    cache.try_reserve(usize::MAX).unwrap();
    assert!(rows(&cache) == expected);
}
