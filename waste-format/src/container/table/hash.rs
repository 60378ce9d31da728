//! From a token and the ids before it to rows of a table.

use std::sync::Arc;

use super::numpy::Generator;
use crate::Model;
use crate::model::{Ngram, NgramKind};

/// What a layer's number is multiplied by to seed the multipliers of its Engram.
const SEED_STEP: u32 = 10007;

/// The constants that choose a token's rows. No hash overflows, and every row is in the table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NgramHash {
    multipliers: Vec<u64>,
    sizes: Vec<u64>,
    offsets: Vec<u64>,
    /// The class of each token. It is empty if ids are hashed as they are.
    token_map: Arc<[u32]>,
    /// The id that stands for those before the start of a text.
    filler: u32,
    /// Whether an earlier `filler` hides all ids before it.
    restarts_at_filler: bool,
}

impl NgramHash {
    /// Checks the constants of the table of `layer`: the multipliers, the columns' sizes and the
    /// columns' first rows. Only an Engram has a `token_map`. An error says what is wrong with them.
    ///
    /// # Panics
    /// If that layer has no table.
    pub fn new(
        model: &Model,
        layer: usize,
        [multipliers, sizes, offsets]: [Vec<u64>; 3],
        token_map: Arc<[u32]>,
    ) -> Result<Self, String> {
        let ngram = ngram_of(model, layer);
        let (filler, classes) = match &ngram.kind {
            NgramKind::Ple(ple) => (ple.eos_id, model.vocab),
            NgramKind::Engram(engram) => (engram.pad_id, engram.classes),
        };
        for (what, found, expected) in [
            ("multipliers", multipliers.len(), ngram.longest),
            ("sizes of columns", sizes.len(), ngram.columns()),
            ("offsets of columns", offsets.len(), ngram.columns()),
            ("tokens in the token map", token_map.len(), mapped_tokens(model, ngram)),
        ] {
            if found != expected {
                return Err(format!("there are {found} {what}, and the config implies {expected}"));
            }
        }
        let largest = i64::MAX as u64 / (classes as u64 - 1).max(1);
        if let Some(multiplier) = multipliers.iter().find(|m| !(1..=largest).contains(m)) {
            return Err(format!(
                "the multiplier {} is not from 1 to {largest}",
                *multiplier as i64
            ));
        }
        for (column, (&size, &offset)) in sizes.iter().zip(&offsets).enumerate() {
            if size == 0 || offset.saturating_add(size) > ngram.rows {
                let (size, offset, rows) = (size as i64, offset as i64, ngram.rows);
                return Err(format!(
                    "column {column} has {size} rows from row {offset} on, in a table of {rows}"
                ));
            }
        }
        if let Some(class) = token_map.iter().find(|&&class| class as usize >= classes) {
            return Err(format!("the token map has the class {class}, of only {classes}"));
        }
        let restarts_at_filler = matches!(ngram.kind, NgramKind::Ple(_));
        Ok(Self { multipliers, sizes, offsets, token_map, filler, restarts_at_filler })
    }

    /// Like [`new`](Self::new), for a table whose constants follow from the config, as an Engram's
    /// do.
    pub fn computed(model: &Model, layer: usize, token_map: Arc<[u32]>) -> Result<Self, String> {
        let ngram = ngram_of(model, layer);
        let classes = match &ngram.kind {
            NgramKind::Ple(_) => model.vocab,
            NgramKind::Engram(engram) => engram.classes,
        };
        let mut random = Generator::new(SEED_STEP * layer as u32);
        let bound = i64::MAX as u64 / classes as u64 / 2;
        let multipliers = (0..ngram.longest).map(|_| 2 * random.below(bound) + 1).collect();
        let sizes = ngram.column_rows.clone();
        let offsets = (0..sizes.len()).map(|column| sizes[..column].iter().sum()).collect();
        Self::new(model, layer, [multipliers, sizes, offsets], token_map)
    }

    /// The multipliers, the columns' sizes and the columns' first rows.
    pub fn constants(&self) -> [&[u64]; 3] {
        [&self.multipliers, &self.sizes, &self.offsets]
    }

    /// The class of each token. It is empty if ids are hashed as they are.
    pub fn token_map(&self) -> &[u32] {
        &self.token_map
    }

    /// The row in each column for one token, without allocating. `recent` gives that token's id and
    /// then the ids before it, newest first, and may end at the start of the text.
    ///
    /// An id outside the vocabulary counts as one before the start.
    pub fn rows(&self, recent: impl IntoIterator<Item = u32>) -> impl Iterator<Item = u64> {
        let heads = self.sizes.len() / (self.multipliers.len() - 1);
        let (mut recent, mut hash, mut has_ended) = (recent.into_iter(), 0, false);
        let hashes = self.multipliers.iter().enumerate().map(move |(back, multiplier)| {
            let id = if has_ended { None } else { recent.next() };
            has_ended =
                id.is_none_or(|id| self.restarts_at_filler && back > 0 && id == self.filler);
            hash ^= multiplier.wrapping_mul(self.class(id.unwrap_or(self.filler)).into());
            hash
        });
        let hashes = hashes.skip(1).flat_map(move |hash| std::iter::repeat_n(hash, heads));
        let columns = self.sizes.iter().zip(&self.offsets);
        hashes.zip(columns).map(|(hash, (size, offset))| offset + hash % size)
    }

    fn class(&self, id: u32) -> u32 {
        let class = |id: u32| self.token_map.get(id as usize).copied();
        class(id).or_else(|| class(self.filler)).unwrap_or(id)
    }

    /// The size of the constants and the token map of `ngram` in a trailer.
    pub(super) fn stored_bytes(model: &Model, ngram: &Ngram) -> usize {
        8 * (ngram.longest + 2 * ngram.columns()) + 4 * mapped_tokens(model, ngram)
    }

    /// Appends the constants and the token map to a trailer.
    pub(super) fn write(&self, trailer: &mut Vec<u8>) {
        trailer.extend(self.constants().into_iter().flatten().flat_map(|n| n.to_le_bytes()));
        trailer.extend(self.token_map.iter().flat_map(|class| class.to_le_bytes()));
    }

    /// Reads what [`write`](Self::write) has appended.
    pub(super) fn parse(model: &Model, layer: usize, mut bytes: &[u8]) -> Result<Self, String> {
        let ngram = ngram_of(model, layer);
        let constants = [ngram.longest, ngram.columns(), ngram.columns()].map(|count| {
            let stored = bytes.split_off(..8 * count).unwrap_or_default();
            stored.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect()
        });
        let token_map = bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
        Self::new(model, layer, constants, token_map)
    }
}

fn ngram_of(model: &Model, layer: usize) -> &Ngram {
    model.layers[layer].ngram.as_deref().expect("the layer has a table")
}

fn mapped_tokens(model: &Model, ngram: &Ngram) -> usize {
    if matches!(ngram.kind, NgramKind::Engram(_)) { model.vocab } else { 0 }
}
