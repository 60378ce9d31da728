//! The `waste verify` command.

use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use waste_convert::{Verdict, WeightError};
use waste_model::io::format_size;

use crate::args::Verify;
use crate::output::{self, notice};
use crate::progress::{self, Unit};
use crate::units::{percent, rounded};
use crate::{interrupt, models};

pub fn verify(args: &Verify) -> Result<()> {
    let (dir, start) = (models::existing(&args.model)?, Instant::now());
    let show = |done, total| {
        if !args.report.quiet && total > 0 {
            progress::show("verifying", Unit::Bytes, done, total);
        }
        interrupt::check()
    };
    let verdict = interrupt::allow(|| waste_convert::verify(&dir, args.source.as_deref(), show))?;
    progress::clear();
    if args.report.json {
        output::line(to_json(&verdict))?;
    } else {
        print(&verdict, start.elapsed().as_secs_f64())?;
    }
    if !verdict.has_checksums && !args.report.quiet {
        notice(
            "the trunk and the codebooks have no checksums, so a changed weight there is not seen",
        );
    }
    for path in verdict.edited.iter().filter(|_| !args.report.quiet) {
        notice(format_args!("{} has been edited or removed since the conversion", path.display()));
    }
    let parts = verdict.damage.len();
    ensure!(
        parts == 0,
        "{}: {parts} damaged part{}",
        dir.display(),
        if parts > 1 { "s" } else { "" }
    );
    Ok(())
}

fn print(verdict: &Verdict, seconds: f64) -> Result<()> {
    verdict.damage.iter().try_for_each(output::line)?;
    let rate = format_size((verdict.bytes as f64 / seconds) as u64);
    let mut rows = vec![("read", format!("{} at {rate}/s", format_size(verdict.bytes)))];
    if let Some(comparison) = &verdict.comparison {
        let describe = |WeightError { matrices, mean, worst, worst_name, .. }: &WeightError| {
            let [mean, worst] = [mean, worst].map(|&error| percent(Some(error)));
            format!("{mean} over {matrices} matrices, and at most {worst} in {worst_name}")
        };
        rows.push(("trunk error", describe(&comparison.trunk)));
        rows.push(("expert error", describe(&comparison.experts)));
        let tables = Some(&comparison.tables).filter(|tables| tables.matrices > 0);
        rows.extend(tables.map(|tables| ("table error", describe(tables))));
    }
    rows.push(("result", if verdict.damage.is_empty() { "sound" } else { "damaged" }.to_owned()));
    output::table(&rows)
}

fn to_json(verdict: &Verdict) -> Value {
    let damage = verdict.damage.iter();
    let damage =
        damage.map(|part| json!({ "file": part.path.to_string_lossy(), "reason": part.reason }));
    let mut report = json!({
        "ok": verdict.damage.is_empty(),
        "bytes": verdict.bytes,
        "has_checksums": verdict.has_checksums,
        "edited": verdict.edited.iter().map(|path| path.to_string_lossy()).collect::<Vec<_>>(),
        "damage": damage.collect::<Vec<_>>(),
    });
    if let Some(comparison) = &verdict.comparison {
        let always = [("trunk_error", &comparison.trunk), ("expert_error", &comparison.experts)];
        let tables = Some(("table_error", &comparison.tables)).filter(|(_, e)| e.matrices > 0);
        for (key, error) in always.into_iter().chain(tables) {
            report[key] = json!({
                "matrices": error.matrices,
                "mean": rounded(error.mean, 5),
                "worst": rounded(error.worst, 5),
                "worst_name": error.worst_name,
            });
        }
    }
    report
}
