//! The `waste perplexity` command.

use anyhow::{Result, ensure};
use serde_json::json;
use waste_model::io::format_size;
use waste_model::tokenizer::{Mode, Tokenizer};
use waste_model::{Model, Options, Perplexity, Plan, Score};

use crate::failure::usage;
use crate::input::{self, Newlines, Text};
use crate::observer::{ProgressObserver, report_profile};
use crate::units::{percent, rounded};
use crate::{args, models, output};

const DEFAULT_WINDOW: usize = 512;

pub fn perplexity(args: &args::Perplexity) -> Result<()> {
    let flags = &args.shared;
    let window = flags.engine.ctx.unwrap_or(DEFAULT_WINDOW);
    if window < 3 {
        return Err(usage("--ctx must be at least 3, or no token is scored"));
    }
    let mut text = Text::open("text", None, flags.file.as_deref(), Newlines::Unix)?;
    let mut options = flags.engine.options()?.context(window).drafts(false);
    options = args.expert_cache.into_iter().fold(options, Options::expert_cache_limit);
    if flags.engine.chunk.is_none() && flags.engine.prefer_cached.is_some_and(|bonus| bonus > 0.0) {
        // A whole window reads every expert, so the preference would go unmeasured.
        options = options.chunk(1);
    }
    let measure = Perplexity::new().window(window).max_windows(args.chunks.unwrap_or(usize::MAX));

    let mut observer = ProgressObserver::new(flags.quiet)?;
    let dir = models::container(&flags.model, flags)?;
    let plan = Plan::for_container(&dir, &options)?;
    plan.expert_cache()?;
    let max_bytes = match flags.engine.budget {
        0 => usize::MAX,
        budget => input::PLANNED_BYTES.saturating_add((budget - plan.least_budget()) as usize),
    };
    match args.chunks {
        None => text.read(max_bytes.saturating_add(1))?,
        Some(chunks) => {
            let (tokenizer, tokens) = (Tokenizer::open(&dir)?, window.saturating_mul(chunks));
            text.read_tokens(&tokenizer, Mode::Text, tokens, max_bytes)?;
        }
    }
    ensure!(
        text.held() <= max_bytes,
        "the text to score is over the {} that the budget leaves; raise --budget or lower --chunks",
        format_size(max_bytes as u64),
    );
    let options = options.reserve(text.held().saturating_sub(input::PLANNED_BYTES) as u64);
    let (model, base) = match &args.base {
        None => (observer.open(&dir, &options)?, None),
        Some(base) => {
            let base = models::container(base, flags)?;
            let [ours, theirs] = measure.share(&dir, &base, &options)?;
            (observer.open(&dir, &ours)?, Some(observer.open(&base, &theirs)?))
        }
    };
    let so_far = |score: &Score| {
        if !flags.quiet {
            let Score { windows, total_windows, perplexity, .. } = score;
            let kl = score.base.map(|base| format!(", KL {:.4}", base.kl)).unwrap_or_default();
            output::notice(format_args!(
                "{windows}/{total_windows}: perplexity {perplexity:.4}{kl}"
            ));
        }
    };
    let score = observer
        .run(|observer| measure.measure(&model, base.as_ref(), text.as_str(), observer, so_far))?;
    report_profile(&model);
    let bytes_read = args.expert_cache.map(|_| model.stats().bytes_read);
    if flags.json { print_json(&score, &model, bytes_read) } else { print(&score, bytes_read) }
}

fn print_json(score: &Score, model: &Model, bytes_read: Option<u64>) -> Result<()> {
    let mut object = json!({ "tokens": score.tokens, "perplexity": rounded(score.perplexity, 6) });
    if let Some(base) = score.base {
        object["base_perplexity"] = rounded(base.perplexity, 6).into();
        object["kl"] = rounded(base.kl, 8).into();
        object["top1"] = rounded(base.top1, 6).into();
    }
    object["kv_bits"] = model.plan().kv_bits.bits().into();
    if let Some(stats) = model.gpu_stats() {
        object["gpu"] = super::gpu::stats_json(&stats);
    }
    if let Some(bytes) = bytes_read {
        object["bytes_read"] = bytes.into();
    }
    output::line(object)
}

fn print(score: &Score, bytes_read: Option<u64>) -> Result<()> {
    let mut rows = vec![
        ("tokens scored", score.tokens.to_string()),
        ("perplexity", format!("{:.4}", score.perplexity)),
    ];
    if let Some(base) = score.base {
        rows.extend([
            ("base perplexity", format!("{:.4}", base.perplexity)),
            ("KL from base", format!("{:.6}", base.kl)),
            ("same top token", percent(Some(base.top1))),
        ]);
    }
    rows.extend(bytes_read.map(|bytes| ("bytes read", format_size(bytes))));
    output::table(&rows)
}
