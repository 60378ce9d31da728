//! Writing a bank: the file with the routed experts of one layer.

use waste_format::{AtomicFile, Bank, Manifest, RecordLayout};

use super::output::Output;
use crate::Result;
use crate::encode::calibrate::RoutedInputs;
use crate::encode::formats::{self, ExpertEncoder, MatrixOutput};
use crate::encode::{ConversionContext, Expert};

/// Writes the banks of the layers that share one layout, in any weight format.
pub(super) struct BankWriter<'a> {
    pub layout: &'a RecordLayout,
    pub encoder: Box<dyn ExpertEncoder + 'a>,
}

impl<'a> BankWriter<'a> {
    pub fn new(manifest: &'a Manifest, layer: usize) -> Result<Self> {
        let layout = manifest.layout_of(layer);
        Ok(Self { layout, encoder: formats::encoder(manifest, layout)? })
    }

    /// Takes the layer's matrices from `cx`, expert by expert, and writes their records. `inputs`
    /// is given if they are to be calibrated.
    pub fn write(
        &mut self,
        cx: &mut ConversionContext,
        output: &Output,
        bank: &Bank,
        inputs: Option<&RoutedInputs>,
    ) -> Result<()> {
        // The sample stays in memory until it is encoded, so that nothing is read twice.
        let sample_size = self.encoder.sample_size().min(bank.experts);
        let sample: Vec<_> = (0..sample_size).map(|_| next_expert(cx)).collect::<Result<_>>()?;
        if let Some(codebooks) = self.encoder.start_layer(cx, bank.layer, &sample)? {
            output.write_codebooks(bank, codebooks)?;
        }

        let (mut sample, encoder) = (sample.into_iter(), &*self.encoder);
        let mut file = AtomicFile::create(&output.path(&bank.file))?;
        let (mut record, mut previous) = (Vec::new(), Vec::new());
        for number in 0..bank.experts {
            let expert = sample.next().map_or_else(|| next_expert(cx), Ok)?;
            let inputs = inputs.map(|inputs| inputs.of_expert(number));
            record.resize(self.layout.record_bytes(), 0);
            let matrices = MatrixOutput::split(self.layout, &mut record);
            // Writing a record takes a good part of the time that trellis codes take to make.
            let (written, encoded) = cx
                .pool
                .join(|| file.append(&previous), || encoder.encode(&expert, inputs, matrices));
            written?;
            encoded?;
            self.layout.seal(&mut record, bank.layer, number);
            std::mem::swap(&mut record, &mut previous);
            cx.reporter.advance(expert.iter().map(|weights| weights.span.bytes()).sum())?;
        }
        file.append(&previous)?;
        Ok(file.commit()?)
    }
}

fn next_expert(cx: &mut ConversionContext) -> Result<Expert> {
    Ok([cx.next_weights()?, cx.next_weights()?, cx.next_weights()?])
}
