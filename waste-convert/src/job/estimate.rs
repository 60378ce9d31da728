//! Predicting the sizes of a conversion from the config alone.

use std::path::Path;

use serde_json::Value;
use waste_format::{Manifest, Model, Storage, Tensor};

use crate::source::{CONFIG_FILE, SourceFiles};
use crate::{Options, Result, Source};

/// What a conversion would read and write.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Estimate {
    /// The source's `config.json`.
    pub config: Value,
    /// The container to be. [`Manifest::disk_bytes`] is its size.
    pub manifest: Manifest,
    /// The size of the source's weights, to within its headers, less what
    /// [`HubOptions::cache`](crate::HubOptions::cache) holds.
    pub download_bytes: u64,
}

/// Predicts a conversion from the source's config, which is all that it reads.
pub fn estimate(source: &Source, options: &Options) -> Result<Estimate> {
    let files = SourceFiles::open(source, &options.hub, None)?;
    let (config, model) = files.read_config()?;
    let manifest = predict(&model, options, files.locate(CONFIG_FILE).as_ref())?;
    let download_bytes = model.source_bytes().saturating_sub(files.cached_bytes());
    Ok(Estimate { config, manifest, download_bytes })
}

fn predict(model: &Model, options: &Options, config: &Path) -> Result<Manifest> {
    let settings = options.settings(model.released_experts());
    let manifest = options.predict(model, &settings, config)?;
    if !options.lossless {
        return Ok(manifest);
    }
    // Only F32 keeps a scaled weight exactly.
    let scaled = model.released_quantized_tensors();
    let storage = |tensor: &Tensor| match scaled.contains(&tensor) {
        true => Storage::F32,
        false => manifest.entry(tensor).storage,
    };
    Ok(manifest.lay_out_alike(model, storage).map_err(|fault| fault.in_file(config))?)
}
