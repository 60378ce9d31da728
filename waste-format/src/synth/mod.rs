//! Containers with random weights, for tests and benchmarks.
//!
//! Weights are scaled to keep activations near unit size. The tokenizer has one token per byte, and
//! its six special tokens are the last ids. An untied head gives those a logit of 0, so that a
//! sampled run seldom ends early.

mod experts;
mod shapes;
mod slices;
mod tables;
mod trunk;
mod vocabulary;

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use serde_json::Value;

use crate::random::Random;
use crate::{Container, Error, MANIFEST_FILE, Manifest, Model, Settings, Tensor, write_atomic};
pub use shapes::Shape;
pub use slices::{slice, small_slice, stand_in};

/// Marks a folder whose content can be replaced without loss.
const MARKER_FILE: &str = "random-weights.txt";

/// Writes a random container for any supported `config`. The same arguments give the same bytes.
///
/// `dir` is created if need be. It must be empty or hold an earlier random container.
pub fn write(
    dir: impl AsRef<Path>,
    config: &Value,
    settings: &Settings,
    seed: u64,
) -> Result<Container, Error> {
    let manifest = Model::from_config(config).and_then(|model| Manifest::predict(&model, settings));
    let manifest = manifest.map_err(|fault| fault.in_file("config.json"))?;
    write_manifest(dir, manifest, seed, |_, _| ControlFlow::Continue(()))
}

/// Like [`write()`], for a manifest from [`Manifest::predict`] or [`Manifest::lay_out`].
/// `progress` receives the bytes written and their total, and may cancel.
pub fn write_manifest(
    dir: impl AsRef<Path>,
    manifest: Manifest,
    seed: u64,
    progress: impl FnMut(u64, u64) -> ControlFlow<()>,
) -> Result<Container, Error> {
    write_files(dir.as_ref(), &manifest, seed, None, progress)
}

/// Like [`write_manifest`], but of each n-gram table it writes only the pages that these `texts` of
/// token ids read. The others are holes, which fail their checks and on most file systems take no
/// space, so a test can afford a table of any size.
#[doc(hidden)]
pub fn write_sparse(
    dir: impl AsRef<Path>,
    manifest: Manifest,
    seed: u64,
    texts: &[&[u32]],
) -> Result<Container, Error> {
    write_files(dir.as_ref(), &manifest, seed, Some(texts), |_, _| ControlFlow::Continue(()))
}

fn write_files(
    dir: &Path,
    manifest: &Manifest,
    seed: u64,
    texts: Option<&[&[u32]]>,
    mut progress: impl FnMut(u64, u64) -> ControlFlow<()>,
) -> Result<Container, Error> {
    let model = manifest.model();
    // A manifest that was read from a container may have its tensors in any order.
    let storage = |t: &Tensor| manifest.find(&t.name).map_or(crate::Storage::F32, |e| e.storage);
    let mut manifest = manifest
        .lay_out_alike(model, storage)
        .map_err(|fault| fault.in_file(dir.join(MANIFEST_FILE)))?;
    claim(dir)?;
    let (mut done, total) = (0, manifest.disk_bytes());
    let mut advance = |bytes: u64| {
        done += bytes;
        progress(done, total).continue_value().ok_or(Error::Cancelled)
    };
    let mut random = Random::new(seed);
    trunk::write(dir, &manifest, &mut random, &mut advance)?;
    experts::write(dir, &manifest, &mut random, &mut advance)?;
    tables::write(dir, &manifest, seed, texts, &mut advance)?;
    vocabulary::write(dir, model.vocab, !model.vision.is_empty())?;
    let config = model.config().get("_outer").unwrap_or(model.config());
    if let Some(mut tower) =
        config.get("vision_config").filter(|_| !model.vision.is_empty()).cloned()
    {
        tower["media_placeholder_token_id"] = model.vocab.saturating_sub(2).into();
        write_atomic(&dir.join("vision.json"), tower.to_string().as_bytes())?;
    }
    manifest.record_checksums(dir, || progress(total, total))?;
    Container::publish(dir, manifest)
}

/// Makes `dir` ready for a random container, unless it holds anything else.
fn claim(dir: &Path) -> Result<(), Error> {
    fs::create_dir_all(dir).map_err(Error::io(dir))?;
    let marker = dir.join(MARKER_FILE);
    if !marker.exists() && fs::read_dir(dir).map_err(Error::io(dir))?.next().is_some() {
        return Err(Error::invalid(dir, "not empty; random weights replace only random weights"));
    }
    write_atomic(&marker, b"This container's weights are random. Its text is noise.\n")?;
    let manifest = dir.join(MANIFEST_FILE);
    if manifest.exists() {
        fs::remove_file(&manifest).map_err(Error::io(&manifest))
    } else {
        Ok(())
    }
}

/// Is told of the bytes that have just been written, and fails if the caller has cancelled.
type Advance<'a> = &'a mut dyn FnMut(u64) -> Result<(), Error>;
