//! The `waste plan` command.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::{Value, json};
use waste_convert::Layers;
use waste_model::format::{Bank, Manifest, Storage};
use waste_model::io::{format_size, format_size_up};
use waste_model::{Plan, Verdict};

use super::forecast::Report;
use super::{gpu, verdict};
use crate::args::{self, Shared};
use crate::models::{self, Description};
use crate::output;
use crate::units::{disk_size_in_both, percent};

pub fn plan(args: &args::Plan) -> Result<()> {
    let flags = &args.shared;
    let options = flags.engine.options()?.vision(!flags.image.is_empty());
    let description = models::describe(&flags.model, &args.formats)?;
    let plan = description.plan(&options)?;
    let manifest = &description.manifest()?;
    let is_predicted = matches!(description, Description::Predicted(_));
    let download = is_predicted.then(|| manifest.model().source_bytes());
    let report = args.measure.then(|| Report::measure(&description, manifest, &options, args));
    let is_trunk_wide = manifest.trunk().iter().all(|entry| entry.storage != Storage::T4);
    if args.formats.leaves_trunk_to_fit() && is_trunk_wide && !flags.quiet {
        output::notice("this has an 8-bit trunk for less error; --trunk-bits 4 needs less RAM");
    }
    if plan.gpu.is_some() && !flags.quiet {
        output::notice(
            "the speeds here are those of the CPU alone; `waste bench` measures the GPU",
        );
    }
    let report = report.transpose()?;
    let forecast = report.as_ref().map(|report| &report.forecast);
    let verdict = verdict::find(&description, manifest, &options, forecast, args)?;
    show(&plan, manifest, download, Some(verdict), report, flags)
}

/// Prints a plan, and then fails if the budget is below the floor.
pub fn show(
    plan: &Plan,
    manifest: &Manifest,
    download: Option<u64>,
    verdict: Option<Verdict>,
    report: Option<Report>,
    flags: &Shared,
) -> Result<()> {
    if flags.json {
        let mut object = to_json(plan, manifest, download, flags.engine.budget > 0);
        report.iter().for_each(|report| report.add_json(&mut object));
        if let Some(verdict) = &verdict {
            object["verdict"] = verdict::to_json(verdict);
        }
        output::line(object)?;
    } else {
        verdict.iter().try_for_each(|verdict| output::line(format_args!("{verdict}\n")))?;
        print(plan, manifest, download, flags.engine.budget > 0)?;
        report.iter().try_for_each(Report::print)?;
    }
    Ok(plan.expert_cache().map(drop)?)
}

/// Returns the bytes of the experts that one token uses. Unlike the working set, it leaves dense
/// layers out.
fn token_bytes(plan: &Plan, manifest: &Manifest) -> u64 {
    let records: usize = manifest.banks().iter().map(Bank::record_bytes).sum();
    (records * plan.experts_per_token) as u64
}

/// Formats the share of all experts that the cache has slots for.
pub fn cached_share(plan: &Plan, manifest: &Manifest) -> String {
    let all: usize = manifest.banks().iter().map(|bank| bank.experts).sum();
    percent(plan.expert_cache_bytes.map(|cache| (cache / plan.record_bytes) as f64 / all as f64))
}

/// Describes the longest context that fits.
pub fn context_text(plan: &Plan) -> String {
    let (positions, bytes) = (plan.ctx, format_size(plan.session_bytes(plan.ctx)));
    format!("{}{positions} positions, in {bytes}", if plan.grows { "grows to " } else { "" })
}

/// Describes what a position costs.
pub fn position_text(plan: &Plan) -> String {
    format!("{} at {} bits", format_size(plan.position_bytes), plan.kv_bits.bits())
}

/// Adds the keys about the context that `plan` and `info` share.
pub fn add_context_json(object: &mut Value, plan: &Plan) {
    object["ctx"] = plan.ctx.into();
    object["ctx_grows"] = plan.grows.into();
    object["kv_bits"] = plan.kv_bits.bits().into();
    object["position_bytes"] = plan.position_bytes.into();
}

/// Returns the layers that have each format of experts, by its name.
fn layers_by_format(manifest: &Manifest) -> BTreeMap<String, Vec<usize>> {
    let mut layers = BTreeMap::<_, Vec<_>>::new();
    for &Bank { layer, .. } in manifest.banks() {
        layers.entry(manifest.layout_of(layer).format().name()).or_default().push(layer);
    }
    layers
}

fn to_json(plan: &Plan, manifest: &Manifest, download: Option<u64>, has_budget: bool) -> Value {
    let mut object = json!({
        "ctx": plan.ctx,
        "trunk_bytes": plan.trunk_bytes,
        "state_bytes": plan.state_bytes,
        "scratch_bytes": plan.scratch_bytes,
        "min_expert_cache": plan.min_expert_cache,
        "floor_bytes": plan.floor_bytes,
        "recommended_bytes": plan.recommended_bytes,
        "working_set_bytes": plan.working_set_bytes,
        "physical_ram_bytes": plan.physical_ram_bytes,
        "usable_ram_bytes": plan.usable_ram_bytes,
    });
    if plan.vision_bytes > 0 {
        object["vision_bytes"] = plan.vision_bytes.into();
    }
    if plan.row_reader_bytes > 0 {
        object["table_bytes"] = manifest.table_bytes().into();
        object["row_reader_bytes"] = plan.row_reader_bytes.into();
        object["row_cache_bytes"] = plan.row_cache_bytes.into();
    }
    if has_budget {
        object["budget_bytes"] = plan.budget_bytes.into();
        object["expert_cache_bytes"] = plan.expert_cache_bytes.map_or(json!(-1), Value::from);
    }
    object["streaming_floor_bytes"] = plan.streaming_floor_bytes.into();
    object["streamed_bytes"] = plan.streamed_bytes.into();
    object["record_bytes"] = plan.record_bytes.into();
    object["expert_bytes_per_token"] = token_bytes(plan, manifest).into();
    object["batch_tokens"] = plan.batch_tokens.into();
    object["disk_bytes"] = manifest.disk_bytes().into();
    object["quantization"] = manifest.quantization().into();
    object["expert_formats"] = json!(layers_by_format(manifest));
    add_context_json(&mut object, plan);
    object["floor_ctx"] = plan.floor_ctx.into();
    object["lendable_bytes"] = plan.lendable_bytes.into();
    gpu::add_plan_json(&mut object, plan);
    if let Some(bytes) = download {
        object["download_bytes"] = bytes.into();
    }
    object
}

fn print(plan: &Plan, manifest: &Manifest, download: Option<u64>, has_budget: bool) -> Result<()> {
    let mut rows =
        vec![("model", format!("{}, {}", manifest.model().arch, manifest.quantization()))];
    let is_mixed = manifest.has_mixed_widths();
    if is_mixed {
        let widths = layers_by_format(manifest).into_iter();
        let widths =
            widths.map(|(name, layers)| format!("{name} in {}", Layers::from_iter(layers)));
        rows.push(("widths by layer", Vec::from_iter(widths).join("; ")));
    }
    rows.extend(download.map(|bytes| ("download", disk_size_in_both(bytes))));
    rows.extend([
        ("on disk", disk_size_in_both(manifest.disk_bytes())),
        (
            "expert record",
            format!("{} bytes{}", plan.record_bytes, if is_mixed { " at most" } else { "" }),
        ),
        ("experts per token", format_size(token_bytes(plan, manifest))),
        ("trunk", format_size(plan.trunk_bytes)),
        ("state", format!("{} at a context of {}", format_size(plan.state_bytes), plan.floor_ctx)),
        ("a position", position_text(plan)),
        ("scratch", format_size(plan.scratch_bytes)),
        ("minimum cache", format_size(plan.min_expert_cache)),
        ("floor", format_size_up(plan.floor_bytes)),
        ("streaming floor", format_size_up(plan.streaming_floor_bytes)),
        ("recommended", format_size_up(plan.recommended_bytes)),
    ]);
    if plan.vision_bytes > 0 {
        let place = if plan.decoding_bytes > 0 { "of the scratch" } else { "more, when used" };
        rows.push(("images", format!("{} {place}", format_size_up(plan.vision_bytes))));
    }
    if plan.row_reader_bytes > 0 {
        let [disk, reader] = [manifest.table_bytes(), plan.row_reader_bytes].map(format_size);
        rows.push(("n-gram tables", format!("{disk} on disk, read with {reader} of the scratch")));
    }
    if plan.usable_ram_bytes > 0 {
        rows.push(("usable RAM", format_size(plan.usable_ram_bytes)));
    }
    if !has_budget && (1..plan.streaming_floor_bytes).contains(&plan.usable_ram_bytes) {
        rows.push((
            "budget",
            "none: even the streaming floor is above this machine's RAM".to_owned(),
        ));
    } else if let Some(cache) = plan.expert_cache_bytes {
        let share = cached_share(plan, manifest);
        rows.extend([
            (
                if has_budget { "budget" } else { "automatic budget" },
                format_size_up(plan.budget_bytes),
            ),
            ("expert cache", format!("{}, {share} of the experts", format_size(cache))),
            ("context", context_text(plan)),
            ("prefill batch", format!("{} tokens", plan.batch_tokens)),
        ]);
        if plan.row_cache_bytes > 0 {
            rows.push(("row cache", format_size(plan.row_cache_bytes)));
        }
        if plan.streamed_bytes > 0 {
            rows.push(("streamed trunk", format!("{} a token", format_size(plan.streamed_bytes))));
        }
    }
    rows.extend(gpu::plan_rows(plan));
    output::table(&rows)
}
