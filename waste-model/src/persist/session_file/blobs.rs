//! Reading blobs, and writing them where nothing live lies.

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::ops::Range;

use super::layout::{Blob, DATA_START, Index, Root, Stored, damaged, wrong_checksum};
use crate::state::Digest;

const BUFFER_BYTES: usize = 64 << 10;
/// No blob starts in a smaller gap, since listing the span would cost a fair part of it.
const LEAST_GAP: u64 = 512;

/// The bytes of one blob.
pub(super) struct BlobReader<'a> {
    file: &'a File,
    spans: std::slice::Iter<'a, Range<u64>>,
    /// The bytes that are left of the span that is being read.
    left: u64,
    crc: crc32fast::Hasher,
}

impl Read for BlobReader<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        if self.left == 0 {
            let Some(span) = self.spans.next() else { return Ok(0) };
            self.file.seek(SeekFrom::Start(span.start))?;
            self.left = span.end - span.start;
        }
        let count = self.file.take(self.left).read(bytes)?;
        self.crc.update(&bytes[..count]);
        self.left -= count as u64;
        Ok(count)
    }
}

impl Stored {
    /// The bytes of `blob`, unchecked.
    pub fn peek<'a>(&'a self, blob: &'a Blob) -> BlobReader<'a> {
        let crc = crc32fast::Hasher::new();
        BlobReader { file: &self.file, spans: blob.spans.iter(), left: 0, crc }
    }

    /// Gives `blob` to `read`, and then verifies all of it.
    pub fn read_blob<T>(
        &self,
        blob: &Blob,
        read: impl FnOnce(&mut dyn Read) -> io::Result<T>,
    ) -> io::Result<T> {
        let mut source = BufReader::with_capacity(BUFFER_BYTES, self.peek(blob));
        let value = read(&mut source)?;
        io::copy(&mut source, &mut io::sink())?;
        let is_whole = source.into_inner().crc.finalize() == blob.crc;
        is_whole.then_some(value).ok_or_else(wrong_checksum)
    }

    /// Joins the pieces of a note, and parses it.
    pub fn read_note(&self, pieces: &[Blob]) -> io::Result<serde_json::Value> {
        let (mut text, most) = (Vec::new(), self.file.metadata()?.len());
        if pieces.iter().map(Blob::len).fold(0, u64::saturating_add) > most {
            return Err(damaged());
        }
        for piece in pieces {
            self.read_blob(piece, |source| source.read_to_end(&mut text))?;
        }
        serde_json::from_slice(&text).map_err(|_| damaged())
    }
}

/// Adds blobs to a file, and leaves alone all that its present root leads to.
///
/// A blob fills the gaps in order, and is cut wherever one ends. So the file grows only when it has no
/// gap left, whatever the sizes of the blobs are.
pub(super) struct BlobWriter<'a, W: Write + Seek> {
    out: BufWriter<W>,
    /// Where the next byte would go without a seek.
    position: Option<u64>,
    /// The last gap has no end.
    gaps: VecDeque<Range<u64>>,
    kept: HashMap<Digest, &'a Blob>,
    /// The spans of the blob that is being written, and their checksum.
    spans: Vec<Range<u64>>,
    crc: crc32fast::Hasher,
}

impl<'a, W: Write + Seek> BlobWriter<'a, W> {
    /// `old` is what the file holds, unless it is new.
    pub fn new(out: W, old: Option<&'a Stored>) -> Self {
        let blobs = || old.into_iter().flat_map(|old| old.index.blobs());
        let indexes = old.into_iter().flat_map(|old| old.root.spans());
        let spans = blobs().flat_map(|blob| &blob.spans).chain(indexes);
        let mut live = Vec::from_iter(spans);
        live.sort_unstable_by_key(|span| span.start);
        let (mut gaps, mut end) = (VecDeque::new(), DATA_START);
        for span in live {
            gaps.extend((end < span.start).then_some(end..span.start));
            end = end.max(span.end);
        }
        gaps.push_back(end..u64::MAX);
        let kept = blobs().filter(|blob| !blob.spans.is_empty()).map(|blob| (blob.digest, blob));
        let (out, crc) = (BufWriter::with_capacity(BUFFER_BYTES, out), crc32fast::Hasher::new());
        Self { out, position: None, gaps, kept: kept.collect(), spans: Vec::new(), crc }
    }

    /// Writes a blob that no later save will keep.
    pub fn add(
        &mut self,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> io::Result<Blob> {
        self.skip_gaps_below(LEAST_GAP);
        write(self)?;
        let (crc, spans) = (std::mem::take(&mut self.crc), std::mem::take(&mut self.spans));
        Ok(Blob { digest: Digest::default(), crc: crc.finalize(), spans })
    }

    /// The blob of this digest, which is written only if the file lacks it.
    pub fn keep_or_add(
        &mut self,
        digest: Digest,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> io::Result<Blob> {
        match self.kept.get(&digest) {
            Some(&blob) => Ok(blob.clone()),
            None => Ok(Blob { digest, ..self.add(write)? }),
        }
    }

    /// Writes the index in one piece, and returns the root for it.
    pub fn finish(mut self, index: &Index, generation: u64) -> io::Result<Root> {
        let bytes = index.to_bytes();
        self.skip_gaps_below(LEAST_GAP.max(bytes.len() as u64));
        let Blob { crc, mut spans, .. } = self.add(|out| out.write_all(&bytes))?;
        self.flush()?;
        Ok(Root { generation, index: spans.remove(0), index_crc: crc, turn_index: None })
    }

    fn skip_gaps_below(&mut self, bytes: u64) {
        while self.gaps[0].end - self.gaps[0].start < bytes {
            self.gaps.pop_front();
        }
    }
}

impl<W: Write + Seek> Write for BlobWriter<'_, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if bytes.is_empty() {
            return Ok(0);
        }
        self.skip_gaps_below(1);
        let Range { start, end } = self.gaps[0];
        if self.position != Some(start) {
            self.out.seek(SeekFrom::Start(start))?;
        }
        let bytes = &bytes[..(end - start).min(bytes.len() as u64) as usize];
        self.out.write_all(bytes)?;
        self.crc.update(bytes);
        let end = start + bytes.len() as u64;
        (self.gaps[0].start, self.position) = (end, Some(end));
        match self.spans.last_mut() {
            Some(last) if last.end == start => last.end = end,
            _ => self.spans.push(start..end),
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
