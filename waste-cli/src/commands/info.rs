//! The `waste info` command.

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::{Value, json};
use waste_model::Plan;
use waste_model::format::{Container, GenerationConfig, Manifest, TableEntry};
use waste_model::io::format_size;

use super::features::{Features, NOT_KNOWN};
use super::plan::{add_context_json, context_text, position_text};
use super::version;
use crate::args::Shared;
use crate::models::{self, Description};
use crate::output;
use crate::units::{disk_size_in_both, rounded};

pub fn info(flags: &Shared) -> Result<()> {
    let options = flags.engine.options()?.vision(!flags.image.is_empty());
    let description = models::describe(&flags.model, &Default::default())?;
    let (plan, manifest, generation) = match &description {
        Description::Container(dir) => (
            Plan::for_container(dir, &options)?,
            Container::open(dir)?.manifest().clone(),
            Some(GenerationConfig::read(dir)?),
        ),
        Description::Predicted(manifest) => {
            // Of a config or a hub id, nothing but the config is read.
            let generation = flags.model.is_dir().then(|| GenerationConfig::read(&flags.model));
            (
                Plan::for_manifest(manifest, &options)?,
                description.manifest()?,
                generation.transpose()?,
            )
        }
    };
    let (model, cache) = (manifest.model(), plan.expert_cache()?);
    let (total, active) = (manifest.params_total(), manifest.params_active());
    let features = Features::read(&flags.model, &description, &manifest, &plan);
    if flags.json {
        let mut report = json!({
            "engine": version::NUMBER,
            "arch": model.arch,
            "layers": model.layers.len(),
            "experts": model.moe().experts,
            "top_k": model.moe().top_k,
            "hidden": model.hidden,
            "params_total": total,
            "params_active": active,
            "quantization": manifest.quantization(),
            "expert_cache_bytes": cache,
            "sampling": generation.as_ref().map(sampling_json),
            "eos_ids": eos_ids(&manifest, generation.as_ref()),
        });
        add_context_json(&mut report, &plan);
        if !manifest.tables().is_empty() {
            report["ngram_tables"] = manifest.tables().iter().map(table_json).collect();
        }
        features.add_json(&mut report);
        return output::line(report);
    }
    let mut rows = vec![
        ("engine", version::line()?),
        ("architecture", model.arch.clone()),
        ("layers", model.layers.len().to_string()),
        ("experts", format!("{} a layer, {} a token", model.moe().experts, model.moe().top_k)),
        ("hidden", model.hidden.to_string()),
        ("vocabulary", model.vocab.to_string()),
        ("parameters", format!("{}, {} active", count(total), count(active))),
        ("quantization", manifest.quantization()),
        ("on disk", disk_size_in_both(manifest.disk_bytes())),
        ("expert cache", format_size(cache)),
        ("context length", features.context_length()),
        ("context", context_text(&plan)),
        ("a position", position_text(&plan)),
    ];
    rows.extend(manifest.tables().iter().map(|table| {
        let TableEntry { layer, rows, width, .. } = table;
        let size = format_size(table.bytes());
        ("n-gram table", format!("{rows} rows of {width} in layer {layer}, {size}"))
    }));
    rows.extend(features.rows());
    rows.push(("sampling", generation.as_ref().map_or(NOT_KNOWN.to_owned(), sampling_text)));
    let ends: Vec<_> = eos_ids(&manifest, generation.as_ref()).iter().map(u32::to_string).collect();
    rows.extend((!ends.is_empty()).then(|| ("end of text", ends.join(", "))));
    rows.extend(features.source_rows());
    output::table(&rows)
}

/// The end-of-text ids that the two configs name.
fn eos_ids(manifest: &Manifest, generation: Option<&GenerationConfig>) -> BTreeSet<u32> {
    let more = generation.into_iter().flat_map(|generation| &generation.eos_ids);
    manifest.model().eos_ids.iter().chain(more).copied().collect()
}

fn table_json(table: &TableEntry) -> Value {
    let TableEntry { layer, rows, width, format, .. } = table;
    json!({
        "layer": layer, "rows": rows, "width": width, "format": format.name(), "bytes": table.bytes(),
    })
}

fn sampling_json(config: &GenerationConfig) -> Value {
    let number = |value: f32| rounded(value, 6);
    json!({
        "temperature": number(config.temperature),
        "top_p": number(config.top_p),
        "top_k": config.top_k,
        "min_p": number(config.min_p),
        "typical_p": number(config.typical_p),
        "repetition_penalty": number(config.repetition_penalty),
        "presence_penalty": number(config.presence_penalty),
        "frequency_penalty": number(config.frequency_penalty),
        "unapplied": config.unapplied,
    })
}

fn sampling_text(config: &GenerationConfig) -> String {
    let mut text = format!("temperature {}", config.temperature);
    for (name, value, off) in [
        ("top-p", config.top_p, 1.0),
        ("top-k", config.top_k as f32, 0.0),
        ("min-p", config.min_p, 0.0),
        ("typical-p", config.typical_p, 1.0),
        ("repetition penalty", config.repetition_penalty, 1.0),
        ("presence penalty", config.presence_penalty, 0.0),
        ("frequency penalty", config.frequency_penalty, 0.0),
    ] {
        if value != off {
            text += &format!(", {name} {value}");
        }
    }
    if !config.unapplied.is_empty() {
        text += &format!("; not applied: {}", config.unapplied.join(", "));
    }
    text
}

fn count(parameters: u64) -> String {
    match parameters as f64 {
        number @ 1e12.. => format!("{:.2} T", number / 1e12),
        number @ 1e9.. => format!("{:.2} B", number / 1e9),
        number => format!("{:.2} M", number / 1e6),
    }
}
