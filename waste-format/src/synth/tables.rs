//! Writing n-gram tables of random rows.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::path::Path;

use super::Advance;
use crate::model::NgramKind;
use crate::random::Random;
use crate::{AtomicFile, Error, Manifest, Model, NgramHash, TableEntry, TableSealer};

const CHUNK_BYTES: usize = 1 << 20;

/// Writes every table. With `texts`, only the pages that those read are written.
pub(super) fn write(
    dir: &Path,
    manifest: &Manifest,
    seed: u64,
    texts: Option<&[&[u32]]>,
    advance: Advance,
) -> Result<(), Error> {
    manifest.tables().iter().try_for_each(|entry| {
        let table = RandomTable { entry, hash: hash(manifest.model(), entry.layer), seed };
        let path = dir.join(&entry.file);
        match texts {
            Some(texts) => table.write_sparse(&path, texts).and_then(|()| advance(entry.bytes())),
            None => table.write(&path, advance),
        }
    })
}

/// Constants like an Engram's, for a table of any kind. Tokens take the classes in turn.
fn hash(model: &Model, layer: usize) -> NgramHash {
    let token_map = match model.layers[layer].ngram.as_ref().map(|ngram| &ngram.kind) {
        Some(NgramKind::Engram(engram)) => {
            (0..model.vocab).map(|id| (id % engram.classes) as u32).collect()
        }
        _ => [].into(),
    };
    NgramHash::computed(model, layer, token_map).expect("computed constants fit their table")
}

struct RandomTable<'a> {
    entry: &'a TableEntry,
    hash: NgramHash,
    seed: u64,
}

impl RandomTable<'_> {
    fn write(&self, path: &Path, advance: Advance) -> Result<(), Error> {
        let (entry, mut sealer) = (self.entry, TableSealer::default());
        let mut file = AtomicFile::create(path)?;
        let mut chunk = Vec::new();
        while sealer.pages < entry.pages() {
            let count =
                (entry.pages() - sealer.pages).min((CHUNK_BYTES / entry.page_bytes()) as u64);
            chunk.resize(count as usize * entry.page_bytes(), 0);
            self.fill(&mut sealer, &mut chunk);
            file.append(&chunk)?;
            advance(chunk.len() as u64)?;
        }
        file.append(&sealer.trailer(entry, &self.hash))?;
        file.commit()?;
        advance(entry.trailer_bytes() as u64)
    }

    fn write_sparse(&self, path: &Path, texts: &[&[u32]]) -> Result<(), Error> {
        let (entry, mut sealer) = (self.entry, TableSealer::default());
        let starts = texts.iter().flat_map(|text| (1..=text.len()).map(|end| &text[..end]));
        let rows = starts.flat_map(|ids| self.hash.rows(ids.iter().rev().copied()));
        // The first page gives the salt of all others.
        let pages: BTreeSet<_> = rows.map(|row| entry.page_of(row)).chain([0]).collect();
        let mut file = File::create(path).map_err(Error::io(path))?;
        let mut put = |page: u64, bytes: &[u8]| {
            let moved = file.seek(SeekFrom::Start(entry.page_offset(page)));
            moved.and_then(|_| file.write_all(bytes)).map_err(Error::io(path))
        };
        let mut bytes = vec![0; entry.page_bytes()];
        for page in pages {
            sealer.pages = page;
            self.fill(&mut sealer, &mut bytes);
            put(page, &bytes)?;
        }
        sealer.pages = entry.pages();
        put(entry.pages(), &sealer.trailer(entry, &self.hash))
    }

    /// Fills and seals the next pages. Each has a generator of its own, so that it can be made alone.
    fn fill(&self, sealer: &mut TableSealer, pages: &mut [u8]) {
        let (entry, rows_per_page) = (self.entry, self.entry.rows_per_page() as u64);
        let table_seed = Random::new(self.seed ^ (entry.layer as u64) << 48).bits();
        for (number, page) in (sealer.pages..).zip(pages.chunks_exact_mut(entry.page_bytes())) {
            let mut random = Random::new(Random::new(table_seed ^ number).bits());
            let count = rows_per_page.min(entry.rows - number * rows_per_page) as usize;
            let (rows, rest) = page.split_at_mut(count * entry.row_bytes());
            entry.format.fill_random(&mut random, rows, entry.width);
            rest.fill(0);
        }
        sealer.seal(entry, pages);
    }
}
