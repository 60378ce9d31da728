//! Binding tensors by their description, and reading the resident ones.

use std::ops::Range;

use crc32fast::Hasher;
use parking_lot::Mutex;
use waste_format::{Manifest, Tensor, TrunkEntry};
use waste_io::{AlignedBuf, DirectFile};
use waste_kernels::{Backend, Engine, Sizes};

use super::check::{Floats, floats, is_finite};
use super::{Streamed, Trunk, Weight, not_finite};
use crate::Result;
use crate::observer::{Observer, Stage, report};

/// Threads that read the trunk, each through a buffer of one piece.
const READERS: usize = 4;
const PIECE: usize = 2 << 20;
/// Pieces between two reports of progress.
const ROUND: usize = 128;

/// A range of the file that goes to the next free place in memory.
struct Section<'a> {
    entry: &'a TrunkEntry,
    file: Range<u64>,
    start: usize,
    floats: Floats,
}

/// The part of a section that one thread reads and checks at a time.
struct Piece<'a> {
    section: usize,
    offset: u64,
    bytes: &'a mut [u8],
    crc: Hasher,
}

/// Gives each tensor its place, then reads them all.
pub(crate) struct Binder<'a> {
    manifest: &'a Manifest,
    file: &'a DirectFile,
    /// The matrices of the layer being bound that stay on disk.
    pub streamed: Option<&'a Streamed>,
    sections: Vec<Section<'a>>,
    end: usize,
}

impl<'a> Binder<'a> {
    pub fn new(manifest: &'a Manifest, file: &'a DirectFile) -> Self {
        Self { manifest, file, streamed: None, sections: Vec::new(), end: 0 }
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

    /// Reserves a matrix's place. [`read`](Self::read) fills it.
    pub fn matrix(&mut self, tensor: &Tensor) -> Weight {
        let entry = self.manifest.entry(tensor);
        let parts = [entry.values.clone(), entry.scales.clone()];
        let streamed = self.streamed.filter(|layer| layer.entries.contains(entry));
        let [values, scales] = [0, 1].map(|part| match streamed {
            Some(layer) => layer.window.place(&parts[part]),
            None => self.place(entry, parts[part].clone(), floats(entry)[part]),
        });
        Weight {
            name: tensor.name.as_str().into(),
            storage: entry.storage,
            shape: [entry.rows, entry.cols],
            group: entry.group,
            is_streamed: streamed.is_some(),
            values,
            scales,
        }
    }

    fn place(&mut self, entry: &'a TrunkEntry, file: Range<u64>, floats: Floats) -> Range<usize> {
        let start = self.end;
        let end = start + (file.end - file.start) as usize;
        self.sections.push(Section { entry, file, start, floats });
        self.end = end.next_multiple_of(64);
        start..end
    }

    pub fn read(self, observer: &mut dyn Observer) -> Result<Trunk> {
        let mut memory = AlignedBuf::zeroed(self.end)?;
        let (mut rest, mut pieces) = (&mut memory[..], Vec::new());
        for (number, section) in self.sections.iter().enumerate().rev() {
            let bytes = rest.split_off_mut(section.start..).expect("sections lie in order");
            let bytes = &mut bytes[..(section.file.end - section.file.start) as usize];
            let parts = bytes.chunks_mut(PIECE).zip((section.file.start..).step_by(PIECE));
            let piece =
                |(bytes, offset)| Piece { section: number, offset, bytes, crc: Hasher::new() };
            pieces.extend(parts.map(piece));
        }
        pieces.sort_unstable_by_key(|piece| piece.offset);

        let readers = Engine::new(Backend::portable(), READERS, Sizes::default(), |_| {});
        let mut readers = readers.map_err(|cause| waste_io::Error::Spawn { cause })?;
        let (mut done, total) = (0, pieces.iter().map(|piece| piece.bytes.len()).sum());
        for round in pieces.chunks_mut(ROUND) {
            report(observer, Stage::Trunk, done, total)?;
            let outcome = Mutex::new(Ok(()));
            let pieces = round.iter_mut().take_while(|_| outcome.lock().is_ok());
            readers.for_each(pieces, |_, piece| {
                if let Err(error) = self.read_piece(piece) {
                    *outcome.lock() = Err(error);
                }
            });
            outcome.into_inner()?;
            done += round.iter().map(|piece| piece.bytes.len()).sum::<usize>();
        }
        self.check_crcs(pieces)?;
        report(observer, Stage::Trunk, total, total)?;
        Ok(Trunk(memory))
    }

    fn read_piece(&self, piece: &mut Piece) -> Result<()> {
        let Section { entry, floats, .. } = self.sections[piece.section];
        self.file.read_exact_at(piece.bytes, piece.offset)?;
        if entry.crc.is_some() {
            piece.crc.update(piece.bytes);
        }
        match is_finite(piece.bytes, floats) {
            true => Ok(()),
            false => Err(not_finite(self.file.path(), entry)),
        }
    }

    /// Joins the CRCs of each matrix's pieces. Its two sections are neighbours, values first.
    fn check_crcs(&self, mut pieces: Vec<Piece>) -> Result<()> {
        pieces.sort_unstable_by_key(|piece| (piece.section, piece.offset));
        for matrix in pieces.chunk_by(|a, b| a.section / 2 == b.section / 2) {
            let mut crc = Hasher::new();
            matrix.iter().for_each(|piece| crc.combine(&piece.crc));
            self.sections[matrix[0].section].entry.check_crc(self.file.path(), crc.finalize())?;
        }
        Ok(())
    }
}
