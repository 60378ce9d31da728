//! Opens and closes a model, and reports on it.

use std::ffi::{CStr, CString, c_char, c_void};
use std::ops::ControlFlow;
use std::path::Path;
use std::ptr;
use std::time::Duration;

use waste_model::format::Manifest;
use waste_model::{
    CachePolicy, Error, Grammars, Image, KvBits, Model, Observer, Options, Progress, Route,
    RouteLog, Session,
};

use crate::boundary::{self, Out, guard, required};
use crate::status::{Result, c_string, failure};
use crate::types::DEFAULT_CONTEXT;
use crate::*;

/// The memory that is reserved for enforcing a grammar.
pub(crate) const CONSTRAINT_BYTES: u64 = 16 << 20;

/// A higher limit on open files could break a host program that calls `select`.
const OPEN_FILES: u64 = 1024;

/// An open model, and one sequence of tokens.
pub struct waste_ctx {
    pub(crate) model: Model,
    pub(crate) session: Session,
    /// The last token of a reply. It counts as part of the state, and goes through the model with
    /// the next prompt, which saves a pass.
    pub(crate) pending: Vec<u32>,
    pub(crate) images: Vec<Image>,
    /// What `waste_set_sampling` has set, to which each call adds its parameters.
    pub(crate) sampling: waste_model::Sampling,
    pub(crate) grammars: Option<Grammars>,
    pub(crate) observer: ProgressObserver,
    pub(crate) detail: Option<CString>,
    pub(crate) generated: u64,
    pub(crate) generating: Duration,
    arch: CString,
    quantization: CString,
    gpu_name: Option<CString>,
}

/// Passes progress to the caller's callback, and writes the route dump.
pub(crate) struct ProgressObserver {
    callback: waste_progress_cb,
    user: *mut c_void,
    routes: Option<RouteLog>,
}

impl Observer for ProgressObserver {
    fn progress(&mut self, Progress { done, total, .. }: Progress) -> ControlFlow<()> {
        if let Some(routes) = self.routes.as_mut().filter(|_| done == total) {
            // A log that cannot be written is no reason to lose a reply.
            let _ = routes.flush();
        }
        // SAFETY: the caller gave this function, and this pointer for it.
        match self.callback.map_or(0, |callback| unsafe { callback(done, total, self.user) }) {
            0 => ControlFlow::Continue(()),
            _ => ControlFlow::Break(()),
        }
    }

    fn route(&mut self, route: &Route) {
        self.routes.iter_mut().for_each(|routes| routes.add(route));
    }
}

pub(crate) fn variable(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}

/// Translates `cfg` into the library's options. `cpus` and `usage` are the strings that it points to.
pub(crate) fn options(
    dir: &Path,
    cfg: &waste_cfg,
    cpus: Option<&[u8]>,
    usage: Option<&[u8]>,
) -> Result<Options> {
    let policy = match cfg.cache_policy {
        WASTE_CACHE_LRU => CachePolicy::Lru,
        _ => CachePolicy::Frequency,
    };
    let waste_model::format::Model { vocab, max_context, .. } =
        *Manifest::load(dir).map_err(Error::from)?.model();
    let context = match cfg.ctx_tokens {
        // The default must not be refused by a model with a lower limit.
        DEFAULT_CONTEXT => (DEFAULT_CONTEXT as usize).min(max_context.unwrap_or(usize::MAX)),
        given => given as usize,
    };
    let mut options = Options::default()
        .budget(cfg.ram_budget_bytes)
        // The callback reports counters for each token, so each token needs its own forward pass.
        .drafts(false)
        .reserve(Grammars::memory_estimate(vocab) + CONSTRAINT_BYTES)
        .context(context)
        .threads(cfg.n_threads.max(0) as usize)
        .cache_policy(policy)
        .direct_io(cfg.use_direct_io != 0)
        .vision(cfg.vision != 0)
        .verify(cfg.verify_records != 0)
        .exclusive(cfg.exclusive_open != 0);
    if cpus.is_some_and(|list| !list.is_empty()) {
        options = options.cpus(boundary::text(cpus, "cpu_list")?.parse().map_err(Error::Io)?);
    }
    if usage.is_some_and(|path| !path.is_empty()) {
        options = options.hotlist(boundary::absolute_path(usage, "usage_path")?);
    }
    Ok(options.variables(variable)?)
}

/// Opens a container. A null `cfg` means the defaults. `*out` is null after a failure, whose cause
/// `waste_last_error` gives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn waste_open(
    model_path: *const c_char,
    cfg: *const waste_cfg,
    out: *mut *mut waste_ctx,
) -> waste_status {
    // SAFETY: the contract is the same.
    unsafe { waste_open_with_kv_bits(model_path, cfg, 0, out) }
}

/// As `waste_open`, with attention caches of 32, 16 or 8 bits a number. With 0 the width is that of
/// `WASTE_KV_BITS`, or else 16 bits, or 32 at exact precision.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn waste_open_with_kv_bits(
    model_path: *const c_char,
    cfg: *const waste_cfg,
    kv_bits: u32,
    out: *mut *mut waste_ctx,
) -> waste_status {
    // SAFETY: the contract is the same.
    unsafe { waste_open_with_gpu(model_path, cfg, kv_bits, ptr::null(), 0, out) }
}

/// As `waste_open_with_kv_bits`, with a GPU. `gpu` is `off`, `auto` or a part of a GPU's name, and
/// `gpu_budget_bytes` is the ceiling on its memory. Null and 0 leave them to `WASTE_GPU` and
/// `WASTE_GPU_BUDGET`, whose defaults are no GPU and as much memory as is free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn waste_open_with_gpu(
    model_path: *const c_char,
    cfg: *const waste_cfg,
    kv_bits: u32,
    gpu: *const c_char,
    gpu_budget_bytes: u64,
    out: *mut *mut waste_ctx,
) -> waste_status {
    // SAFETY: the crate's contract, which covers the strings of `cfg` too.
    let (cfg, out, [dir, cpus, usage, gpu]) = unsafe {
        let cfg = cfg.as_ref().copied().unwrap_or_default();
        (
            cfg,
            Out::new(out),
            [model_path, cfg.cpu_list, cfg.usage_path, gpu].map(|text| boundary::bytes(text)),
        )
    };
    guard(|| {
        let out = required(out, "out")?;
        out.set(ptr::null_mut());
        let dir = boundary::absolute_path(dir, "model_path")?;
        let routes =
            variable("WASTE_DUMP_ROUTE").filter(|path| !path.is_empty()).map(RouteLog::open);
        let routes = routes
            .transpose()
            .map_err(|cause| failure(WASTE_E_IO, format_args!("WASTE_DUMP_ROUTE: {cause}")))?;
        // If this is refused, a model with few files still opens, and any other names the cause.
        let _ = waste_model::io::raise_open_file_limit(OPEN_FILES);
        let mut options = options(&dir, &cfg, cpus, usage)?;
        if kv_bits != 0 {
            let wrong =
                || failure(WASTE_E_ARG, format_args!("kv_bits is {kv_bits}; use 32, 16 or 8"));
            options = options.kv_bits(KvBits::from_bits(kv_bits).ok_or_else(wrong)?);
        }
        if gpu.is_some() {
            options = options.gpu(boundary::text(gpu, "gpu")?.parse()?);
        }
        if gpu_budget_bytes != 0 {
            options = options.gpu_budget(gpu_budget_bytes);
        }
        let model = Model::open(&dir, &options)?;
        let context = waste_ctx {
            session: model.session()?,
            pending: Vec::new(),
            images: Vec::new(),
            sampling: waste_model::Sampling::new(),
            grammars: None,
            observer: ProgressObserver { callback: None, user: ptr::null_mut(), routes },
            detail: None,
            generated: 0,
            generating: Duration::ZERO,
            arch: c_string(&model.manifest().model().arch),
            quantization: c_string(model.manifest().quantization()),
            gpu_name: model.plan().gpu.as_ref().map(|gpu| c_string(&gpu.device.name)),
            model,
        };
        out.set(Box::into_raw(context.into()));
        Ok(())
    })
}

/// Frees a context, which may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn waste_close(ctx: *mut waste_ctx) {
    // SAFETY: it came from `Box::into_raw`, and the caller gives it up.
    let context = (!ctx.is_null()).then(|| unsafe { Box::from_raw(ctx) });
    if let Some(context) = context {
        let _ = boundary::catch(move || {
            drop(context);
            Ok(())
        });
    }
}

/// Sets the progress callback, or removes it if `cb` is null. It is called during the work on each
/// prompt, token and image, and `done` and `total` start again for each of those, in arbitrary units.
///
/// The callback can cancel the work until `done` equals `total`. The cancelled function returns
/// `WASTE_E_CANCELLED`. `waste_generate` then keeps its prompt only if it has delivered a token.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn waste_set_progress(
    ctx: *mut waste_ctx,
    cb: waste_progress_cb,
    user: *mut c_void,
) -> waste_status {
    // SAFETY: the crate's contract.
    let context = unsafe { ctx.as_mut() };
    guard(|| {
        let observer = &mut required(context, "ctx")?.observer;
        (observer.callback, observer.user) = (cb, user);
        Ok(())
    })
}

/// Returns why the last `waste_eval` or `waste_generate` failed or was cut short, or null if it was
/// not. The text is valid until the next call of either.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn waste_error_detail(ctx: *const waste_ctx) -> *const c_char {
    // SAFETY: the crate's contract.
    unsafe { ctx.as_ref() }
        .and_then(|context| context.detail.as_deref())
        .map_or(ptr::null(), CStr::as_ptr)
}

/// Returns the name of the GPU that the context uses, or null if it has none or that has failed. The text
/// is valid until the context is closed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn waste_gpu_name(ctx: *const waste_ctx) -> *const c_char {
    // SAFETY: the crate's contract.
    unsafe { ctx.as_ref() }
        .filter(|context| context.model.gpu_stats().is_some_and(|stats| !stats.has_failed))
        .and_then(|context| context.gpu_name.as_deref())
        .map_or(ptr::null(), CStr::as_ptr)
}

/// Writes a value that `make` derives from the context to `out`.
///
/// # Safety
///
/// The pointers obey the crate's contract.
unsafe fn query<T>(
    ctx: *const waste_ctx,
    out: *mut T,
    make: impl FnOnce(&waste_ctx) -> T,
) -> waste_status {
    // SAFETY: as the caller promises.
    let (context, out) = unsafe { (ctx.as_ref(), Out::new(out)) };
    guard(|| {
        required(out, "out")?.set(make(required(context, "ctx")?));
        Ok(())
    })
}

/// Gets the memory plan of the open model. Its `min_expert_cache` is the size of the actual cache.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn waste_memory_used(
    ctx: *const waste_ctx,
    out: *mut waste_memplan,
) -> waste_status {
    let make = |context: &waste_ctx| {
        let plan = context.model.plan();
        waste_memplan { min_expert_cache: plan.expert_cache_bytes.unwrap_or(0), ..plan.into() }
    };
    // SAFETY: the crate's contract.
    unsafe { query(ctx, out, make) }
}

/// Describes the model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn waste_model_get_info(
    ctx: *const waste_ctx,
    out: *mut waste_model_info,
) -> waste_status {
    let make = |context: &waste_ctx| {
        let (manifest, model) = (context.model.manifest(), context.model.manifest().model());
        waste_model_info {
            n_layers: model.layers.len() as u32,
            n_experts: model.moe().experts as u32,
            top_k: model.moe().top_k as u32,
            hidden: model.hidden as u32,
            ctx_max: context.model.plan().ctx as u32,
            params_total: manifest.params_total(),
            params_active: manifest.params_active(),
            arch: context.arch.as_ptr(),
            quant_summary: context.quantization.as_ptr(),
        }
    };
    // SAFETY: the crate's contract.
    unsafe { query(ctx, out, make) }
}

/// Gets the totals since the context was opened.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn waste_get_stats(
    ctx: *const waste_ctx,
    out: *mut waste_stats,
) -> waste_status {
    let make = |context: &waste_ctx| {
        let stats = context.model.stats();
        waste_stats {
            tokens_generated: context.generated,
            experts_hit: stats.hits,
            experts_missed: stats.misses,
            bytes_read: stats.bytes_read,
            sec_total: context.generating.as_secs_f64(),
            sec_io: stats.waited.as_secs_f64(),
            direct_io: context.model.direct_io().into(),
        }
    };
    // SAFETY: the crate's contract.
    unsafe { query(ctx, out, make) }
}

/// Writes which experts are hot to `usage_path`, so that the next open starts with them cached.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn waste_save_usage(ctx: *mut waste_ctx) -> waste_status {
    // SAFETY: the crate's contract.
    let context = unsafe { ctx.as_ref() };
    guard(|| Ok(required(context, "ctx")?.model.save_hotlist()?))
}
