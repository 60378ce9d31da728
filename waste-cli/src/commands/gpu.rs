//! What `version`, `plan` and `bench` say about a GPU.

use serde_json::{Value, json};
use waste_model::io::format_size;
use waste_model::{GpuInfo, GpuPlan, GpuStats, Plan};

pub fn device_json(device: &GpuInfo) -> Value {
    json!({
        "name": device.name,
        "driver": device.driver,
        "shares_memory": device.shares_memory,
        "software": device.is_software,
    })
}

/// Adds the plan's GPU to a report, or the reason why one that was asked for is not used.
pub fn add_plan_json(report: &mut Value, plan: &Plan) {
    if let Some(reason) = &plan.why_no_gpu {
        report["why_no_gpu"] = reason.as_str().into();
    }
    let Some(gpu) = &plan.gpu else { return };
    report["gpu"] = json!({
        "device": device_json(&gpu.device),
        "trunk_bytes": gpu.trunk_bytes,
        "work_bytes": gpu.work_bytes,
        "ram_bytes": gpu.ram_bytes,
        "trunk_from_tokens": gpu.trunk_from_tokens,
        "experts_from_tokens": gpu.experts_from_tokens,
        "left_to_cpu": gpu.left_to_cpu,
    });
}

/// The rows of a table that describe the plan's GPU.
pub fn plan_rows(plan: &Plan) -> Vec<(&'static str, String)> {
    let Some(gpu) = &plan.gpu else {
        return Vec::from_iter(plan.why_no_gpu.iter().map(|why| ("GPU", format!("none: {why}"))));
    };
    let [trunk, work, ram] = [gpu.trunk_bytes, gpu.work_bytes, gpu.ram_bytes].map(format_size);
    let buffers = if gpu.device.shares_memory { "those buffers" } else { "its transfers" };
    let mut rows = vec![
        ("GPU", gpu.device.to_string()),
        ("GPU memory", format!("{trunk} of the trunk, and {work} of buffers")),
        ("RAM for the GPU", format!("{ram} of the budget, for its driver and {buffers}")),
        ("sent to the GPU", prompts_text(gpu)),
    ];
    if !gpu.left_to_cpu.is_empty() {
        rows.push(("left to the CPU", gpu.left_to_cpu.join(", ")));
    }
    rows
}

fn prompts_text(gpu: &GpuPlan) -> String {
    let parts = [("the trunk", gpu.trunk_from_tokens), ("experts", gpu.experts_from_tokens)];
    let texts = parts
        .into_iter()
        .filter_map(|(what, from)| Some(format!("{what} for prompts of {} tokens or more", from?)));
    texts
        .reduce(|first, second| format!("{first}, {second}"))
        .unwrap_or("no weights but those that it holds".into())
}

pub fn stats_json(stats: &GpuStats) -> Value {
    json!({
        "products": stats.products,
        "experts": stats.experts,
        "expert_bytes": stats.expert_bytes,
        "multiply_adds": stats.multiply_adds,
        "submissions": stats.submissions,
        "expert_submissions": stats.expert_submissions,
        "waits": stats.waits,
        "uploaded_bytes": stats.uploaded_bytes,
        "returned_bytes": stats.returned_bytes,
        "failed": stats.has_failed,
    })
}

pub fn stats_text(stats: &GpuStats) -> String {
    let GpuStats { products, experts, submissions, waits, .. } = stats;
    let [sent, back] = [stats.uploaded_bytes, stats.returned_bytes].map(format_size);
    let failure = if stats.has_failed { "; it has failed" } else { "" };
    format!(
        "{products} products and {experts} experts, in {submissions} submissions with {waits} waits; \
         {sent} sent, {back} back{failure}"
    )
}
