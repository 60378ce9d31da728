//! The file in which replies outlast a restart. The checkpoints beside it hold the model's own tokens,
//! and could not be found again without it. `docs/format.md` gives its layout.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sha2::{Digest as _, Sha256};

use super::{Digest, Origin, Reply};

const MAGIC: [u8; 8] = *b"WASTERP1";

/// A file to which each new reply is appended. It is never synced, since losing it only costs reuse.
pub(super) struct Journal {
    path: PathBuf,
    /// The memory of the store. The file is written anew before it grows to twice that.
    capacity: usize,
    /// The open file and its size, if it is known to end with a whole record.
    file: Option<(File, usize)>,
}

impl Journal {
    pub fn new(folder: &Path, capacity: usize) -> Self {
        Self { path: folder.join("replies.log"), capacity, file: None }
    }

    /// The replies in the file, up to the first that is damaged.
    pub fn read(&self) -> impl Iterator<Item = Reply> {
        let mut source = File::open(&self.path).ok().map(BufReader::new);
        source.take_if(|source| array(source) != Some(MAGIC));
        std::iter::from_fn(move || decode(source.as_mut()?, self.capacity / 4))
    }

    /// Adds a reply. If the file is full or may be damaged, `all` replies take its place.
    pub fn append(&mut self, reply: &Reply, all: impl FnOnce() -> Vec<Arc<Reply>>) {
        let record = encode(reply);
        let written = match self.file.take() {
            Some((mut file, size)) if size + record.len() <= 2 * self.capacity => {
                file.write_all(&record).map(|()| (file, size + record.len()))
            }
            full => {
                drop(full);
                self.replace(&all())
            }
        };
        let warn = |cause: &io::Error| tracing::warn!("{}: {cause}", self.path.display());
        self.file = written.inspect_err(warn).ok();
    }

    fn replace(&self, replies: &[Arc<Reply>]) -> io::Result<(File, usize)> {
        let temporary = self.path.with_extension("new");
        let mut options = File::options();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let file = options.write(true).create(true).truncate(true).open(&temporary)?;
        let (mut out, mut size) = (BufWriter::new(file), MAGIC.len());
        out.write_all(&MAGIC)?;
        for record in replies.iter().map(|reply| encode(reply)) {
            out.write_all(&record)?;
            size += record.len();
        }
        drop(out.into_inner()?);
        fs::rename(&temporary, &self.path)?;
        Ok((File::options().append(true).open(&self.path)?, size))
    }
}

fn encode(Reply { origin, tokens }: &Reply) -> Vec<u8> {
    let counts = [origin.images, origin.opening.len(), tokens.len()].map(|count| count as u32);
    let numbers = counts.iter().chain(&origin.opening).chain(tokens);
    let mut record = [origin.prompt, origin.context].concat();
    record.extend(numbers.flat_map(|number| number.to_le_bytes()));
    record.extend(Digest::from(Sha256::digest(&record)));
    record
}

/// Reads the next record, unless it is damaged or has more than `max_tokens`.
fn decode(source: &mut impl Read, max_tokens: usize) -> Option<Reply> {
    let (prompt, context) = (array(source)?, array(source)?);
    let mut numbers = |count: usize| -> Option<Vec<u32>> {
        (0..count.min(max_tokens)).map(|_| array(source).map(u32::from_le_bytes)).collect()
    };
    let [images, opening, tokens] = numbers(3)?.try_into().ok()?;
    let (opening, tokens) = (numbers(opening as usize)?, numbers(tokens as usize)?);
    let reply =
        Reply { origin: Origin { prompt, opening, images: images as usize, context }, tokens };
    let checksum: Digest = array(source)?;
    encode(&reply).ends_with(&checksum).then_some(reply)
}

fn array<const N: usize>(source: &mut impl Read) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    source.read_exact(&mut bytes).ok().map(|()| bytes)
}
