//! The `waste info` command.

use anyhow::Result;
use serde_json::json;
use waste_model::Plan;
use waste_model::format::Container;
use waste_model::io::format_size;

use super::version;
use crate::args::Shared;
use crate::models::{self, Description};
use crate::output;

pub fn info(flags: &Shared) -> Result<()> {
    let options = flags.engine.options()?.vision(!flags.image.is_empty());
    let (plan, manifest) = match models::describe(&flags.model)? {
        Description::Container(dir) => {
            (Plan::for_container(&dir, &options)?, Container::open(&dir)?.manifest().clone())
        }
        Description::Predicted(manifest) => (Plan::for_manifest(&manifest, &options)?, *manifest),
    };
    let (model, cache) = (manifest.model(), plan.expert_cache()?);
    let (total, active) = (manifest.params_total(), manifest.params_active());
    if flags.json {
        return output::line(json!({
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
        }));
    }
    output::table(&[
        ("engine", version::line()?),
        ("architecture", model.arch.clone()),
        ("layers", model.layers.len().to_string()),
        ("experts", format!("{} a layer, {} a token", model.moe().experts, model.moe().top_k)),
        ("hidden", model.hidden.to_string()),
        ("vocabulary", model.vocab.to_string()),
        ("parameters", format!("{}, {} active", count(total), count(active))),
        ("quantization", manifest.quantization()),
        ("on disk", format_size(manifest.disk_bytes())),
        ("expert cache", format_size(cache)),
    ])
}

fn count(parameters: u64) -> String {
    match parameters as f64 {
        number @ 1e12.. => format!("{:.2} T", number / 1e12),
        number @ 1e9.. => format!("{:.2} B", number / 1e9),
        number => format!("{:.2} M", number / 1e6),
    }
}
