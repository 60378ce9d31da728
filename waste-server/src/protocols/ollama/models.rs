//! The routes that describe the server's one model: `/api/tags`, `/api/ps` and `/api/show`.

use std::fs;
use std::sync::{Arc, OnceLock};

use axum::http::Method;
use jiff::Timestamp;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use waste_model::Sampling;
use waste_model::format::MANIFEST_FILE;
use waste_model::io::Resident;

use super::generate::{RAW_TEMPLATE, can_chat};
use crate::api::{Chat, Completion, ErrorKind, Input, Prompt, Request, Thinking};
use crate::prepare::prepare;
use crate::protocols::protocol::Route;
use crate::shared::Shared;

/// When the model is said to be unloaded. Ollama, too, gives a distant date for "never".
const NEVER: &str = "2200-01-01T00:00:00Z";

pub(super) fn routes() -> [Route; 3] {
    // The listing reads a file, so it is made only once.
    let listing = Arc::new(OnceLock::new());
    let route = |method, path, answer: fn(&Shared, Value) -> Value| {
        let listing = listing.clone();
        Route::query(method, path, move |shared, _| {
            Ok(answer(shared, Value::clone(listing.get_or_init(|| list(shared)))))
        })
    };
    [
        route(Method::GET, "/api/tags", |_, listing| json!({"models": [listing]})),
        route(Method::GET, "/api/ps", running),
        route(Method::POST, "/api/show", show),
    ]
}

/// The model's item in a list of models.
fn list(shared: &Shared) -> Value {
    let (id, manifest) = (&shared.model_id, shared.model.manifest());
    // Some front ends add this tag to a name that has none, and then look for it in the list.
    let name = if id.contains(':') { id.clone() } else { format!("{id}:latest") };
    // The manifest has the checksums of the weights. The model still works if that file has gone.
    let path = shared.model.dir().join(MANIFEST_FILE);
    let digest = Sha256::digest(fs::read(&path).unwrap_or_default());
    let modified = fs::metadata(&path).and_then(|file| file.modified()).ok();
    let modified = modified.and_then(|time| Timestamp::try_from(time).ok());
    let family = &manifest.model().arch;
    json!({
        "name": name,
        "model": name,
        "modified_at": modified.unwrap_or_else(Timestamp::now).to_string(),
        "size": manifest.disk_bytes(),
        "digest": digest.iter().map(|byte| format!("{byte:02x}")).collect::<String>(),
        "details": {
            "parent_model": "",
            "format": "waste",
            "family": family,
            "families": [family],
            "parameter_size": parameter_size(manifest.params_total()),
            "quantization_level": manifest.quantization(),
        },
    })
}

/// A count such as `1.3B`.
fn parameter_size(count: u64) -> String {
    let units = [(1e12, "T"), (1e9, "B"), (1e6, "M")];
    let (unit, letter) =
        units.into_iter().find(|&(unit, _)| count as f64 >= unit).unwrap_or((1e3, "K"));
    format!("{:.1}{letter}", count as f64 / unit)
}

fn running(shared: &Shared, listing: Value) -> Value {
    let plan = shared.model.plan();
    json!({"models": [{
        "name": listing["name"],
        "model": listing["model"],
        "size": Resident::detect().map_or(plan.budget_bytes, |resident| resident.current),
        "digest": listing["digest"],
        "details": listing["details"],
        "expires_at": NEVER,
        "size_vram": 0,
        "context_length": shared.limits.context,
    }]})
}

fn show(shared: &Shared, listing: Value) -> Value {
    let (manifest, context) = (shared.model.manifest(), shared.limits.context);
    let (model, capabilities) = (manifest.model(), capabilities(shared));
    let arch = &model.arch;
    // Front ends size their prompts by the context, so it is the server's and not the model's longest.
    json!({
        "modelfile": format!("FROM {}\nPARAMETER num_ctx {context}\n", shared.model_id),
        "parameters": format!("num_ctx {context}"),
        "template": template(shared, &capabilities),
        "details": listing["details"],
        "model_info": {
            "general.architecture": arch,
            "general.basename": shared.model_id,
            "general.parameter_count": manifest.params_total(),
            (format!("{arch}.context_length")): context,
            (format!("{arch}.block_count")): model.layers.len(),
            (format!("{arch}.embedding_length")): model.hidden,
            (format!("{arch}.expert_count")): model.moe().experts,
            (format!("{arch}.expert_used_count")): model.moe().top_k,
            (format!("{arch}.vocab_size")): model.vocab,
        },
        "capabilities": capabilities,
        "modified_at": listing["modified_at"],
    })
}

/// What requests may ask for. Trial requests show whether the model takes tools and a suffix.
fn capabilities(shared: &Shared) -> Vec<&'static str> {
    let takes = |input| {
        let refusal = prepare(shared, Request::new(input, Sampling::new())).err();
        refusal.is_none_or(|error| error.kind == ErrorKind::ContextLengthExceeded)
    };
    let conversation = json!({
        "messages": [{"role": "user", "content": "Hi"}],
        "tools": [{"type": "function", "function": {"name": "f"}}],
    });
    let text = Completion::new(Prompt::Text("a".into()));
    let all = [
        ("completion", true),
        ("tools", takes(Input::Chat(Chat { conversation, thinking: Thinking::Default }))),
        ("insert", takes(Input::Completion(Completion { suffix: Some("c".into()), ..text }))),
        ("vision", shared.model.takes_images()),
        ("thinking", shared.tokenizer().can_think()),
    ];
    all.into_iter().filter_map(|(name, has)| has.then_some(name)).collect()
}

/// A stand-in for a template in Ollama's language. Some clients search that for variables such as
/// `.Suffix`, in place of reading the capabilities.
fn template(shared: &Shared, capabilities: &[&str]) -> String {
    let has = |capability| capabilities.contains(&capability);
    let variables =
        [(".Messages", can_chat(shared)), (".Tools", has("tools")), (".Suffix", has("insert"))];
    let taken: Vec<_> = variables.iter().filter_map(|&(name, has)| has.then_some(name)).collect();
    match taken[..] {
        [] => RAW_TEMPLATE.into(),
        _ => format!("{{{{/* The model's own format takes {}. */}}}}", taken.join(", ")),
    }
}
