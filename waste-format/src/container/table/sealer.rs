//! The checksums of a table's pages.

use crc32fast::Hasher;

use super::{NgramHash, TableEntry, trailer};

/// The size of the checksum that ends a page, and the trailer.
pub(super) const CRC_BYTES: usize = 4;

/// Puts the checksums into the pages of a table as they are written in order, and then makes the
/// trailer. It is plain data, so a writer can record it and go on from there in another run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TableSealer {
    /// The number of pages that have been sealed.
    pub pages: u64,
    /// The CRC-32 of the first page's content. Every checksum covers it, which tells the pages of
    /// this table from those of another model.
    pub salt: u32,
    /// The CRC-32 of the checksums so far.
    pub pages_crc: u32,
}

impl TableSealer {
    /// Seals the next pages of the table of `entry`. Whatever is not a row in them should be zero.
    ///
    /// # Panics
    /// If `pages` are not whole pages.
    pub fn seal(&mut self, entry: &TableEntry, pages: &mut [u8]) {
        assert!(pages.len().is_multiple_of(entry.page_bytes()), "not whole pages");
        let mut all = Hasher::new_with_initial(self.pages_crc);
        for page in pages.chunks_exact_mut(entry.page_bytes()) {
            let end = page.len() - CRC_BYTES;
            if self.pages == 0 {
                self.salt = crc32fast::hash(&page[..end]);
            }
            let crc = checksum(page, entry.layer, self.salt, self.pages).to_le_bytes();
            page[end..].copy_from_slice(&crc);
            all.update(&crc);
            self.pages += 1;
        }
        self.pages_crc = all.finalize();
    }

    /// The bytes that follow the last page.
    ///
    /// # Panics
    /// If that has not been sealed.
    pub fn trailer(&self, entry: &TableEntry, hash: &NgramHash) -> Vec<u8> {
        assert_eq!(self.pages, entry.pages(), "the trailer follows the last page");
        trailer::encode(entry, self, hash)
    }
}

/// The checksum that a page of a table ends with.
///
/// # Panics
/// If `page` is too short to have one.
pub fn page_crc(page: &[u8]) -> u32 {
    u32::from_le_bytes(*page.last_chunk().expect("a page ends with its checksum"))
}

/// The checksum that the page with this `number` should end with.
pub(super) fn checksum(page: &[u8], layer: usize, salt: u32, number: u64) -> u32 {
    let mut place = [0; 16];
    place[..4].copy_from_slice(&salt.to_le_bytes());
    place[4..8].copy_from_slice(&(layer as u32).to_le_bytes());
    place[8..].copy_from_slice(&number.to_le_bytes());
    let mut hasher = Hasher::new();
    hasher.update(&place);
    hasher.update(&page[..page.len() - CRC_BYTES]);
    hasher.finalize()
}
