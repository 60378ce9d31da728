//! The CRC-32s that tie a container's files to its manifest.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::ops::{ControlFlow, Range};
use std::path::{Path, PathBuf};

use crc32fast::Hasher;
use serde_json::{Value, json};

use crate::fields::Fields;
use crate::files::file_size;
use crate::record::HEADER_BYTES;
use crate::{
    Bank, CODEBOOKS_FILE, Error, FieldError, Manifest, Part, TRUNK_FILE, TrunkEntry, decode_text,
};

/// The side files that decide what a token id means, and are therefore checked at open.
const VOCABULARY_FILES: [&str; 3] = ["tokenizer.model", "specials.json", "tokenizer.json"];
/// The side files that people may edit. Their checksums only show whether they did.
const SETTINGS_FILES: [&str; 4] =
    ["tokenizer_config.json", "chat.json", "chat_template.jinja", "vision.json"];
const MAX_SIDE_FILE_BYTES: u64 = 256 << 20;
const PIECE: usize = 1 << 20;

// These two are part of the stored format.
const SAMPLE_ROWS: u64 = 64;
const BANK_TAIL_BYTES: u64 = 64;

type Progress<'a> = &'a mut dyn FnMut() -> ControlFlow<()>;

/// The manifest's `checksums`. Those of tensors and banks are in their own entries.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Checksums {
    codebooks: Option<u32>,
    embedding_sample: Option<u32>,
    side_files: Vec<(&'static str, u32)>,
}

impl Checksums {
    pub fn parse(top: &Fields) -> Result<Self, FieldError> {
        let Some(all) = top.object("checksums")? else { return Ok(Self::default()) };
        let mut side_files = Vec::new();
        if let Some(listed) = all.object("side_files")? {
            for name in VOCABULARY_FILES.into_iter().chain(SETTINGS_FILES) {
                side_files.extend(listed.crc(name)?.map(|crc| (name, crc)));
            }
        }
        let (codebooks, embedding_sample) = (all.crc("codebooks")?, all.crc("embedding_sample")?);
        Ok(Self { codebooks, embedding_sample, side_files })
    }

    pub fn to_json(&self) -> Option<Value> {
        let side_files: Value = self.side_files.iter().copied().collect();
        let mut all = json!({ "side_files": side_files });
        set_crc(&mut all, "codebooks", self.codebooks);
        set_crc(&mut all, "embedding_sample", self.embedding_sample);
        (*self != Self::default()).then_some(all)
    }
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
        [self.values.clone(), self.scales.clone()]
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
            let headers = hash(&path, self.headers(bank), &mut progress)?;
            let bank = &mut self.banks[number];
            (bank.ends_crc, bank.headers_crc) = (Some(ends), Some(headers));
        }
        let mut side_files = Vec::new();
        for name in VOCABULARY_FILES.into_iter().chain(SETTINGS_FILES) {
            if let Some(path) = find(dir, name)? {
                side_files.push((name, hash_text(&path)?));
            }
        }
        let codebooks = self.layout.format().vq().map(|_| self.hash_codebooks(dir)).transpose()?;
        let embedding_sample = Some(hash(&trunk, self.sample(), &mut progress)?);
        self.checksums = Checksums { codebooks, embedding_sample, side_files };
        Ok(())
    }

    /// The files in `dir` that are cut short or contradict their checksums. It reads what
    /// [`record_checksums`](Self::record_checksums) does, so not the weights of experts, and passes
    /// over missing files and those that people may edit.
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
        VOCABULARY_FILES.into_iter().try_for_each(|name| note(self.check_side_file(dir, name)))?;
        Ok(damaged)
    }

    /// What is wrong with the codebooks, the experts' headers and the vocabulary files in `dir`. A
    /// listed vocabulary file that is missing counts.
    pub fn check_small_parts(&self, dir: impl AsRef<Path>) -> Vec<Error> {
        let dir = dir.as_ref();
        let banks = self.banks.iter().map(|bank| self.check_headers(dir, bank, &mut go_on));
        let listed = self.checksums.side_files.iter().map(|(name, _)| *name);
        let vocabulary = listed.filter(|name| VOCABULARY_FILES.contains(name)).map(|name| {
            find(dir, name)?.ok_or_else(|| Error::invalid(&dir.join(name), "missing"))?;
            self.check_side_file(dir, name)
        });
        let all = std::iter::once(self.check_codebooks(dir)).chain(banks).chain(vocabulary);
        all.filter_map(Result::err).collect()
    }

    /// The files in `dir` that people may edit, and that have changed or gone since their checksums
    /// were recorded.
    pub fn edited_files(&self, dir: impl AsRef<Path>) -> Vec<PathBuf> {
        let dir = dir.as_ref();
        let is_edited = |&&(name, crc): &&(&str, u32)| {
            let now = || hash_text(&find(dir, name).ok()??).ok();
            SETTINGS_FILES.contains(&name) && now() != Some(crc)
        };
        self.checksums.side_files.iter().filter(is_edited).map(|(name, _)| dir.join(name)).collect()
    }

    /// The CRCs that stand for the weights in `dir`: of each tensor that the model uses in order of
    /// name, of the codebooks if there are any, and of each bank's headers in order of layer. Those
    /// that are not recorded are computed, which for a container of the C engine reads the trunk.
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
            let compute = || hash(&dir.join(&bank.file), self.headers(bank), &mut progress);
            all.push(bank.headers_crc.map_or_else(compute, Ok)?);
        }
        Ok(all)
    }

    /// The checks that are cheap enough for every open.
    pub(crate) fn check_quickly(&self, dir: &Path) -> Result<(), Error> {
        let (trunk, table) = (dir.join(TRUNK_FILE), &self.model().embedding.name);
        let sample = || hash(&trunk, self.sample(), &mut go_on);
        compare(&trunk, table, self.checksums.embedding_sample, sample)?;
        self.check_codebooks(dir)?;
        self.banks.iter().try_for_each(|bank| self.check_ends(dir, bank))?;
        VOCABULARY_FILES.into_iter().try_for_each(|name| self.check_side_file(dir, name))
    }

    fn hash_codebooks(&self, dir: &Path) -> Result<u32, Error> {
        hash(&dir.join(CODEBOOKS_FILE), std::iter::once(0..self.codebook_bytes()), &mut go_on)
    }

    fn check_codebooks(&self, dir: &Path) -> Result<(), Error> {
        let (path, stored) = (dir.join(CODEBOOKS_FILE), self.checksums.codebooks);
        compare(&path, "the codebooks", stored, || self.hash_codebooks(dir))
    }

    fn check_headers(&self, dir: &Path, bank: &Bank, progress: Progress) -> Result<(), Error> {
        let path = dir.join(&bank.file);
        let headers = || hash(&path, self.headers(bank), progress);
        compare(&path, "the experts' headers", bank.headers_crc, headers)?;
        self.check_ends(dir, bank)
    }

    fn check_ends(&self, dir: &Path, bank: &Bank) -> Result<(), Error> {
        let path = dir.join(&bank.file);
        let ends = || hash(&path, self.ends(bank), &mut go_on);
        compare(&path, "the first and last experts", bank.ends_crc, ends)
    }

    /// A container without its tokenizer still runs token ids, so a missing file is no fault here.
    fn check_side_file(&self, dir: &Path, name: &str) -> Result<(), Error> {
        let stored = self.checksums.side_files.iter().find(|(listed, _)| *listed == name);
        let Some(&(_, crc)) = stored else { return Ok(()) };
        let Some(path) = find(dir, name)? else { return Ok(()) };
        compare(&path, "its text", Some(crc), || hash_text(&path))
    }

    /// The values and scales of rows spread over the embedding table, its first and last included.
    fn sample(&self) -> impl Iterator<Item = Range<u64>> {
        let entry = self.entry(&self.model().embedding);
        let rows = entry.rows as u64;
        (0..SAMPLE_ROWS).flat_map(move |i| {
            let row = i * (rows - 1) / (SAMPLE_ROWS - 1);
            entry.ranges().map(|all| {
                let bytes = (all.end - all.start) / rows;
                all.start + row * bytes..all.start + (row + 1) * bytes
            })
        })
    }

    /// Each header holds the CRC of its record, so together they stand for the whole bank.
    fn headers(&self, bank: &Bank) -> impl Iterator<Item = Range<u64>> + use<> {
        let starts = (0..bank.bytes).step_by(self.layout.record_bytes());
        starts.map(|start| start..start + HEADER_BYTES as u64)
    }

    /// The first and last headers, and the last bytes that an interrupted copy would have written.
    fn ends(&self, bank: &Bank) -> [Range<u64>; 3] {
        let (last, header) = (bank.bytes - self.layout.record_bytes() as u64, HEADER_BYTES as u64);
        let end = last + self.layout.scales(Part::Down).end as u64;
        [0..header, last..last + header, end - BANK_TAIL_BYTES..end]
    }
}

fn go_on() -> ControlFlow<()> {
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
    let reason = format!(
        "the checksum of {what} is not the manifest's, so the file is damaged, incomplete or \
         from another container; copy it again, or repeat the conversion"
    );
    Err(Error::invalid(path, reason))
}

/// The CRC of `ranges` of a file, one after another.
fn hash(
    path: &Path,
    ranges: impl IntoIterator<Item = Range<u64>>,
    progress: Progress,
) -> Result<u32, Error> {
    let size = file_size(path)?;
    let mut file = File::open(path).map_err(Error::io(path))?;
    let (mut hasher, mut piece) = (Hasher::new(), Vec::new());
    for range in ranges {
        if range.end > size {
            return Err(Error::invalid(path, format!("cut short at {size} bytes")));
        }
        for start in range.clone().step_by(PIECE) {
            progress().continue_value().ok_or(Error::Cancelled)?;
            piece.resize(PIECE.min((range.end - start) as usize), 0);
            let read = file.seek(SeekFrom::Start(start)).and_then(|_| file.read_exact(&mut piece));
            read.map_err(Error::io(path))?;
            hasher.update(&piece);
        }
    }
    Ok(hasher.finalize())
}

/// The CRC of a text as UTF-8 without white space, which is the same however an editor saves it.
fn hash_text(path: &Path) -> Result<u32, Error> {
    if file_size(path)? > MAX_SIDE_FILE_BYTES {
        return Err(Error::invalid(path, "larger than the 256 MiB allowed for a side file"));
    }
    let bytes = fs::read(path).map_err(Error::io(path))?;
    // Whether the file is sound text is for its reader to say.
    let mut text = decode_text(&bytes, path).map_or_else(|_| bytes.clone(), Into::into);
    text.retain(|byte| !matches!(byte, b' ' | b'\t' | b'\r' | b'\n'));
    Ok(crc32fast::hash(&text))
}

/// A side file in any letter case. Lower case sorts last and wins, as it does for the tokenizer.
fn find(dir: &Path, name: &str) -> Result<Option<PathBuf>, Error> {
    let mut found = None;
    for entry in fs::read_dir(dir).map_err(Error::io(dir))? {
        let spelling = entry.map_err(Error::io(dir))?.file_name();
        if spelling.eq_ignore_ascii_case(name) {
            found = found.max(Some(spelling));
        }
    }
    Ok(found.map(|spelling| dir.join(spelling)))
}
