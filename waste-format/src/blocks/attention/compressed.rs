//! Compressed attention: a short window of positions, and entries that each stand for several older ones.

use super::indexer::IndexQueries;
use crate::blocks::norm::NormedProjection;
use crate::blocks::rope::{self, Rope};
use crate::blocks::tensor::{Role, Scope, Tensor};
use crate::files::fields::{Fields, MAX_DIM, Result};

/// The most positions that an entry or a pooled key may stand for.
pub(crate) const MAX_RATIO: usize = 4096;

/// Compressed attention. Each position and each entry is one vector of `head_dim`, which is both key
/// and value for all heads. Scores are divided by `√head_dim`, and each head's output is rotated back
/// from the token's position. All norms take the model's epsilon.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Compressed {
    /// The number of query heads.
    pub heads: usize,
    /// The width of a head, of a position's vector and of an entry.
    pub head_dim: usize,
    /// How many positions a token sees, its own included.
    pub window: usize,
    /// How the **last** channels of every query, key and entry are rotated, the indexer's too.
    pub rope: Rope,
    /// The projection to the query latent.
    pub q_a: NormedProjection,
    /// `[heads · head_dim, q_rank]`.
    pub q: Tensor,
    /// Whether each query passes an RMS norm without a weight before it is rotated.
    pub has_query_norm: bool,
    /// The projection to a position's vector, with `head_dim` rows.
    pub kv: NormedProjection,
    /// For each head, a score that joins its softmax and has a value of zero: `[heads]`.
    pub sinks: Tensor,
    /// The number of equal runs into which the heads' outputs are cut.
    pub groups: usize,
    /// `[groups · rank, heads · head_dim / groups]`. Each run of `rank` rows multiplies its own group.
    pub out_a: Tensor,
    /// The output projection, `[hidden, groups · rank]`.
    pub out: Tensor,
    /// The entries that a token sees besides its window, if there are any.
    pub entries: Option<Entries>,
}

/// Entry `j` stands for the `ratio` positions from `j · ratio`, is rotated to the first of them, and
/// exists once the last has been seen.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Entries {
    /// The number of positions for each entry.
    pub ratio: usize,
    /// Which layer makes the entries and their index keys.
    pub source: EntrySource,
    /// Which of them a token sees.
    pub choice: EntryChoice,
}

/// Which layer makes a layer's [`Entries`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum EntrySource {
    /// The layer itself.
    Own {
        /// What makes the entries.
        compressor: Box<Compressor>,
        /// What makes a key for each. It is absent where all entries are seen.
        keys: Option<Box<IndexKeys>>,
    },
    /// The earlier layer of this number, which is the last that makes any. It has the same ratio, and
    /// has keys.
    Layer(usize),
}

/// `rms(Σᵢ softmaxᵢ(gate · uᵢ + position_bias[i]) ⊙ (kv · uᵢ), norm)` over the tokens of a block, with a
/// softmax for each channel. Below, `W` is `width`, or twice that if blocks overlap.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Compressor {
    /// The width of the result.
    pub width: usize,
    /// Whether the previous block contributes too. It does so through the first `width` channels, and
    /// the block itself through the others.
    pub overlaps: bool,
    /// `[W, hidden]`.
    pub kv: Tensor,
    /// `[W, hidden]`. It is absent where a block is one position.
    pub gate: Option<Tensor>,
    /// `[ratio, W]`.
    pub position_bias: Option<Tensor>,
    /// `[width]`.
    pub norm: Tensor,
}

/// How the key of an entry is made. It is then rotated like the entry.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum IndexKeys {
    /// By a compressor of its own, from the layer's input.
    Compressed(Compressor),
    /// From the entry before its rotation. The projection is `[index_head_dim, head_dim]`.
    Projected(NormedProjection),
}

/// Which [`Entries`] a token sees.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum EntryChoice {
    /// All that exist.
    All,
    /// Those whose keys score best. Of equal scores, the earlier entry is chosen.
    Indexed {
        /// How many are chosen.
        top_k: usize,
        /// The queries, which are rotated like the keys.
        queries: Box<IndexQueries>,
        /// The blocks that this layer keeps for later ones, or to which it is confined.
        candidates: Option<Candidates>,
    },
    /// Those that the last layer with an indexer chose, among the same entries.
    Shared {
        /// How many it chose at most.
        top_k: usize,
    },
}

/// One layer cuts the entries into blocks, rates each by its best score, and keeps the best blocks.
/// The block of the newest entry is always one of them. Later indexers choose inside those alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Candidates {
    /// The number of entries in a block.
    pub block: usize,
    /// How many blocks are kept.
    pub count: usize,
    /// Whether this is the layer that keeps them. Its own choice is among all entries.
    pub is_source: bool,
}

impl Compressed {
    /// Reads the block from a config, without entries. Its tensors are named under `at`. A layer that
    /// is to have entries has another RoPE.
    pub(crate) fn from_config(
        text: &Fields,
        at: &Scope,
        hidden: usize,
        has_entries: bool,
    ) -> Result<Self> {
        text.require("num_key_value_heads", 1)?;
        let (heads, head_dim) = (text.dim("num_attention_heads")?, text.dim("head_dim")?);
        let (q_rank, groups) = (text.dim("q_lora_rank")?, text.dim("o_groups")?);
        if !heads.is_multiple_of(groups) {
            return Err(text.invalid("o_groups", format!("must divide the {heads} heads")));
        }
        let out_width = groups * text.dim("o_lora_rank")?;
        let normed = |proj, norm, rank| NormedProjection {
            proj: at.matrix(proj, rank, hidden),
            norm: at.norm(norm, rank),
        };
        Ok(Self {
            heads,
            head_dim,
            window: text.dim("sliding_window")?,
            rope: read_rope(text, head_dim, has_entries)?,
            q_a: normed("wq_a", "q_norm", q_rank),
            q: at.matrix("wq_b", heads * head_dim, q_rank),
            has_query_norm: false,
            kv: normed("wkv", "kv_norm", head_dim),
            sinks: at.bare("attn_sink", &[heads], Role::Bias),
            groups,
            out_a: at.matrix("wo_a", out_width, heads / groups * head_dim),
            out: at.matrix("wo_b", hidden, out_width),
            entries: None,
        })
    }

    pub(super) fn tensors(&self) -> Vec<&Tensor> {
        let mut all = vec![&self.q_a.proj, &self.q_a.norm, &self.q, &self.kv.proj, &self.kv.norm];
        all.extend(self.entries.iter().flat_map(Entries::tensors));
        all.extend([&self.sinks, &self.out_a, &self.out]);
        all
    }
}

impl Entries {
    fn tensors(&self) -> Vec<&Tensor> {
        let mut all = Vec::new();
        if let EntrySource::Own { compressor, keys } = &self.source {
            all.extend(compressor.tensors());
            match keys.as_deref() {
                Some(IndexKeys::Compressed(compressor)) => all.extend(compressor.tensors()),
                Some(IndexKeys::Projected(keys)) => all.extend([&keys.proj, &keys.norm]),
                None => {}
            }
        }
        if let EntryChoice::Indexed { queries, .. } = &self.choice {
            all.extend(queries.tensors());
        }
        all
    }
}

impl Compressor {
    /// The compressor of blocks of `ratio` whose tensors are under `at`, without a position bias.
    pub(crate) fn new(
        at: &Scope,
        hidden: usize,
        width: usize,
        ratio: usize,
        overlaps: bool,
    ) -> Self {
        let rows = if overlaps { 2 * width } else { width };
        Self {
            width,
            overlaps,
            kv: at.matrix("wkv", rows, hidden),
            gate: (ratio > 1).then(|| at.weight("wgate", &[rows, hidden], Role::Steering)),
            position_bias: None,
            norm: at.norm("norm", width),
        }
    }

    fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        [&self.kv].into_iter().chain(&self.gate).chain(&self.position_bias).chain([&self.norm])
    }
}

/// Layers with entries have a base of their own, and they alone are stretched by YaRN.
fn read_rope(text: &Fields, head_dim: usize, has_entries: bool) -> Result<Rope> {
    const SHARE: &str = "partial_rotary_factor";
    text.positive(SHARE)?;
    let (key, dim) = match text.get(SHARE).and_then(|share| share.as_f64()) {
        Some(share) => (SHARE, (head_dim as f64 * share) as usize),
        None => {
            let key = "qk_rope_head_dim";
            (key, text.int(key, 1..=MAX_DIM)?.unwrap_or(head_dim / 8))
        }
    };
    if !(2..=head_dim).contains(&dim) || !dim.is_multiple_of(2) {
        let reason = format!("selects {dim} of {head_dim} channels, which cannot rotate in pairs");
        return Err(text.invalid(key, reason));
    }
    let theta = |holder: &Fields, key| holder.required(key, holder.positive(key)?);
    let parameters = rope::parameters(text)?;
    // transformers saves an object for each of the two kinds of layer.
    let kind = if has_entries { "compress" } else { "main" };
    match parameters.as_ref().map(|all| all.object(kind)).transpose()?.flatten() {
        Some(own) => Rope::interleaved(text, Some(&own), dim, theta(&own, "rope_theta")?),
        None if has_entries => {
            Rope::interleaved(text, parameters.as_ref(), dim, theta(text, "compress_rope_theta")?)
        }
        None => {
            let holder = parameters.as_ref().filter(|_| text.get("rope_theta").is_none());
            let theta = holder.unwrap_or(text).positive("rope_theta")?.unwrap_or(10_000.0);
            Rope::interleaved(text, None, dim, theta)
        }
    }
}
