//! Scores an indexer's keys for each token, and chooses the best.
//!
//! Threads share out the keys to score them, and the tokens to select. Both go in rounds of a fixed
//! number of scores, so the scratch memory grows with neither the batch nor the context.

mod top_k;

use waste_kernels::{Backend, Engine, Gathered, Grid, GridMut, KvBits};

use self::top_k::TopK;
use crate::state::RowCache;

/// The most tokens that pass over the keys together.
const TOKENS: usize = 32;
/// The most keys that one token scores in a round, if there are [`TOKENS`] of them.
const ROUND: usize = 4096;
/// How many keys are multiplied at a time.
const TILE: usize = 48;
/// The most keys of one task, which stay in the cache while its tokens take turns.
const TASK: usize = 8 * TILE;
/// The fewest tokens for which a task widens narrow keys once, and not as each token reads them.
const SHARING_TOKENS: usize = 8;
/// The most heads for which dot products beat a panel with spare lanes.
const FEW_HEADS: usize = 8;

/// The keys that each of some tokens has chosen. A token has its count, and then its keys in
/// ascending order.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Choices<'a> {
    slots: &'a [u32],
    width: usize,
}

impl<'a> Choices<'a> {
    /// The slots of one token that chooses at most `top` keys.
    pub fn width(top: usize) -> usize {
        top + 1
    }

    pub fn new(slots: &'a [u32], top: usize) -> Self {
        Self { slots, width: Self::width(top) }
    }

    #[inline]
    pub fn of(self, token: usize) -> &'a [u32] {
        let slots = &self.slots[token * self.width..][..self.width];
        &slots[1..][..slots[0] as usize]
    }

    /// Fills in the slots of one token.
    fn write(slots: &mut [u32], keys: impl ExactSizeIterator<Item = usize>) {
        slots[0] = keys.len() as u32;
        slots[1..].iter_mut().zip(keys).for_each(|(slot, key)| *slot = key as u32);
    }
}

/// The sizes of the blocks of keys to which one search narrows later ones.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CandidateBlocks {
    /// The keys in a block.
    pub size: usize,
    /// How many blocks are kept.
    pub count: usize,
}

/// What a search has to do with candidate blocks.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Candidates {
    None,
    /// It looks at all keys, and also chooses the blocks with the best top scores. The block of the
    /// newest key is always one of them.
    Make(CandidateBlocks),
    /// It looks only inside the blocks that an earlier search made.
    Use(CandidateBlocks),
}

/// Chooses for each token the `top` keys with the largest `Σ_h weight_h · relu(query_h · key)`. Ties
/// go to the earlier key.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Search {
    pub heads: usize,
    pub head_dim: usize,
    pub top: usize,
    /// The positions that a key stands for. Position `t` sees the first `(t + 1) / stride` keys.
    pub stride: usize,
    pub candidates: Candidates,
}

/// What some consecutive tokens of one sequence search with.
#[derive(Clone, Copy, Debug)]
pub struct SearchInputs<'a> {
    /// The position of the first token.
    pub first: usize,
    /// By token and then head. Like `weights`, it is read only for the tokens that
    /// [score keys](crate::Indexer::keys_scored).
    pub queries: &'a [f32],
    /// The weight of each token's heads. Without them each is 1.
    pub weights: Option<&'a [f32]>,
    /// The keys, which include all that the last token sees.
    pub keys: &'a RowCache,
}

/// The keys that one token may choose from, numbered without gaps.
#[derive(Clone, Copy)]
struct Eligible<'a> {
    len: usize,
    /// The blocks that they lie in and the size of those, unless they are simply the first keys.
    blocks: Option<(&'a [u32], usize)>,
}

impl Eligible<'_> {
    #[inline]
    fn key(self, place: usize) -> usize {
        match self.blocks {
            Some((blocks, size)) => blocks[place / size] as usize * size + place % size,
            None => place,
        }
    }
}

impl Search {
    /// Whether the token at `position` may have to leave keys out. If not, its query is not read.
    pub fn needs_scores(&self, position: usize) -> bool {
        let seen = self.keys_seen(position);
        seen > self.top || self.made_blocks().is_some_and(|made| seen > made.size * made.count)
    }

    pub fn keys_seen(&self, position: usize) -> usize {
        (position + 1) / self.stride
    }

    /// How many keys the token at `position` scores, or a few more.
    pub fn keys_scored(&self, position: usize) -> usize {
        match self.candidates {
            _ if !self.needs_scores(position) => 0,
            Candidates::Use(used) => self.keys_seen(position).min(used.size * used.count),
            _ => self.keys_seen(position),
        }
    }

    /// The floats that each worker of the engine needs.
    pub fn worker_floats(&self) -> usize {
        TILE * self.lanes() + TASK * self.head_dim
    }

    /// The scratch floats that [`choose`](Self::choose) needs for this many tokens.
    pub fn scratch_floats(&self, tokens: usize) -> usize {
        self.scratch(tokens.min(TOKENS)).iter().sum()
    }

    /// The lengths of the scratch buffers: the queries, the selections and one round's scores.
    fn scratch(&self, tokens: usize) -> [usize; 3] {
        let block = self.made_blocks().map_or(1, |made| made.size);
        // Few tokens have longer rounds, so that the threads meet less often.
        let scores = (tokens.max(TOKENS / 4) * ROUND.next_multiple_of(block)).next_multiple_of(16);
        [tokens * self.query_floats(), tokens * self.selection_floats(), scores]
    }

    fn made_blocks(&self) -> Option<CandidateBlocks> {
        if let Candidates::Make(blocks) = self.candidates { Some(blocks) } else { None }
    }

    fn uses_dots(&self) -> bool {
        self.heads <= FEW_HEADS && self.head_dim.is_multiple_of(16)
    }

    /// The heads, and the heads of zeros that fill up the kernel's last group.
    fn lanes(&self) -> usize {
        self.heads.next_multiple_of(if self.uses_dots() { 4 } else { 16 })
    }

    /// The floats of a token's packed queries, which its weights follow.
    fn query_floats(&self) -> usize {
        (self.lanes() * (self.head_dim + 1)).next_multiple_of(16)
    }

    fn selection_floats(&self) -> usize {
        TopK::floats(self.top) + self.made_blocks().map_or(0, |made| TopK::floats(made.count))
    }

    /// Writes each token's keys to `chosen`, as [`Choices`] of `top`. `blocks` has each token's
    /// candidate blocks, as [`Choices`] of their count. It is written, read or ignored, as
    /// `candidates` says.
    pub fn choose(
        &self,
        engine: &mut Engine,
        inputs: SearchInputs,
        scratch: &mut [f32],
        chosen: &mut [u32],
        blocks: &mut [u32],
    ) {
        assert_eq!(inputs.keys.width(), self.head_dim);
        let width = Choices::width(self.top);
        let block_width = match self.candidates {
            Candidates::None => 0,
            Candidates::Make(blocks) | Candidates::Use(blocks) => Choices::width(blocks.count),
        };
        let tokens = chosen.len() / width;
        let unscored = (0..tokens).take_while(|t| !self.needs_scores(inputs.first + t)).count();
        for token in 0..unscored {
            let blocks = &mut blocks[token * block_width..][..block_width];
            let eligible = self.eligible(inputs.first + token, blocks);
            let (seen, keys) = (eligible.len, (0..eligible.len).map(|place| eligible.key(place)));
            Choices::write(&mut chosen[token * width..][..width], keys);
            if let Some(made) = self.made_blocks() {
                Choices::write(blocks, 0..seen.div_ceil(made.size));
            }
        }
        for start in (unscored..tokens).step_by(TOKENS) {
            let end = tokens.min(start + TOKENS);
            let floats = |width: usize| start * width..end * width;
            let inputs = SearchInputs {
                first: inputs.first + start,
                queries: &inputs.queries[floats(self.heads * self.head_dim)],
                weights: inputs.weights.map(|weights| &weights[floats(self.heads)]),
                keys: inputs.keys,
            };
            let (chosen, blocks) = (&mut chosen[floats(width)], &mut blocks[floats(block_width)]);
            self.choose_by_scores(engine, inputs, scratch, chosen, blocks);
        }
    }

    /// `blocks` has the candidate blocks of the token at `position`.
    fn eligible<'a>(&self, position: usize, blocks: &'a [u32]) -> Eligible<'a> {
        let seen = self.keys_seen(position);
        let Candidates::Use(CandidateBlocks { size, count }) = self.candidates else {
            return Eligible { len: seen, blocks: None };
        };
        let blocks = Choices::new(blocks, count).of(0);
        let unseen =
            blocks.last().map_or(0, |&last| ((last as usize + 1) * size).saturating_sub(seen));
        Eligible { len: blocks.len() * size - unseen, blocks: Some((blocks, size)) }
    }

    /// As [`choose`](Self::choose), for at most [`TOKENS`] tokens that all need scores.
    fn choose_by_scores(
        &self,
        engine: &mut Engine,
        inputs: SearchInputs,
        mut scratch: &mut [f32],
        chosen: &mut [u32],
        blocks: &mut [u32],
    ) {
        let (backend, tokens) = (engine.backend(), chosen.len() / Choices::width(self.top));
        let [packed, selections, scores] = self
            .scratch(tokens)
            .map(|len| scratch.split_off_mut(..len).expect("counted by `scratch_floats`"));
        engine.for_rows(packed, self.query_floats(), |token, packed| {
            self.pack(backend, inputs, token, packed);
        });
        let (packed, cache) = (Grid::new(packed, self.query_floats()), inputs.keys);
        let share_keys = !matches!(self.candidates, Candidates::Use(_));
        let widens_once = share_keys && tokens >= SHARING_TOKENS && cache.bits() != KvBits::F32;
        let block_width = blocks.len() / tokens;
        let eligible = |token| {
            self.eligible(inputs.first + token, &blocks[token * block_width..][..block_width])
        };
        let longest = (0..tokens).map(|token| eligible(token).len).max().unwrap_or(0);

        // A round ends with a block, so that the block's top score is known.
        let block = self.made_blocks().map_or(1, |made| made.size);
        let round = scores.len() / tokens / block * block;
        for start in (0..longest.max(1)).step_by(round) {
            let len = round.min(longest - start).max(1);
            let scores = &mut scores[..tokens * len];
            let per_task = len.div_ceil(8 * engine.threads()).next_multiple_of(TILE).min(TASK);
            let tasks = GridMut::new(scores, len).split_cols(per_task);
            engine.for_each(tasks, |worker, (offset, mut scores)| {
                let (products, widened) = worker.floats.split_at_mut(TILE * self.lanes());
                let (first, count) = (start + offset, scores.cols());
                let (bits, skipped, keys) = if widens_once {
                    cache.read(first, &mut widened[..count * self.head_dim]);
                    (KvBits::F32, first, bytemuck::cast_slice(widened))
                } else {
                    (cache.bits(), 0, cache.all_stored())
                };
                let (size, mut rows, mut listed) =
                    (bits.row_bytes(self.head_dim), [&[][..]; TASK], 0);
                for token in 0..tokens {
                    // A token that shares the keys of those before it lists only its newer ones.
                    let (eligible, known) = (eligible(token), if share_keys { listed } else { 0 });
                    listed = eligible.len.saturating_sub(first).min(count);
                    for (row, place) in rows[known..listed].iter_mut().zip(first + known..) {
                        *row = &keys[(eligible.key(place) - skipped) * size..][..size];
                    }
                    let (query, rows) = (packed.row(token), &rows[..listed]);
                    let task = Scoring { query, bits, rows, is_cold: known == 0 };
                    self.score(backend, task, products, scores.row(token));
                }
            });
            let tasks = selections.chunks_mut(self.selection_floats()).zip(scores.chunks_mut(len));
            engine.for_each(tasks.enumerate(), |_, (token, (selection, scores))| {
                let left = eligible(token).len.saturating_sub(start);
                self.select(backend, selection, start, &mut scores[..left.min(len)], left <= len);
            });
        }

        let mut rest = blocks;
        let blocks = std::iter::from_fn(|| rest.split_off_mut(..block_width));
        let outputs = chosen.chunks_mut(Choices::width(self.top)).zip(blocks);
        let tasks = selections.chunks_mut(self.selection_floats()).zip(outputs).take(tokens);
        engine.for_each(
            tasks.zip(inputs.first..),
            |_, ((selection, (chosen, blocks)), position)| {
                let (of_keys, of_blocks) = selection.split_at_mut(TopK::floats(self.top));
                let places = TopK::open(self.top, of_keys, false).finish(backend);
                let eligible = self.eligible(position, blocks);
                Choices::write(chosen, places.iter().map(|&place| eligible.key(place as usize)));
                if let Some(made) = self.made_blocks() {
                    let best = TopK::open(made.count, of_blocks, false).finish(backend);
                    Choices::write(blocks, best.iter().map(|&block| block as usize));
                }
            },
        );
    }

    /// Lays out one token's queries and weights for the kernel.
    fn pack(&self, backend: Backend, inputs: SearchInputs, token: usize, packed: &mut [f32]) {
        let width = self.heads * self.head_dim;
        let queries = &inputs.queries[token * width..][..width];
        let (panels, weights) = packed.split_at_mut(self.lanes() * self.head_dim);
        if self.uses_dots() {
            panels[..width].copy_from_slice(queries);
            panels[width..].fill(0.0);
        } else {
            backend.pack_queries(Grid::new(queries, self.head_dim), 1.0, panels);
        }
        let (weights, spare) = weights.split_at_mut(self.heads);
        spare.fill(0.0);
        match inputs.weights {
            Some(all) => weights.copy_from_slice(&all[token * self.heads..][..self.heads]),
            None => weights.fill(1.0),
        }
    }

    /// Writes the scores of some keys to the start of `out`.
    fn score(&self, backend: Backend, task: Scoring, scratch: &mut [f32], out: &mut [f32]) {
        let Scoring { query, bits, rows, is_cold } = task;
        let (panels, weights) = query.split_at(self.lanes() * self.head_dim);
        let weights = &weights[..self.lanes()];
        let mut later = rows.chunks(TILE).skip(1);
        for (now, out) in rows.chunks(TILE).zip(out.chunks_mut(TILE)) {
            let next = later.next().filter(|_| is_cold).unwrap_or_default();
            let (out, rows) =
                (&mut out[..now.len()], Gathered::new(bits, self.head_dim, now, next));
            if self.uses_dots() {
                backend.sum_positive_dots(Grid::new(panels, self.head_dim), weights, rows, out);
            } else {
                let products = &mut scratch[..now.len() * self.lanes()];
                backend.score_rows(panels, self.head_dim, rows, products);
                backend.sum_positive_scores(products, weights, out);
            }
        }
    }

    /// Offers one token's scores of a round, from the place `start` on, to its selections.
    fn select(
        &self,
        backend: Backend,
        selection: &mut [f32],
        start: usize,
        scores: &mut [f32],
        is_last: bool,
    ) {
        let (of_keys, of_blocks) = selection.split_at_mut(TopK::floats(self.top));
        TopK::open(self.top, of_keys, start == 0).offer(backend, start, scores);
        let Some(CandidateBlocks { size, count }) = self.made_blocks() else { return };
        let blocks = scores.len().div_ceil(size);
        for block in 0..blocks {
            let members = &scores[block * size..scores.len().min((block + 1) * size)];
            scores[block] = members.iter().copied().fold(f32::MIN, f32::max).min(f32::MAX);
        }
        if let (true, Some(newest)) = (is_last, scores[..blocks].last_mut()) {
            *newest = f32::INFINITY;
        }
        TopK::open(count, of_blocks, start == 0).offer(backend, start / size, &scores[..blocks]);
    }
}

/// One token's packed query, and some of the keys that it scores.
struct Scoring<'a> {
    query: &'a [f32],
    bits: KvBits,
    rows: &'a [&'a [u8]],
    /// Whether no token has just read these keys, so that they have to be prefetched.
    is_cold: bool,
}

#[cfg(test)]
mod tests;
