//! What passes from one layer to the next, as the one array that calibration keeps on disk.

use waste_format::model as spec;

use crate::network::architecture::state_shape;
use crate::network::batch::BatchSpan;
use crate::network::carried::{Buffer, CarriedWidths};
use crate::network::residual::ResidualKind;
use crate::network::scratch::Scratch;
use crate::state::texts::Texts;
use crate::state::{LayerShape, Part, PartShape, PartState};

/// The layout of that array. It has all tokens' rows of each buffer that lasts, and then the row
/// caches that later layers borrow. Those have room for a row for each token, and each text's rows
/// start at its first token.
pub(super) struct Boundary {
    hidden: usize,
    blocks: usize,
    carried: CarriedWidths,
    /// The row caches of earlier layers that this layer or a later one reads.
    pub shared: LayerShape,
}

impl Boundary {
    /// What enters `layer`, which may be the one after the last.
    pub fn before(model: &spec::Model, layer: usize) -> Self {
        let shapes = model.layers.iter().map(|layer| state_shape(layer).expect("a known layer"));
        let (shapes, mut shared) = (shapes.collect::<Vec<_>>(), LayerShape::default());
        for part in Part::ALL {
            let mut readers = shapes[layer..].iter().take_while(|shape| shape.get(part).is_none());
            let source = shapes[..layer].iter().rev().find_map(|shape| shape.get(part));
            if let Some(shape) = source.filter(|_| readers.any(|shape| shape.borrows(part))) {
                shared.own(part, shape);
            }
        }
        Self {
            hidden: model.hidden,
            blocks: ResidualKind::of(model).blocks_before(layer),
            carried: if layer == 0 { CarriedWidths::default() } else { CarriedWidths::of(model) },
            shared,
        }
    }

    /// The floats of one token.
    pub fn floats(&self) -> usize {
        let caches: usize = self.caches().map(|(_, width)| width).sum();
        (1 + self.blocks) * self.hidden + self.carried.total() + caches
    }

    /// How many of those belong to the residual, which comes first.
    pub fn residual_floats(&self) -> usize {
        (1 + self.blocks) * self.hidden + self.carried.streams + self.carried.pre
    }

    /// The shared row caches, each with its width.
    fn caches(&self) -> impl Iterator<Item = (Part, usize)> {
        Part::ALL.into_iter().filter_map(|part| match self.shared.get(part)? {
            PartShape::RowCache { width, .. } => Some((part, width)),
            _ => unreachable!("only a row cache can be borrowed"),
        })
    }

    fn buffers<'s>(&self, scratch: &'s mut Scratch) -> impl Iterator<Item = Buffer<'s>> {
        // Nothing is carried into layer 0.
        let count = if self.carried.total() == 0 { 1 + self.blocks } else { usize::MAX };
        scratch.lasting(self.hidden, self.blocks).take(count)
    }

    /// Puts `stream` into the scratch memory, and into the empty states of the texts.
    pub fn load(
        &self,
        mut stream: &[f32],
        spans: &[BatchSpan],
        scratch: &mut Scratch,
        texts: &mut Texts,
    ) {
        let tokens = texts.ids.len();
        assert_eq!(stream.len(), tokens * self.floats());
        let mut next = |width: usize| stream.split_off(..tokens * width).expect("checked above");
        for Buffer { values, width } in self.buffers(scratch) {
            values[..tokens * width].copy_from_slice(next(width));
        }
        for (part, width) in self.caches() {
            let stored = next(width);
            for (span, [borrowed, _]) in spans.iter().zip(&mut texts.states) {
                if let Some(PartState::RowCache(cache)) = borrowed.get_mut(part) {
                    let floats = cache.rows_within(span.rows.len()) * width;
                    cache.extend(span.rows.len(), &stored[span.rows.start * width..][..floats]);
                }
            }
        }
    }

    /// Gathers what a layer has left in the scratch memory and in the states of the texts.
    pub fn store(&self, spans: &[BatchSpan], scratch: &mut Scratch, texts: &Texts) -> Vec<f32> {
        let tokens = texts.ids.len();
        let mut stream = Vec::with_capacity(tokens * self.floats());
        for Buffer { values, width } in self.buffers(scratch) {
            stream.extend_from_slice(&values[..tokens * width]);
        }
        for (part, width) in self.caches() {
            for (span, [borrowed, own]) in spans.iter().zip(&texts.states) {
                let start = stream.len();
                stream.resize(start + span.rows.len() * width, 0.0);
                if let Some(PartState::RowCache(cache)) = own.get(part).or(borrowed.get(part)) {
                    cache.read(
                        0,
                        &mut stream[start..][..cache.rows_within(span.rows.len()) * width],
                    );
                }
            }
        }
        stream
    }
}
