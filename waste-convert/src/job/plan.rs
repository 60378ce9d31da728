//! What a conversion will write, and where in the source each part of it is.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use sha2::{Digest, Sha256};
use waste_format::{
    ExpertFormat, FieldError, Manifest, Model, NgramHash, Part, Role, Settings, Storage,
    TableSealer, Tensor, TrunkEntry,
};

use super::output::{OutputRecords, Recipe, RunRecord, earlier};
use super::stored_head::{HeadComparison, StoredHead};
use crate::encode::formats;
use crate::hex::hex;
use crate::hub::Origin;
use crate::progress::Reporter;
use crate::source::side_files::{SideFiles, token_map};
use crate::source::{
    CONFIG_FILE, Checkpoint, Prefetch, Shards, SourceFiles, Span, TableSource, UnboundTensors,
};
use crate::{Effort, Error, Options, Result};

/// A container's layout, with the source of every tensor.
pub(super) struct Plan {
    pub manifest: Manifest,
    /// A span for each trunk entry.
    pub trunk: SourceSpans,
    /// For each bank, the three matrices of each expert.
    pub banks: Vec<SourceSpans>,
    /// The source of each n-gram table, unless any of its shards is pending.
    pub tables: Vec<Option<TableSource>>,
    pub shards: Shards,
    pub unbound: UnboundTensors,
    /// Whether a partly written trunk is sure to have this layout.
    pub can_resume_trunk: bool,
    /// The layout that the config describes, which differs from `manifest` if the checkpoint has a
    /// [`StoredHead`], or a table in an unusual encoding. The fingerprint is taken from this one,
    /// because a run that lacks some shards cannot know the other, and its banks are the same either
    /// way.
    described: Manifest,
}

/// The spans that the trunk or a bank is made from. It is empty while any of their shards is
/// pending.
#[derive(Default)]
pub(super) struct SourceSpans {
    pub spans: Vec<Span>,
    pub shards: BTreeSet<Arc<str>>,
}

/// The part of one layer that a run has to write.
pub(super) struct LayerWork {
    pub layer: usize,
    /// The numbers of the trunk entries that calibration writes with this layer.
    pub trunk: Vec<usize>,
    /// The number of its bank, if that is to be written.
    pub bank: Option<usize>,
    /// Its n-gram table, if that is to be written.
    pub table: Option<TableWork>,
}

/// The rest of an n-gram table.
#[derive(Clone, Copy)]
pub(super) struct TableWork {
    /// The number of the table.
    pub number: usize,
    /// The state after the pages that an earlier run wrote.
    pub written: TableSealer,
}

impl SourceSpans {
    fn new(bound: impl Iterator<Item = Result<Option<Span>>>) -> Result<Self> {
        let bound: Vec<_> = bound.collect::<Result<_>>()?;
        let spans = bound.into_iter().collect::<Option<Vec<_>>>().unwrap_or_default();
        let mut shards = BTreeSet::new();
        shards.extend(spans.iter().flat_map(Span::shards).cloned());
        Ok(Self { spans, shards })
    }

    pub fn is_pending(&self) -> bool {
        self.spans.is_empty()
    }
}

impl Plan {
    /// Binds every tensor, so that a missing or misshapen one fails before hours of work.
    pub fn new(
        files: &Arc<SourceFiles>,
        model: &Model,
        source: Checkpoint,
        out: &Path,
        options: &Options,
        reporter: &mut Reporter,
    ) -> Result<Self> {
        let count = model.layers.len();
        if let Some(layer) = options.layers.iter().flat_map(|l| l.iter()).find(|&l| l >= count) {
            let reason = format!("there is no layer {layer}: the model has 0 to {}", count - 1);
            return Err(Error::Usage(reason));
        }
        let tensors = model.tensors().into_iter().chain(&model.vision);
        let mut trunk = SourceSpans::new(tensors.map(|tensor| {
            (!source.bind_if_pending(&tensor.name)).then(|| source.bind(tensor)).transpose()
        }))?;
        let mut banks = Vec::new();
        for (_, moe) in model.moe_layers() {
            let matrices = (0..moe.experts).flat_map(|expert| Part::ALL.map(|part| (expert, part)));
            banks.push(SourceSpans::new(matrices.map(|(expert, part)| {
                let is_here = !source.bind_expert_if_pending(moe, expert, part);
                is_here.then(|| source.bind_expert(moe, expert, part)).transpose()
            }))?);
        }
        let tables = model.ngram_layers().map(|(layer, ngram)| source.bind_table(layer, ngram));
        let tables = tables.collect::<Result<Vec<_>>>()?;
        let head = StoredHead::bind(model, &source);
        let is_head_pending = head.as_ref().is_some_and(|head| head.span.is_none());
        if options.lossless && trunk.is_pending() {
            // The layout depends on the type of every trunk tensor.
            source.shards.check_none_pending(files)?;
        }

        let settings = options.settings(released_format(&source, out, options));
        let in_config = |fault: FieldError| fault.in_file(files.locate(CONFIG_FILE));
        let predicted = options.predict(model, &settings, files.locate(CONFIG_FILE))?;
        let lay_out = |model: &Model, spans: &[Span]| {
            let mut spans = spans.iter();
            let storage = |tensor: &Tensor| match spans.next().map(Span::same_bytes_as) {
                // Only F32 keeps a tensor exactly that the release does not have in bfloat16.
                Some(format) if options.lossless && format != Some(ExpertFormat::Bf16) => {
                    Storage::F32
                }
                // A head that the config did not call for is stored like the embeddings.
                _ => {
                    predicted
                        .find(&tensor.name)
                        .unwrap_or(predicted.entry(&model.embedding))
                        .storage
                }
            };
            predicted.lay_out_alike(model, storage).map_err(in_config)
        };
        let described = lay_out(model, &trunk.spans)?;
        check_settings(&described, &settings, options)?;

        let (mut manifest, mut can_resume_trunk) = (described.clone(), true);
        if is_head_pending {
            trunk = SourceSpans::default();
        } else if let Some(head) = head.filter(|_| !trunk.is_pending()) {
            let comparison = HeadComparison {
                files,
                shards: &source.shards,
                embedding: &trunk.spans[0],
                tied: &described,
                out,
                skips_trunk: options.skip_trunk,
            };
            if head.is_needed(&comparison, reporter)? {
                let tensors = head.untied.tensors().into_iter().chain(&head.untied.vision);
                trunk = SourceSpans::new(tensors.map(|tensor| source.bind(tensor).map(Some)))?;
                manifest = lay_out(&head.untied, &trunk.spans)?;
                // The head moves the vision tower, which a run without it may have written.
                can_resume_trunk = model.vision.is_empty();
            }
        }
        let manifest = manifest.with_table_formats(|number| match &tables[number] {
            Some(table) if options.lossless => table.exact_format,
            Some(table) => table.exact_format.narrowed(),
            None => described.tables()[number].format,
        });
        let (unbound, shards) = (source.unbound(&options.ignore_tensors), source.shards);
        Ok(Self { manifest, trunk, banks, tables, shards, unbound, can_resume_trunk, described })
    }

    /// All that is converted.
    pub fn spans(&self) -> impl Iterator<Item = &Span> {
        let inputs = std::iter::once(&self.trunk).chain(&self.banks);
        let tables = self.tables.iter().flatten().flat_map(|table| &table.parts);
        inputs.flat_map(|input| &input.spans).chain(tables)
    }

    /// The shards that the conversion reads. Some come more than once.
    pub fn used_shards(&self) -> impl Iterator<Item = &Arc<str>> {
        let inputs = std::iter::once(&self.trunk).chain(&self.banks);
        let tables = (0..self.tables.len()).flat_map(|number| self.table_shards(number));
        inputs.flat_map(|input| &input.shards).chain(tables)
    }

    /// The shards that the table with this number is made from. Some come more than once.
    pub fn table_shards(&self, number: usize) -> impl Iterator<Item = &Arc<str>> {
        self.tables[number].iter().flat_map(|table| {
            table.parts.iter().flat_map(Span::shards).chain(table.constant_shards())
        })
    }

    /// The checked constants of each table, unless their shards are pending or reclaimed.
    pub fn table_hashes(
        &self,
        files: &Arc<SourceFiles>,
        side_files: &SideFiles,
        reporter: &mut Reporter,
    ) -> Result<Vec<Option<NgramHash>>> {
        let is_here = |table: &TableSource| {
            table.constant_shards().all(|name| !self.shards.reclaimed.contains(name))
        };
        let tables: Vec<_> = self.tables.iter().map(|t| t.clone().filter(is_here)).collect();
        if tables.iter().all(Option::is_none) {
            return Ok(vec![None; tables.len()]);
        }
        let model = self.manifest.model().clone();
        let token_map = token_map(&model, side_files, files)?;
        let read = move |files: &SourceFiles| -> Result<Vec<_>> {
            let hash = |table: &TableSource| table.hash(files, &model, token_map.clone());
            tables.iter().map(|table| table.as_ref().map(hash).transpose()).collect()
        };
        Prefetch::one(files, read, reporter)
    }

    /// Warns if what the config does not show takes the container past the size that it is to fit:
    /// a [`StoredHead`], or side files that outgrow their margin.
    pub fn warn_of_excess(&self, options: &Options, side_files: &SideFiles) {
        let side_bytes: usize = side_files.iter().map(|(_, bytes)| bytes.len()).sum();
        let bytes = self.manifest.disk_bytes() + side_bytes as u64;
        if let Some(size) = options.fit.filter(|&size| bytes > size) {
            tracing::warn!(
                "the container takes {} more than it was to fit in, because the checkpoint has an \
                 output head or tokenizer files that its config does not show",
                waste_io::format_size_up(bytes - size)
            );
        }
    }

    /// What identifies this conversion. `calibration` describes the calibration text, if any.
    ///
    /// The encoder's version is no part of it, because layers from two versions make a sound
    /// container, and an upgrade must not cost anyone hours of work. Nor are the ignored tensors,
    /// which change no byte.
    pub fn identity(
        &self,
        options: &Options,
        calibration: Option<String>,
        origin: Origin,
    ) -> OutputRecords {
        let mut settings = self.described.quantization();
        if self.described.record_layout().format().vq().is_some() {
            settings = format!("{settings}, effort {}", options.effort.name());
        }
        if self.described.has_mixed_widths() {
            // This size gives the same widths again, so a refusal can say how to resume.
            settings += &format!(", fit {}", self.described.folder_bytes());
        }
        if let Some(calibration) = calibration {
            settings += &format!(", calibrated on {calibration}");
        }
        let digests = &self.shards.digests;
        let fingerprint = self.fingerprint(digests.values(), &settings);
        let shards = digests.iter().map(|(name, digest)| (name.to_string(), hex(digest))).collect();
        let run = RunRecord {
            layout: self.fingerprint([], &settings),
            settings: settings.clone(),
            shards,
        };
        OutputRecords { recipe: Recipe { fingerprint, settings, origin }, run }
    }

    /// Earlier releases counted the unused shards in the fingerprint. If the conversion in `out`
    /// differs from `recipe` only by that, `recipe` takes over its fingerprint.
    pub fn adopt_fingerprint(
        &self,
        recipe: &mut Recipe,
        files: &Arc<SourceFiles>,
        out: &Path,
        reporter: &mut Reporter,
    ) -> Result<()> {
        if let Some(found) = earlier(out).filter(|found| found.fingerprint != recipe.fingerprint) {
            let digests = self.shards.digests_with_unused(files, reporter)?;
            if self.fingerprint(digests.values(), &recipe.settings) == found.fingerprint {
                recipe.fingerprint = found.fingerprint;
            }
        }
        Ok(())
    }

    fn fingerprint<'a>(
        &self,
        shards: impl IntoIterator<Item = &'a [u8; 32]>,
        settings: &str,
    ) -> String {
        let digest = shards.into_iter().fold(Sha256::new(), Sha256::chain_update);
        let digest = digest.chain_update(self.described.to_json().to_string());
        hex(&digest.chain_update(settings).finalize())
    }
}

/// The format that keeps the experts exactly.
fn released_format(source: &Checkpoint, out: &Path, options: &Options) -> ExpertFormat {
    // Earlier releases stored f16 and f32 experts in bfloat16 if that kept every weight, and a
    // conversion that they began goes on so.
    let is_bf16 = |recipe: Recipe| recipe.settings.starts_with("experts BF16");
    match source.released_format() {
        ExpertFormat::F32 if !options.replace && earlier(out).is_some_and(is_bf16) => {
            ExpertFormat::Bf16
        }
        format => format,
    }
}

/// Warns of settings that cost much quality or space, and refuses calibration if it would change nothing.
fn check_settings(manifest: &Manifest, settings: &Settings, options: &Options) -> Result<()> {
    let encoder = formats::encoder(manifest, manifest.record_layout())?;
    if let Some(warning) = encoder.warning() {
        tracing::warn!("{warning}");
    }
    if settings.experts == ExpertFormat::F32 {
        tracing::warn!(
            "only F32 keeps these experts exactly, at 32 bits a weight, so the container takes {}",
            waste_io::format_size(manifest.disk_bytes())
        );
    }
    if options.effort == Effort::Fast && matches!(settings.experts, ExpertFormat::Trellis(_)) {
        tracing::warn!("the effort has no effect on trellis codes, which have one encoder");
    }
    if settings.trunk == Some(Storage::Q3G) {
        tracing::warn!("a 3-bit trunk costs much quality and saves little memory");
    }
    let mut layers = 0..manifest.model().layers.len();
    if options.calibration.is_some()
        && !encoder.is_lossy()
        && layers.all(|layer| calibrated_entries(manifest, layer).is_empty())
    {
        let reason = "calibration needs quantized experts, or a trunk of 3 or 4 bits";
        return Err(Error::Usage(reason.into()));
    }
    Ok(())
}

/// The numbers of the trunk entries of `layer` that calibration improves. A calibrated conversion
/// writes them with the layer, and not with the rest of the trunk.
pub(super) fn calibrated_entries(manifest: &Manifest, layer: usize) -> Vec<usize> {
    let tensors = manifest.model().layers[layer].tensors().into_iter();
    let names: Vec<_> = tensors.filter(|t| t.role == Role::Matrix).map(|t| &t.name).collect();
    let is_calibrated =
        |entry: &TrunkEntry| entry.storage.bits() < 8 && names.contains(&&entry.name);
    (0..manifest.trunk().len()).filter(|&number| is_calibrated(&manifest.trunk()[number])).collect()
}
