//! The resident weights: binding tensors by description, and reading them.

use std::ops::Range;
use std::sync::Arc;

use crc32fast::Hasher;
use rayon::prelude::*;
use waste_format::{Manifest, Storage, Tensor, TrunkEntry};
use waste_io::{AlignedBuf, DirectFile};
use waste_kernels::Matrix;

use crate::observer::{Observer, Stage, report};
use crate::supported::refused;
use crate::{Error, Result};

/// Threads that read the trunk, each through a buffer of one piece.
const READERS: usize = 4;
const PIECE: usize = 2 << 20;
/// Pieces between two reports of progress.
const ROUND: usize = 128;

/// A matrix of the trunk, by its place in memory.
#[derive(Clone, Debug)]
pub(crate) struct Weight {
    pub name: Arc<str>,
    storage: Storage,
    shape: [usize; 2],
    group: usize,
    values: Range<usize>,
    scales: Range<usize>,
}

impl Weight {
    pub fn rows(&self) -> usize {
        self.shape[0]
    }

    pub fn cols(&self) -> usize {
        self.shape[1]
    }
}

/// Views stored bytes as a matrix. F32 values must be aligned.
pub(crate) fn view<'a>(
    storage: Storage,
    [rows, cols]: [usize; 2],
    group: usize,
    values: &'a [u8],
    scales: &'a [u8],
) -> Matrix<'a> {
    match storage {
        Storage::F32 => Matrix::f32(rows, cols, bytemuck::cast_slice(values)),
        Storage::Bf16 => Matrix::bf16(rows, cols, values),
        Storage::Q3G | Storage::Q4G | Storage::Q8G => {
            Matrix::grouped([rows, cols], storage.bits() as u32, group, values, scales)
        }
        other => refused(&other),
    }
}

/// Every resident matrix, in one allocation.
pub(crate) struct Trunk(AlignedBuf);

impl Trunk {
    pub fn matrix(&self, weight: &Weight) -> Matrix<'_> {
        let (values, scales) = (&self.0[weight.values.clone()], &self.0[weight.scales.clone()]);
        view(weight.storage, weight.shape, weight.group, values, scales)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn lock(&self) -> Result<(), waste_io::Error> {
        self.0.lock()
    }
}

/// A range of the file that goes to the next free place in memory.
struct Section<'a> {
    entry: &'a TrunkEntry,
    file: Range<u64>,
    start: usize,
    /// The size of a float, and the exponent bits of its last two bytes. Integers have none.
    floats: Option<(usize, u16)>,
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
    sections: Vec<Section<'a>>,
    end: usize,
}

impl<'a> Binder<'a> {
    pub fn new(manifest: &'a Manifest, file: &'a DirectFile) -> Self {
        Self { manifest, file, sections: Vec::new(), end: 0 }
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
            false => Err(not_finite(self.file, entry)),
        }
    }

    /// Reserves a matrix's place. [`read`](Self::read) fills it.
    pub fn matrix(&mut self, tensor: &Tensor) -> Weight {
        let entry = self.manifest.entry(tensor);
        let floats = match entry.storage {
            Storage::F32 => Some((4, 0x7f80)),
            Storage::Bf16 => Some((2, 0x7f80)),
            Storage::Q3G | Storage::Q4G | Storage::Q8G => None,
            other => refused(&other),
        };
        Weight {
            name: tensor.name.as_str().into(),
            storage: entry.storage,
            shape: [entry.rows, entry.cols],
            group: entry.group,
            values: self.place(entry, entry.values.clone(), floats),
            scales: self.place(entry, entry.scales.clone(), Some((2, 0x7c00))),
        }
    }

    fn place(
        &mut self,
        entry: &'a TrunkEntry,
        file: Range<u64>,
        floats: Option<(usize, u16)>,
    ) -> Range<usize> {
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

        let pool = rayon::ThreadPoolBuilder::new().num_threads(READERS).build();
        let pool = pool.map_err(|e| waste_io::Error::Spawn { cause: std::io::Error::other(e) })?;
        let (mut done, total) = (0, pieces.iter().map(|piece| piece.bytes.len()).sum());
        for round in pieces.chunks_mut(ROUND) {
            report(observer, Stage::Trunk, done, total)?;
            let read = |piece: &mut Piece| self.read_piece(piece);
            pool.install(|| round.par_iter_mut().with_max_len(1).try_for_each(read))?;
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
        match floats.is_none_or(|(size, exponent)| finite(piece.bytes, size, exponent)) {
            true => Ok(()),
            false => Err(not_finite(self.file, entry)),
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

/// Whether no float of `size` bytes has all its `exponent` bits set. Without an early exit, the
/// loops compile to vector code.
fn finite(bytes: &[u8], size: usize, exponent: u16) -> bool {
    let sound = |top: [u8; 2]| u16::from_le_bytes(top) & exponent != exponent;
    match size {
        2 => bytes.as_chunks().0.iter().fold(true, |all, &top| all & sound(top)),
        _ => bytes.as_chunks().0.iter().fold(true, |all, &[_, _, a, b]| all & sound([a, b])),
    }
}

pub(crate) fn not_finite(file: &DirectFile, entry: &TrunkEntry) -> Error {
    Error::Tensor { path: file.path().to_owned(), tensor: entry.name.clone() }
}
