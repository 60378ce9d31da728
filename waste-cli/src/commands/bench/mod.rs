//! The `waste bench` command.

mod profile;

use anyhow::Result;
use serde_json::{Value, json};
use waste_model::io::{Resident, format_size};
use waste_model::tokenizer::Mode;
use waste_model::{
    Error, Finish, Generation, Generator, GpuStats, Model, Plan, Profile, Reply, Stats, Timing,
};

use super::gpu;
use crate::args::Bench;
use crate::observer::{ProgressObserver, report_profile};
use crate::units::{percent, rounded};
use crate::{interrupt, models, output};

/// This is the C engine's prompt, so that the figures of the two can be compared.
const PROMPT: &str =
    "Write a C function that parses a JSON array of integers and explain its edge cases.";
const DEFAULT_TOKENS: usize = 64;

struct Measurement {
    reply: Reply,
    /// The expert cache's counters over prefill and decode, leaving out the warm-up.
    whole: Stats,
    decode: Stats,
    prefill_profile: Profile,
    decode_profile: Profile,
    /// What the GPU did in prefill and in decode, if there is one.
    gpu: Option<[GpuStats; 2]>,
    peak_resident: u64,
}

pub fn bench(args: &Bench) -> Result<()> {
    let flags = &args.shared;
    let tokens = flags.reply.max_tokens.unwrap_or(DEFAULT_TOKENS);
    // Drafts would measure how much the text repeats itself.
    let mut options = flags.engine.options()?.drafts(false);
    let dir = models::container(&flags.model, flags)?;
    let needed = args.prompt_tokens.unwrap_or(PROMPT.len()).saturating_add(tokens);
    // A context that is given goes before larger batches, so it may fit where one that grows does not.
    if flags.engine.ctx.is_none() && needed > Plan::for_container(&dir, &options)?.ctx {
        options = options.context(needed);
        if let Err(Error::Option { name: "context", reason, .. }) =
            Plan::for_container(&dir, &options)
        {
            anyhow::bail!("--prompt-tokens and -n: {reason}");
        }
    }
    let mut observer = ProgressObserver::new(flags.quiet)?;
    let model = observer.open(&dir, &options)?;

    let prompt = prompt(&model, args.prompt_tokens, tokens)?;
    // Whatever the model's defaults are, a measurement is greedy, so that it can be repeated.
    let sampling = flags.reply.sampling.apply(waste_model::Sampling::new());
    let generation = Generation::new().sampling(sampling).max_tokens(tokens).ignore_eos(true);
    let measurement = observer.run(|observer| measure(&model, &prompt, &generation, observer))?;
    report_profile(&model);
    let limits = args.profile.then(|| model.measure_limits()).transpose()?;
    if flags.json {
        let mut report = to_json(&model, &measurement);
        limits
            .iter()
            .for_each(|limits| profile::add_json(&mut report, limits, &measurement.parts()));
        return output::line(report);
    }
    print(&model, &measurement)?;
    limits.map_or(Ok(()), |limits| profile::print(&limits, &measurement.parts()))
}

/// Returns the fixed prompt, repeated or cut to `length`, if it leaves room for `tokens`.
fn prompt(model: &Model, length: Option<usize>, tokens: usize) -> Result<Vec<u32>> {
    let ids = match model.tokenizer() {
        Ok(tokenizer) => tokenizer.encode(PROMPT, Mode::Markup)?,
        Err(_) => {
            let vocab = model.manifest().model().vocab;
            PROMPT.bytes().map(|byte| (usize::from(byte) % vocab) as u32).collect()
        }
    };
    let (length, context) = (length.unwrap_or(ids.len()), model.plan().ctx);
    anyhow::ensure!(
        length.saturating_add(tokens) <= context,
        "a prompt of {length} tokens and a reply of {tokens} do not fit a context of {context}"
    );
    Ok(ids.into_iter().cycle().take(length).collect())
}

fn measure(
    model: &Model,
    prompt: &[u32],
    generation: &Generation,
    observer: &mut ProgressObserver,
) -> waste_model::Result<Measurement> {
    let (start, mut after_prefill) = (model.stats(), None);
    let reply = Generator::new(model)?.generate(prompt, generation, observer, |_| {
        after_prefill.get_or_insert_with(|| (model.stats(), model.profile(), model.gpu_stats()));
        interrupt::check()
    })?;
    if reply.finish == Finish::Stopped {
        return Err(Error::Cancelled);
    }
    let end = model.stats();
    let (middle, prefill, gpu) =
        after_prefill.unwrap_or_else(|| (end, model.profile(), model.gpu_stats()));
    let decode = model.profile().since(&prefill);
    Ok(Measurement {
        reply,
        whole: end.since(&start),
        decode: end.since(&middle),
        prefill_profile: prefill,
        decode_profile: decode,
        gpu: gpu.zip(model.gpu_stats()).map(|(prefill, all)| [prefill, all.since(&prefill)]),
        peak_resident: Resident::detect().map_or(0, |resident| resident.peak),
    })
}

impl Measurement {
    fn parts(&self) -> [profile::Part<'_>; 2] {
        let Self { reply, whole, decode, prefill_profile, decode_profile, .. } = self;
        let part = |name, Timing { tokens, time, .. }, profile, bytes_read| profile::Part {
            name,
            tokens,
            profile,
            bytes_read,
            time,
        };
        [
            part("prefill", reply.prefill, prefill_profile, whole.bytes_read - decode.bytes_read),
            part("decode", reply.decode, decode_profile, decode.bytes_read),
        ]
    }

    /// Generated tokens over the time of prefill and decode.
    fn overall_rate(&self) -> f64 {
        let mut all = self.reply.prefill;
        all += self.reply.decode;
        all.tokens = self.reply.tokens.len();
        all.rate()
    }

    fn decode_bytes_per_token(&self) -> u64 {
        self.decode.bytes_read.checked_div(self.reply.decode.tokens as u64).unwrap_or(0)
    }
}

fn to_json(model: &Model, measurement: &Measurement) -> Value {
    let Measurement { reply, whole, .. } = measurement;
    let mut report = json!({
        "tokens": reply.tokens.len(),
        "tok_per_s": rounded(measurement.overall_rate(), 4),
        "experts_hit": whole.hits,
        "experts_missed": whole.misses,
        "bytes_read": whole.bytes_read,
        "direct_io": model.direct_io(),
        "kernels": model.backend().name(),
        "threads": model.threads(),
        "prompt_tokens": reply.prefill.tokens,
        "prefill_tok_per_s": rounded(reply.prefill.rate(), 4),
        "decode_tok_per_s": rounded(reply.decode.rate(), 4),
        "decode_bytes_per_token": measurement.decode_bytes_per_token(),
        "lookahead_precision": rounded(whole.lookahead_precision().unwrap_or(0.0), 4),
        "lookahead_accuracy": rounded(whole.lookahead_accuracy().unwrap_or(0.0), 4),
        "peak_rss_bytes": measurement.peak_resident,
    });
    if whole.row_hit_rate().is_some() {
        report["rows_hit"] = whole.row_hits.into();
        report["rows_missed"] = whole.row_misses.into();
    }
    gpu::add_plan_json(&mut report, model.plan());
    if let Some([prefill, decode]) = &measurement.gpu {
        report["gpu"]["prefill"] = gpu::stats_json(prefill);
        report["gpu"]["decode"] = gpu::stats_json(decode);
    }
    report
}

fn print(model: &Model, measurement: &Measurement) -> Result<()> {
    let Measurement { reply, whole, decode, .. } = measurement;
    let speed = |tokens: usize, rate: f64| format!("{tokens} tokens at {rate:.2} tok/s");
    let access = if model.direct_io() { "direct I/O" } else { "page cache" };
    let (rate, decode_rate) = (percent(whole.hit_rate()), percent(decode.hit_rate()));
    let budget = format_size(model.plan().budget_bytes);
    let mut rows = vec![
        ("kernels", format!("{}, {} threads", model.backend().name(), model.threads())),
        ("prefill", speed(reply.prefill.tokens, reply.prefill.rate())),
        ("decode", speed(reply.decode.tokens, reply.decode.rate())),
        ("overall", speed(reply.tokens.len(), measurement.overall_rate())),
        ("hit rate", format!("{rate}, {decode_rate} in decode")),
        ("read", format!("{} ({access})", format_size(whole.bytes_read))),
        (
            "read per token",
            format!("{} in decode", format_size(measurement.decode_bytes_per_token())),
        ),
        ("lookahead right", percent(whole.lookahead_accuracy())),
        ("lookahead used", percent(whole.lookahead_precision())),
        (
            "peak memory",
            format!("{} of a budget of {budget}", format_size(measurement.peak_resident)),
        ),
    ];
    if whole.row_hit_rate().is_some() {
        let [rate, decode_rate] = [whole, decode].map(|stats| percent(stats.row_hit_rate()));
        let read = whole.row_misses;
        rows.push((
            "n-gram rows",
            format!("{read} read; hit rate {rate}, {decode_rate} in decode"),
        ));
    }
    rows.extend(gpu::plan_rows(model.plan()));
    if let Some([prefill, decode]) = &measurement.gpu {
        rows.extend([
            ("GPU in prefill", gpu::stats_text(prefill)),
            ("GPU in decode", gpu::stats_text(decode)),
        ]);
    }
    output::table(&rows)
}
