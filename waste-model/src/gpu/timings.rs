//! Remembering from which sizes of work a GPU is faster than the CPU. `docs/gpu.md` describes the file.

use std::path::Path;

use serde_json::{Map, Value, json};
use waste_format::{AtomicFile, read_json, remove_abandoned};
use waste_gpu::{Adapter, Crossovers};
use waste_kernels::Backend;

/// Reads them from `file` if it has them, and else measures them and adds them to it. The file changes
/// only the speed, so trouble with it is a warning.
pub(super) fn crossovers(
    adapter: &Adapter,
    backend: Backend,
    threads: usize,
    file: Option<&Path>,
) -> waste_gpu::Result<Crossovers> {
    let (version, driver, kernels) = (env!("CARGO_PKG_VERSION"), adapter.driver(), backend.name());
    let key = format!("WASTE {version}; {adapter}; {driver}; {kernels} on {threads} threads");
    let mut all = file.map(load).unwrap_or_default();
    if let Some(known) = all.get(&key).and_then(from_json) {
        return Ok(known);
    }
    tracing::info!("timing {adapter} against the CPU");
    let measured = Crossovers::measure(adapter, backend, threads)?;
    all.insert(key, to_json(measured));
    if let Some(Err(error)) = file.map(|file| save(file, all)) {
        tracing::warn!("{error}; the GPU will be timed again next time");
    }
    Ok(measured)
}

fn load(file: &Path) -> Map<String, Value> {
    match file.exists().then(|| read_json(file)) {
        Some(Ok(Value::Object(all))) => return all,
        Some(Ok(_)) => {
            tracing::warn!("{}: not a JSON object; timing the GPU again", file.display())
        }
        Some(Err(error)) => tracing::warn!("{error}; timing the GPU again"),
        None => {}
    }
    Map::new()
}

/// Several processes may save at once.
fn save(file: &Path, all: Map<String, Value>) -> Result<(), waste_format::Error> {
    // If the folder cannot be made, creating the file names the cause.
    let _ = file.parent().map(std::fs::create_dir_all);
    remove_abandoned(file, |_| false);
    let mut file = AtomicFile::create_unique(file)?;
    file.append(format!("{:#}\n", Value::Object(all)).as_bytes())?;
    file.commit()
}

fn to_json(Crossovers { matrix_tokens, expert_tokens, resident_bytes, .. }: Crossovers) -> Value {
    json!({ "matrix_tokens": matrix_tokens, "expert_tokens": expert_tokens, "resident_bytes": resident_bytes })
}

fn from_json(entry: &Value) -> Option<Crossovers> {
    let size = |key| serde_json::from_value::<Option<usize>>(entry.get(key)?.clone()).ok();
    let mut known = Crossovers::default();
    (known.matrix_tokens, known.expert_tokens, known.resident_bytes) =
        (size("matrix_tokens")?, size("expert_tokens")?, size("resident_bytes")?);
    Some(known)
}
