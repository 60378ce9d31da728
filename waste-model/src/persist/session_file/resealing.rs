//! Correcting the checksums of a file that a test has edited.

use std::io;
use std::ops::Range;

use super::layout::{DATA_START, Index, PAGE, ROOT_BYTES, ROOTS, Root, starts_this_version};

/// Corrects every checksum of a file as far as it can be followed, so that a test's edits reach the
/// code behind them. A file of another version ends in its one checksum.
pub(crate) fn correct_checksums(file: &mut [u8]) {
    let reseal = |bytes: &mut [u8]| {
        if let Some((content, crc)) = bytes.split_last_chunk_mut() {
            *crc = crc32fast::hash(content).to_le_bytes();
        }
    };
    if !starts_this_version(file) || file.len() < DATA_START as usize {
        return reseal(file);
    }
    reseal(&mut file[..PAGE]);
    let first = &mut file[PAGE..][..ROOT_BYTES];
    reseal(first);
    let mut root = Root::parse(first).expect("it has just been sealed");
    let within = |span: &Range<u64>| span.start as usize..span.end as usize;
    let Some(mut bytes) = file.get(within(&root.index)).map(<[u8]>::to_vec) else { return };
    if let Ok(mut index) = Index::parse(&bytes, file.len() as u64) {
        let (pause, work) =
            index.unfinished.as_mut().map(|w| (&mut w.pause, &mut w.record)).unzip();
        let blobs = [&mut index.turn].into_iter().chain(work).flat_map(|record| {
            let runs = record.runs.iter_mut().map(|run| &mut run.blob);
            let images = record.images.iter_mut().map(|(_, blob)| blob);
            runs.chain(images).chain(&mut record.note).chain([&mut record.state])
        });
        for blob in blobs.chain(pause) {
            let mut crc = crc32fast::Hasher::new();
            blob.spans.iter().for_each(|span| crc.update(&file[within(span)]));
            blob.crc = crc.finalize();
        }
        bytes = index.to_bytes();
        file[within(&root.index)].copy_from_slice(&bytes);
    }
    root.index_crc = crc32fast::hash(&bytes);
    for copy in 0..ROOTS.len() {
        root.write(copy, &mut io::Cursor::new(&mut *file)).expect("the file holds both roots");
    }
}
