//! Binding tensors by their description, and reading the resident ones.

use std::collections::HashMap;
use std::ops::Range;

use crc32fast::Hasher;
use parking_lot::Mutex;
use waste_format::{Manifest, Tensor, TrunkEntry};
use waste_io::{ALIGN, AlignedBuf, DirectFile};
use waste_kernels::{Backend, Engine, Sizes};

use super::check::is_finite;
use super::{Home, StreamedLayer, Trunk, Weight, not_finite};
use crate::Result;
use crate::observer::{Observer, Stage, report};
use crate::weights::formats::{FloatLayout, TrunkFormat};

/// Threads that read the trunk, a chunk at a time.
const READERS: usize = 4;
const CHUNK: usize = 2 << 20;
/// Chunks between two reports of progress.
const ROUND: usize = 128;

/// Whether a range of the file gets a place with the same offset within a page, so that it can be read
/// without a copy. Small ones are not worth the padding.
fn is_read_in_place(file: &Range<u64>) -> bool {
    file.end - file.start >= CHUNK as u64 && file.start.is_multiple_of(64)
}

/// The most bytes that lie unused between the resident matrices.
pub(crate) fn padding_bytes(manifest: &Manifest) -> u64 {
    let parts = manifest.trunk().iter().flat_map(|entry| [&entry.values, &entry.scales]);
    (parts.filter(|part| is_read_in_place(part)).count() * ALIGN) as u64
}

/// A range of the file that goes to the next free place in memory.
struct Section<'a> {
    entry: &'a TrunkEntry,
    file: Range<u64>,
    start: usize,
    floats: Option<FloatLayout>,
}

/// The part of a section that one thread reads and checks at a time.
struct Chunk<'a> {
    section: usize,
    offset: u64,
    bytes: &'a mut [u8],
    crc: Hasher,
}

/// Loads the trunk in two steps. The layers first ask it for their tensors, which gives each matrix a
/// place in memory. Then it reads all the matrices at once.
pub(crate) struct TrunkLoader<'a> {
    manifest: &'a Manifest,
    file: &'a DirectFile,
    /// The format of each tensor that the model may use, by name.
    formats: HashMap<&'a str, TrunkFormat>,
    /// The matrices of the layer being bound that stay on disk.
    pub streamed: Option<&'a StreamedLayer>,
    /// The names of the matrices that the GPU holds, in ascending order.
    pub on_gpu: &'a [String],
    sections: Vec<Section<'a>>,
    end: usize,
}

impl<'a> TrunkLoader<'a> {
    pub fn new(manifest: &'a Manifest, file: &'a DirectFile) -> Result<Self> {
        let tensors = manifest.model().tensors().into_iter().chain(&manifest.model().vision);
        let entries = tensors.filter_map(|tensor| manifest.find(&tensor.name));
        let formats = entries.map(|entry| Ok((entry.name.as_str(), TrunkFormat::of(entry)?)));
        let formats = formats.collect::<Result<_>>()?;
        Ok(Self {
            manifest,
            file,
            formats,
            streamed: None,
            on_gpu: &[],
            sections: Vec::new(),
            end: 0,
        })
    }

    /// Reads a small F32 tensor at once.
    pub fn vector(&self, tensor: &Tensor) -> Result<Vec<f32>> {
        let entry = self.manifest.entry(tensor);
        // The checksum also covers any values beyond those that the model uses.
        let mut values = vec![0.0f32; entry.crc.map_or(tensor.elements(), |_| entry.elements())];
        let bytes = bytemuck::cast_slice_mut(&mut values);
        self.file.read_exact_at(bytes, entry.values.start)?;
        entry.check_crc(self.file.path(), crc32fast::hash(bytes))?;
        values.truncate(tensor.elements());
        match values.iter().all(|value| value.is_finite()) {
            true => Ok(values),
            false => Err(not_finite(self.file.path(), entry)),
        }
    }

    /// The file that it reads.
    pub fn path(&self) -> &std::path::Path {
        self.file.path()
    }

    /// The model whose trunk this loads.
    pub fn model(&self) -> &waste_format::Model {
        self.manifest.model()
    }

    /// Reserves a matrix's place. [`read`](Self::read) fills it.
    pub fn matrix(&mut self, tensor: &Tensor) -> Weight {
        let entry = self.manifest.entry(tensor);
        let format = self.formats[entry.name.as_str()];
        let parts = [entry.values.clone(), entry.scales.clone()];
        let streamed = self.streamed.filter(|layer| layer.entries.contains(entry));
        let (home, [values, scales]) = match (self.on_gpu.binary_search(&entry.name), streamed) {
            (Ok(number), _) => (Home::Gpu(number), [0..0, 0..0]),
            (_, Some(layer)) => (Home::Window, parts.map(|part| layer.window.place(&part))),
            (_, None) => {
                let place =
                    |part: usize| self.place(entry, parts[part].clone(), format.floats()[part]);
                (Home::Resident, [0, 1].map(place))
            }
        };
        Weight {
            name: tensor.name.as_str().into(),
            format,
            rows: entry.rows,
            cols: entry.cols,
            home,
            values,
            scales,
        }
    }

    fn place(
        &mut self,
        entry: &'a TrunkEntry,
        file: Range<u64>,
        floats: Option<FloatLayout>,
    ) -> Range<usize> {
        let mut start = self.end;
        if is_read_in_place(&file) {
            start += (file.start as usize).wrapping_sub(start) % ALIGN;
        }
        let end = start + (file.end - file.start) as usize;
        self.sections.push(Section { entry, file, start, floats });
        self.end = end.next_multiple_of(64);
        start..end
    }

    /// Reads and checks every resident matrix that has been given a place.
    pub fn read(self, observer: &mut dyn Observer) -> Result<Trunk> {
        let mut memory = AlignedBuf::zeroed(self.end)?;
        let (mut rest, mut chunks) = (&mut memory[..], Vec::new());
        for (number, section) in self.sections.iter().enumerate().rev() {
            let bytes = rest.split_off_mut(section.start..).expect("sections lie in order");
            let mut bytes = &mut bytes[..(section.file.end - section.file.start) as usize];
            let mut offset = section.file.start;
            // The first chunk ends on a page, so that the later ones are a single read each.
            let skew = if is_read_in_place(&section.file) { section.start % ALIGN } else { 0 };
            let mut len = CHUNK - skew;
            while !bytes.is_empty() {
                let bytes =
                    bytes.split_off_mut(..len.min(bytes.len())).expect("within the section");
                chunks.push(Chunk { section: number, offset, bytes, crc: Hasher::new() });
                (offset, len) = (offset + len as u64, CHUNK);
            }
        }
        chunks.sort_unstable_by_key(|chunk| chunk.offset);

        let readers = Engine::new(Backend::portable(), READERS, Sizes::default(), |_| {});
        let mut readers = readers.map_err(|cause| waste_io::Error::Spawn { cause })?;
        let (mut done, total) = (0, chunks.iter().map(|chunk| chunk.bytes.len()).sum());
        for round in chunks.chunks_mut(ROUND) {
            report(observer, Stage::Trunk, done, total)?;
            let outcome = Mutex::new(Ok(()));
            let chunks = round.iter_mut().take_while(|_| outcome.lock().is_ok());
            readers.for_each(chunks, |_, chunk| {
                if let Err(error) = self.read_chunk(chunk) {
                    *outcome.lock() = Err(error);
                }
            });
            outcome.into_inner()?;
            done += round.iter().map(|chunk| chunk.bytes.len()).sum::<usize>();
        }
        self.check_crcs(chunks)?;
        report(observer, Stage::Trunk, total, total)?;
        Ok(Trunk(memory))
    }

    fn read_chunk(&self, chunk: &mut Chunk) -> Result<()> {
        let Section { entry, floats, .. } = self.sections[chunk.section];
        self.file.read_exact_at(chunk.bytes, chunk.offset)?;
        if entry.crc.is_some() {
            chunk.crc.update(chunk.bytes);
        }
        match is_finite(chunk.bytes, floats) {
            true => Ok(()),
            false => Err(not_finite(self.file.path(), entry)),
        }
    }

    /// Joins the CRCs of each matrix's chunks. Its two sections are neighbours, values first.
    fn check_crcs(&self, mut chunks: Vec<Chunk>) -> Result<()> {
        chunks.sort_unstable_by_key(|chunk| (chunk.section, chunk.offset));
        for matrix in chunks.chunk_by(|a, b| a.section / 2 == b.section / 2) {
            let mut crc = Hasher::new();
            matrix.iter().for_each(|chunk| crc.combine(&chunk.crc));
            self.sections[matrix[0].section].entry.check_crc(self.file.path(), crc.finalize())?;
        }
        Ok(())
    }
}
