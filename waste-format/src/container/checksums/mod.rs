//! The CRC-32s that tie a container's files to its manifest.

mod embedding;
mod json;
mod records;
mod side_files;

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::{ControlFlow, Range};
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use crc32fast::Hasher;
use serde_json::{Value, json};

pub use self::embedding::EmbeddingBlocks;
pub(crate) use self::json::{is_manifest_intact, seal_manifest};
pub use self::records::RecordChecksums;
use self::records::RecordLists;
use self::side_files::SideFiles;
pub(super) use self::side_files::find as find_side_file;
use crate::container::record::HEADER_BYTES;
use crate::files::fields::Fields;
use crate::files::file_size;
use crate::{
    Bank, CODEBOOKS_FILE, Error, FieldError, Manifest, Part, TRUNK_FILE, Table, TableEntry,
    TrunkEntry,
};

const CHUNK: usize = 1 << 20;

// These two are part of the stored format.
const SAMPLE_ROWS: usize = 64;
const BANK_TAIL_BYTES: u64 = 64;

type Progress<'a> = &'a mut dyn FnMut() -> ControlFlow<()>;

/// The manifest's `checksums`. Those of tensors and banks are in their own entries.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Checksums {
    codebooks: Option<u32>,
    embedding_sample: Option<u32>,
    embedding_blocks: Option<EmbeddingBlocks>,
    records: RecordLists,
    side_files: SideFiles,
    /// Whether the manifest has a checksum of itself, which is computed whenever it is written.
    pub is_sealed: bool,
}

impl Checksums {
    /// Reads them from the JSON of `manifest`, whose other parts have been read.
    pub fn parse(top: &Fields, manifest: &Manifest) -> Result<Self, FieldError> {
        let table = manifest.entry(&manifest.model().embedding);
        let Some(all) = top.object("checksums")? else { return Ok(Self::default()) };
        let blocks = all.object("embedding_blocks")?;
        Ok(Self {
            codebooks: all.crc("codebooks")?,
            embedding_sample: all.crc("embedding_sample")?,
            embedding_blocks: blocks.map(|all| EmbeddingBlocks::parse(&all, table)).transpose()?,
            records: RecordLists::parse(&all, manifest.banks())?,
            side_files: SideFiles::parse(&all)?,
            is_sealed: all.crc(json::MANIFEST_KEY)?.is_some(),
        })
    }

    pub fn to_json(&self) -> Option<Value> {
        let mut all = json!({});
        self.side_files.write(&mut all);
        set_crc(&mut all, "codebooks", self.codebooks);
        set_crc(&mut all, "embedding_sample", self.embedding_sample);
        if let Some(blocks) = &self.embedding_blocks {
            all["embedding_blocks"] = blocks.to_json();
        }
        self.records.write(&mut all);
        (*self != Self::default()).then_some(all)
    }
}

/// The sentence that ends every error about a file which people may have changed on purpose.
pub(crate) fn how_to_seal(dir: &Path) -> String {
    format!("If the change is deliberate, accept it with `waste seal {}`", dir.display())
}

pub(crate) fn set_crc(object: &mut Value, key: &str, crc: Option<u32>) {
    if let Some(crc) = crc {
        object[key] = crc.into();
    }
}

impl TrunkEntry {
    /// Compares [`crc`](Self::crc), if there is one, with the CRC of what was read from `path`.
    pub fn check_crc(&self, path: &Path, computed: u32) -> Result<(), Error> {
        compare(path, &self.name, self.crc, || Ok(computed))
    }

    fn ranges(&self) -> [Range<u64>; 2] {
        self.row_ranges(0..self.rows)
    }

    /// The places of the values and of the scales of some rows.
    fn row_ranges(&self, rows: Range<usize>) -> [Range<u64>; 2] {
        [&self.values, &self.scales].map(|all| {
            let bytes = (all.end - all.start) / self.rows as u64;
            all.start + rows.start as u64 * bytes..all.start + rows.end as u64 * bytes
        })
    }
}

impl Manifest {
    /// Records the checksums of the finished files in `dir`. It reads the whole trunk and the
    /// header of every expert, and calls `progress`, which may cancel, between reads.
    pub fn record_checksums(
        &mut self,
        dir: impl AsRef<Path>,
        mut progress: impl FnMut() -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let dir = dir.as_ref();
        let trunk = dir.join(TRUNK_FILE);
        for entry in &mut self.trunk {
            entry.crc = Some(hash(&trunk, entry.ranges(), &mut progress)?);
        }
        for number in 0..self.banks.len() {
            let bank = &self.banks[number];
            let path = dir.join(&bank.file);
            let ends = hash(&path, self.ends(bank), &mut progress)?;
            let headers = hash(&path, Self::headers(bank), &mut progress)?;
            let bank = &mut self.banks[number];
            (bank.ends_crc, bank.headers_crc) = (Some(ends), Some(headers));
        }
        for number in 0..self.tables.len() {
            self.tables[number].crc = None;
            self.tables[number].crc = Some(self.table_crc(dir, &self.tables[number])?);
        }
        let codebooks = self.layout.format().vq().map(|_| self.hash_codebooks(dir)).transpose()?;
        let embedding_sample = Some(hash(&trunk, self.sample(), &mut progress)?);
        self.checksums = Checksums { codebooks, embedding_sample, ..Checksums::default() };
        self.seal(dir, progress)
    }

    /// Accepts the side files in `dir` and the manifest itself as they are now. The checksums of
    /// the weights stay, so that damage to those still shows.
    pub(crate) fn seal(
        &mut self,
        dir: &Path,
        mut progress: impl FnMut() -> ControlFlow<()>,
    ) -> Result<(), Error> {
        self.checksums.records.complete(dir, &self.banks, &mut progress)?;
        if self.entry(&self.model().embedding).crc.is_none() {
            self.checksums.embedding_sample = None;
        }
        self.checksums.embedding_blocks = self.embedding_blocks(dir, progress)?;
        self.checksums.side_files = SideFiles::record(dir)?;
        self.checksums.is_sealed = true;
        Ok(())
    }

    /// The files in `dir` that are cut short or contradict their checksums. It reads what
    /// [`record_checksums`](Self::record_checksums) does, so not the weights of experts and tables,
    /// and passes over missing files and those that people may edit.
    pub fn damaged_files(
        &self,
        dir: impl AsRef<Path>,
        mut progress: impl FnMut() -> ControlFlow<()>,
    ) -> Result<Vec<PathBuf>, Error> {
        let (dir, mut damaged) = (dir.as_ref(), Vec::new());
        let mut note = |result| match result {
            Err(Error::Invalid { path, .. }) => {
                damaged.push(path);
                Ok(())
            }
            Err(Error::Io { cause, .. }) if cause.kind() == std::io::ErrorKind::NotFound => Ok(()),
            other => other,
        };
        let trunk = dir.join(TRUNK_FILE);
        note(self.trunk.iter().try_for_each(|entry| {
            compare(&trunk, &entry.name, entry.crc, || hash(&trunk, entry.ranges(), &mut progress))
        }))?;
        note(self.check_codebooks(dir))?;
        for bank in &self.banks {
            note(self.check_headers(dir, bank, &mut progress))?;
        }
        self.tables.iter().try_for_each(|entry| note(self.table_crc(dir, entry).map(drop)))?;
        let side_files = &self.checksums.side_files;
        side_files.vocabulary().try_for_each(|name| note(side_files.check(dir, name)))?;
        Ok(damaged)
    }

    /// What is wrong with the codebooks, the experts' headers and the vocabulary files in `dir`. A
    /// listed vocabulary file that is missing counts.
    pub fn check_small_parts(&self, dir: impl AsRef<Path>) -> Vec<Error> {
        let dir = dir.as_ref();
        let banks = self.banks.iter().map(|bank| self.check_headers(dir, bank, &mut never_cancel));
        let side_files = &self.checksums.side_files;
        let vocabulary = side_files
            .vocabulary()
            .map(|name| side_files.require(dir, name).and_then(|()| side_files.check(dir, name)));
        let all = std::iter::once(self.check_codebooks(dir)).chain(banks).chain(vocabulary);
        all.filter_map(Result::err).collect()
    }

    /// The CRCs that stand for the weights in `dir`: of each tensor that the model uses in order of
    /// name, of the codebooks if there are any, and of each bank's headers and then each n-gram table
    /// in order of layer. Those that are not recorded are computed, which for a container of the C engine reads the trunk.
    pub fn weight_checksums(
        &self,
        dir: impl AsRef<Path>,
        mut progress: impl FnMut() -> ControlFlow<()>,
    ) -> Result<Vec<u32>, Error> {
        let (dir, mut all) = (dir.as_ref(), Vec::new());
        let tensors = self.model().tensors().into_iter().chain(&self.model().vision);
        let mut entries: Vec<_> = tensors.filter_map(|tensor| self.find(&tensor.name)).collect();
        entries.sort_by_key(|entry| &entry.name);
        for entry in entries {
            let compute = || hash(&dir.join(TRUNK_FILE), entry.ranges(), &mut progress);
            all.push(entry.crc.map_or_else(compute, Ok)?);
        }
        all.extend(self.layout.format().vq().map(|_| self.hash_codebooks(dir)).transpose()?);
        let mut banks: Vec<_> = self.banks.iter().collect();
        banks.sort_by_key(|bank| bank.layer);
        for bank in banks {
            let compute = || hash(&dir.join(&bank.file), Self::headers(bank), &mut progress);
            all.push(bank.headers_crc.map_or_else(compute, Ok)?);
        }
        for entry in &self.tables {
            all.push(entry.crc.map_or_else(|| self.table_crc(dir, entry), Ok)?);
        }
        Ok(all)
    }

    /// The checksum of a table's trailer, which must be sound, and the recorded one if there is any.
    fn table_crc(&self, dir: &Path, entry: &TableEntry) -> Result<u32, Error> {
        Ok(Table::open(dir, self.model(), entry)?.crc())
    }

    /// The checks that are cheap enough for every open.
    pub(crate) fn check_quickly(&self, dir: &Path) -> Result<(), Error> {
        let (trunk, table) = (dir.join(TRUNK_FILE), &self.model().embedding.name);
        let sample = || hash(&trunk, self.sample(), &mut never_cancel);
        compare(&trunk, table, self.checksums.embedding_sample, sample)?;
        self.check_codebooks(dir)?;
        self.banks.iter().try_for_each(|bank| self.check_ends(dir, bank))?;
        let side_files = &self.checksums.side_files;
        side_files.vocabulary().try_for_each(|name| side_files.check(dir, name))?;
        if self.checksums.is_sealed { side_files.check_complete(dir) } else { Ok(()) }
    }

    fn hash_codebooks(&self, dir: &Path) -> Result<u32, Error> {
        hash(
            &dir.join(CODEBOOKS_FILE),
            std::iter::once(0..self.codebook_bytes()),
            &mut never_cancel,
        )
    }

    fn check_codebooks(&self, dir: &Path) -> Result<(), Error> {
        let (path, stored) = (dir.join(CODEBOOKS_FILE), self.checksums.codebooks);
        compare(&path, "the codebooks", stored, || self.hash_codebooks(dir))
    }

    fn check_headers(&self, dir: &Path, bank: &Bank, progress: Progress) -> Result<(), Error> {
        let path = dir.join(&bank.file);
        let headers = || hash(&path, Self::headers(bank), progress);
        compare(&path, "the experts' headers", bank.headers_crc, headers)?;
        self.check_ends(dir, bank)
    }

    fn check_ends(&self, dir: &Path, bank: &Bank) -> Result<(), Error> {
        let path = dir.join(&bank.file);
        let ends = || hash(&path, self.ends(bank), &mut never_cancel);
        compare(&path, "the first and last experts", bank.ends_crc, ends)
    }

    /// The values and scales of rows spread over the embedding table, its first and last included.
    fn sample(&self) -> impl Iterator<Item = Range<u64>> {
        let entry = self.entry(&self.model().embedding);
        (0..SAMPLE_ROWS).flat_map(move |i| {
            let row = i * (entry.rows - 1) / (SAMPLE_ROWS - 1);
            entry.row_ranges(row..row + 1)
        })
    }

    /// Each header holds the CRC of its record, so together they stand for the whole bank.
    fn headers(bank: &Bank) -> impl Iterator<Item = Range<u64>> + use<> {
        let starts = (0..bank.bytes).step_by(bank.record_bytes());
        starts.map(|start| start..start + HEADER_BYTES as u64)
    }

    /// The first and last headers, and the last bytes that an interrupted copy would have written.
    fn ends(&self, bank: &Bank) -> [Range<u64>; 3] {
        let (last, header) = (bank.bytes - bank.record_bytes() as u64, HEADER_BYTES as u64);
        let end = last + self.layout_of(bank.layer).scales(Part::Down).end as u64;
        [0..header, last..last + header, end - BANK_TAIL_BYTES..end]
    }
}

fn never_cancel() -> ControlFlow<()> {
    ControlFlow::Continue(())
}

fn compare(
    path: &Path,
    what: &str,
    stored: Option<u32>,
    compute: impl FnOnce() -> Result<u32, Error>,
) -> Result<(), Error> {
    if stored.is_none() || stored == Some(compute()?) {
        return Ok(());
    }
    Err(mismatch(path, what))
}

fn mismatch(path: &Path, what: &str) -> Error {
    let reason = format!(
        "the checksum of {what} is not the manifest's, so the file is damaged, incomplete or \
         from another container; copy it again, or repeat the conversion"
    );
    Error::invalid(path, reason)
}

/// A list of CRCs as a manifest holds it: base64 of four little-endian bytes for each.
fn encode_list(crcs: &[u32]) -> Value {
    BASE64_STANDARD.encode(Vec::from_iter(crcs.iter().flat_map(|crc| crc.to_le_bytes()))).into()
}

/// Reads the list under `key`, which must have `count` CRCs.
fn parse_list(fields: &Fields, key: &str, count: usize) -> Result<Vec<u32>, FieldError> {
    let bytes = BASE64_STANDARD.decode(fields.required(key, fields.text(key)?)?).ok();
    let fault = || fields.invalid(key, format!("must be {count} checksums in base64"));
    let bytes = bytes.filter(|bytes| bytes.len() == 4 * count).ok_or_else(fault)?;
    Ok(bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect())
}

/// The CRC of `ranges` of a file, one after another.
fn hash(
    path: &Path,
    ranges: impl IntoIterator<Item = Range<u64>>,
    progress: Progress,
) -> Result<u32, Error> {
    Ok(Reader::open(path)?.hash(ranges, progress)?.finalize())
}

/// An open file whose ranges are hashed a chunk at a time.
struct Reader<'a> {
    path: &'a Path,
    file: File,
    size: u64,
}

impl<'a> Reader<'a> {
    fn open(path: &'a Path) -> Result<Self, Error> {
        let size = file_size(path)?;
        Ok(Self { path, file: File::open(path).map_err(Error::io(path))?, size })
    }

    fn read(&mut self, bytes: &mut [u8], offset: u64) -> Result<(), Error> {
        let read =
            self.file.seek(SeekFrom::Start(offset)).and_then(|_| self.file.read_exact(bytes));
        read.map_err(Error::io(self.path))
    }

    fn hash(
        &mut self,
        ranges: impl IntoIterator<Item = Range<u64>>,
        progress: Progress,
    ) -> Result<Hasher, Error> {
        let (mut hasher, mut chunk) = (Hasher::new(), Vec::new());
        for range in ranges {
            if range.end > self.size {
                return Err(Error::invalid(self.path, format!("cut short at {} bytes", self.size)));
            }
            for start in range.clone().step_by(CHUNK) {
                progress().continue_value().ok_or(Error::Cancelled)?;
                chunk.resize(CHUNK.min((range.end - start) as usize), 0);
                self.read(&mut chunk, start)?;
                hasher.update(&chunk);
            }
        }
        Ok(hasher)
    }
}
