//! Writing codebooks and banks of random experts.

use std::path::Path;

use half::f16;

use super::Advance;
use crate::formats::{RandomMatrix, Sections};
use crate::random::Random;
use crate::{
    AtomicFile, CODEBOOKS_FILE, Codebooks, Error, Manifest, Part, RecordLayout, VECTOR, Vq,
    write_atomic,
};

pub(super) fn write(
    dir: &Path,
    manifest: &Manifest,
    random: &mut Random,
    advance: Advance,
) -> Result<(), Error> {
    if let Some(vq) = manifest.record_layout().format().vq() {
        let parts = 0..manifest.banks().len() * Part::ALL.len();
        let centroids: Vec<_> = parts.flat_map(|_| codebooks(random, vq)).collect();
        write_atomic(&dir.join(CODEBOOKS_FILE), &Codebooks::encode(vq, 0, &centroids))?;
        advance(manifest.codebook_bytes())?;
    }
    for bank in manifest.banks() {
        let layout = manifest.layout_of(bank.layer);
        let mut record = vec![0; layout.record_bytes()];
        let mut file = AtomicFile::create(&dir.join(&bank.file))?;
        for expert in 0..bank.experts {
            fill_record(random, layout, &mut record);
            layout.seal(&mut record, bank.layer, expert);
            file.append(&record)?;
            advance(record.len() as u64)?;
        }
        file.commit()?;
    }
    Ok(())
}

/// The codebooks of one part. Each stage is finer than the last; their sum has variance near 1.
fn codebooks(random: &mut Random, vq: Vq) -> Vec<[u16; VECTOR]> {
    let mut centroids = Vec::new();
    let mut std = 0.82;
    for _ in 0..vq.stages {
        let book: Vec<[f32; VECTOR]> =
            (0..vq.entries).map(|_| std::array::from_fn(|_| std * random.bell())).collect();
        let mean: [f32; VECTOR] =
            std::array::from_fn(|j| book.iter().map(|e| e[j]).sum::<f32>() / vq.entries as f32);
        let centred = |e: &[f32; VECTOR]| std::array::from_fn(|j| f16::from_f32(e[j] - mean[j]));
        centroids.extend(book.iter().map(|entry| centred(entry).map(f16::to_bits)));
        std *= 0.57;
    }
    centroids
}

/// Fills the sections of a record, so that each matrix keeps the variance of its input.
fn fill_record(random: &mut Random, layout: &RecordLayout, record: &mut [u8]) {
    for part in Part::ALL {
        let (rows, cols) = layout.shape(part);
        let sections = record.get_disjoint_mut([layout.values(part), layout.scales(part)]);
        let [values, scales] = sections.expect("the sections of a record do not overlap");
        let (std, sections) = ((cols as f32).sqrt().recip(), Sections { values, scales });
        layout.format().encoding().fill_random(random, RandomMatrix { part, rows, std, sections });
    }
}
