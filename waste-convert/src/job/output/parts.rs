//! The finished parts of an unfinished container, and their checksums. Parts may be copied between
//! machines, or lie for days, before a manifest has checksums for them.

use std::fs::{self, File};
use std::io::Read;

use waste_format::{Bank, CODEBOOKS_FILE, Manifest, TRUNK_FILE, write_atomic};

use super::Output;
use crate::progress::Reporter;
use crate::{Error, Result};

/// The file with the CRC-32, in hexadecimal, of a trunk that will not change again.
pub(crate) const TRUNK_CHECKSUM_FILE: &str = "trunk.crc32";

/// The file with one layer's codebooks and then their CRC-32, until all are joined.
pub(crate) fn codebooks_part(bank: &Bank) -> String {
    format!("codebooks-L{}.bin", bank.layer)
}

impl Output {
    /// Whether a layer's bank and codebooks are written.
    pub fn has_layer(&self, manifest: &Manifest, bank: &Bank) -> bool {
        let has_codebooks = match self.path(&codebooks_part(bank)).exists() {
            true => self.codebook_records(manifest, bank).is_ok(),
            false => self.size(CODEBOOKS_FILE) == manifest.codebook_bytes(),
        };
        self.size(&bank.file) == bank.bytes && has_codebooks
    }

    /// Stores a layer's codebooks. An existing bank was made for other codebooks, so it is removed
    /// first.
    pub fn write_codebooks(&self, bank: &Bank, mut records: Vec<u8>) -> Result<()> {
        self.remove(&bank.file)?;
        records.extend(crc32fast::hash(&records).to_le_bytes());
        Ok(write_atomic(&self.path(&codebooks_part(bank)), &records)?)
    }

    /// Reads a layer's codebooks as they are stored. The layer's own file is preferred, because it
    /// is newer than any `codebooks.bin`.
    pub fn codebook_records(&self, manifest: &Manifest, bank: &Bank) -> Result<Vec<u8>> {
        let length = manifest.codebook_bytes() as usize / manifest.banks().len();
        let own = self.path(&codebooks_part(bank));
        let path = if own.exists() { own.clone() } else { self.path(CODEBOOKS_FILE) };
        let bytes = fs::read(&path).map_err(Error::io(&path))?;
        let records = if path == own {
            let (records, crc) = bytes.split_at_checked(length).unwrap_or_default();
            Some(records).filter(|records| crc32fast::hash(records).to_le_bytes() == crc)
        } else {
            let earlier = manifest.banks().iter().take_while(|other| other.layer != bank.layer);
            bytes.get(earlier.count() * length..).and_then(|rest| rest.get(..length))
        };
        records.map(Vec::from).ok_or_else(|| Error::checkpoint(path.display(), "damaged"))
    }

    /// Writes `codebooks.bin` from the layers' own files.
    pub fn join_codebooks(&self, manifest: &Manifest) -> Result<()> {
        if manifest.codebook_bytes() == 0 {
            return Ok(());
        }
        let layers = manifest.banks().iter().map(|bank| self.codebook_records(manifest, bank));
        let joined = layers.collect::<Result<Vec<_>>>()?.concat();
        Ok(write_atomic(&self.path(CODEBOOKS_FILE), &joined)?)
    }

    pub fn has_trunk_checksum(&self) -> bool {
        self.size(TRUNK_CHECKSUM_FILE) > 0 && self.size(TRUNK_FILE) > 0
    }

    pub fn record_trunk_checksum(&self, reporter: &mut Reporter) -> Result<()> {
        if self.has_trunk_checksum() {
            return Ok(());
        }
        let text = format!("{:08x}\n", self.trunk_crc(reporter)?);
        Ok(write_atomic(&self.path(TRUNK_CHECKSUM_FILE), text.as_bytes())?)
    }

    /// Whether the trunk differs from its recorded checksum. If that cannot be read, the trunk
    /// counts as sound.
    pub fn is_trunk_damaged(&self, reporter: &mut Reporter) -> Result<bool> {
        let text = fs::read_to_string(self.path(TRUNK_CHECKSUM_FILE)).unwrap_or_default();
        match u32::from_str_radix(text.trim(), 16) {
            Ok(recorded) if self.has_trunk_checksum() => Ok(self.trunk_crc(reporter)? != recorded),
            _ => Ok(false),
        }
    }

    fn trunk_crc(&self, reporter: &mut Reporter) -> Result<u32> {
        let path = self.path(TRUNK_FILE);
        let mut file = File::open(&path).map_err(Error::io(&path))?;
        let (mut crc, mut buffer) = (crc32fast::Hasher::new(), vec![0; 8 << 20]);
        loop {
            match file.read(&mut buffer).map_err(Error::io(&path))? {
                0 => return Ok(crc.finalize()),
                count => crc.update(&buffer[..count]),
            }
            reporter.report()?;
        }
    }
}
