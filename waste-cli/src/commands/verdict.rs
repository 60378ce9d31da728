//! The verdict that `waste plan` starts with.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Value, json};
use waste_model::format::Manifest;
use waste_model::{Assessment, Bottleneck, Forecast, Options, Verdict};

use crate::models::{self, Description};
use crate::units::rounded;
use crate::{args, environment};

pub fn find(
    model: &Description,
    manifest: &Manifest,
    options: &Options,
    forecast: Option<&Forecast>,
    args: &args::Plan,
) -> Result<Verdict> {
    let assessment = Assessment::new(manifest, options);
    let assessment = forecast.into_iter().fold(assessment, Assessment::measured);
    let verdict = match model {
        Description::Container(dir) => assessment.container(dir).verdict(),
        Description::Predicted(_) => {
            let drive = args.drive.clone().map(|dir| (dir, 0));
            let (dir, written_bytes) = drive.unwrap_or_else(|| place_in_store(&args.shared.model));
            assessment.destination(&dir, written_bytes).verdict()
        }
    };
    Ok(verdict?)
}

/// The store, or else the working folder, and the bytes that the model takes there already.
fn place_in_store(name: &Path) -> (PathBuf, u64) {
    let Ok(store) = environment::store() else { return (".".into(), 0) };
    let stored = models::hub_id(name)
        .and_then(|id| store.list().ok()?.into_iter().find(|stored| stored.dir == store.path(&id)));
    (store.root().to_owned(), stored.map_or(0, |stored| stored.bytes))
}

pub fn to_json(verdict: &Verdict) -> Value {
    let shortfalls = verdict.shortfalls.iter().map(|short| {
        json!({ "of": short.name(), "needed_bytes": short.needed, "available_bytes": short.available })
    });
    let advice = verdict.advice.map(|advice| {
        let (change, value) = advice.change.name_and_value();
        json!({ "change": change, "value": value, "decode_tok_per_s": rounded(advice.decode, 4) })
    });
    json!({
        "text": verdict.to_string(),
        "fits": verdict.fits(),
        "fit": verdict.estimate.fit.name(),
        "shortfalls": Vec::from_iter(shortfalls),
        "decode_tok_per_s": verdict.estimate.decode.map(|speed| rounded(speed, 4)),
        "measured": verdict.is_measured,
        "bottleneck": verdict.estimate.bottleneck.map(Bottleneck::name),
        "advice": advice,
    })
}
