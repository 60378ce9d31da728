//! Running a calibration text through the container while that is written, one layer at a time.
//!
//! The source is thus read only once, and memory holds one layer's trunk and a few experts. The
//! arithmetic is in [`crate::encode::calibrate`].

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use sha2::{Digest, Sha256};
use waste_format::{AtomicFile, CODEBOOKS_FILE, Manifest, VECTOR};
use waste_model::probe::{Input, Probe, Routed, stream_floats};

use super::bank::BankWriter;
use super::output::{ActivationReader, Output, activations_file};
use super::plan::LayerWork;
use super::trunk::{TrunkFile, chunk_starts};
use crate::encode::ConversionContext;
use crate::encode::calibrate::RoutedInputs;
use crate::encode::calibrate::text::{self, Batch};
use crate::encode::calibrate::trunk::{Moments, round};
use crate::encode::trunk::encode;
use crate::hex::hex;
use crate::source::Weights;
use crate::source::side_files::{SideFiles, open_tokenizer};
use crate::{Error, Result};

/// A text, and the container that it passes through.
pub(super) struct Calibration<'a> {
    manifest: &'a Manifest,
    batches: Vec<Batch>,
    /// How many of the text's tokens are used.
    tokens: usize,
    /// The hash of those tokens.
    hash: String,
}

impl fmt::Display for Calibration<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "a text of {} tokens with the hash {}", self.tokens, self.hash)
    }
}

impl<'a> Calibration<'a> {
    /// Tokenizes `text` with the tokenizer in `side_files`.
    pub fn new(manifest: &'a Manifest, side_files: &SideFiles, text: &str) -> Result<Self> {
        let unusable =
            |cause| Error::Usage(format!("cannot tokenize the calibration text: {cause}"));
        let vocab = manifest.model().vocab;
        let missing = || {
            Error::Usage("cannot tokenize the calibration text: the source has no tokenizer".into())
        };
        let tokenizer = open_tokenizer(side_files)?.ok_or_else(missing)?.map_err(unusable)?;
        tokenizer.check_fit(vocab.min(tokenizer.vocab_size())).map_err(unusable)?;
        let mut ids = text::encode(&tokenizer, text).map_err(unusable)?;
        // The model may have no rows for some added words.
        ids.retain(|&id| (id as usize) < vocab);
        if ids.len() < text::MIN_TOKENS {
            return Err(Error::Usage(format!(
                "the calibration text has {} tokens, and needs at least {}",
                ids.len(),
                text::MIN_TOKENS
            )));
        }
        let hash = hex(&Sha256::digest(bytemuck::cast_slice(&ids))[..8]);
        Ok(Self {
            manifest,
            batches: text::batches(&tokenizer, &ids, vocab),
            tokens: ids.len(),
            hash,
        })
    }

    /// The size of the activations that enter `layer`.
    pub fn activation_bytes(&self, layer: usize) -> u64 {
        let tokens: usize = self.batches.iter().map(|batch| batch.ids.len()).sum();
        (4 * tokens * stream_floats(self.manifest.model(), layer)) as u64
    }

    /// Given a written trunk, returns the layers that the text has yet to pass through, and the
    /// number of leading layers whose trunk entries are already calibrated.
    ///
    /// The text goes on from the activations that an earlier run left. If a bank or a table before
    /// those is lost, it starts over, but only what is missing is encoded.
    pub fn remaining(&self, output: &Output) -> (Range<usize>, usize) {
        let (manifest, count) = (self.manifest, self.manifest.model().layers.len());
        let missing = manifest.banks().iter().filter(|bank| !output.has_layer(manifest, bank));
        let tables = manifest.tables().iter().filter(|t| !output.has_table(manifest.model(), t));
        let mut missing: Vec<usize> =
            missing.map(|bank| bank.layer).chain(tables.map(|table| table.layer)).collect();
        missing.sort_unstable();
        let has_activations =
            |&layer: &usize| output.size(&activations_file(layer)) == self.activation_bytes(layer);
        let latest = |most: usize| (1..=most).rfind(has_activations).unwrap_or(0);
        let first = latest(missing.first().copied().unwrap_or(count));
        match output.has_trunk_checksum() {
            true => (first..missing.last().map_or(0, |last| last + 1), count),
            false => (first..count, latest(count)),
        }
    }

    /// Writes a layer's calibrated trunk entries, then its bank if that is to be written, and then
    /// the activations that leave the layer. The entries are first written with plain rounding, so
    /// that the layer can run, and an interrupted layer starts again from there.
    pub fn write_layer(
        &self,
        cx: &mut ConversionContext,
        output: &Output,
        banks: &mut BankWriter,
        work: &LayerWork,
    ) -> Result<()> {
        let layer = work.layer;
        let manifest = self.manifest;
        let mut trunk = TrunkFile::reopen(output)?;
        let mut held = BTreeMap::new();
        for entry in work.trunk.iter().map(|&number| &manifest.trunk()[number]) {
            let mut chunks = Vec::new();
            for row in chunk_starts(entry) {
                let weights = cx.next_weights()?;
                let rows = encode(cx, entry, &weights)?;
                trunk.write(entry, row, &rows)?;
                cx.reporter.advance(weights.span.bytes())?;
                chunks.push(HeldRows { row, weights, scales: rows.scales });
            }
            held.insert(entry.name.as_str(), (entry, chunks));
        }

        if let Some(bank) = work.bank {
            let is_lossy = banks.encoder.is_lossy();
            let inputs = is_lossy.then(|| self.routed_inputs(cx, output, layer)).transpose()?;
            banks.write(cx, output, &manifest.banks()[bank], inputs.as_ref())?;
        }

        let mut next = AtomicFile::create(&output.path(&activations_file(layer + 1)))?;
        let mut all_moments = Vec::<Moments>::new();
        let bank = manifest.banks().iter().find(|bank| bank.layer == layer);
        let codebooks = match bank {
            None => None,
            Some(_) if manifest.codebook_bytes() == 0 => Some(Vec::new()),
            Some(bank) => {
                let (bytes, origin) =
                    (output.codebook_records(manifest, bank)?, output.path(CODEBOOKS_FILE));
                Some(banks.encoder.parse_codebooks(layer, &bytes, &origin)?)
            }
        };
        self.for_batches(cx, output, layer, codebooks.as_deref(), |cx, probe, input| {
            let watch = |tensors: &[&str], x: &[f32]| {
                let Some((entry, _)) = tensors.iter().find_map(|name| held.get(name)) else {
                    return;
                };
                let place = all_moments.iter().position(|moments| moments.tensors == tensors);
                let place = place.unwrap_or_else(|| {
                    let tensors = tensors.iter().map(|&name| name.to_owned()).collect();
                    all_moments.push(Moments::new(tensors, entry));
                    all_moments.len() - 1
                });
                let moments = &mut all_moments[place];
                cx.pool.install(|| moments.add(x));
            };
            let stream = probe.advance(input, watch)?;
            Ok(next.append(bytemuck::cast_slice(&stream))?)
        })?;

        for mut moments in all_moments {
            let tensors = std::mem::take(&mut moments.tensors);
            let panels = cx.pool.install(|| moments.into_feedback());
            for (entry, chunks) in tensors.iter().filter_map(|name| held.remove(name.as_str())) {
                for HeldRows { row, weights, scales } in chunks {
                    let rows = cx.pool.install(|| round(entry, &weights, &panels, scales))?;
                    trunk.write(entry, row, &rows)?;
                    cx.reporter.report()?;
                }
            }
        }
        trunk.sync()?;
        next.commit()?;
        output.remove(&activations_file(layer))
    }

    fn routed_inputs(
        &self,
        cx: &mut ConversionContext,
        output: &Output,
        layer: usize,
    ) -> Result<RoutedInputs> {
        let mut routed = Routed::default();
        self.for_batches(cx, output, layer, None, |_, probe, input| {
            Ok(probe.preview(input, &mut routed)?)
        })?;
        Ok(cx.pool.install(|| RoutedInputs::new(self.manifest.model(), routed)))
    }

    /// Calls `work` with each batch and its activations as they enter `layer`.
    fn for_batches(
        &self,
        cx: &mut ConversionContext,
        output: &Output,
        layer: usize,
        codebooks: Option<&[[u16; VECTOR]]>,
        mut work: impl FnMut(&ConversionContext, &mut Probe, Input) -> Result<()>,
    ) -> Result<()> {
        let threads = cx.pool.current_num_threads();
        let mut probe = Probe::open(self.manifest, output.dir(), layer, codebooks, threads)?;
        let open = || ActivationReader::open(output.path(&activations_file(layer)));
        let mut reader = (layer > 0).then(open).transpose()?;
        let floats = stream_floats(self.manifest.model(), layer);
        for batch in &self.batches {
            let stream = match &mut reader {
                Some(reader) => reader.next(batch.ids.len() * floats)?,
                None => probe.embed(&batch.ids)?,
            };
            work(
                cx,
                &mut probe,
                Input { windows: &batch.windows, ids: &batch.ids, stream: &stream },
            )?;
            cx.reporter.report()?;
        }
        Ok(())
    }
}

/// Some rows of a trunk entry that wait to be calibrated, with the scales of their plain encoding.
struct HeldRows {
    row: usize,
    weights: Weights,
    scales: Vec<u8>,
}
