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

use waste_format::{AtomicFile, Bank, Manifest, Role, TrunkEntry, VECTOR};
use waste_model::probe::{Probe, Routed, stream_floats};
use waste_model::tokenizer::Tokenizer;

use crate::checkpoint::Weights;
use crate::job::Workshop;
use crate::output::Output;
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
}

impl<'a> Calibration<'a> {
    /// Tokenizes `text` with the tokenizer that `output` holds.
    pub fn new(manifest: &'a Manifest, output: &Output, text: &str) -> Result<Self> {
        let unusable =
            |cause| Error::Usage(format!("cannot tokenize the calibration text: {cause}"));
        let vocab = manifest.model().vocab;
        let tokenizer = Tokenizer::open(output.dir()).map_err(unusable)?;
        tokenizer.check_fit(vocab).map_err(unusable)?;
        let ids = text::encode(&tokenizer, text).map_err(unusable)?;
        if ids.len() < text::MIN_TOKENS {
            return Err(Error::Usage(format!(
                "the calibration text has {} tokens, and needs at least {}",
                ids.len(),
                text::MIN_TOKENS
            )));
        }
        Ok(Self { manifest, batches: text::batches(&tokenizer, &ids, vocab) })
    }

    /// The size of the streams that enter `layer`.
    pub fn stream_bytes(&self, layer: usize) -> u64 {
        let tokens: usize = self.batches.iter().map(|batch| batch.ids.len()).sum();
        (4 * tokens * stream_floats(self.manifest.model(), layer)) as u64
    }

    /// The layer to go on with: the last whose streams an earlier run left, if every bank before
    /// it is there.
    pub fn first_layer(&self, output: &Output) -> usize {
        let (manifest, layers) = (self.manifest, self.manifest.model().layers.len());
        let missing = manifest.banks().iter().find(|bank| !output.has_layer(manifest, bank));
        let is_there =
            |&layer: &usize| output.size(&streams_file(layer)) == self.stream_bytes(layer);
        (1..=missing.map_or(layers, |bank| bank.layer)).rfind(is_there).unwrap_or(0)
    }

    /// Writes a layer's deferred trunk entries, then its bank if `experts` is given to do that,
    /// then the streams that leave it. An interrupted layer starts again from its plain trunk.
    pub fn layer(
        &self,
        shop: &mut Workshop,
        output: &Output,
        layer: usize,
        experts: Option<impl FnOnce(&mut Workshop, Option<&Traffic>) -> Result<()>>,
    ) -> Result<()> {
        let manifest = self.manifest;
        let mut trunk = TrunkFile::reopen(output)?;
        let mut held = BTreeMap::new();
        for entry in deferred(manifest, layer).into_iter().map(|number| &manifest.trunk()[number]) {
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
