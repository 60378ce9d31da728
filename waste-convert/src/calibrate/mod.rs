//! Fitting the encoding to the activations that a text produces.
//!
//! The text goes through the container as that is written, a layer at a time. So the source is
//! read once, and memory holds one layer's trunk and a few experts.

mod algebra;
mod experts;
mod feedback;
mod streams;
mod text;
mod trunk;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use sha2::{Digest, Sha256};
use waste_format::{AtomicFile, Bank, Manifest, Role, TrunkEntry, VECTOR};
use waste_model::probe::{Probe, Routed, stream_floats};
use waste_model::tokenizer::Tokenizer;

use crate::checkpoint::Weights;
use crate::job::Workshop;
use crate::output::Output;
use crate::recipe::hex;
use crate::side_files::SideFiles;
use crate::trunk::TrunkFile;
use crate::{Error, Result};
pub(crate) use experts::Traffic;
pub(crate) use streams::file_name as streams_file;
use text::Batch;
use trunk::Moments;

/// The numbers of the trunk entries that are written with `layer`: those that calibration improves.
pub(crate) fn deferred(manifest: &Manifest, layer: usize) -> Vec<usize> {
    let tensors = manifest.model().layers[layer].tensors().into_iter();
    let names: Vec<_> = tensors.filter(|t| t.role == Role::Matrix).map(|t| &t.name).collect();
    let is_deferred = |entry: &TrunkEntry| entry.storage.bits() < 8 && names.contains(&&entry.name);
    (0..manifest.trunk().len()).filter(|&number| is_deferred(&manifest.trunk()[number])).collect()
}

/// A text, and the container that it passes through.
pub(crate) struct Calibration<'a> {
    manifest: &'a Manifest,
    batches: Vec<Batch>,
    /// The number of the text's tokens that are used, and their hash.
    identity: (usize, String),
}

impl fmt::Display for Calibration<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "a text of {} tokens with the hash {}", self.identity.0, self.identity.1)
    }
}

impl<'a> Calibration<'a> {
    /// Tokenizes `text` with the tokenizer in `side_files`.
    pub fn new(manifest: &'a Manifest, side_files: &SideFiles, text: &str) -> Result<Self> {
        // Not in the output folder, which must stay as it is if the text is refused.
        let dir = tempfile::tempdir().map_err(Error::io(&std::env::temp_dir()))?;
        for (name, bytes) in side_files {
            let path = dir.path().join(name);
            std::fs::write(&path, bytes).map_err(Error::io(&path))?;
        }
        let unusable =
            |cause| Error::Usage(format!("cannot tokenize the calibration text: {cause}"));
        let vocab = manifest.model().vocab;
        let tokenizer = match Tokenizer::open(dir.path()) {
            Err(waste_model::tokenizer::Error::NoTokenizer { .. }) => {
                return Err(Error::Usage(
                    "cannot tokenize the calibration text: the source has no tokenizer".into(),
                ));
            }
            other => other.map_err(unusable)?,
        };
        tokenizer.check_fit(vocab).map_err(unusable)?;
        let ids = text::encode(&tokenizer, text).map_err(unusable)?;
        if ids.len() < text::MIN_TOKENS {
            return Err(Error::Usage(format!(
                "the calibration text has {} tokens, and needs at least {}",
                ids.len(),
                text::MIN_TOKENS
            )));
        }
        let identity = (ids.len(), hex(&Sha256::digest(bytemuck::cast_slice(&ids))[..8]));
        Ok(Self { manifest, batches: text::batches(&tokenizer, &ids, vocab), identity })
    }

    /// The size of the streams that enter `layer`.
    pub fn stream_bytes(&self, layer: usize) -> u64 {
        let tokens: usize = self.batches.iter().map(|batch| batch.ids.len()).sum();
        (4 * tokens * stream_floats(self.manifest.model(), layer)) as u64
    }

    /// The layers that the text has yet to pass, once the trunk's file is there, and how many
    /// leading layers have their final trunk entries.
    ///
    /// It goes on from the streams that an earlier run left. If a bank before those is lost, it
    /// starts over, but encodes only what is missing.
    pub fn remaining(&self, output: &Output) -> (Range<usize>, usize) {
        let (manifest, count) = (self.manifest, self.manifest.model().layers.len());
        let missing = manifest.banks().iter().filter(|bank| !output.has_layer(manifest, bank));
        let missing: Vec<usize> = missing.map(|bank| bank.layer).collect();
        let has_streams =
            |&layer: &usize| output.size(&streams_file(layer)) == self.stream_bytes(layer);
        let latest = |most: usize| (1..=most).rfind(has_streams).unwrap_or(0);
        let first = latest(missing.first().copied().unwrap_or(count));
        match output.is_trunk_sealed() {
            true => (first..missing.last().map_or(0, |last| last + 1), count),
            false => (first..count, latest(count)),
        }
    }

    /// Writes a layer's `deferred` trunk entries, then its bank if `experts` is given to do that,
    /// then the streams that leave it. An interrupted layer starts again from its plain trunk.
    pub fn layer(
        &self,
        shop: &mut Workshop,
        output: &Output,
        layer: usize,
        deferred: &[usize],
        experts: Option<impl FnOnce(&mut Workshop, Option<&Traffic>) -> Result<()>>,
    ) -> Result<()> {
        let manifest = self.manifest;
        let mut trunk = TrunkFile::reopen(output)?;
        let mut held = BTreeMap::new();
        for entry in deferred.iter().map(|&number| &manifest.trunk()[number]) {
            let mut pieces = Vec::new();
            for row in crate::trunk::piece_starts(entry) {
                let weights = shop.next()?;
                let (values, scales) = crate::trunk::encode(shop, entry, &weights)?;
                trunk.write(entry, row, &values, &scales)?;
                shop.reporter.advance(weights.span.bytes())?;
                pieces.push(Piece { row, weights, scales });
            }
            held.insert(entry.name.as_str(), (entry, pieces));
        }

        if let Some(experts) = experts {
            let is_quantized = manifest.record_layout().format().vq().is_some();
            let traffic = is_quantized.then(|| self.traffic(shop, output, layer)).transpose()?;
            experts(shop, traffic.as_ref())?;
        }

        let mut next = AtomicFile::create(&output.path(&streams_file(layer + 1)))?;
        let mut all_moments = Vec::<Moments>::new();
        let bank = manifest.banks().iter().find(|bank| bank.layer == layer);
        let codebooks = bank.map(|bank: &Bank| output.codebooks(manifest, bank)).transpose()?;
        self.for_batches(
            shop,
            output,
            layer,
            codebooks.as_deref(),
            |shop, probe, batch, stream| {
                let watch = |tensors: &[&str], x: &[f32]| {
                    let Some((entry, _)) = tensors.iter().find_map(|name| held.get(name)) else {
                        return;
                    };
                    let place = all_moments.iter().position(|moments| moments.tensors == tensors);
                    let place = place.unwrap_or_else(|| {
                        let tensors = tensors.iter().map(|&name| name.to_owned()).collect();
                        all_moments.push(Moments::new(tensors, entry.cols));
                        all_moments.len() - 1
                    });
                    let moments = &mut all_moments[place];
                    shop.pool.install(|| moments.add(x));
                };
                let stream = probe.advance(&batch.windows, stream, watch)?;
                Ok(next.append(bytemuck::cast_slice(&stream))?)
            },
        )?;

        for mut moments in all_moments {
            let tensors = std::mem::take(&mut moments.tensors);
            let panels = shop.pool.install(|| moments.into_feedback());
            for (entry, pieces) in tensors.iter().filter_map(|name| held.remove(name.as_str())) {
                for Piece { row, weights, scales } in pieces {
                    let mut values = vec![0; weights.span.elements / entry.cols * entry.row_bytes];
                    shop.pool
                        .install(|| trunk::round(entry, &weights, &panels, &scales, &mut values))?;
                    trunk.write(entry, row, &values, &scales)?;
                    shop.reporter.report()?;
                }
            }
        }
        trunk.sync()?;
        next.commit()?;
        output.remove(&streams_file(layer))
    }

    fn traffic(&self, shop: &mut Workshop, output: &Output, layer: usize) -> Result<Traffic> {
        let mut routed = Routed::default();
        self.for_batches(shop, output, layer, None, |_, probe, batch, stream| {
            Ok(probe.preview(&batch.windows, stream, &mut routed)?)
        })?;
        Ok(shop.pool.install(|| Traffic::new(self.manifest.model(), routed)))
    }

    /// Calls `work` with each batch and its streams as they enter `layer`.
    fn for_batches(
        &self,
        shop: &mut Workshop,
        output: &Output,
        layer: usize,
        codebooks: Option<&[[u16; VECTOR]]>,
        mut work: impl FnMut(&Workshop, &mut Probe, &Batch, &[f32]) -> Result<()>,
    ) -> Result<()> {
        let threads = shop.pool.current_num_threads();
        let mut probe = Probe::open(self.manifest, output.dir(), layer, codebooks, threads)?;
        let open = || streams::Reader::open(output.path(&streams_file(layer)));
        let mut reader = (layer > 0).then(open).transpose()?;
        let floats = stream_floats(self.manifest.model(), layer);
        for batch in &self.batches {
            let stream = match &mut reader {
                Some(reader) => reader.next(batch.ids.len() * floats)?,
                None => probe.embed(&batch.ids)?,
            };
            work(shop, &mut probe, batch, &stream)?;
            shop.reporter.report()?;
        }
        Ok(())
    }
}

/// Some rows of a deferred trunk entry, with the scales of their plain encoding.
struct Piece {
    row: usize,
    weights: Weights,
    scales: Vec<u8>,
}
