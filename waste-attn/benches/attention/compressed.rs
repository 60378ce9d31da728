//! The steps of compressed attention, at the sizes of DeepSeek-V4-Flash.

use criterion::{Criterion, Throughput};
use waste_attn::{
    Compressed, CompressedInputs, Compressor, CompressorShape, Indexer, Rope, RowCache, RowWindow,
    SearchInputs, Sparsity,
};
use waste_kernels::{Backend, Engine, KvBits, Sizes};

use super::noise;

const HEADS: usize = 64;
const WIDTH: usize = 512;
const WINDOW: usize = 128;
const KEY_WIDTH: usize = 128;
const TOKENS: usize = 96;

/// A window over `past` positions, with room for a batch.
fn window(width: usize, len: usize, past: usize, bits: KvBits) -> RowWindow {
    let (mut window, rows) =
        (RowWindow::new(width, len, past + TOKENS, bits).unwrap(), noise(7 * width));
    (0..past).for_each(|position| window.extend(&rows[position % 7 * width..][..width]));
    window.commit();
    window
}

/// A cache with noise for so many positions.
fn cache(width: usize, stride: usize, positions: usize, bits: KvBits) -> RowCache {
    let mut cache = RowCache::new(width, stride, positions, bits).unwrap();
    cache.extend(positions, &noise(positions / stride * width));
    cache
}

pub fn compressed_attention(criterion: &mut Criterion) {
    for bits in [KvBits::F32, KvBits::F16, KvBits::I8] {
        at_width(criterion, bits);
    }
}

fn at_width(criterion: &mut Criterion, bits: KvBits) {
    let core = Compressed::new(HEADS, WIDTH, WINDOW, Rope::new(64, 1.6e5).interleaved());
    let core = core.with_sinks(noise(HEADS)).with_query_norm(1e-6);
    let sparsity = Sparsity::new(4, 512);
    let indexer = Indexer::new(HEADS, KEY_WIDTH, sparsity);

    let mut sizes = Sizes::default();
    sizes.worker_floats = core.worker_floats().max(indexer.worker_floats());
    let engine = &mut Engine::new(Backend::best(), 1, sizes, |_| {}).unwrap();
    let scratch = &mut vec![0.0; core.scratch_floats(TOKENS).max(indexer.scratch_floats(TOKENS))];
    let mut group = criterion.benchmark_group(format!("{}/{bits:?}", Backend::best().name()));
    // The first new token completes a block.
    for (past, tokens) in [(2047, 1), (16_383, 1), (16_383, TOKENS)] {
        group.throughput(Throughput::Elements(tokens as u64));
        let (queries, weights) = (noise(tokens * HEADS * KEY_WIDTH), noise(tokens * HEADS));
        let (keys, weights) = (&cache(KEY_WIDTH, 4, past + tokens, bits), Some(&weights[..]));
        let inputs = SearchInputs { first: past, queries: &queries, weights, keys };
        let mut chosen = vec![0; tokens * sparsity.choice_width()];
        let mut choose = || indexer.search(engine, inputs, scratch, &mut chosen, &mut []);
        // The rows below need a choice, even if a filter skips this one.
        choose();
        group.bench_function(format!("entry_indexer/{past}+{tokens}"), |b| b.iter(&mut choose));

        for ratio in [4, 128] {
            let mut shape = CompressorShape::new(WIDTH, ratio);
            shape.overlaps = ratio == 4;
            let compressor = Compressor::new(shape, noise(WIDTH), 1e-6);
            let mut unfinished =
                window(2 * shape.input_width(), shape.reach() - 1, past, KvBits::F32);
            let [values, mut gates] = [tokens * shape.input_width(); 2].map(noise);
            let new_rows = &mut noise(((past + tokens) / ratio - past / ratio) * WIDTH);
            // A compressor is the same at every width.
            if bits == KvBits::F32 {
                group.bench_function(format!("compressor_{ratio}/{past}+{tokens}"), |b| {
                    b.iter(|| {
                        compressor.compress(engine, &mut unfinished, &values, &mut gates, new_rows);
                        unfinished.roll_back();
                    });
                });
            }

            let entries = cache(WIDTH, ratio, past + tokens, bits);
            let (mut window, chosen) =
                (window(WIDTH, WINDOW, past, bits), sparsity.chosen(&chosen));
            let (q, kv) = (&mut noise(tokens * HEADS * WIDTH), &mut noise(tokens * WIDTH));
            let (entries, chosen) = (Some(&entries), (ratio == 4).then_some(chosen));
            group.bench_function(format!("compressed_{ratio}/{past}+{tokens}"), |b| {
                b.iter(|| {
                    core.attend(
                        engine,
                        &mut window,
                        CompressedInputs { q, kv, entries, chosen },
                        scratch,
                    );
                    window.roll_back();
                });
            });
        }
    }
}
