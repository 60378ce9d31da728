//! Digests of rows and images, which prove that a file holds a session's very bytes.

use std::collections::BTreeMap;
use std::io::{Result, Write};
use std::ops::Range;
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use sha2::{Digest as _, Sha256};

use super::{Image, Session};

/// The first half of a SHA-256.
pub(crate) type Digest = [u8; 16];

struct Hasher(Sha256);

impl Write for Hasher {
    fn write(&mut self, bytes: &[u8]) -> Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> Result<()> {
        Ok(())
    }
}

/// The digest of what `write` gives. A word and two numbers keep apart the kinds of content.
pub(crate) fn digest_of(
    (kind, numbers): (&str, [usize; 2]),
    write: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Digest {
    let mut hasher = Hasher(Sha256::new_with_prefix(kind));
    numbers.iter().for_each(|&number| hasher.0.update((number as u64).to_le_bytes()));
    write(&mut hasher).expect("nothing fails to go into a hash");
    std::array::from_fn({
        let whole = hasher.0.finalize();
        move |byte| whole[byte]
    })
}

/// Tells a session file at one moment from the same file at any other.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct FileVersion {
    pub generation: u64,
    pub index_crc: u32,
    pub modified: SystemTime,
}

/// The digests of a session's runs of positions that have been saved or loaded, by their ends and
/// their starts. They spare a save the hashing of all earlier turns.
#[derive(Default)]
pub(crate) struct RunDigests {
    runs: Mutex<BTreeMap<(usize, usize), Digest>>,
    /// The file that was last saved or loaded, which spares a save the reading of them.
    file: Mutex<Option<FileVersion>>,
}

impl RunDigests {
    fn with<T>(&self, work: impl FnOnce(&mut BTreeMap<(usize, usize), Digest>) -> T) -> T {
        work(&mut self.runs.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn file(&self) -> Option<FileVersion> {
        *self.file.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn set_file(&self, version: Option<FileVersion>) {
        *self.file.lock().unwrap_or_else(PoisonError::into_inner) = version;
    }

    pub fn insert(&self, positions: Range<usize>, digest: Digest) {
        self.with(|known| known.insert((positions.end, positions.start), digest));
    }

    /// Must be called whenever a session loses the rows after its first `len` positions.
    pub fn forget_after(&self, len: usize) {
        self.with(|known| known.retain(|&(end, _), _| end <= len));
    }
}

/// An image in a sequence, without its embeddings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ImagePlace {
    pub start: usize,
    pub positions: usize,
    pub size: [usize; 2],
    pub placeholder: u32,
    pub digest: Digest,
}

impl Image {
    pub(crate) fn place(&self, start: usize) -> ImagePlace {
        let (image, positions) = (&self.0, self.positions());
        let hash = || digest_of(("image", image.size), |out| out.write_all(&image.rows));
        let digest = *image.digest.get_or_init(hash);
        ImagePlace { start, positions, size: image.size, placeholder: image.placeholder, digest }
    }
}

impl Session {
    /// Writes the token ids of these positions, and then their rows.
    pub(crate) fn write_run(&self, positions: Range<usize>, out: &mut dyn Write) -> Result<()> {
        out.write_all(bytemuck::cast_slice(&self.tokens[positions.clone()]))?;
        self.write_rows(positions, out)
    }

    /// The digest of what [`write_run`](Self::write_run) gives.
    pub(crate) fn run_digest(&self, positions: Range<usize>) -> Digest {
        let kind = ("rows", [positions.start, self.kv_bits().bits() as usize]);
        let hash = || digest_of(kind, |out| self.write_run(positions.clone(), out));
        self.digests
            .with(|known| *known.entry((positions.end, positions.start)).or_insert_with(hash))
    }

    /// The images that reach past the first `len` positions.
    pub(crate) fn image_places(&self, len: usize) -> Vec<ImagePlace> {
        let later = self.images.iter().filter(|(start, image)| start + image.positions() > len);
        later.map(|(start, image)| image.place(*start)).collect()
    }
}
