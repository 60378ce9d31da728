//! The codebooks of vector-quantized experts.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{Part, VECTOR, Vq, all_finite_f16};
use crate::Error;
use crate::files::file_size;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    magic: [u8; 4],
    id: U16,
    format: u8,
    vector: u8,
    entries: U32,
    reserved: U32,
}

impl Header {
    fn new(id: usize, entries: usize) -> Self {
        Self {
            magic: *b"WCBK",
            id: U16::new(id as u16),
            format: 4,
            vector: VECTOR as u8,
            entries: U32::new(entries as u32),
            reserved: U32::ZERO,
        }
    }
}

/// The codebooks that a container's layers use, as bits of finite f16 values.
#[derive(Clone, Debug, Default)]
pub struct Codebooks {
    stages: usize,
    entries: usize,
    /// Indexed by id. Those that no layer uses are zero.
    centroids: Vec<[u16; VECTOR]>,
}

impl Codebooks {
    /// The entries of codebook `id`.
    ///
    /// # Panics
    /// If `id` lies beyond the codebooks of every layer.
    pub fn get(&self, id: usize) -> &[[u16; VECTOR]] {
        &self.centroids[id * self.entries..][..self.entries]
    }

    /// The entries of every stage of `part`, stage by stage, for the layer whose first codebook is
    /// `base`. Empty if the experts have no codebooks.
    ///
    /// # Panics
    /// If `base` lies beyond the codebooks of every layer.
    pub fn stages(&self, base: usize, part: Part) -> &[[u16; VECTOR]] {
        let first = base + part as usize * self.stages;
        &self.centroids[first * self.entries..][..self.stages * self.entries]
    }

    /// The memory that they take.
    pub fn bytes(&self) -> usize {
        size_of_val(self.centroids.as_slice())
    }

    /// The records of `codebooks.bin` for consecutive codebooks, the first of which is `first_id`.
    ///
    /// # Panics
    /// If `centroids` is not a whole number of codebooks.
    pub fn encode(vq: Vq, first_id: usize, centroids: &[[u16; VECTOR]]) -> Vec<u8> {
        assert!(centroids.len().is_multiple_of(vq.entries));
        let mut bytes = Vec::new();
        for (id, book) in (first_id..).zip(centroids.chunks(vq.entries)) {
            bytes.extend(Header::new(id, vq.entries).as_bytes());
            bytes.extend(book.as_flattened().iter().flat_map(|bits| bits.to_le_bytes()));
        }
        bytes
    }

    /// The entries of consecutive records, as [`encode`](Self::encode) wrote them. `origin` names
    /// the file in errors.
    pub fn decode(
        vq: Vq,
        first_id: usize,
        bytes: &[u8],
        origin: &Path,
    ) -> Result<Vec<[u16; VECTOR]>, Error> {
        let mut halves = Vec::new();
        for (id, record) in (first_id..).zip(bytes.chunks_exact(Self::record_bytes(vq))) {
            let values = check(record, id, vq)
                .map_err(|reason| Error::invalid(origin, format!("codebook {id} {reason}")))?;
            halves.extend(values.as_chunks().0.iter().map(|&pair| u16::from_le_bytes(pair)));
        }
        Ok(halves.as_chunks().0.to_vec())
    }

    pub(crate) fn record_bytes(vq: Vq) -> usize {
        size_of::<Header>() + 2 * VECTOR * vq.entries
    }

    /// Reads the codebooks of each `(layer, base)`. A resumed conversion may have left others, with
    /// any content.
    pub(crate) fn read(path: &Path, vq: Vq, layers: &[(usize, usize)]) -> Result<Self, Error> {
        let (size, record_bytes) = (file_size(path)? as usize, Self::record_bytes(vq));
        if size % record_bytes != 0 {
            let reason = format!("{size} bytes are no whole number of {record_bytes}-byte records");
            return Err(Error::invalid(path, reason));
        }
        let mut file = File::open(path).map_err(Error::io(path))?;
        let mut centroids = Vec::new();
        let mut bytes = vec![0; 3 * vq.stages * record_bytes];
        for &(layer, base) in layers {
            let (end, count) = (base + 3 * vq.stages, size / record_bytes);
            if end > count {
                let reason = format!("holds {count} codebooks, but layer {layer} needs {end}");
                return Err(Error::invalid(path, reason));
            }
            file.seek(SeekFrom::Start((base * record_bytes) as u64))
                .and_then(|_| file.read_exact(&mut bytes))
                .map_err(Error::io(path))?;
            centroids.resize(centroids.len().max(end * vq.entries), [0; VECTOR]);
            for (id, record) in (base..).zip(bytes.chunks(record_bytes)) {
                let values = check(record, id, vq).map_err(|reason| {
                    Error::invalid(path, format!("codebook {id}, of layer {layer}, {reason}"))
                })?;
                let book = centroids[id * vq.entries..].as_flattened_mut();
                for (bits, &pair) in book.iter_mut().zip(values.as_chunks().0) {
                    *bits = u16::from_le_bytes(pair);
                }
            }
        }
        Ok(Self { stages: vq.stages, entries: vq.entries, centroids })
    }
}

/// Returns the values of a sound record.
fn check(record: &[u8], id: usize, vq: Vq) -> Result<&[u8], String> {
    let (found, values) = Header::ref_from_prefix(record).expect("a record has a header");
    let expected = Header::new(id, vq.entries);
    if found.magic != expected.magic {
        Err("has no header".to_owned())
    } else if found.id != expected.id {
        Err(format!("carries the id {}", found.id))
    } else if (found.entries, found.vector) != (expected.entries, expected.vector) {
        let Header { entries, vector, .. } = found;
        Err(format!("has {entries} entries of {vector} values, not {} of {VECTOR}", vq.entries))
    } else if !all_finite_f16(values) {
        Err("holds a value that is not a finite number".to_owned())
    } else {
        Ok(values)
    }
}
