//! N-gram tables, which add to the residual streams at the start of a layer.
//!
//! A token's last few ids are hashed to one row in each *column* of a table. A column is a run of
//! rows whose length is a prime, and there is one for each head of each length of n-gram. The rows
//! are joined into a vector `e`, from which come a key for each stream and one value.

use std::ops::RangeInclusive;

use serde_json::{Map, Value};

use super::model::Model;
use super::tensor::{Role, Tensor};
use crate::families::SliceSize;
use crate::files::fields::{Fields, MAX_DIM, Result};

const LONGEST: RangeInclusive<usize> = 2..=8;
const HEADS: RangeInclusive<usize> = 1..=32;
/// The least number of rows in a column. With the other limits, it bounds the search for primes.
const COLUMN_ROWS: RangeInclusive<usize> = 2..=1 << 30;
const MAX_TABLES: usize = 8;
const MAX_WIDTH: usize = 4096;
/// The rows in a column of a slice whose tables are not to be timed.
const TOKEN_COLUMN_ROWS: usize = 1000;

/// An n-gram table, with the tensors that turn its rows into an update of the streams.
///
/// The table itself is no trunk tensor: see [`Table`](crate::Table).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Ngram {
    /// The length of the longest n-gram. The shortest has two tokens.
    pub longest: usize,
    /// The number of columns for each length of n-gram.
    pub heads: usize,
    /// The number of rows in the table, which may end with some that no column has.
    pub rows: u64,
    /// The number of values in a row.
    pub width: usize,
    /// The number of residual streams.
    pub streams: usize,
    /// How the ids are hashed and the rows are used.
    pub kind: NgramKind,
    /// The name in a checkpoint of the module that holds the table, with a dot at its end.
    pub(crate) module: String,
    /// The rows of each column, as the config implies them.
    pub(crate) column_rows: Vec<u64>,
}

/// The kinds of [`Ngram`]. In their shapes, `E` is [`Ngram::joined_width`], `n` is the number of
/// streams and `H` is the model's `hidden`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum NgramKind {
    /// Qwen's per-layer embedding.
    Ple(Box<Ple>),
    /// DeepSeek's Engram.
    Engram(Box<Engram>),
}

/// A per-layer embedding. With `Vᵢ = gateᵢ · value`, it adds `V + silu(conv(rms(V)))`. Its norms
/// work on each stream alone, and add [`Model::norm_offset`] to their weights.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Ple {
    /// The id that stands for all ids before the start of a text, or before an earlier one of itself.
    pub eos_id: u32,
    /// The number of tensors into which a checkpoint cuts the table.
    pub parts: usize,
    /// The number of taps of the convolution. They are [`Ngram::longest`] positions apart.
    pub conv_kernel: usize,
    /// `[n · H, E]`.
    pub key_proj: Tensor,
    /// `[H, E]`.
    pub value_proj: Tensor,
    /// `[n · H]`.
    pub key_norm: Tensor,
    /// `[n · H]`.
    pub query_norm: Tensor,
    /// The norm before the convolution, `[n · H]`.
    pub conv_norm: Tensor,
    /// `[n · H, 1, conv_kernel]`. The last tap is the current token's.
    pub conv: Tensor,
}

/// An Engram, which adds `gateᵢ · value` to each stream. Tokens that look alike are hashed as one
/// class.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Engram {
    /// The id that stands for all ids before the start of a text.
    pub pad_id: u32,
    /// The number of classes of tokens.
    pub classes: usize,
    /// The keys of all streams and then the value, `[(n + 1) · H, E]`.
    pub key_value_proj: Tensor,
    /// The weights of the keys' norms, `[n, H]`.
    pub key_norm: Tensor,
    /// The weights of the queries' norms, `[n, H]`.
    pub query_norm: Tensor,
}

/// The names of the tensors in which a checkpoint has a table.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NgramSource {
    /// The table as one matrix.
    pub whole: String,
    /// What a checkpoint may have instead: matrices whose rows, one after another, are the table's.
    pub parts: Vec<String>,
    /// The 64-bit multipliers, the columns' sizes and the columns' first rows, unless all are
    /// computed.
    pub constants: Option<[String; 3]>,
}

impl Ngram {
    /// The number of columns, which is the number of rows that a token reads.
    pub fn columns(&self) -> usize {
        (self.longest - 1) * self.heads
    }

    /// The width of a token's rows when they are joined.
    pub fn joined_width(&self) -> usize {
        self.columns() * self.width
    }

    /// Where a checkpoint has the table.
    pub fn source(&self) -> NgramSource {
        let name = |name: &str| format!("{}{name}", self.module);
        match &self.kind {
            NgramKind::Ple(ple) => {
                let part = |number| name(&format!("ngram_embedding.shard_{number}.weight"));
                let constants =
                    ["layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets"];
                NgramSource {
                    whole: name("ngram_embedding.weight"),
                    parts: (0..ple.parts).map(part).collect(),
                    constants: Some(constants.map(name)),
                }
            }
            NgramKind::Engram(_) => {
                NgramSource { whole: name("weight"), parts: Vec::new(), constants: None }
            }
        }
    }

    pub(super) fn tensors(&self) -> Vec<&Tensor> {
        match &self.kind {
            NgramKind::Ple(ple) => {
                let Ple { key_proj, value_proj, key_norm, query_norm, conv_norm, conv, .. } =
                    &**ple;
                vec![key_proj, value_proj, key_norm, query_norm, conv_norm, conv]
            }
            NgramKind::Engram(engram) => {
                vec![&engram.key_value_proj, &engram.key_norm, &engram.query_norm]
            }
        }
    }
}

impl Model {
    /// The layers' n-gram tables, with the numbers of those layers.
    pub fn ngram_layers(&self) -> impl Iterator<Item = (usize, &Ngram)> {
        let layers = self.layers.iter().enumerate();
        layers.filter_map(|(number, layer)| Some((number, layer.ngram.as_deref()?)))
    }
}

/// Gives a [`Ple`] to each layer of `model` that `ple_layer_ids` lists. The layers must be there.
pub(crate) fn add_ple(text: &Fields, model: &mut Model, streams: usize) -> Result<()> {
    let layers = listed_layers(text, "ple_layer_ids", 1..=model.layers.len())?;
    if layers.is_empty() {
        return Ok(());
    }
    if !layers.is_sorted() {
        return Err(text.invalid("ple_layer_ids", "must be in ascending order"));
    }
    let longest = text.int("ngram_size", LONGEST)?.unwrap_or(3);
    let heads = text.int("heads_per_ngram", HEADS)?.unwrap_or(8);
    let (hidden, columns) = (model.hidden, (longest - 1) * heads);
    let joined = text.int("ple_embed_dim", 1..=MAX_DIM)?.unwrap_or(hidden);
    if !joined.is_multiple_of(columns) || joined / columns > MAX_WIDTH {
        let reason = format!("must be {columns} rows of at most {MAX_WIDTH} values each");
        return Err(text.invalid("ple_embed_dim", reason));
    }
    let eos_ids = text.ints("eos_token_id", 0..=model.vocab - 1)?.unwrap_or_default();
    let eos_id = text.required("eos_token_id", eos_ids.first().copied())? as u32;
    let parts = text.int("split_ngram_parts", 1..=4096)?.unwrap_or(512);
    let conv_kernel = text.int("ple_conv_kernel_size", 1..=64)?.unwrap_or(4);
    let multiple = text.int("make_ngram_vocab_size_divisible_by", 1..=MAX_DIM)?.unwrap_or(128);
    let mut primes = primes(text.int("ngram_vocab_size_base", COLUMN_ROWS)?.unwrap_or(20_000_000));
    for layer in layers.into_iter().map(|counted_from_one| counted_from_one - 1) {
        let (at, wide) = (model.layer_scope(layer).child("ple"), streams * hidden);
        let column_rows: Vec<_> = primes.by_ref().take(columns).collect();
        let ple = Ple {
            eos_id,
            parts,
            conv_kernel,
            key_proj: at.matrix("key_proj", wide, joined),
            value_proj: at.matrix("value_proj", hidden, joined),
            key_norm: at.norm("norm_key", wide),
            query_norm: at.norm("norm_query", wide),
            conv_norm: at.norm("norm_conv", wide),
            conv: at.weight("conv1d", &[wide, 1, conv_kernel], Role::Convolution),
        };
        model.layers[layer].ngram = Some(Box::new(Ngram {
            longest,
            heads,
            rows: column_rows.iter().sum::<u64>().next_multiple_of(multiple as u64),
            width: joined / columns,
            streams,
            kind: NgramKind::Ple(Box::new(ple)),
            module: at.child("ple_embedding").0,
            column_rows,
        }));
    }
    Ok(())
}

/// Gives an [`Engram`] to each layer of `model` that `engram_layer_ids` lists. The layers must be
/// there.
pub(crate) fn add_engram(text: &Fields, model: &mut Model, streams: usize) -> Result<()> {
    const TOTALS: &str = "engram_num_embeddings";
    let layers = listed_layers(text, "engram_layer_ids", 0..=model.layers.len() - 1)?;
    if layers.is_empty() {
        return Ok(());
    }
    let longest = text.required_int("engram_max_ngram_size", LONGEST)?;
    let heads = text.required_int("engram_n_heads", HEADS)?;
    let width = text.required_int("engram_head_dim", 1..=MAX_WIDTH)?;
    let pad_id = text.required_int("engram_pad_token_id", 0..=model.vocab - 1)? as u32;
    let classes = text.required_int("engram_compressed_vocab_size", 1..=model.vocab)?;
    let mut primes = primes(text.required_int("engram_vocab_size", COLUMN_ROWS)?);
    let (hidden, columns, mut totals) = (model.hidden, (longest - 1) * heads, Vec::new());
    for layer in layers {
        let at = model.layer_scope(layer).child("engram");
        let column_rows: Vec<_> = primes.by_ref().take(columns).collect();
        let rows = column_rows.iter().sum();
        totals.push(rows as usize);
        let engram = Engram {
            pad_id,
            classes,
            key_value_proj: at.matrix("wkv", (streams + 1) * hidden, columns * width),
            key_norm: at.bare("k_weight", &[streams, hidden], Role::Norm),
            query_norm: at.bare("q_weight", &[streams, hidden], Role::Norm),
        };
        model.layers[layer].ngram = Some(Box::new(Ngram {
            longest,
            heads,
            rows,
            width,
            streams,
            kind: NgramKind::Engram(Box::new(engram)),
            module: at.child("embed").0,
            column_rows,
        }));
    }
    if text.ints(TOTALS, 0..=usize::MAX)?.is_some_and(|given| given != totals) {
        let reason =
            format!("must be {totals:?}, the sums of the primes from `engram_vocab_size` up");
        return Err(text.invalid(TOTALS, reason));
    }
    Ok(())
}

/// Edits the config of a slice, which has lost its token ids, so that it keeps the tables of the
/// layers that it still has.
pub(crate) fn shrink(config: &mut Map<String, Value>, size: SliceSize) {
    let kinds = [
        ("ple_layer_ids", 1, "eos_token_id", "ngram_vocab_size_base"),
        ("engram_layer_ids", 0, "engram_pad_token_id", "engram_vocab_size"),
    ];
    for (key, first, filler, column_rows) in kinds {
        let Some(Value::Array(layers)) = config.get_mut(key) else { continue };
        layers.retain(|layer| layer.as_u64().is_some_and(|n| n < (first + size.layers) as u64));
        config.insert(filler.into(), (size.vocab - 1).into());
        if !size.has_whole_tables {
            config.insert(column_rows.into(), TOKEN_COLUMN_ROWS.into());
        }
    }
    config.shift_remove("engram_num_embeddings");
    if let Some(classes) = config.get_mut("engram_compressed_vocab_size") {
        *classes = classes.as_u64().unwrap_or(1).min(size.vocab as u64).into();
    }
}

/// The distinct layer numbers under `key`, in the order given.
fn listed_layers(text: &Fields, key: &str, range: RangeInclusive<usize>) -> Result<Vec<usize>> {
    let layers = text.ints(key, range)?.unwrap_or_default();
    if layers.len() > MAX_TABLES {
        return Err(text.invalid(key, format!("lists more than {MAX_TABLES} layers")));
    }
    match (1..layers.len()).find(|&index| layers[..index].contains(&layers[index])) {
        Some(index) => Err(text.invalid(key, format!("lists {} twice", layers[index]))),
        None => Ok(layers),
    }
}

/// The primes from `least` up.
fn primes(least: usize) -> impl Iterator<Item = u64> {
    let is_prime = |&n: &u64| {
        let mut odd = (3..=n.isqrt()).step_by(2);
        n == 2 || n % 2 == 1 && odd.all(|divisor| !n.is_multiple_of(divisor))
    };
    (least as u64..).filter(is_prime)
}
