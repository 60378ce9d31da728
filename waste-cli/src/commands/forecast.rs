//! The `waste plan --measure` command.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use waste_model::format::Manifest;
use waste_model::io::{format_size, format_size_up};
use waste_model::{Forecast, Options, Plan, Speed};

use crate::models::Description;
use crate::observer::ProgressObserver;
use crate::output::{self, notice};
use crate::units::rounded;
use crate::{args, environment, interrupt};

/// A drive is slow below this many bytes a second. Any NVMe drive reads faster, and SATA drives
/// and most USB drives read more slowly.
const SLOW_DRIVE: f64 = 1e9;
/// Smaller reads say little of a drive's speed.
const LARGE_READ: usize = 512 << 10;

/// The measured speed of a drive, and the speeds that it predicts.
pub struct Report {
    dir: PathBuf,
    pub forecast: Forecast,
    /// The predictions, by rising budget.
    rows: Vec<Row>,
}

/// The predicted speed at one budget.
struct Row {
    plan: Plan,
    speed: Speed,
    /// Which budget this is, such as the floor.
    name: &'static str,
}

impl Report {
    pub fn measure(
        model: &Description,
        manifest: &Manifest,
        options: &Options,
        args: &args::Plan,
    ) -> Result<Self> {
        let dir = match (&args.drive, model) {
            (Some(dir), _) | (None, Description::Container(dir)) => dir.clone(),
            (None, Description::Predicted(_)) => store_folder()?,
        };
        interrupt::stop_before_termination()?;
        let measure =
            |observer: &mut ProgressObserver| Forecast::measure(manifest, &dir, options, observer);
        let forecast =
            ProgressObserver::new(args.shared.quiet)?.run(measure).map_err(hint_at_drive)?;
        warn(&forecast, &dir, manifest.record_layout().record_bytes());

        let plan = model.plan(options)?;
        let budgets = [
            (plan.budget_bytes, if args.shared.engine.budget > 0 { "given" } else { "automatic" }),
            (plan.streaming_floor_bytes, "streaming floor"),
            (plan.floor_bytes, "floor"),
            (plan.recommended_bytes, "recommended"),
        ];
        let mut rows = Vec::new();
        for (budget, name) in budgets {
            let plan = model.plan(&options.clone().budget(budget).stream_trunk(true))?;
            rows.extend(forecast.speed(&plan).map(|speed| Row { plan, speed, name }));
        }
        rows.sort_by_key(|row| row.plan.budget_bytes);
        rows.dedup_by_key(|row| row.plan.budget_bytes);
        Ok(Self { dir, forecast, rows })
    }

    pub fn add_json(&self, object: &mut Value) {
        let row = |Row { plan, speed, name }: &Row| {
            json!({
                "name": name,
                "budget_bytes": plan.budget_bytes,
                "decode_tok_per_s": rounded(speed.decode, 4),
                "prefill_tok_per_s": rounded(speed.prefill, 4),
            })
        };
        object["disk_gb_per_s"] = rounded(self.forecast.disk / 1e9, 2).into();
        object["direct_io"] = self.forecast.direct_io.into();
        object["external_drive"] = self.forecast.is_external.into();
        object["speeds"] = self.rows.iter().map(row).collect();
    }

    pub fn print(&self) -> Result<()> {
        let (dir, rate) = (self.dir.display(), format_size(self.forecast.disk as u64));
        output::line(format_args!(
            "\nThe drive of {dir} reads {rate}/s. Expected tokens a second:"
        ))?;
        output::line(format_args!("{:>11} {:>9} {:>9}", "budget", "decode", "prefill"))?;
        self.rows.iter().try_for_each(|Row { plan, speed: Speed { decode, prefill, .. }, name }| {
            let is_over = (1..plan.budget_bytes).contains(&plan.usable_ram_bytes);
            let note = if is_over { ", above this machine's RAM" } else { "" };
            let budget = format_size_up(plan.budget_bytes);
            output::line(format_args!("{budget:>11} {decode:9.2} {prefill:9.2}  {name}{note}"))
        })
    }
}

/// The folder of the store, which is where a measurement writes by default.
pub fn store_folder() -> Result<PathBuf> {
    let root = environment::store()?.root().to_owned();
    std::fs::create_dir_all(&root).with_context(|| root.display().to_string())?;
    Ok(root)
}

/// Adds a hint to the `error` of a measurement, if it is about files.
pub fn hint_at_drive(error: anyhow::Error) -> anyhow::Error {
    let is_about_files = matches!(error.downcast_ref(), Some(waste_model::Error::Format(_)));
    let hint = "measuring writes to a folder, which --drive may name";
    if is_about_files { error.context(hint) } else { error }
}

fn warn(forecast: &Forecast, dir: &Path, record_bytes: usize) {
    let is_slow = forecast.disk < SLOW_DRIVE && record_bytes >= LARGE_READ;
    let faults = [
        (is_slow, "is slow; an internal NVMe drive reads several times as fast"),
        (forecast.is_external, "is external or on a network, which may be slower over a long run"),
        (!forecast.direct_io, "refuses direct reads, so its figure may be the page cache's"),
    ];
    for (_, fault) in faults.into_iter().filter(|(applies, _)| *applies) {
        notice(format_args!("warning: the drive of {} {fault}", dir.display()));
    }
}
