//! What a conversion will write, and where in the source each part of it is.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::Value;
use sha2::{Digest, Sha256};
use waste_format::{ExpertFormat, Manifest, Model, Part, Storage, Tensor, Vq};

use crate::calibrate::{Calibration, deferred};
use crate::checkpoint::{Checkpoint, Encoding, Shards, Span};
use crate::ledger::Origin;
use crate::recipe::{Recipe, Share, hex};
use crate::source::Files;
use crate::{Error, Options, Result, Source};

pub(crate) const CONFIG_FILE: &str = "config.json";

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
    let files = Files::open(source, &options.hub, None)?;
    let (config, model) = read_config(&files)?;
    let manifest = Manifest::predict(&model, &options.settings(model.released_experts()))
        .map_err(|fault| fault.in_file(files.locate(CONFIG_FILE)))?;
    let download_bytes = model.source_bytes().saturating_sub(files.cached_bytes());
    Ok(Estimate { config, manifest, download_bytes })
}

pub(crate) fn read_config(files: &Files) -> Result<(Value, Model)> {
    let at = files.locate(CONFIG_FILE);
    let missing = || match files {
        Files::Folder(_) => Error::checkpoint(&at, "missing, so this is not a checkpoint folder"),
        Files::Hub(_) => Error::checkpoint(&at, "not found; check the model's name and revision"),
    };
    let config = files.read_json(CONFIG_FILE)?.ok_or_else(missing)?;
    let model = Model::from_config(&config).map_err(|fault| fault.in_file(at))?;
    Ok((config, model))
}

/// A container's layout, with the source of every tensor.
pub(crate) struct Plan {
    pub manifest: Manifest,
    /// A span for each trunk entry.
    pub trunk: Input,
    /// For each bank, the three matrices of each expert.
    pub banks: Vec<Input>,
    pub shards: Shards,
}

/// What the trunk or a bank is made from. It is empty while any of its shards is awaited.
pub(crate) struct Input {
    pub spans: Vec<Span>,
    pub shards: BTreeSet<Arc<str>>,
}

impl Input {
    fn new(bound: impl Iterator<Item = Result<Option<Span>>>) -> Result<Self> {
        let bound: Vec<_> = bound.collect::<Result<_>>()?;
        let spans = bound.into_iter().collect::<Option<Vec<_>>>().unwrap_or_default();
        let mut shards = BTreeSet::new();
        shards.extend(spans.iter().flat_map(Span::shards).cloned());
        Ok(Self { spans, shards })
    }

    pub fn is_awaited(&self) -> bool {
        self.spans.is_empty()
    }
}

impl Plan {
    /// Binds every tensor, so that a missing or misshapen one fails before hours of work.
    pub fn new(
        files: &Files,
        model: &Model,
        mut source: Checkpoint,
        options: &Options,
    ) -> Result<Self> {
        let count = model.layers.len();
        if let Some(layer) = options.layers.iter().flat_map(|l| l.iter()).find(|&l| l >= count) {
            let reason = format!("there is no layer {layer}: the model has 0 to {}", count - 1);
            return Err(Error::Usage(reason));
        }
        let tensors = model.tensors().into_iter().chain(&model.vision);
        let trunk = Input::new(tensors.map(|tensor| {
            (!source.awaits(&tensor.name)).then(|| source.bind(tensor)).transpose()
        }))?;
        let mut banks = Vec::new();
        for (_, moe) in model.moe_layers() {
            let matrices = (0..moe.experts).flat_map(|expert| Part::ALL.map(|part| (expert, part)));
            banks.push(Input::new(matrices.map(|(expert, part)| {
                let is_here = !source.awaits(&moe.source(expert, part).name);
                is_here.then(|| source.bind_expert(moe, expert, part)).transpose()
            }))?);
        }
        source.check_leftovers(model)?;
        if options.lossless && trunk.is_awaited() {
            // The layout depends on the type of every trunk tensor.
            source.shards.check_none_awaited(files)?;
        }

        let packed = source.is_packed(&model.moe().source(0, Part::Gate).name);
        let settings =
            options.settings(if packed { ExpertFormat::Mxfp4 } else { ExpertFormat::Bf16 });
        let manifest = Manifest::predict(model, &settings).and_then(|predicted| {
            // Only F32 keeps a tensor exactly that the release does not have in bfloat16.
            let mut spans = trunk.spans.iter();
            let storage = |tensor: &Tensor| match spans.next().map(|span| span.encoding) {
                Some(encoding) if options.lossless && encoding != Encoding::Bf16 => Storage::F32,
                _ => predicted.entry(tensor).storage,
            };
            Manifest::lay_out(model, settings.experts, storage)
        });
        let manifest = manifest.map_err(|fault| fault.in_file(files.locate(CONFIG_FILE)))?;
        if settings.experts == ExpertFormat::Vq(Vq::VQ2R) {
            tracing::warn!("2-bit experts have nearly twice the error of 3-bit ones");
        }
        if settings.trunk == Some(Storage::Q3G) {
            tracing::warn!("a 3-bit trunk costs much quality and saves little memory");
        }
        let is_narrow = |layer| !deferred(&manifest, layer).is_empty();
        let is_lossy = settings.experts.vq().is_some() || (0..count).any(is_narrow);
        if options.calibration.is_some() && !is_lossy {
            let reason = "calibration needs quantized experts, or a trunk of 3 or 4 bits";
            return Err(Error::Usage(reason.into()));
        }
        Ok(Self { manifest, trunk, banks, shards: source.shards })
    }

    pub fn inputs(&self) -> impl Iterator<Item = &Input> {
        std::iter::once(&self.trunk).chain(&self.banks)
    }

    /// The encoder's version is no part of it: layers from two versions make a sound container,
    /// and an upgrade must not cost anyone their hours.
    pub fn recipe(
        &self,
        options: &Options,
        calibration: Option<&Calibration>,
        origin: Origin,
    ) -> (Recipe, Share) {
        let mut settings = self.manifest.quantization();
        if self.manifest.record_layout().format().vq().is_some() {
            settings = format!("{settings}, effort {}", options.effort.name());
        }
        if let Some(calibration) = calibration {
            settings += &format!(", calibrated on {calibration}");
        }
        let seal = |digest: Sha256| {
            let digest = digest.chain_update(self.manifest.to_json().to_string());
            hex(&digest.chain_update(&settings).finalize())
        };
        let digests = &self.shards.digests;
        let fingerprint = seal(digests.values().fold(Sha256::new(), Sha256::chain_update));
        let shards = digests.iter().map(|(name, digest)| (name.to_string(), hex(digest))).collect();
        let share = Share { layout: seal(Sha256::new()), settings: settings.clone(), shards };
        (Recipe { fingerprint, settings, origin }, share)
    }
}
