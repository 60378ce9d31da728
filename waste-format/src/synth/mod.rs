//! Containers with random weights, for tests and benchmarks.
//!
//! Weights are scaled to keep activations near unit size. The tokenizer has one token per byte, and
//! its six special tokens are the last ids. An untied head gives those a logit of 0, so that a
//! sampled run seldom ends early.

mod random;
mod shapes;
mod stand_in;
mod vocabulary;

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use serde_json::Value;

use crate::model::{Attention, FeedForward};
use crate::{
    AtomicFile, CODEBOOKS_FILE, Codebooks, Container, Error, MANIFEST_FILE, Manifest, Model, Part,
    Role, Settings, TRUNK_FILE, Tensor, write_atomic,
};
use random::Random;
pub use shapes::Shape;
pub use stand_in::stand_in;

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
    mut progress: impl FnMut(u64, u64) -> ControlFlow<()>,
) -> Result<Container, Error> {
    let (dir, model) = (dir.as_ref(), manifest.model());
    // A manifest that was read from a container may have its tensors in any order.
    let storage = |t: &Tensor| manifest.find(&t.name).map_or(crate::Storage::F32, |e| e.storage);
    let mut manifest = Manifest::lay_out(model, manifest.record_layout().format(), storage)
        .map_err(|fault| fault.in_file(dir.join(MANIFEST_FILE)))?;
    claim(dir)?;
    let (mut done, total) = (0, manifest.disk_bytes());
    let mut advance = |bytes: u64| {
        done += bytes;
        progress(done, total).continue_value().ok_or(Error::Cancelled)
    };
    let mut random = Random(seed);
    write_trunk(dir, &manifest, &mut random, &mut advance)?;
    write_experts(dir, &manifest, &mut random, &mut advance)?;
    vocabulary::write(dir, model.vocab, !model.vision.is_empty())?;
    let config = model.config().get("_outer").unwrap_or(model.config());
    if let Some(mut tower) = config.get("vision_config").filter(|tower| tower.is_object()).cloned()
    {
        tower["media_placeholder_token_id"] = model.vocab.saturating_sub(2).into();
        write_atomic(&dir.join("vision.json"), tower.to_string().as_bytes())?;
    }
    manifest.record_checksums(dir, || progress(total, total))?;
    Container::publish(dir, manifest)
}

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

type Advance<'a> = &'a mut dyn FnMut(u64) -> Result<(), Error>;

fn write_trunk(
    dir: &Path,
    manifest: &Manifest,
    random: &mut Random,
    advance: Advance,
) -> Result<(), Error> {
    let model = manifest.model();
    let outputs = residual_outputs(model);
    let mut file = AtomicFile::create(&dir.join(TRUNK_FILE))?;
    let mut written = 0;
    for tensor in model.tensors().into_iter().chain(&model.vision) {
        let entry = manifest.entry(tensor);
        let (mean, std) = distribution(model, tensor, outputs.contains(&tensor));
        let specials = vocabulary::specials(!model.vision.is_empty()).len();
        let muted = if tensor.role == Role::Head { specials } else { 0 };
        let scale_bytes = 2 * entry.groups_per_row();
        let mut values = vec![0; entry.row_bytes];
        let mut scales = vec![0; entry.rows * scale_bytes];
        file.pad_to(entry.values.start)?;
        for row in 0..entry.rows {
            let std = if row + muted < entry.rows { std } else { 0.0 };
            let scales = &mut scales[row * scale_bytes..][..scale_bytes];
            random.trunk_row(entry, (mean, std), &mut values, scales);
            file.append(&values)?;
        }
        file.append(&scales)?;
        advance(entry.end() - written)?;
        written = entry.end();
    }
    file.commit()
}

/// The matrices that add to the residual stream.
fn residual_outputs(model: &Model) -> Vec<&Tensor> {
    let mut outputs = Vec::new();
    for layer in &model.layers {
        outputs.push(match &layer.attention {
            Attention::Kda(kda) => &kda.out,
            Attention::Mla(mla) => &mla.out,
            Attention::Gqa(gqa) => &gqa.out,
        });
        match &layer.feed_forward {
            FeedForward::Dense(mlp) => outputs.push(&mlp.down),
            FeedForward::Moe(moe) => {
                outputs.extend(moe.shared.iter().map(|mlp| &mlp.down));
                outputs.extend(moe.latent.iter().map(|latent| &latent.up));
            }
        }
    }
    outputs
}

/// The mean and standard deviation of a tensor's values.
fn distribution(model: &Model, tensor: &Tensor, is_output: bool) -> (f32, f32) {
    let unit = (tensor.cols() as f32).sqrt().recip();
    match tensor.role {
        // A tied table must be small, or every token would predict itself.
        Role::Embedding if model.head.is_none() => (0.0, 0.1 / model.embedding_multiplier),
        Role::Embedding => (0.0, 1.0 / model.embedding_multiplier),
        Role::Head => (0.0, 2.0 * unit / model.logit_multiplier),
        Role::Matrix if is_output => (0.0, 0.4 * unit / model.residual_multiplier),
        Role::Matrix | Role::Router | Role::Vision => (0.0, unit),
        Role::Norm if model.head.is_none() && *tensor == model.final_norm => {
            let gain = 20.0 * unit * model.embedding_multiplier / model.logit_multiplier;
            (gain, 0.05 * gain)
        }
        Role::Norm => (1.0, 0.05),
        Role::Mixer => (0.0, 0.2 * unit),
        Role::Convolution => (0.0, unit),
        Role::DecayLog => (0.0, 0.1),
        Role::DecayBias => (-2.0, 0.5),
        Role::RouterBias => (0.0, 0.02),
    }
}

fn write_experts(
    dir: &Path,
    manifest: &Manifest,
    random: &mut Random,
    advance: Advance,
) -> Result<(), Error> {
    let layout = manifest.record_layout();
    if let Some(vq) = layout.format().vq() {
        let parts = 0..manifest.banks().len() * Part::ALL.len();
        let centroids: Vec<_> = parts.flat_map(|_| random.codebooks(vq)).collect();
        write_atomic(&dir.join(CODEBOOKS_FILE), &Codebooks::encode(vq, 0, &centroids))?;
        advance(manifest.codebook_bytes())?;
    }
    let mut record = vec![0; layout.record_bytes()];
    for bank in manifest.banks() {
        let mut file = AtomicFile::create(&dir.join(&bank.file))?;
        for expert in 0..bank.experts {
            random.expert(layout, &mut record);
            layout.seal(&mut record, bank.layer, expert);
            file.append(&record)?;
            advance(record.len() as u64)?;
        }
        file.commit()?;
    }
    Ok(())
}
