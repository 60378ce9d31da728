//! The structs that callers allocate. None has a size field, so their layouts never change.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;

use waste_model::Plan;

use crate::boundary::Out;

/// How the cache chooses an expert to evict.
pub type waste_cache_policy = c_int;
/// Evicts the least frequently used expert, with recent uses counting most.
pub const WASTE_CACHE_LFRU: waste_cache_policy = 0;
/// Evicts the least recently used expert.
pub const WASTE_CACHE_LRU: waste_cache_policy = 1;

/// How a model's memory is spent, in bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct waste_memplan {
    /// The weights that stay in RAM.
    pub trunk_bytes: u64,
    /// The state of a full context.
    pub state_bytes: u64,
    /// Working memory.
    pub scratch_bytes: u64,
    /// The smallest expert cache.
    pub min_expert_cache: u64,
    /// The sum of the four fields above, which is the smallest budget that the model runs in.
    pub floor_bytes: u64,
    /// The floor plus a cache of three working sets, or of all experts if that is smaller.
    pub recommended_bytes: u64,
    /// What `vision` adds to the scratch and the floor.
    pub vision_bytes: u64,
    /// The experts that one token uses.
    pub working_set_bytes: u64,
}

impl From<&Plan> for waste_memplan {
    fn from(plan: &Plan) -> Self {
        Self {
            trunk_bytes: plan.trunk_bytes,
            state_bytes: plan.state_bytes,
            scratch_bytes: plan.scratch_bytes,
            min_expert_cache: plan.min_expert_cache,
            floor_bytes: plan.floor_bytes,
            recommended_bytes: plan.recommended_bytes,
            vision_bytes: plan.vision_bytes,
            working_set_bytes: plan.working_set_bytes,
        }
    }
}

/// How a model is opened. Start from `waste_cfg_init`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct waste_cfg {
    /// The ceiling on the engine's resident memory; 0 chooses one.
    pub ram_budget_bytes: u64,
    /// Positions for prompts and replies together, whose memory is set aside; 4096 by default. With 0
    /// the context grows as far as the budget and the model allow, and has at least as many.
    pub ctx_tokens: u32,
    /// Compute threads; 0 is one for each core, or for each CPU of the list.
    pub n_threads: c_int,
    /// Null, or the CPUs for those threads, such as "0-2,6-8".
    pub cpu_list: *const c_char,
    /// How the cache chooses an expert to evict.
    pub cache_policy: waste_cache_policy,
    /// Whether reads bypass the page cache.
    pub use_direct_io: c_int,
    /// Whether to make room for images.
    pub vision: c_int,
    /// Whether each expert's checksum is checked as it is read.
    pub verify_records: c_int,
    /// The file of hot experts, or null for usage.waste in the container.
    pub usage_path: *const c_char,
    /// Whether to fail if another process has the container open with this set.
    pub exclusive_open: c_int,
}

pub(crate) const DEFAULT_CONTEXT: u32 = 4096;

impl Default for waste_cfg {
    fn default() -> Self {
        Self {
            ram_budget_bytes: 0,
            ctx_tokens: DEFAULT_CONTEXT,
            n_threads: 0,
            cpu_list: ptr::null(),
            cache_policy: WASTE_CACHE_LFRU,
            use_direct_io: 1,
            vision: 0,
            verify_records: 0,
            usage_path: ptr::null(),
            exclusive_open: 0,
        }
    }
}

/// Sets the defaults: a context of 4096, direct reads, and all else 0. `cfg` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn waste_cfg_init(cfg: *mut waste_cfg) {
    // SAFETY: the crate's contract.
    unsafe { Out::new(cfg) }.inspect(|cfg| cfg.set(waste_cfg::default()));
}

/// How a reply is chosen. Start from `waste_gen_params_init`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct waste_gen_params {
    /// The sampling temperature. A value of 0 or less takes the likeliest token.
    pub temperature: f32,
    /// If it is between 0 and 1, sampling keeps the fewest tokens whose probability reaches it.
    pub top_p: f32,
    /// If it is above 0, sampling keeps that many of the likeliest tokens.
    pub top_k: c_int,
    /// The random seed. Each call starts from it, so the same seed gives the same choices.
    pub seed: u64,
    /// The most tokens in the reply.
    pub max_tokens: u32,
    /// Null, or a grammar in GBNF that the reply follows.
    pub grammar: *const c_char,
    /// Null, or tokens that end the reply as the end-of-text token does.
    pub stop_tokens: *const i32,
    /// The number of `stop_tokens`.
    pub n_stop: usize,
}

impl Default for waste_gen_params {
    fn default() -> Self {
        let (grammar, stop_tokens) = (ptr::null(), ptr::null());
        Self {
            temperature: 0.0,
            top_p: 1.0,
            top_k: 0,
            seed: 0,
            max_tokens: 256,
            grammar,
            stop_tokens,
            n_stop: 0,
        }
    }
}

/// Sets the defaults: greedy, for up to 256 tokens. `params` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn waste_gen_params_init(params: *mut waste_gen_params) {
    // SAFETY: the crate's contract.
    unsafe { Out::new(params) }.inspect(|params| params.set(waste_gen_params::default()));
}

/// One token of a reply, and the cost of the forward pass that produced it. For the first token,
/// that pass is the prefill.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct waste_token_info {
    /// Its place in the reply, from 0.
    pub token_index: u32,
    /// Its id.
    pub token: i32,
    /// The logarithm of its probability, before temperature and grammar.
    pub logprob: f32,
    /// Experts that were in the cache.
    pub experts_hit: u32,
    /// Experts that had to be read.
    pub experts_missed: u32,
    /// Bytes of experts read.
    pub bytes_read: u64,
    /// The milliseconds that the token took.
    pub ms_total: f64,
    /// The milliseconds spent waiting for the disk.
    pub ms_io: f64,
}

/// A model's description. Its strings last until the context is closed.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct waste_model_info {
    /// The number of layers.
    pub n_layers: u32,
    /// The routed experts in a layer.
    pub n_experts: u32,
    /// The routed experts that a token uses in each layer.
    pub top_k: u32,
    /// The width of a token's vector.
    pub hidden: u32,
    /// The context that it was opened with, or the longest to which that can grow.
    pub ctx_max: u32,
    /// Its parameters, without the vision tower.
    pub params_total: u64,
    /// The parameters that one token uses.
    pub params_active: u64,
    /// The architecture, such as "kimi-k3".
    pub arch: *const c_char,
    /// The weight formats, such as "experts VQ3R, trunk Q4G/Q8G/F32".
    pub quant_summary: *const c_char,
}

/// Totals since a context was opened.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct waste_stats {
    /// The tokens that have been generated.
    pub tokens_generated: u64,
    /// Experts that were in the cache.
    pub experts_hit: u64,
    /// Experts that had to be read.
    pub experts_missed: u64,
    /// Bytes of experts read.
    pub bytes_read: u64,
    /// The seconds in `waste_generate`.
    pub sec_total: f64,
    /// The seconds spent waiting for experts.
    pub sec_io: f64,
    /// 0 if any expert is read through the page cache.
    pub direct_io: c_int,
}

/// Receives each generated token. `piece` has its bytes, which need not be whole characters, and a
/// NUL. Returning anything but 0 stops the reply.
pub type waste_token_cb = Option<
    unsafe extern "C" fn(
        info: *const waste_token_info,
        piece: *const c_char,
        user: *mut c_void,
    ) -> c_int,
>;

/// Receives the progress of a forward pass or of encoding an image, at least once for each layer.
/// Returning anything but 0 cancels the work.
pub type waste_progress_cb =
    Option<unsafe extern "C" fn(done: u64, total: u64, user: *mut c_void) -> c_int>;
