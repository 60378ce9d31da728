//! Writing one layer's bank and codebooks.

use rayon::prelude::*;
use waste_format::{AtomicFile, Bank, Codebooks, ExpertFormat, INDEX_BLOCK, Part, RecordLayout};
use waste_kernels::encode::{BLOCK_ROWS, Beam, Rvq};

use crate::Result;
use crate::calibrate::Traffic;
use crate::checkpoint::{Encoding, Weights};
use crate::codebooks::Fitter;
use crate::importance::of_neurons;
use crate::job::Workshop;
use crate::output::Output;

/// The codebooks are fitted to a layer's first experts, which wait in memory so that nothing is
/// read twice: as many as have this many weights, and at least two.
const SAMPLE_ELEMENTS: usize = 96 << 20;

const _: () = assert!(BLOCK_ROWS == INDEX_BLOCK);

/// An expert's gate, up and down matrices.
pub(crate) type Expert = [Weights; 3];

/// Takes the layer's matrices from `shop`, expert by expert. `fitter` is there for VQ formats,
/// and `traffic` if they are calibrated.
pub(crate) fn write(
    shop: &mut Workshop,
    output: &Output,
    layout: &RecordLayout,
    bank: &Bank,
    fitter: Option<&mut Fitter>,
    traffic: Option<&Traffic>,
) -> Result<()> {
    let next =
        |shop: &mut Workshop| -> Result<Expert> { Ok([shop.next()?, shop.next()?, shop.next()?]) };
    let (mut waiting, mut quantizers) = (Vec::new(), Vec::new());
    if let Some(fitter) = fitter {
        let count = (SAMPLE_ELEMENTS / (3 * layout.width() * layout.inner())).max(2);
        waiting = (0..count.min(bank.experts)).map(|_| next(shop)).collect::<Result<_>>()?;
        for part in Part::ALL {
            let matrices: Vec<_> = waiting.iter().map(|expert| &expert[part as usize]).collect();
            quantizers.push(fitter.fit(shop, &matrices, layout.shape(part).1)?);
        }
        let entries: Vec<_> = quantizers.iter().flat_map(Rvq::stored_entries).collect();
        let bytes = Codebooks::encode(fitter.vq, layout.codebook_base(bank.layer), &entries);
        output.write_codebooks(bank, bytes)?;
    }

    let mut waiting = waiting.into_iter();
    let mut file = AtomicFile::create(&output.path(&bank.file))?;
    let mut record = vec![0; layout.record_bytes()];
    for number in 0..bank.experts {
        let expert = waiting.next().map_or_else(|| next(shop), Ok)?;
        let beam = shop.beam;
        shop.pool.install(|| {
            let sections = sections(layout, &mut record);
            match traffic.zip(layout.format().vq()) {
                Some((traffic, vq)) => {
                    traffic.encode(number, &expert, &quantizers, (beam, vq.index_bits), sections)
                }
                None => sections.into_par_iter().try_for_each(|section| {
                    let part = section.part as usize;
                    section.fill(layout, &expert, quantizers.get(part), beam)
                }),
            }
        })?;
        layout.seal(&mut record, bank.layer, number);
        file.append(&record)?;
        shop.reporter.advance(expert.iter().map(|weights| weights.span.bytes()).sum())?;
    }
    Ok(file.commit()?)
}

/// The bytes of a record that belong to one matrix.
pub(crate) struct Section<'a> {
    pub part: Part,
    pub values: &'a mut [u8],
    pub scales: &'a mut [u8],
}

fn sections<'a>(layout: &RecordLayout, record: &'a mut [u8]) -> [Section<'a>; 3] {
    let [gate, up, down] = Part::ALL;
    let [a, b, c] = Part::ALL.map(|part| layout.values(part));
    let [d, e, f] = Part::ALL.map(|part| layout.scales(part));
    let [a, b, c, d, e, f] =
        record.get_disjoint_mut([a, b, c, d, e, f]).expect("sections are apart");
    [(gate, a, d), (up, b, e), (down, c, f)].map(|(part, values, scales)| Section {
        part,
        values,
        scales,
    })
}

impl Section<'_> {
    fn fill(
        self,
        layout: &RecordLayout,
        expert: &Expert,
        quantizer: Option<&Rvq>,
        beam: Beam,
    ) -> Result<()> {
        let Self { part, values, scales } = self;
        let (weights, (rows, cols)) = (&expert[part as usize], layout.shape(part));
        match layout.format() {
            ExpertFormat::Vq(vq) => {
                let quantizer = quantizer.expect("a VQ layer has been fitted");
                let importance = match part {
                    Part::Down => of_neurons(&expert[0], &expert[1], layout.width())?,
                    Part::Gate | Part::Up => vec![1.0; cols],
                };
                let blocks = values.par_chunks_mut(values.len() / rows.div_ceil(BLOCK_ROWS));
                let blocks = blocks.zip(scales.par_chunks_mut(2 * BLOCK_ROWS)).enumerate();
                blocks.try_for_each(|(block, (indices, scales))| {
                    let rows =
                        weights.decode(block * BLOCK_ROWS * cols, scales.len() / 2 * cols)?;
                    quantizer.encode_block(
                        beam,
                        &rows,
                        &importance,
                        vq.index_bits,
                        indices,
                        scales,
                    );
                    weights.check_scales(scales)
                })
            }
            ExpertFormat::Bf16 => (values.par_chunks_mut(2 * cols).enumerate())
                .try_for_each(|(row, values)| weights.to_bf16(row * cols, values, true)),
            ExpertFormat::Mxfp4 if weights.span.encoding == Encoding::Mxfp4 => {
                // Smaller scales cannot make a weight infinite.
                if weights.scales.iter().any(|&exponent| exponent > 252) {
                    weights.decode(0, rows * cols)?;
                }
                values.copy_from_slice(&weights.values);
                scales.copy_from_slice(&weights.scales);
                Ok(())
            }
            ExpertFormat::Mxfp4 => Err(weights.fault("is not MXFP4, unlike the first expert")),
            other => Err(weights.fault(&format!("cannot be encoded as {}", other.name()))),
        }
    }
}
