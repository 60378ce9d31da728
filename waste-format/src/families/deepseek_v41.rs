//! DeepSeek V4.1: V4 in which a few layers make the entries and the choices that the others use. Its
//! hyper-connections read one site late, and it has n-gram tables (Engram) and no hash routing.
//!
//! There is no reference from which to take defaults, so its keys must be present.

use serde_json::{Map, Value};

use super::deepseek_v3::EXPERTS;
use super::deepseek_v4::{self, RATIOS};
use super::{Config, Family, SliceSize, slices};
use crate::blocks::attention::{
    Candidates, Compressed, Compressor, Entries, EntryChoice, EntrySource, IndexKeys,
};
use crate::blocks::hyper::StreamMerge;
use crate::blocks::model::Model;
use crate::blocks::ngram;
use crate::blocks::norm::NormedProjection;
use crate::blocks::tensor::{Role, Scope};
use crate::files::fields::{Fields, Result};

pub(super) const FAMILY: Family = Family {
    model_types: &["deepseek_v41", "deepseek_v41_text"],
    marker_key: None,
    own_options: &["index_topk", "sliding_window", "swiglu_limit"],
    fill_defaults: |_| {},
    describe,
    shrink,
};

const ENTRY_SOURCES: &str = "kv_source_layer_ids";
const INDEX_SOURCES: &str = "index_source_layer_ids";
const CANDIDATE_SOURCE: &str = "candidate_source_layer_id";

/// Every key that the family knows, in the text model and in the object that describes its RoPE.
const KEYS: &str = "num_attention_heads num_key_value_heads head_dim qk_rope_head_dim q_lora_rank \
    o_lora_rank o_groups sliding_window rope_theta compress_rope_theta rope_scaling rope_parameters \
    compress_ratios kv_source_layer_ids index_source_layer_ids index_n_heads index_head_dim index_topk \
    candidate_source_layer_id candidate_topk_blocks candidate_block_size hc_mult hc_sinkhorn_iters \
    hc_eps moe_intermediate_size n_routed_experts n_shared_experts num_experts_per_tok scoring_func \
    topk_method norm_topk_prob routed_scaling_factor swiglu_limit expert_dtype engram_layer_ids \
    engram_num_embeddings engram_max_ngram_size engram_vocab_size engram_n_heads engram_head_dim \
    engram_pad_token_id engram_compressed_vocab_size q_head_norm hc_pre_from_prev_sublayer";
const ROPE_KEYS: &str =
    "type rope_type rope_theta factor beta_fast beta_slow original_max_position_embeddings";

/// What each layer does about entries. Layers count from 0.
struct Sources {
    ratios: Vec<usize>,
    /// The layers that make entries.
    entries: Vec<usize>,
    /// The layers that choose among entries.
    indexers: Vec<usize>,
    /// The layer that keeps candidates for later ones.
    candidates: Option<usize>,
}

fn describe(config: &Config, model: &mut Model) -> Result<()> {
    let text = &config.text;
    config.refuse_unknown_keys(KEYS)?;
    for key in ["rope_scaling", "rope_parameters"] {
        config.refuse_unknown_keys_in(key, ROPE_KEYS)?;
    }
    for key in ["rms_norm_eps", "qk_rope_head_dim"] {
        text.required(key, text.get(key))?;
    }
    deepseek_v4::start(config, model)?;
    let sources = Sources::read(config)?;
    for (number, &ratio) in sources.ratios.iter().enumerate() {
        let at = model.layer_scope(number);
        let attn = at.child("attn");
        let mut attention = Compressed::from_config(text, &attn, model.hidden, ratio > 0)?;
        if ratio > 0 {
            attention.entries = Some(sources.entries(text, &attn, &attention, number)?);
        }
        let moe = deepseek_v4::moe(text, &at.child("ffn"))?;
        deepseek_v4::push_layer(text, &at, model, attention, moe, true)?;
    }
    model.stream_merge = Some(StreamMerge::LatePre);
    ngram::add_engram(text, model, model.streams)
}

impl Sources {
    fn read(config: &Config) -> Result<Self> {
        let (text, last) = (&config.text, config.layers()? - 1);
        let ratios = text.required(RATIOS, deepseek_v4::listed_ratios(config, 2)?)?;
        let list = |key| {
            let list = text.required(key, text.ints(key, 0..=last)?)?;
            match list.iter().find(|&&number| ratios[number] == 0) {
                Some(number) => Err(text.invalid(key, format!("has {number}, whose ratio is 0"))),
                None => Ok(list),
            }
        };
        let (entries, indexers) = (list(ENTRY_SOURCES)?, list(INDEX_SOURCES)?);
        let candidates = match text.get(CANDIDATE_SOURCE) {
            Some(none) if none == -1 => None,
            _ => text.int(CANDIDATE_SOURCE, 0..=last)?,
        };
        if let Some(number) = entries.iter().chain(&candidates).find(|n| !indexers.contains(n)) {
            let reason = format!("lacks {number}, which makes entries or candidates");
            return Err(text.invalid(INDEX_SOURCES, reason));
        }
        if let Some(number) = entries.iter().find(|&&n| candidates.is_some_and(|source| source < n))
        {
            let reason = format!("comes before layer {number}, which makes other entries");
            return Err(text.invalid(CANDIDATE_SOURCE, reason));
        }
        Ok(Self { ratios, entries, indexers, candidates })
    }

    /// The layer whose entries the layer `number` uses.
    fn source_of(&self, number: usize) -> Option<usize> {
        self.entries.iter().copied().filter(|&source| source <= number).max()
    }

    /// The entries of `attention`, which is in the layer `number` and has its tensors under `at`.
    fn entries(
        &self,
        text: &Fields,
        at: &Scope,
        attention: &Compressed,
        number: usize,
    ) -> Result<Entries> {
        let (ratio, width) = (self.ratios[number], attention.head_dim);
        let (top_k, queries) =
            (text.dim("index_topk")?, deepseek_v4::index_queries(text, at, attention)?);
        let source = match self.source_of(number).filter(|&source| self.ratios[source] == ratio) {
            Some(source) if source < number => EntrySource::Layer(source),
            Some(_) => {
                let hidden = attention.out.rows();
                let compressor =
                    Compressor::new(&at.child("compressor"), hidden, width, ratio, false);
                let keys = IndexKeys::Projected(NormedProjection {
                    proj: at.weight("indexer.wk", &[queries.head_dim, width], Role::Steering),
                    norm: at.norm("indexer.k_norm", queries.head_dim),
                });
                EntrySource::Own { compressor: compressor.into(), keys: Some(keys.into()) }
            }
            None => {
                let reason = format!("gives layer {number} no entries of its ratio, {ratio}");
                return Err(text.invalid(ENTRY_SOURCES, reason));
            }
        };
        if !self.indexers.contains(&number) {
            return Ok(Entries { ratio, source, choice: EntryChoice::Shared { top_k } });
        }
        let candidates = self.candidates.filter(|&source| source <= number).map(|source| {
            let (block, count) =
                (text.dim("candidate_block_size")?, text.dim("candidate_topk_blocks")?);
            Ok(Candidates { block, count, is_source: source == number })
        });
        let (queries, candidates) = (queries.into(), candidates.transpose()?);
        Ok(Entries { ratio, source, choice: EntryChoice::Indexed { top_k, queries, candidates } })
    }

    /// The numbers of `count` layers that make a model, with as many kinds of layer as there is room for.
    fn varied_layers(&self, count: usize) -> Vec<usize> {
        let all = 0..self.ratios.len();
        let first = |is_wanted: &dyn Fn(usize) -> bool| all.clone().find(|&n| is_wanted(n));
        // Each comes after the layers that it needs.
        let wanted = [
            self.candidates.and_then(|number| self.source_of(number)),
            self.candidates,
            first(&|n| self.indexers.contains(&n) && self.candidates.is_some_and(|c| c < n)),
            first(&|n| self.entries.contains(&n)),
        ];
        let sharing = first(&|n| self.ratios[n] > 0 && !self.indexers.contains(&n));
        let others =
            [sharing.and_then(|n| self.source_of(n)), sharing, first(&|n| self.ratios[n] == 0)];
        let mut kept = Vec::new();
        for number in wanted.into_iter().chain(others).flatten().chain(all.clone()) {
            if kept.len() < count && !kept.contains(&number) {
                kept.push(number);
            }
        }
        kept.sort_unstable();
        kept
    }
}

fn shrink(config: &mut Map<String, Value>, size: SliceSize) {
    let sources = slices::read_whole(config, Sources::read);
    let kept = sources.varied_layers(size.layers);
    let place = |number: &usize| kept.iter().position(|kept| kept == number);
    config[EXPERTS] = size.experts.into();
    config[RATIOS] = kept.iter().map(|&number| sources.ratios[number]).collect();
    config[ENTRY_SOURCES] = sources.entries.iter().filter_map(place).collect();
    config[INDEX_SOURCES] = sources.indexers.iter().filter_map(place).collect();
    config.insert(CANDIDATE_SOURCE.into(), sources.candidates.as_ref().and_then(place).into());
}
