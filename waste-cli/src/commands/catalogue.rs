//! The `waste models` command.

use anyhow::Result;
use serde_json::{Value, json};
use waste_convert::{Candidate, State, Survey};
use waste_model::io::{format_size, format_size_up};
use waste_model::{Estimate, Fit, Options};

use crate::args::Models;
use crate::failure::usage;
use crate::units::{disk_size, exact_size, rounded};
use crate::{environment, models, output};

const HEADINGS: [&str; 7] = ["NAME", "PARAMS", "DOWNLOAD", "DISK", "TOKENS/S", "FITS", "STORE"];
/// The columns of numbers, which are aligned to the right.
const NUMBERS: std::ops::Range<usize> = 1..5;

pub fn models(args: &Models) -> Result<()> {
    let options = Options::default().budget(args.ram).stream_trunk(args.stream_trunk);
    let options = options.variables(environment::text).map_err(usage)?;
    let survey = Survey::new(&options, environment::store().ok().as_ref())?;
    if args.json {
        return output::line(to_json(&survey));
    }
    let rows = [HEADINGS.map(String::from)].into_iter().chain(survey.models.iter().map(row));
    let text = [table(&Vec::from_iter(rows)), legend(&survey, args), advice(&survey, args)];
    output::line(text.join("\n\n"))
}

fn to_json(survey: &Survey) -> Value {
    let name = |model: Option<&Candidate>| model.map(|model| model.entry.name());
    let models = survey.models.iter().map(|model| {
        json!({
            "name": model.entry.name(),
            "id": model.entry.id().to_string(),
            "params_total": model.params_total,
            "params_active": model.params_active,
            "download_bytes": model.download_bytes,
            "disk_bytes": model.disk_bytes,
            "floor_bytes": model.plan.floor_bytes,
            "streaming_floor_bytes": model.plan.streaming_floor_bytes,
            "budget_bytes": model.plan.budget_bytes,
            "fit": model.estimate.fit.name(),
            "fits_disk": model.fits_disk,
            "estimated_tok_per_s": model.estimate.decode.map(|speed| rounded(speed, 3)),
            "bottleneck": model.estimate.bottleneck.map(|bottleneck| bottleneck.name()),
            "state": model.state.map(State::name),
        })
    });
    json!({
        "usable_ram_bytes": usable_ram(survey),
        "free_bytes": survey.free_bytes,
        "first_to_try": name(survey.first_to_try()),
        "largest_at_reading_speed": name(survey.largest_at_reading_speed()),
        "models": Vec::from_iter(models),
    })
}

fn usable_ram(survey: &Survey) -> Option<u64> {
    survey.models.first().map(|model| model.plan.usable_ram_bytes).filter(|&bytes| bytes > 0)
}

fn row(model: &Candidate) -> [String; 7] {
    let (least, plan) = (model.plan.least_budget(), &model.plan);
    let fits = match model.estimate.fit {
        Fit::No if (least..plan.budget_bytes).contains(&plan.usable_ram_bytes) => {
            "no: budget is above RAM".to_owned()
        }
        Fit::No => format!("no: needs {} RAM", format_size_up(least)),
        _ if !model.fits_disk => "no: too little disk".to_owned(),
        Fit::Whole => "yes, in RAM".to_owned(),
        Fit::StreamsExperts => "yes, from SSD".to_owned(),
        _ => "barely, from SSD".to_owned(),
    };
    let speed = model.estimate.decode.map(|speed| format!("~{}", Estimate::format_speed(speed)));
    [
        model.entry.name().to_owned(),
        format!("{:.0}B", model.params_total as f64 / 1e9),
        disk_size(model.download_bytes),
        disk_size(model.disk_bytes),
        speed.unwrap_or_else(|| "-".to_owned()),
        fits,
        model.state.map_or("", State::name).to_owned(),
    ]
}

fn table(rows: &[[String; 7]]) -> String {
    let line = |row: &[String; 7]| {
        let cells = row.iter().enumerate().map(|(column, cell)| {
            let width = rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
            match NUMBERS.contains(&column) {
                true => format!("{cell:>width$}"),
                false => format!("{cell:width$}"),
            }
        });
        Vec::from_iter(cells).join("  ").trim_end().to_owned()
    };
    Vec::from_iter(rows.iter().map(line)).join("\n")
}

/// Says what the figures rest on.
fn legend(survey: &Survey, args: &Models) -> String {
    let ram = match (args.ram, usable_ram(survey)) {
        (0, Some(bytes)) => format!("this machine's {} of RAM", format_size(bytes)),
        (0, None) => "this machine".to_owned(),
        (budget, _) => format!("a budget of {}", format_size(budget)),
    };
    let disk = survey.free_bytes.map(|free| format!(", and {} of free disk", disk_size(free)));
    let mut lines = vec![
        format!("This is for {ram}{}.", disk.unwrap_or_default()),
        "A model is converted as it downloads, so it needs only the space under DISK.".into(),
        "Speeds are estimates, for a typical NVMe SSD; `waste plan NAME --measure` times yours."
            .into(),
    ];
    if survey.models.iter().any(|model| !model.fits_disk) {
        lines.push(
            "If the disk is too small, `waste pull NAME --fit SIZE` makes a model smaller.".into(),
        );
    }
    let could_stream = |model: &Candidate| {
        (model.plan.streaming_floor_bytes..model.plan.least_budget()).contains(&args.ram)
    };
    if survey.models.iter().any(could_stream) {
        lines.push("With --stream-trunk, more models fit this budget, and run slowly.".into());
    }
    lines.join("\n")
}

/// Says which model to try, and what to type.
fn advice(survey: &Survey, args: &Models) -> String {
    let Some(first) = survey.first_to_try() else {
        return "No model fits. Each needs the RAM or the disk that its row names.".to_owned();
    };
    let command = |model: &Candidate| {
        let mut line = format!("waste chat {}", models::to_type(&model.entry.id()));
        if args.ram > 0 {
            line += &format!(" --budget {}", exact_size(args.ram));
        }
        if args.stream_trunk {
            line += " --stream-trunk";
        }
        line
    };
    let wait = |model: &Candidate| match model.state {
        Some(State::Ready) => "it is in the store".to_owned(),
        _ => format!("it downloads {}", disk_size(model.download_bytes)),
    };
    let mut text = format!("Start here ({}):\n    {}", wait(first), command(first));
    let is_larger = |model: &&Candidate| model.params_total > first.params_total;
    if let Some(largest) = survey.largest_at_reading_speed().filter(is_larger) {
        let (wait, command) = (wait(largest), command(largest));
        text += &format!("\nThe largest that should keep up with reading ({wait}):\n    {command}");
    }
    text
}
