//! The header, the roots and the index of a session file of version 2.
//!
//! Everything else in the file is a *blob*, which the index lists with its place and its checksum.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;

use super::MAGIC;
use crate::KvBits;
use crate::options::CacheBonus;
use crate::persist::invalid;
use crate::state::{Digest, ImagePlace};

pub(super) const VERSION: u32 = 2;
/// The header and each root have a page of their own, so that a torn write harms only one of them.
pub(super) const PAGE: usize = 4096;
pub(super) const ROOTS: [u64; 2] = [PAGE as u64, 2 * PAGE as u64];
pub(super) const ROOT_BYTES: usize = 32;
pub(super) const DATA_START: u64 = 3 * PAGE as u64;

pub(super) fn damaged() -> io::Error {
    invalid("it is damaged")
}

pub(super) fn wrong_checksum() -> io::Error {
    invalid("its checksum is wrong, so it is damaged")
}

/// Some bytes of the file, which need not lie together.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Blob {
    /// Identifies the content, so that a later save can keep it. It is 0 if none is to.
    pub digest: Digest,
    pub crc: u32,
    pub spans: Vec<Range<u64>>,
}

impl Blob {
    pub fn len(&self) -> u64 {
        self.spans.iter().fold(0, |sum, span| sum.saturating_add(span.end - span.start))
    }
}

/// The token ids of some positions, and then their rows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Run {
    pub positions: Range<usize>,
    pub blob: Blob,
}

/// One sequence with its state.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Record {
    pub bits: KvBits,
    pub has_logits: bool,
    /// The positions that have been through the model, in order and without a gap.
    pub runs: Vec<Run>,
    /// The tokens that follow them.
    pub pending: Vec<u32>,
    /// Each image with its embeddings, which unfinished work leaves out.
    pub images: Vec<(ImagePlace, Blob)>,
    /// The pieces of a JSON text.
    pub note: Vec<Blob>,
    pub state: Blob,
}

impl Record {
    pub fn seen(&self) -> usize {
        self.runs.last().map_or(0, |run| run.positions.end)
    }

    pub fn blobs(&self) -> impl Iterator<Item = &Blob> {
        let runs = self.runs.iter().map(|run| &run.blob);
        runs.chain(self.images.iter().map(|(_, blob)| blob)).chain(&self.note).chain([&self.state])
    }
}

/// A prompt that has been computed in part. Its pending tokens are those of the paused batch.
#[derive(Clone, Debug)]
pub(super) struct Unfinished {
    pub record: Record,
    /// The positions that had been through the model before the prompt.
    pub start: usize,
    pub rounding: Rounding,
    pub pause: Blob,
}

/// The settings, besides the width of the rows, on which the bits of a prefill depend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Rounding {
    pub is_exact: bool,
    pub experts_per_token: usize,
    pub cache_bonus: CacheBonus,
    /// The size of the batches if that changes the bits, and else 1.
    pub step: usize,
}

/// All that a file holds.
#[derive(Clone, Debug)]
pub(super) struct Index {
    pub turn: Record,
    pub unfinished: Option<Unfinished>,
}

impl Index {
    pub fn records(&self) -> impl Iterator<Item = &Record> {
        [&self.turn].into_iter().chain(self.unfinished.iter().map(|work| &work.record))
    }

    pub fn blobs(&self) -> impl Iterator<Item = &Blob> {
        self.records().flat_map(Record::blobs).chain(self.unfinished.iter().map(|work| &work.pause))
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut out = Encoder(Vec::new());
        out.record(&self.turn);
        out.list(
            self.unfinished.as_slice(),
            |out, Unfinished { record, start, rounding, pause }| {
                out.record(record);
                let Rounding { is_exact, experts_per_token, cache_bonus, step } = *rounding;
                // A reader that knows of no bonus sees other experts a token, and starts over.
                let routing = experts_per_token | (usize::from(cache_bonus.0) << 16);
                out.counts(&[*start, is_exact.into(), routing, step]);
                out.blob(pause);
            },
        );
        out.0
    }

    /// Fails unless every blob lies within a file of `file_len` bytes.
    pub fn parse(rest: &[u8], file_len: u64) -> io::Result<Self> {
        let mut source = Decoder { rest, file_len };
        let turn = source.record()?;
        let mut unfinished = source.list(|source| {
            let (record, [start, is_exact, routing, step]) = (source.record()?, source.counts()?);
            let (experts_per_token, cache_bonus) =
                (routing & 0xFFFF, CacheBonus((routing >> 16) as u16));
            let rounding =
                Rounding { is_exact: is_exact == 1, experts_per_token, cache_bonus, step };
            Ok(Unfinished { record, start, rounding, pause: source.blob()? })
        })?;
        let is_whole = unfinished.len() < 2 && source.rest.is_empty();
        is_whole.then(|| Self { turn, unfinished: unfinished.pop() }).ok_or_else(damaged)
    }
}

struct Encoder(Vec<u8>);

impl Encoder {
    fn counts(&mut self, counts: &[usize]) {
        self.0.extend(counts.iter().flat_map(|&count| (count as u32).to_le_bytes()));
    }

    fn list<T>(&mut self, items: &[T], mut encode: impl FnMut(&mut Self, &T)) {
        self.counts(&[items.len()]);
        items.iter().for_each(|item| encode(self, item));
    }

    fn blob(&mut self, blob: &Blob) {
        self.0.extend(blob.digest.into_iter().chain(blob.crc.to_le_bytes()));
        self.list(&blob.spans, |out, span| {
            out.0.extend([span.start, span.end].into_iter().flat_map(u64::to_le_bytes));
        });
    }

    fn record(&mut self, record: &Record) {
        self.counts(&[record.bits.bits() as usize, record.has_logits.into()]);
        self.list(&record.runs, |out, run| {
            out.counts(&[run.positions.len()]);
            out.blob(&run.blob);
        });
        self.list(&record.pending, |out, &id| out.counts(&[id as usize]));
        self.list(&record.images, |out, (place, blob)| {
            let ImagePlace { start, positions, size: [width, height], placeholder, .. } = *place;
            out.counts(&[start, positions, width, height, placeholder as usize]);
            out.blob(blob);
        });
        self.list(&record.note, Self::blob);
        self.blob(&record.state);
    }
}

struct Decoder<'a> {
    rest: &'a [u8],
    file_len: u64,
}

impl Decoder<'_> {
    fn bytes<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let (bytes, rest) = self.rest.split_first_chunk().ok_or_else(damaged)?;
        self.rest = rest;
        Ok(*bytes)
    }

    fn counts<const N: usize>(&mut self) -> io::Result<[usize; N]> {
        let mut counts = [0; N];
        for count in &mut counts {
            *count = u32::from_le_bytes(self.bytes()?) as usize;
        }
        Ok(counts)
    }

    /// Every item takes some bytes, so a false count ends with the index.
    fn list<T>(
        &mut self,
        mut decode: impl FnMut(&mut Self) -> io::Result<T>,
    ) -> io::Result<Vec<T>> {
        let [count] = self.counts()?;
        (0..count).map(|_| decode(self)).collect()
    }

    fn blob(&mut self) -> io::Result<Blob> {
        let (digest, crc) = (self.bytes()?, u32::from_le_bytes(self.bytes()?));
        let spans = self.list(|source| {
            let span = u64::from_le_bytes(source.bytes()?)..u64::from_le_bytes(source.bytes()?);
            check_span(span, source.file_len)
        })?;
        let blob = Blob { digest, crc, spans };
        (blob.len() <= self.file_len).then_some(blob).ok_or_else(damaged)
    }

    fn record(&mut self) -> io::Result<Record> {
        let [bits, has_logits] = self.counts()?;
        let bits = KvBits::from_bits(bits as u32).ok_or_else(damaged)?;
        let mut seen = 0;
        let runs = self.list(|source| {
            let (start, [count]) = (seen, source.counts()?);
            seen = count.checked_add(start).filter(|_| count > 0).ok_or_else(damaged)?;
            Ok(Run { positions: start..seen, blob: source.blob()? })
        })?;
        // Runs that overlap could claim more tokens than any memory holds.
        if has_logits > seen.min(1) || 4 * seen as u64 > self.file_len {
            return Err(damaged());
        }
        let pending = self.list(|source| source.bytes().map(u32::from_le_bytes))?;
        let images = self.list(|source| {
            let ([start, positions, width, height, id], blob) = (source.counts()?, source.blob()?);
            let (size, placeholder, digest) = ([width, height], id as u32, blob.digest);
            Ok((ImagePlace { start, positions, size, placeholder, digest }, blob))
        })?;
        let (note, state) = (self.list(Self::blob)?, self.blob()?);
        Ok(Record { bits, has_logits: has_logits == 1, runs, pending, images, note, state })
    }
}

fn check_span(span: Range<u64>, file_len: u64) -> io::Result<Range<u64>> {
    if span.start < DATA_START || span.is_empty() {
        Err(damaged())
    } else if span.end > file_len {
        Err(io::ErrorKind::UnexpectedEof.into())
    } else {
        Ok(span)
    }
}

/// Says where the index is. Writing it is what makes a save count.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Root {
    /// How many saves the file has had since its first.
    pub generation: u64,
    pub index: Range<u64>,
    pub index_crc: u32,
    /// After a save of unfinished work, the place and the checksum of an earlier index with the same turn.
    /// Through it the turn outlasts the loss of all that was written after it.
    pub turn_index: Option<(Range<u64>, u32)>,
}

impl Root {
    /// Writes it as the first or the second `copy`.
    pub fn write(&self, copy: usize, out: &mut (impl Write + Seek)) -> io::Result<()> {
        let encode = |index: &Range<u64>, crc: u32| {
            let mut bytes =
                [self.generation, index.start, index.end].map(u64::to_le_bytes).concat();
            bytes.extend(crc.to_le_bytes());
            seal(bytes)
        };
        let turn = self.turn_index.as_ref();
        let turn = turn.map_or(vec![0; ROOT_BYTES], |(index, crc)| encode(index, *crc));
        out.seek(SeekFrom::Start(ROOTS[copy]))?;
        out.write_all(&[encode(&self.index, self.index_crc), turn].concat())
    }

    /// Where its indexes lie.
    pub fn spans(&self) -> impl Iterator<Item = &Range<u64>> {
        [&self.index].into_iter().chain(self.turn_index.iter().map(|(span, _)| span))
    }

    /// Parses the root that starts `page`, with the one for its turn that may follow.
    fn parse_page(page: &[u8]) -> Option<Self> {
        let root = Self::parse(&page[..ROOT_BYTES])?;
        let turn = Self::parse(&page[ROOT_BYTES..][..ROOT_BYTES]);
        let turn = turn.filter(|turn| turn.generation == root.generation);
        Some(Self { turn_index: turn.map(|turn| (turn.index, turn.index_crc)), ..root })
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let mut source = Decoder { rest: unseal(bytes)?, file_len: 0 };
        let mut number = || source.bytes().ok().map(u64::from_le_bytes);
        let (generation, index) = (number()?, number()?..number()?);
        let index_crc = u32::from_le_bytes(source.bytes().ok()?);
        Some(Self { generation, index, index_crc, turn_index: None })
    }
}

fn seal(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}

fn unseal(bytes: &[u8]) -> Option<&[u8]> {
    let (content, crc) = bytes.split_last_chunk()?;
    (crc32fast::hash(content).to_le_bytes() == *crc).then_some(content)
}

/// The pages before the data, with no root yet.
pub(super) fn blank_start(fingerprint: &[u8; 32]) -> Vec<u8> {
    let mut header = [&MAGIC[..], &VERSION.to_le_bytes(), fingerprint].concat();
    header.resize(PAGE - 4, 0);
    let mut start = seal(header);
    start.resize(DATA_START as usize, 0);
    start
}

/// A file of this version, as of its last whole save.
pub(super) struct Stored {
    pub file: File,
    pub root: Root,
    /// The copy that `root` was read from. The other may be older, or torn.
    pub copy: usize,
    pub has_damaged_root: bool,
    /// Whether the index of unfinished work was unusable, so that only the turn has been read.
    pub has_lost_work: bool,
    pub index: Index,
}

impl Stored {
    /// Reads all but the blobs, if the file is of these weights.
    pub fn read(mut file: File, fingerprint: &[u8; 32]) -> io::Result<Self> {
        let (file_len, mut start) = (file.metadata()?.len(), vec![0; DATA_START as usize]);
        file.rewind()?;
        file.read_exact(&mut start)?;
        unseal(&start[..PAGE]).ok_or_else(wrong_checksum)?;
        if start[..PAGE] != blank_start(fingerprint)[..PAGE] {
            return Err(invalid("it was saved with other weights"));
        }
        let roots = ROOTS.map(|at| Root::parse_page(&start[at as usize..]));
        let has_damaged_root = roots.contains(&None);
        let sound = roots.into_iter().enumerate().filter_map(|(copy, root)| Some((copy, root?)));
        let (copy, mut root) =
            sound.max_by_key(|(_, root)| root.generation).ok_or_else(wrong_checksum)?;

        let whole = read_index(&file, &root, file_len).and_then(|all| Index::parse(&all, file_len));
        let has_lost_work = whole.as_ref().is_err_and(|cause| {
            matches!(cause.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::InvalidData)
        });
        let index = match root.turn_index.take_if(|_| has_lost_work) {
            None => whole?,
            Some(turn) => {
                (root.index, root.index_crc) = turn;
                let rest = &read_index(&file, &root, file_len)?;
                Index { turn: Decoder { rest, file_len }.record()?, unfinished: None }
            }
        };
        Ok(Self { file, root, copy, has_damaged_root, has_lost_work, index })
    }

    /// Whether most of the file is gaps, besides the room for the states of later saves.
    pub fn is_mostly_gaps(&self) -> bool {
        let live = DATA_START + self.index.blobs().map(Blob::len).sum::<u64>();
        let most = 2 * (live + self.index.turn.state.len());
        self.file.metadata().is_ok_and(|found| found.len() > most)
    }
}

fn read_index(mut file: &File, root: &Root, file_len: u64) -> io::Result<Vec<u8>> {
    let (span, mut bytes) = (check_span(root.index.clone(), file_len)?, Vec::new());
    file.seek(SeekFrom::Start(span.start))?;
    file.take(span.end - span.start).read_to_end(&mut bytes)?;
    (crc32fast::hash(&bytes) == root.index_crc).then_some(bytes).ok_or_else(wrong_checksum)
}

/// Whether the first bytes of a file name this version.
pub(super) fn starts_this_version(start: &[u8]) -> bool {
    start.strip_prefix(&MAGIC).is_some_and(|rest| rest.starts_with(&VERSION.to_le_bytes()))
}
