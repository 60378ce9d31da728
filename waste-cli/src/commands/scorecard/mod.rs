//! The `waste scorecard` command.

mod baseline;
mod table;

use std::fmt::Display;
use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};
use waste_model::{Backend, Measured, Options, Scorecard};

use self::baseline::Speeds;
use super::forecast::{hint_at_drive, store_folder};
use crate::observer::ProgressObserver;
use crate::output::{self, notice};
use crate::units::rounded;
use crate::{args, environment, interrupt, models};

pub fn scorecard(args: &args::Scorecard) -> Result<()> {
    let (backend, threads) = (environment::backend()?, environment::threads(args.threads)?);
    let options = Options::default().backend(backend).threads(threads);
    // A mistake in the last argument should not show only after minutes.
    let manifests = args.models.iter().map(|name| models::sizes(name));
    let manifests = manifests.collect::<Result<Vec<_>>>()?;
    let older = args.baseline.as_deref().map(baseline::check).transpose()?;
    let dir = args.drive.clone().map_or_else(store_folder, Ok)?;
    interrupt::stop_before_termination()?;

    // If something fails, the minutes of work before it are still reported.
    let (mut cards, mut prefill) = (Vec::new(), None);
    let mut measure_all = || {
        for (name, manifest) in args.models.iter().zip(&manifests) {
            let name = name.display().to_string();
            announce(args, format_args!("a slice of {name}"));
            let card = ProgressObserver::new(args.report.quiet)?
                .run(|observer| Scorecard::measure(manifest, &dir, &options, observer))
                .map_err(hint_at_drive)?;
            warn(&name, &card, &dir);
            cards.push((name, card));
        }
        if let Some(program) = &older {
            announce(args, "the baseline");
            let threads = cards[0].1.threads;
            prefill = Some(interrupt::allow(|| baseline::compare(program, &dir, threads))?);
        }
        Ok(())
    };
    let outcome = measure_all();
    if !cards.is_empty() {
        print(args, backend, &cards, prefill)?;
    }
    outcome
}

fn announce(args: &args::Scorecard, what: impl Display) {
    if !args.report.quiet {
        notice(format_args!("measuring {what}"));
    }
}

fn warn(name: &str, card: &Scorecard, dir: &Path) {
    if !card.direct_io {
        let dir = dir.display();
        notice(format_args!(
            "warning: the drive of {dir} refuses direct reads, so its figures may be the page cache's"
        ));
    }
    if !card.is_cached {
        notice(format_args!(
            "warning: no slice of {name} fits the RAM, so all its figures include reads"
        ));
    }
}

fn print(
    args: &args::Scorecard,
    backend: Backend,
    cards: &[(String, Scorecard)],
    prefill: Option<Speeds>,
) -> Result<()> {
    if !args.report.json {
        return output::write(table::render(backend, cards, prefill));
    }
    output::line(json!({
        "version": env!("CARGO_PKG_VERSION"),
        "kernels": backend.name(),
        "threads": cards[0].1.threads,
        "slices": Vec::from_iter(cards.iter().map(|(name, card)| to_json(name, card))),
        "baseline": prefill.map(|speeds| json!({
            "prefill_tok_per_s": rounded(speeds.ours, 4),
            "baseline_prefill_tok_per_s": rounded(speeds.theirs, 4),
        })),
    }))
}

fn to_json(name: &str, card: &Scorecard) -> Value {
    let measured = |measured: Measured, unit: &str, factor: f64| {
        json!({
            "tok_per_s": rounded(measured.speed, 4),
            "share": rounded(measured.share(), 3),
            unit: rounded(factor * measured.limit / 1e9, 2),
        })
    };
    json!({
        "model": name,
        "layers": card.slice.model().layers.len(),
        "experts": card.slice.model().moe().experts,
        "cached": measured(card.cached, "memory_gb_per_s", 1.0),
        "streamed": measured(card.streamed, "disk_gb_per_s", 1.0),
        "throttled": measured(card.throttled, "disk_gb_per_s", 1.0),
        "prefill": measured(card.prefill, "int8_gop_per_s", 2.0),
        "wasted_shares": ([card.streamed, card.throttled].map(|reads| rounded(reads.wasted, 3))),
        "one_thread_share": rounded(card.one_thread, 4),
        "start_s": rounded(card.start.as_secs_f64(), 3),
        "start_reads_s": rounded(card.start_reads.as_secs_f64(), 3),
    })
}
