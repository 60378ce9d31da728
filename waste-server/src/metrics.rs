//! Counts of what the server has done, in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use waste_model::Model;

/// A counter or a gauge that any thread may change.
#[derive(Default)]
pub(crate) struct Metric(AtomicU64);

impl Metric {
    pub fn add(&self, amount: usize) {
        self.0.fetch_add(amount as u64, Relaxed);
    }

    pub fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// The server's own metrics. [`Metrics::text`] says what each one counts.
#[derive(Default)]
pub(crate) struct Metrics {
    responses: Mutex<BTreeMap<u16, u64>>,
    pub running: Metric,
    pub waiting: Metric,
    pub abandoned: Metric,
    pub failed: Metric,
    pub set_aside: Metric,
    pub prompt_tokens: Metric,
    pub cached_tokens: Metric,
    pub generated_tokens: Metric,
    /// The prompt tokens that have been computed, each counted once for each layer that it has passed.
    pub prompt_token_layers: Metric,
    pub passes: Metric,
    pub pass_tokens: Metric,
    pub pauses: Metric,
    pub images: Metric,
    pub state_bytes: Metric,
    pub checkpoint_bytes: Metric,
    pub checkpoint_disk_bytes: Metric,
}

impl Metrics {
    pub fn count_response(&self, status: u16) {
        *self
            .responses
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .entry(status)
            .or_default() += 1;
    }

    /// The body of `/metrics`, which also has the model's figures.
    pub fn text(&self, model: &Model) -> String {
        let (stats, plan) = (model.stats(), model.plan());
        let seconds = model.profile().time().as_secs_f64();
        let peak = waste_model::io::Resident::detect().map_or(0, |resident| resident.peak);
        let gpu = model.gpu_stats();
        let gpu_works = u8::from(gpu.is_some_and(|gpu| !gpu.has_failed));
        let gpu_products = gpu.map_or(0, |gpu| gpu.products + 3 * gpu.experts);
        let all: [(&str, &dyn Display, &str); _] = [
            ("replies_running", &self.running.get(), "Replies being computed"),
            ("replies_waiting", &self.waiting.get(), "Replies in the queue"),
            ("replies_abandoned_total", &self.abandoned.get(), "Replies whose client left"),
            ("replies_failed_total", &self.failed.get(), "Replies that the engine failed"),
            ("replies_set_aside_total", &self.set_aside.get(), "Times one made way for an older"),
            ("prompt_tokens_total", &self.prompt_tokens.get(), "Prompt tokens of started replies"),
            ("cached_tokens_total", &self.cached_tokens.get(), "Those that were reused"),
            ("generated_tokens_total", &self.generated_tokens.get(), "Tokens of replies"),
            ("passes_total", &self.passes.get(), "Finished forward passes"),
            ("pass_tokens_total", &self.pass_tokens.get(), "Tokens in those passes"),
            ("pauses_total", &self.pauses.get(), "Times a prompt was set aside between layers"),
            ("images_total", &self.images.get(), "Images that the vision tower encoded"),
            ("pass_seconds_total", &seconds, "Time in forward passes"),
            ("expert_hits_total", &stats.hits, "Experts found in the cache"),
            ("expert_misses_total", &stats.misses, "Experts that had to be read"),
            ("expert_read_bytes_total", &stats.bytes_read, "Bytes of experts read"),
            ("expert_cache_bytes", &model.expert_cache_bytes(), "Size of the cache now"),
            ("gpu_in_use", &gpu_works, "1 if a GPU is used and has not failed, else 0"),
            ("gpu_products_total", &gpu_products, "Matrices that it has multiplied"),
            ("borrowed_bytes", &model.borrowed_bytes(), "RAM lent to state and to long requests"),
            ("state_bytes", &self.state_bytes.get(), "RAM held for replies"),
            ("checkpoint_bytes", &self.checkpoint_bytes.get(), "RAM held by checkpoints"),
            ("checkpoint_disk_bytes", &self.checkpoint_disk_bytes.get(), "Size of their files"),
            ("budget_bytes", &plan.budget_bytes, "The ceiling on resident memory"),
            ("peak_resident_bytes", &peak, "The most resident memory so far"),
        ];
        let mut text = String::new();
        for (name, value, help) in all {
            text += &format!("{}waste_{name} {value}\n", heading(name, help));
        }
        text += &heading("http_responses_total", "Responses by status");
        for (status, count) in &*self.responses.lock().unwrap_or_else(PoisonError::into_inner) {
            text += &format!("waste_http_responses_total{{status=\"{status}\"}} {count}\n");
        }
        text
    }
}

fn heading(name: &str, help: &str) -> String {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    format!("# HELP waste_{name} {help}.\n# TYPE waste_{name} {kind}\n")
}
