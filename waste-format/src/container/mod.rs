//! The container: its manifest, its trunk, its banks of expert records, its n-gram tables, and
//! their checksums.

mod checksums;
mod fit;
mod generation;
mod manifest;
mod predict;
mod record;
mod table;
mod trunk;
mod widths;

use std::fs::File;
use std::io::Read;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use self::checksums::seal_manifest;
pub use self::checksums::{EmbeddingBlocks, RecordChecksums};
pub use self::generation::GenerationConfig;
pub use self::manifest::{Bank, Manifest, NEWEST_VERSION};
pub use self::predict::Settings;
pub use self::record::{ExpertMatrix, ExpertRecord, PAGE, RecordError, RecordLayout};
use self::record::{HEADER_BYTES, Header};
pub use self::table::{NgramHash, Table, TableEntry, TableFormat, TableSealer, page_crc};
pub use self::trunk::TrunkEntry;
use crate::files::file_size;
use crate::{CODEBOOKS_FILE, Codebooks, Error, MANIFEST_FILE, Model, TRUNK_FILE, write_atomic};

/// A container whose files all have the sizes that its manifest calls for.
#[derive(Clone, Debug)]
pub struct Container {
    dir: PathBuf,
    manifest: Manifest,
    codebooks: Codebooks,
    tables: Vec<Table>,
}

impl Container {
    /// Opens the container in `dir`. It reads the manifest, the codebooks, the first header of
    /// each bank and the trailer of each n-gram table. Where the manifest has checksums, it checks the codebooks, the vocabulary, both
    /// ends of each bank and a sample of the embedding table. The rest of the trunk is left to its
    /// reader: see [`TrunkEntry::check_crc`](crate::TrunkEntry::check_crc).
    pub fn open(dir: impl AsRef<Path>) -> Result<Self, Error> {
        Self::check(dir.as_ref(), Manifest::load(&dir)?)
    }

    /// Finishes a container whose other files are in `dir`: checks them as [`open`](Self::open)
    /// does, and only then writes the manifest, which should have been through
    /// [`Manifest::record_checksums`].
    pub fn publish(dir: impl AsRef<Path>, manifest: Manifest) -> Result<Self, Error> {
        let container = Self::check(dir.as_ref(), manifest)?;
        let text = format!("{:#}\n", container.manifest.to_json());
        write_atomic(&container.dir.join(MANIFEST_FILE), text.as_bytes())?;
        Ok(container)
    }

    /// Accepts deliberate edits of the manifest and the side files of the container in `dir`, by
    /// recording their checksums anew. Nothing is written unless the container then opens.
    ///
    /// The checksums of the weights stay as they are, so this never hides damage to those. A
    /// container that had no checksum of its manifest gains one.
    pub fn seal(dir: impl AsRef<Path>) -> Result<Self, Error> {
        let (dir, path) = (dir.as_ref(), dir.as_ref().join(MANIFEST_FILE));
        let mut json = Manifest::read(dir)?;
        let mut manifest = Manifest::from_json(&json).map_err(|fault| fault.in_file(&path))?;
        manifest.seal(dir, || ControlFlow::Continue(()))?;
        let container = Self::check(dir, manifest)?;
        // Only the checksums are replaced, so that keys which this version ignores survive.
        json["checksums"] = container.manifest.checksums.to_json().into();
        seal_manifest(&mut json);
        write_atomic(&path, format!("{json:#}\n").as_bytes())?;
        Ok(container)
    }

    fn check(dir: &Path, mut manifest: Manifest) -> Result<Self, Error> {
        let trunk = dir.join(TRUNK_FILE);
        let size = file_size(&trunk)?;
        if let Some(entry) = manifest.trunk().iter().find(|entry| entry.end() > size) {
            let (name, end) = (&entry.name, entry.end());
            let reason = format!("cut short at {size} bytes: {name} runs to byte {end}");
            return Err(Error::invalid(&trunk, reason));
        }
        let mut bases = Vec::new();
        for bank in manifest.banks() {
            let stored = check_bank(&dir.join(&bank.file), bank)?;
            bases.push((bank.layer, stored.unwrap_or(manifest.layout.codebook_base(bank.layer))));
        }
        let mut codebooks = Codebooks::default();
        if let Some(vq) = manifest.layout.format().vq() {
            codebooks = Codebooks::read(&dir.join(CODEBOOKS_FILE), vq, &bases)?;
            for (layer, base) in bases {
                manifest.layout.codebook_bases[layer] = base;
            }
        }
        manifest.check_quickly(dir)?;
        let tables = manifest.tables.iter().map(|entry| Table::open(dir, manifest.model(), entry));
        let tables = tables.collect::<Result<_, _>>()?;
        Ok(Self { dir: dir.to_owned(), manifest, codebooks, tables })
    }

    /// The folder.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// The manifest.
    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// The model.
    pub fn model(&self) -> &Model {
        self.manifest.model()
    }

    /// The codebooks; empty unless experts are vector-quantized.
    pub fn codebooks(&self) -> &Codebooks {
        &self.codebooks
    }

    /// The n-gram tables, in layer order.
    pub fn tables(&self) -> &[Table] {
        &self.tables
    }

    /// The file that trunk entries point into.
    pub fn trunk_path(&self) -> PathBuf {
        self.dir.join(TRUNK_FILE)
    }

    /// The bank of `layer`, if it has experts.
    pub fn bank_path(&self, layer: usize) -> Option<PathBuf> {
        let bank = self.manifest.banks().iter().find(|bank| bank.layer == layer)?;
        Some(self.dir.join(&bank.file))
    }
}

/// Returns the codebook id of the first record, which outranks the manifest's copy. A record with
/// no header is left for its first read to report, like any other damaged expert.
fn check_bank(path: &Path, bank: &Bank) -> Result<Option<usize>, Error> {
    let size = file_size(path)?;
    if size != bank.bytes {
        let Bank { experts, bytes, .. } = bank;
        let reason = format!("has {size} bytes, but its {experts} experts take {bytes}");
        return Err(Error::invalid(path, reason));
    }
    let mut bytes = [0; HEADER_BYTES];
    File::open(path).and_then(|mut file| file.read_exact(&mut bytes)).map_err(Error::io(path))?;
    match Header::find(&bytes) {
        Some(header) if usize::from(header.layer) != bank.layer => {
            let reason = format!("holds experts of layer {}, not {}", header.layer, bank.layer);
            Err(Error::invalid(path, reason))
        }
        header => Ok(header.map(|header| header.codebook.into())),
    }
}
