//! Compressed attention: a short window of positions, and entries that each stand for several.

mod compressor;

use waste_kernels::{Engine, Grid, KvBits};

pub use self::compressor::{Compressor, CompressorShape};
use crate::rope::{Heads, Rope};
use crate::sparse::blocks::Chosen;
use crate::sparse::gather::{GatheredAttention, RowLists};
use crate::state::{RowCache, RowWindow};

/// The most tokens whose outputs are held apart from their queries.
const TOKENS: usize = 96;

/// Attention in which each position and each entry is one row, the key and the value of all heads.
///
/// A token sees its window and some entries under one softmax. The last channels of queries and rows
/// are rotated, and since the rows are values too, those of the outputs are rotated back.
#[derive(Clone, Debug)]
pub struct Compressed {
    attention: GatheredAttention,
    window: usize,
    rope: Rope,
    sinks: Vec<f32>,
    query_epsilon: Option<f32>,
}

/// The projections of some tokens, and the entries that they see.
#[derive(Debug)]
pub struct CompressedInputs<'a> {
    /// The queries, by token and then head. Each head's output replaces its query.
    pub q: &'a mut [f32],
    /// The normalised row of each token, which is rotated in place.
    pub kv: &'a mut [f32],
    /// The entries, which are rotated and include those that these tokens complete.
    pub entries: Option<&'a RowCache>,
    /// The entries that each token has chosen. Without them it sees all that are complete.
    pub chosen: Option<Chosen<'a>>,
}

impl Compressed {
    /// Attention in which a token sees the last `window` positions, its own included.
    pub fn new(heads: usize, head_dim: usize, window: usize, rope: Rope) -> Self {
        assert!(window > 0 && rope.dim() <= head_dim);
        let scale = (head_dim as f32).sqrt().recip();
        let attention =
            GatheredAttention { heads, groups: 1, key_dim: head_dim, values: 0..head_dim, scale };
        Self { attention, window, rope, sinks: Vec::new(), query_epsilon: None }
    }

    /// Gives each head one more score, whose value is zero.
    pub fn with_sinks(self, sinks: Vec<f32>) -> Self {
        assert_eq!(sinks.len(), self.attention.heads);
        Self { sinks, ..self }
    }

    /// Passes each query through an RMS norm without a weight, before it is rotated.
    pub fn with_query_norm(self, epsilon: f32) -> Self {
        Self { query_epsilon: Some(epsilon), ..self }
    }

    /// The floats that each worker of the engine needs.
    pub fn worker_floats(&self) -> usize {
        self.attention.worker_floats()
    }

    /// The scratch floats that [`attend`](Self::attend) needs for this many tokens.
    pub fn scratch_floats(&self, tokens: usize) -> usize {
        self.scratch(tokens).iter().sum()
    }

    /// The lengths of the scratch buffers: that of the gathered attention, the outputs of a run, and
    /// the tokens' own rows as the window stores them.
    fn scratch(&self, tokens: usize) -> [usize; 3] {
        let outputs = tokens.min(TOKENS) * self.token_floats();
        [self.attention.scratch_floats(), outputs, tokens * self.attention.key_dim]
    }

    fn token_floats(&self) -> usize {
        self.attention.heads * self.attention.key_dim
    }

    /// Rotates entries, or an indexer's queries or keys, as it does its own. Each row has `heads` heads
    /// of `width`, and `position` is given the row's number.
    pub fn rotate(
        &self,
        engine: &mut Engine,
        rows: &mut [f32],
        heads: usize,
        width: usize,
        position: impl Fn(usize) -> usize + Sync,
    ) {
        let backend = engine.backend();
        engine.for_rows(rows, heads * width, |row, heads| {
            self.rope.rotate_token(backend, position(row), self.ends(heads, width));
        });
    }

    /// One token's heads of `width`, whose last channels are the rotated ones.
    fn ends<'a>(&self, floats: &'a mut [f32], width: usize) -> Heads<'a> {
        Heads { count: floats.len() / width, floats, width, first_channel: width - self.rope.dim() }
    }

    /// Attends, and adds the tokens to `window`. That must hold one position fewer than a token sees,
    /// or more, and store its rows as the entries do.
    pub fn attend(
        &self,
        engine: &mut Engine,
        window: &mut RowWindow,
        inputs: CompressedInputs,
        mut scratch: &mut [f32],
    ) {
        let CompressedInputs { q, kv, entries, chosen } = inputs;
        let (backend, first) = (engine.backend(), window.positions());
        let (width, token_floats) = (self.attention.key_dim, self.token_floats());
        assert_eq!(q.len(), kv.len() * self.attention.heads);
        self.rotate(engine, kv, 1, width, |token| first + token);

        let (bits, size, tokens) = (window.bits(), window.row_bytes(), kv.len() / width);
        assert!(entries.is_none_or(|entries| entries.bits() == bits), "all rows have one width");
        let [scratch, outputs, new] = self
            .scratch(tokens)
            .map(|len| scratch.split_off_mut(..len).expect("counted by `scratch_floats`"));
        // The tokens see each other as later calls will.
        let new = &mut bytemuck::cast_slice_mut::<f32, u8>(new)[..tokens * size];
        for (row, stored) in kv.chunks(width).zip(new.chunks_mut(size)) {
            backend.narrow_row(bits, row, stored);
        }

        // Every thread gets as many tokens of a run as the others.
        let run = TOKENS - TOKENS % engine.threads().min(TOKENS);
        for (q, skipped) in q.chunks_mut(run * token_floats).zip((0..).step_by(run)) {
            let position = |token: usize| first + skipped + token;
            engine.for_rows(q, token_floats, |token, q| {
                if let Some(epsilon) = self.query_epsilon {
                    for head in q.chunks_mut(width) {
                        backend.scale(head, backend.inverse_rms(head, epsilon));
                    }
                }
                self.rope.rotate_token(backend, position(token), self.ends(q, width));
            });
            let seen =
                SeenRows { window: self.window, past: window, new, skipped, entries, chosen };
            let outputs = &mut outputs[..q.len()];
            self.attention.attend(engine, q, &seen, &self.sinks, scratch, outputs);
            let outputs = Grid::new(outputs, token_floats);
            engine.for_rows(q, token_floats, |token, out| {
                out.copy_from_slice(outputs.row(token));
                self.rope.rotate_token_back(backend, position(token), self.ends(out, width));
            });
        }
        window
            .extend_stored(tokens, |token, row| row.copy_from_slice(&new[token * size..][..size]));
    }
}

/// What each token of a run sees: the rows of its window, oldest first, and then its entries.
struct SeenRows<'a> {
    window: usize,
    /// The rows from before the call.
    past: &'a RowWindow,
    /// The rows of the call's own tokens, stored as those are.
    new: &'a [u8],
    /// How many tokens of the call come before the run.
    skipped: usize,
    entries: Option<&'a RowCache>,
    chosen: Option<Chosen<'a>>,
}

impl SeenRows<'_> {
    /// The length of the sequence up to `token`, which is included.
    fn end(&self, token: usize) -> usize {
        self.past.positions() + self.skipped + token + 1
    }
}

impl RowLists for SeenRows<'_> {
    fn len(&self, token: usize) -> usize {
        let entries = match self.chosen {
            Some(chosen) => chosen.blocks(self.skipped + token).len(),
            None => self.entries.map_or(0, |entries| entries.rows_within(self.end(token))),
        };
        self.window.min(self.end(token)) + entries
    }

    fn bits(&self) -> KvBits {
        self.past.bits()
    }

    #[inline]
    fn row(&self, token: usize, _group: usize, index: usize) -> &[u8] {
        let end = self.end(token);
        let position = end.saturating_sub(self.window) + index;
        if let (Some(place), Some(entries)) = (position.checked_sub(end), self.entries) {
            let chosen =
                self.chosen.map(|chosen| chosen.blocks(self.skipped + token)[place] as usize);
            return entries.stored(chosen.unwrap_or(place));
        }
        match position.checked_sub(self.past.positions()) {
            Some(token) => &self.new[token * self.past.row_bytes()..][..self.past.row_bytes()],
            None => self.past.stored(position),
        }
    }
}
