//! The search against a sort. All values are small whole numbers, so scores are exact and often tie.

use waste_kernels::Sizes;

use super::*;

fn whole_numbers(len: usize, seed: &mut u64) -> Vec<f32> {
    let mut next = || {
        *seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        ((*seed >> 40) % 5) as f32 - 2.0
    };
    (0..len).map(|_| next()).collect()
}

const WIDTHS: [KvBits; 3] = [KvBits::F32, KvBits::F16, KvBits::I8];

/// The keys of so many positions. As multiples of 127 they round to whole numbers at every width.
fn keys(search: &Search, positions: usize, bits: KvBits, seed: &mut u64) -> RowCache {
    let mut rows = whole_numbers(positions / search.stride * search.head_dim, seed);
    rows.iter_mut().for_each(|value| *value *= 127.0);
    let mut keys = RowCache::new(search.head_dim, search.stride, positions, bits).unwrap();
    keys.extend(positions, &rows);
    keys
}

/// The `k` best of some numbered scores, in ascending order.
fn best(mut scores: Vec<(usize, f32)>, k: usize) -> Vec<u32> {
    scores.sort_by(|a, b| b.1.partial_cmp(&a.1).unwrap());
    let mut best: Vec<u32> = scores.iter().take(k).map(|&(number, _)| number as u32).collect();
    best.sort_unstable();
    best
}

fn scores(search: &Search, inputs: SearchInputs, token: usize) -> Vec<(usize, f32)> {
    let (heads, d) = (search.heads, search.head_dim);
    let score = |key: &[f32]| {
        let term = |head: usize| {
            let dot = Backend::portable().dot(&inputs.queries[head * d..][..d], key);
            inputs.weights.map_or(1.0, |weights| weights[head]) * dot.max(0.0)
        };
        (token * heads..(token + 1) * heads).map(term).sum()
    };
    let mut seen = vec![0.0; (inputs.first + token + 1) / search.stride * d];
    inputs.keys.read(0, &mut seen);
    seen.chunks(d).map(score).enumerate().collect()
}

fn choose(
    backend: Backend,
    threads: usize,
    search: &Search,
    inputs: SearchInputs,
    blocks: &mut [u32],
) -> Vec<u32> {
    let tokens = inputs.queries.len() / search.heads / search.head_dim;
    let mut sizes = Sizes::default();
    sizes.worker_floats = search.worker_floats();
    let engine = &mut Engine::new(backend, threads, sizes, |_| {}).unwrap();
    let mut chosen = vec![u32::MAX; tokens * Choices::width(search.top)];
    let scratch = &mut vec![f32::NAN; search.scratch_floats(tokens)];
    search.choose(engine, inputs, scratch, &mut chosen, blocks);
    chosen
}

#[test]
fn it_chooses_what_a_stable_sort_does() {
    let seed = &mut 1;
    for (heads, head_dim, top, stride, first, tokens) in [
        (1, 3, 1, 1, 0, 40),
        (3, 16, 7, 4, 0, 90),
        (8, 48, 16, 2, 200, 3),
        (20, 17, 50, 1, 45, 10),
        (64, 32, 9, 1, 110, 2),
        // These take several rounds, and in the first not every token reaches the second.
        (1, 1, 300, 1, ROUND - 4, 8),
        (1, 2, 2048, 1, 8 * ROUND + 70, 1),
    ] {
        let search = Search { heads, head_dim, top, stride, candidates: Candidates::None };
        let [queries, weights] =
            [tokens * heads * head_dim, tokens * heads].map(|len| whole_numbers(len, seed));
        let weights = (heads != 3).then_some(&weights[..]);
        // The long cases are there for the selection, which no width changes.
        for &bits in if first < ROUND / 2 { &WIDTHS[..] } else { &WIDTHS[1..2] } {
            let keys = keys(&search, first + tokens, bits, seed);
            let inputs = SearchInputs { first, queries: &queries, weights, keys: &keys };
            let expected =
                Vec::from_iter((0..tokens).map(|t| best(scores(&search, inputs, t), top)));
            for (backend, threads) in
                Backend::available().into_iter().zip([3, 1].into_iter().cycle())
            {
                let chosen = choose(backend, threads, &search, inputs, &mut []);
                for (token, expected) in expected.iter().enumerate() {
                    assert_eq!(
                        Choices::new(&chosen, top).of(token),
                        expected,
                        "{search:?}, {token}"
                    );
                }
            }
        }
    }
}

#[test]
fn a_later_search_stays_inside_the_candidate_blocks() {
    let seed = &mut 2;
    for ((top, size, count, first, tokens), bits) in
        [(6, 4, 4, 0, 70), (9, 3, 2, 0, 30), (40, 7, 30, 2 * ROUND + 5, 8)].into_iter().zip(WIDTHS)
    {
        let sizes = CandidateBlocks { size, count };
        let make =
            Search { heads: 2, head_dim: 4, top, stride: 2, candidates: Candidates::Make(sizes) };
        let later = Search { candidates: Candidates::Use(sizes), ..make };
        let [queries, later_queries] = [tokens * 8; 2].map(|len| whole_numbers(len, seed));
        let keys = keys(&make, first + tokens, bits, seed);
        let inputs = SearchInputs { first, queries: &queries, weights: None, keys: &keys };
        let later_inputs = SearchInputs { queries: &later_queries, ..inputs };
        let blocks = &mut vec![u32::MAX; tokens * Choices::width(count)];
        let chosen = choose(Backend::best(), 2, &make, inputs, blocks);
        let narrowed = choose(Backend::best(), 2, &later, later_inputs, blocks);
        for token in 0..tokens {
            let all = scores(&make, inputs, token);
            let top_score =
                |block: &[(usize, f32)]| block.iter().map(|key| key.1).fold(0.0, f32::max);
            let mut ratings = Vec::from_iter(all.chunks(size).map(top_score).enumerate());
            ratings.last_mut().into_iter().for_each(|newest| newest.1 = f32::INFINITY);
            let kept = best(ratings, count);
            assert_eq!(Choices::new(blocks, count).of(token), kept);
            assert_eq!(Choices::new(&chosen, top).of(token), best(all, top));
            let mut inside = scores(&later, later_inputs, token);
            inside.retain(|(key, _)| kept.contains(&((key / size) as u32)));
            assert_eq!(Choices::new(&narrowed, top).of(token), best(inside, top));
        }
    }
}

#[test]
fn scores_that_are_not_numbers_still_give_a_choice() {
    let search = Search { heads: 1, head_dim: 1, top: 3, stride: 1, candidates: Candidates::None };
    let mut keys = RowCache::new(1, 1, 100, KvBits::F32).unwrap();
    keys.extend(
        100,
        &[f32::NAN, -f32::NAN, f32::from_bits(u32::MAX), f32::INFINITY, 1.0].repeat(20),
    );
    let inputs = SearchInputs { first: 99, queries: &[1.0], weights: Some(&[-1.0]), keys: &keys };
    let chosen = choose(Backend::best(), 1, &search, inputs, &mut []);
    assert!(matches!(Choices::new(&chosen, 3).of(0), [a, b, c] if a < b && b < c && *c < 100));
}
