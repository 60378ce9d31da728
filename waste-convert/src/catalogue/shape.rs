//! The sizes of a model, as far as they decide its plan.

use serde_json::{Value, json};
use waste_format::{FieldError, Model};

/// The sizes of a model's blocks, and the encoding of its release. Whatever changes no size is left
/// out, such as RoPE's base, and so is much of what the family assumes anyway.
pub(super) struct Shape {
    /// The sizes, under the keys that the families read.
    text: Value,
    tower: Option<Value>,
}

impl Shape {
    pub fn new(family: &str, layers: usize, hidden: usize, vocab: usize) -> Self {
        let text = json!({
            "model_type": family, "architectures": [family],
            "num_hidden_layers": layers, "hidden_size": hidden, "vocab_size": vocab,
        });
        Self { text, tower: None }
    }

    /// Sets a value that is particular to one family.
    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.text[key] = value.into();
        self
    }

    /// The positions that the model was trained for.
    pub fn context(self, positions: usize) -> Self {
        self.with("max_position_embeddings", positions)
    }

    /// Each layer has `count` experts of the width `inner`, of which a token uses `chosen`.
    pub fn experts(self, count: usize, chosen: usize, inner: usize) -> Self {
        self.with("num_local_experts", count)
            .with("num_experts_per_tok", chosen)
            .with("moe_intermediate_size", inner)
            .with("intermediate_size", inner)
    }

    /// Like [`experts`](Self::experts), with `shared` more of the same width that every token uses.
    pub fn experts_and_shared(
        self,
        count: usize,
        chosen: usize,
        inner: usize,
        shared: usize,
    ) -> Self {
        self.with("n_routed_experts", count)
            .with("num_experts_per_tok", chosen)
            .with("moe_intermediate_size", inner)
            .with("n_shared_experts", shared)
    }

    /// The first `layers` have one MLP of the width `inner` in place of experts.
    pub fn dense(self, layers: usize, inner: usize) -> Self {
        self.with("first_k_dense_replace", layers).with("intermediate_size", inner)
    }

    /// Grouped-query attention.
    pub fn gqa(self, heads: usize, kv_heads: usize, head_dim: usize) -> Self {
        self.with("num_attention_heads", heads)
            .with("num_key_value_heads", kv_heads)
            .with("head_dim", head_dim)
    }

    /// Latent attention, whose caches have 512 latent channels and 64 for RoPE in every release.
    pub fn mla(self, heads: usize, q_rank: usize, key_dim: usize, value_dim: usize) -> Self {
        self.with("num_attention_heads", heads)
            .with("q_lora_rank", q_rank)
            .with("qk_nope_head_dim", key_dim)
            .with("v_head_dim", value_dim)
            .with("kv_lora_rank", 512)
            .with("qk_rope_head_dim", 64)
    }

    /// Compressed attention, with heads of 512 channels and a window of 128 positions. Each layer
    /// pools so many positions into an entry as `ratios` says.
    pub fn compressed(self, heads: usize, q_rank: usize, groups: usize, ratios: &[usize]) -> Self {
        self.gqa(heads, 1, 512)
            .with("q_lora_rank", q_rank)
            .with("o_groups", groups)
            .with("o_lora_rank", 1024)
            .with("qk_rope_head_dim", 64)
            .with("sliding_window", 128)
            .with("compress_ratios", ratios)
    }

    /// An indexer with heads of 128 channels, which chooses `chosen` positions or entries.
    pub fn indexer(self, heads: usize, chosen: usize) -> Self {
        self.with("index_n_heads", heads).with("index_head_dim", 128).with("index_topk", chosen)
    }

    /// Gated DeltaNet with this many value heads, and the gated shared expert that goes with it.
    pub fn delta_net(self, value_heads: usize, shared_inner: usize) -> Self {
        self.with("linear_num_value_heads", value_heads)
            .with("shared_expert_intermediate_size", shared_inner)
    }

    /// The layers that have MLA in a model with [`kda`](Self::kda): every fourth and the last. They
    /// count from 1.
    pub fn mla_layers(layers: usize) -> Vec<usize> {
        (1..=layers).filter(|&number| number % 4 == 0 || number == layers).collect()
    }

    /// KDA with heads of 128 channels, in all but the [`mla_layers`](Self::mla_layers).
    pub fn kda(self, layers: usize, heads: usize, has_full_gate: bool) -> Self {
        let others = Self::mla_layers(layers);
        let own = Vec::from_iter((1..=layers).filter(|number| !others.contains(number)));
        let sizes = json!({
            "kda_layers": own, "num_heads": heads, "head_dim": 128, "short_conv_kernel_size": 4,
            "use_full_rank_gate": has_full_gate,
        });
        self.with("linear_attn_config", sizes).with("mla_use_nope", true)
    }

    /// A vision tower with heads of 128 channels, and a grid of 64 by 64 positions.
    pub fn tower(self, layers: usize, width: usize, heads: usize, inner: usize) -> Self {
        let tower = json!({
            "vt_num_hidden_layers": layers, "vt_hidden_size": width, "vt_intermediate_size": inner,
            "vt_num_attention_heads": heads, "qkv_hidden_size": 128 * heads, "patch_size": 14,
            "init_pos_emb_height": 64, "init_pos_emb_width": 64,
            "text_hidden_size": self.text["hidden_size"],
        });
        Self { tower: Some(tower), ..self }
    }

    /// The release has its matrices in FP8, with a scale for each square of this side.
    pub fn fp8(self, block: usize) -> Self {
        self.released(json!({ "quant_method": "fp8", "weight_block_size": [block, block] }))
    }

    /// The release has its experts in MXFP4, and the rest in bfloat16.
    pub fn mxfp4(self) -> Self {
        self.released(json!({ "quant_method": "mxfp4" }))
    }

    /// The release has its matrices in int4, with a scale for each `group` of columns.
    pub fn int4(self, group: usize) -> Self {
        let weights = json!({ "weights": { "num_bits": 4, "group_size": group } });
        self.released(json!({ "format": "pack-quantized", "config_groups": { "all": weights } }))
    }

    /// The encoding that was just given is that of the routed experts alone.
    pub fn in_experts_only(mut self) -> Self {
        self.text["quantization_config"]["ignore"] = json!(["*"]);
        self
    }

    fn released(self, encoding: Value) -> Self {
        self.with("quantization_config", encoding)
    }

    pub fn model(self) -> Result<Model, FieldError> {
        Model::from_config(&match self.tower {
            Some(tower) => json!({ "text_config": self.text, "vision_config": tower }),
            None => self.text,
        })
    }
}
