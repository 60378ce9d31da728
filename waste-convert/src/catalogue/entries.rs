//! The models of the catalogue. `tests/fixtures/catalogue.rs` holds each shape to its release's config.

use serde_json::json;

use super::CatalogueEntry;
use super::shape::Shape;

const fn entry(name: &'static str, id: &'static str, shape: fn() -> Shape) -> CatalogueEntry {
    CatalogueEntry { name, id, shape }
}

/// In order of their parameters. A name without its size means the first that has it, and users rely
/// on that, so a new row must not take that place.
pub(super) const ENTRIES: &[CatalogueEntry] = &[
    entry("granite:1b", "ibm-granite/granite-3.1-1b-a400m-instruct", granite),
    entry("gpt-oss:20b", "openai/gpt-oss-20b", || gpt_oss(24, 32)),
    entry("glm-4.7-flash", "zai-org/GLM-4.7-Flash", glm_4_7_flash),
    entry("qwen3:30b", "Qwen/Qwen3-30B-A3B", qwen3_30b),
    entry("qwen3.5:35b", "Qwen/Qwen3.5-35B-A3B", qwen3_5_35b),
    entry("qwen3.6:35b", "Qwen/Qwen3.6-35B-A3B", qwen3_5_35b),
    entry("kimi-linear:48b", "moonshotai/Kimi-Linear-48B-A3B-Instruct", kimi_linear),
    entry("qwen3-next:80b", "Qwen/Qwen3-Next-80B-A3B-Instruct", qwen3_next),
    entry("glm-4.5-air", "zai-org/GLM-4.5-Air", glm_4_5_air),
    entry("gpt-oss:120b", "openai/gpt-oss-120b", || gpt_oss(36, 128)),
    entry("qwen3.5:122b", "Qwen/Qwen3.5-122B-A10B", qwen3_5_122b),
    entry("qwen3.8-flash-next", "Qwen/Qwen3.8-Flash-Next", qwen3_8_flash_next),
    entry("minimax-m2", "MiniMaxAI/MiniMax-M2", || minimax_m2(196_608)),
    entry("minimax-m2.5", "MiniMaxAI/MiniMax-M2.5", || minimax_m2(196_608)),
    entry("minimax-m2.7", "MiniMaxAI/MiniMax-M2.7", || minimax_m2(204_800)),
    entry("qwen3:235b", "Qwen/Qwen3-235B-A22B-FP8", qwen3_235b),
    entry("deepseek-v4-flash", "deepseek-ai/DeepSeek-V4-Flash", deepseek_v4_flash),
    entry("glm-5.3-flash", "zai-org/GLM-5.3-Flash", glm_5_3_flash),
    entry("glm-4.5", "zai-org/GLM-4.5", || glm_4_5(131_072)),
    entry("glm-4.6", "zai-org/GLM-4.6", || glm_4_5(202_752)),
    entry("glm-4.7", "zai-org/GLM-4.7", || glm_4_5(202_752)),
    entry("qwen3.5:397b", "Qwen/Qwen3.5-397B-A17B", qwen3_5_397b),
    entry("qwen3-coder:480b", "Qwen/Qwen3-Coder-480B-A35B-Instruct", qwen3_coder),
    entry("deepseek-v4.1-flash", "deepseek-ai/DeepSeek-V4.1-Flash", deepseek_v4_1_flash),
    entry("deepseek-v3", "deepseek-ai/DeepSeek-V3", || deepseek_v3("deepseek_v3")),
    entry("deepseek-r1", "deepseek-ai/DeepSeek-R1", || deepseek_v3("deepseek_v3")),
    entry("deepseek-v3.1", "deepseek-ai/DeepSeek-V3.1", || deepseek_v3("deepseek_v3")),
    entry("deepseek-v3.2", "deepseek-ai/DeepSeek-V3.2", deepseek_v3_2),
    entry("glm-5.2", "zai-org/GLM-5.2-FP8", glm_5_2),
    entry("glm-5.3", "zai-org/GLM-5.3", glm_5_2),
    entry("glm-5", "zai-org/GLM-5", glm_5),
    entry("kimi-k2", "moonshotai/Kimi-K2-Instruct", || kimi_k2(131_072).fp8(128)),
    entry("kimi-k2.5", "moonshotai/Kimi-K2.5", || kimi_k2(262_144).int4(32).in_experts_only()),
    entry("deepseek-v4-pro", "deepseek-ai/DeepSeek-V4-Pro", deepseek_v4_pro),
    entry("qwen3.8:2.4t", "Qwen/Qwen3.8-2.4T-A95B-FP8", qwen3_8_2400b),
    entry("kimi-k3", "moonshotai/Kimi-K3", || kimi_k3("kimi_k3")),
    entry("kimi-k3.1", "moonshotai/Kimi-K3.1-Pro", kimi_k3_1),
];

fn granite() -> Shape {
    Shape::new("granitemoe", 24, 1024, 49_155)
        .context(131_072)
        .gqa(16, 8, 64)
        .experts(32, 8, 512)
        .with("tie_word_embeddings", true)
}

fn gpt_oss(layers: usize, experts: usize) -> Shape {
    Shape::new("gpt_oss", layers, 2880, 201_088)
        .context(131_072)
        .gqa(64, 8, 64)
        .experts(experts, 4, 2880)
        .mxfp4()
}

fn minimax_m2(context: usize) -> Shape {
    Shape::new("minimax_m2", 62, 3072, 200_064)
        .context(context)
        .gqa(48, 8, 128)
        .with("rotary_dim", 64)
        .experts(256, 8, 1536)
        .fp8(128)
}

fn qwen3(layers: usize, hidden: usize, context: usize) -> Shape {
    Shape::new("qwen3_moe", layers, hidden, 151_936).context(context)
}

fn qwen3_30b() -> Shape {
    qwen3(48, 2048, 40_960).gqa(32, 4, 128).experts(128, 8, 768)
}

fn qwen3_235b() -> Shape {
    qwen3(94, 4096, 40_960).gqa(64, 4, 128).experts(128, 8, 1536).fp8(128)
}

fn qwen3_coder() -> Shape {
    qwen3(62, 6144, 262_144).gqa(96, 8, 128).experts(160, 8, 2560)
}

fn qwen3_next() -> Shape {
    Shape::new("qwen3_next", 48, 2048, 151_936)
        .context(262_144)
        .gqa(16, 2, 256)
        .delta_net(32, 512)
        .experts(512, 10, 512)
}

fn qwen3_5(layers: usize, hidden: usize) -> Shape {
    Shape::new("qwen3_5_moe", layers, hidden, 248_320).context(262_144)
}

fn qwen3_5_35b() -> Shape {
    qwen3_5(40, 2048).gqa(16, 2, 256).delta_net(32, 512).experts(256, 8, 512)
}

fn qwen3_5_122b() -> Shape {
    qwen3_5(48, 3072).gqa(32, 2, 256).delta_net(64, 1024).experts(256, 8, 1024)
}

fn qwen3_5_397b() -> Shape {
    qwen3_5(60, 4096).gqa(32, 2, 256).delta_net(64, 1024).experts(512, 10, 1024)
}

fn qwen3_8_2400b() -> Shape {
    let shape = qwen3_5(92, 8192).gqa(64, 4, 256).delta_net(128, 2048).experts(512, 10, 2048);
    shape.fp8(128).in_experts_only()
}

fn qwen3_8_flash_next() -> Shape {
    Shape::new("qwen4_exp", 48, 2560, 248_320)
        .context(262_144)
        .gqa(24, 2, 256)
        .with("partial_rotary_factor", 0.25)
        .with("indexer_n_heads", 4)
        .with("indexer_head_dim", 128)
        .with("indexer_compress_ratio", 4)
        .with("indexer_budget", 2048)
        .delta_net(48, 640)
        .experts(512, 10, 640)
        .with("ple_layer_ids", [2])
        .with("eos_token_id", 248_044)
}

fn glm_4_5_air() -> Shape {
    Shape::new("glm4_moe", 46, 4096, 151_552)
        .context(131_072)
        .gqa(96, 8, 128)
        .with("attention_bias", true)
        .dense(1, 10_944)
        .experts_and_shared(128, 8, 1408, 1)
}

fn glm_4_5(context: usize) -> Shape {
    Shape::new("glm4_moe", 92, 5120, 151_552)
        .context(context)
        .gqa(96, 8, 128)
        .with("attention_bias", true)
        .with("use_qk_norm", true)
        .dense(3, 12_288)
        .experts_and_shared(160, 8, 1536, 1)
}

fn glm_4_7_flash() -> Shape {
    Shape::new("glm4_moe_lite", 47, 2048, 154_880)
        .context(202_752)
        .mla(20, 768, 192, 256)
        .dense(1, 10_240)
        .experts_and_shared(64, 4, 1536, 1)
}

fn glm_5() -> Shape {
    Shape::new("glm_moe_dsa", 78, 6144, 154_880)
        .context(202_752)
        .mla(64, 2048, 192, 256)
        .indexer(32, 2048)
        .dense(3, 12_288)
        .experts_and_shared(256, 8, 2048, 1)
}

/// After the third layer, only every fourth has an indexer.
fn glm_5_2() -> Shape {
    glm_5().context(1 << 20).with("index_skip_topk_offset", 3).with("index_topk_freq", 4).fp8(128)
}

fn glm_5_3_flash() -> Shape {
    Shape::new("glm5_next", 45, 4096, 154_880)
        .context(1 << 20)
        .mla(64, 1536, 256, 256)
        .with("qk_rope_head_dim", 0)
        .indexer(32, 2048)
        .with("index_kpool", 4)
        .dense(3, 12_288)
        .experts_and_shared(288, 8, 2048, 1)
        .fp8(128)
}

fn deepseek_v3(family: &str) -> Shape {
    Shape::new(family, 61, 7168, 129_280)
        .context(163_840)
        .mla(128, 1536, 128, 128)
        .dense(3, 18_432)
        .experts_and_shared(256, 8, 2048, 1)
        .fp8(128)
}

fn deepseek_v3_2() -> Shape {
    deepseek_v3("deepseek_v32").indexer(64, 2048)
}

/// The experts are in MXFP4, and the other matrices in FP8 with blocks of this side.
fn deepseek_v4(family: &str, layers: usize, hidden: usize, block: usize) -> Shape {
    let shape = Shape::new(family, layers, hidden, 129_280).context(1 << 20);
    shape.fp8(block).with("expert_dtype", "fp4")
}

/// Two layers have the ratio `first`, and the others 4 and 128 in turn.
fn alternating_ratios(layers: usize, first: usize) -> Vec<usize> {
    [first; 2].into_iter().chain([4, 128].into_iter().cycle()).take(layers).collect()
}

fn deepseek_v4_flash() -> Shape {
    deepseek_v4("deepseek_v4", 43, 4096, 128)
        .compressed(64, 1024, 8, &alternating_ratios(43, 0))
        .indexer(64, 512)
        .experts_and_shared(256, 6, 2048, 1)
}

fn deepseek_v4_pro() -> Shape {
    deepseek_v4("deepseek_v4", 61, 7168, 128)
        .compressed(128, 1536, 16, &alternating_ratios(61, 128))
        .indexer(64, 1024)
        .experts_and_shared(384, 6, 3072, 1)
}

fn deepseek_v4_1_flash() -> Shape {
    deepseek_v4("deepseek_v41", 40, 5120, 32)
        .compressed(64, 1280, 8, &[vec![0; 2], vec![2; 18], vec![1; 20]].concat())
        .indexer(32, 512)
        .with("kv_source_layer_ids", [2, 8, 14, 20])
        .with("index_source_layer_ids", [2, 8, 14, 20, 24, 28, 32, 36])
        .with("candidate_source_layer_id", 20)
        .with("candidate_topk_blocks", 2048)
        .with("candidate_block_size", 8)
        .experts_and_shared(384, 6, 2304, 1)
        .with("hc_mult", 4)
        .with("engram_layer_ids", [1, 14])
        .with("engram_vocab_size", 16_000_000)
        .with("engram_max_ngram_size", 4)
        .with("engram_n_heads", 8)
        .with("engram_head_dim", 256)
        .with("engram_compressed_vocab_size", 99_092)
        // These change no size, but the family has no defaults.
        .with("engram_pad_token_id", 2)
        .with("rms_norm_eps", 1e-20)
        .with("hc_eps", 1e-6)
        .with("hc_sinkhorn_iters", 20)
        .with("compress_rope_theta", 160_000)
        .with("swiglu_limit", 10)
        .with("routed_scaling_factor", 1.5)
}

fn kimi_k2(context: usize) -> Shape {
    Shape::new("kimi_k2", 61, 7168, 163_840)
        .context(context)
        .mla(64, 1536, 128, 128)
        .dense(1, 18_432)
        .experts_and_shared(384, 8, 2048, 1)
}

fn kimi_linear() -> Shape {
    Shape::new("kimi_linear", 27, 2304, 163_840)
        .context(1 << 20)
        .mla(32, 0, 128, 128)
        .kda(27, 32, false)
        .dense(1, 9216)
        .experts_and_shared(256, 8, 1024, 1)
}

fn kimi_k3(family: &str) -> Shape {
    Shape::new(family, 93, 7168, 163_840)
        .context(1 << 20)
        .mla(96, 1536, 128, 128)
        .with("mla_use_output_gate", true)
        .kda(93, 96, true)
        .with("attn_res_block_size", 12)
        .dense(1, 33_792)
        .experts_and_shared(896, 16, 3072, 2)
        .with("routed_expert_hidden_size", 3584)
        .with("latent_moe_use_norm", true)
        .tower(27, 1024, 12, 4096)
        .mxfp4()
}

fn kimi_k3_1() -> Shape {
    let indexer = json!({
        "dsa_layers": Shape::mla_layers(93),
        "index_num_heads": 32, "index_head_dim": 128, "index_topk": 2048,
    });
    kimi_k3("kimi_k31").with("dsa_config", indexer)
}
