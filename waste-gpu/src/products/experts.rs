//! The routed experts of one layer, for a batch of tokens.
//!
//! The input goes to the device once. Experts follow as they arrive from disk, many to a submission, and
//! their outputs stay there. Only each token's weighted sum comes back.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use waste_kernels::{Activation, Matrix, Method};
use wgpu::{Buffer, BufferUsages};

use super::Gpu;
use super::operand::{Form, Joining, Source};
use super::tiles::Tiles;
use super::weights::{Place, RowShape};
use crate::device::{Buffers, Delivery, Device, Room};
use crate::shaders::Shader;
use crate::shaders::records::Combination;
use crate::sizes::{ExpertSizes, MOST_WORKGROUPS, UPLOAD_ALIGN};
use crate::{Error, Result};

/// The weights of one expert.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Expert<'a> {
    matrices: [Matrix<'a>; 3],
    biases: Option<[&'a [f32]; 3]>,
}

impl<'a> Expert<'a> {
    /// An expert with a gate, an up projection and a down projection, in that order.
    pub fn new(matrices: [Matrix<'a>; 3]) -> Self {
        Self { matrices, biases: None }
    }

    /// Gives each of the three a bias.
    pub fn biases(self, biases: [&'a [f32]; 3]) -> Self {
        assert_eq!(biases.map(<[f32]>::len), self.matrices.map(|matrix| matrix.rows()));
        Self { biases: Some(biases), ..self }
    }
}

/// One term of a token's sum.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Choice {
    /// The row of an expert's output for that token, as [`ExpertBatch::add`] numbers them.
    pub row: u32,
    /// The factor of that output.
    pub weight: f32,
}

/// The device's buffers between the input of experts and their sum.
#[derive(Clone)]
pub(super) struct ExpertBuffers {
    sizes: ExpertSizes,
    /// The rows of the gate, and after them those of the up projection.
    inner: Buffer,
    inner_operand: Buffer,
    slabs: Vec<Buffer>,
}

impl ExpertBuffers {
    pub fn new(device: &Device, sizes: ExpertSizes) -> Result<Self> {
        let buffer = |bytes| device.storage(bytes, BufferUsages::empty());
        Ok(Self {
            sizes,
            inner: buffer(sizes.inner_bytes())?,
            inner_operand: buffer(sizes.inner_operand_bytes())?,
            slabs: sizes.slab_bytes().map(buffer).collect::<Result<_>>()?,
        })
    }

    /// Each slab of outputs, with its columns.
    fn slabs(&self) -> impl Iterator<Item = (&Buffer, Range<usize>)> {
        let (width, step) = (self.sizes.shape.width, self.sizes.slab_cols);
        self.slabs.iter().zip((0..).step_by(step).map(move |first| first..width.min(first + step)))
    }
}

/// A layer's experts at work on one batch. Dropping it abandons the work.
#[must_use]
pub struct ExpertBatch<'a> {
    gpu: &'a mut Gpu,
    buffers: ExpertBuffers,
    method: Method,
    joining: Joining,
    x: &'a [f32],
    /// The shapes of the first expert's matrices, which all others share.
    shapes: Option<[RowShape; 3]>,
    /// The group of experts that are uploaded but not dispatched, each with its range of `tokens`.
    waiting: Vec<([Place; 3], Range<usize>)>,
    tokens: Vec<u32>,
    /// For each of those tokens, the place of its down projection's column scales, if there are any.
    factors: Vec<u32>,
    /// The rows of outputs that earlier groups have taken.
    written: usize,
}

impl Gpu {
    /// Starts on the experts of a layer, whose input has a row of `x` for each token.
    pub fn experts<'a>(
        &'a mut self,
        method: Method,
        activation: Activation,
        x: &'a [f32],
    ) -> Result<ExpertBatch<'a>> {
        self.stream.start()?;
        let buffers = self.experts.clone().expect("the workload has experts");
        assert!(
            x.len() <= self.sizes.tokens * buffers.sizes.shape.width,
            "the batch exceeds the workload"
        );
        let (joining, waiting, tokens) = (Joining::of(activation)?, Vec::new(), Vec::new());
        Ok(ExpertBatch {
            gpu: self,
            buffers,
            method,
            joining,
            x,
            shapes: None,
            waiting,
            tokens,
            factors: Vec::new(),
            written: 0,
        })
    }
}

impl ExpertBatch<'_> {
    /// Has `expert` run on some `tokens`, and returns the row of its output for the first. Those of the others
    /// follow. The weights have been copied when this returns, and the device may still be at work.
    ///
    /// All experts of a batch have the same formats, and only down projections may have column scales.
    pub fn add(&mut self, expert: Expert, mut tokens: &[u32]) -> Result<u32> {
        let ExpertSizes { shape, inner_rows, output_rows, .. } = self.buffers.sizes;
        let first_row = self.written + self.tokens.len();
        assert!(first_row + tokens.len() <= output_rows, "the choices exceed the workload");
        assert_eq!(
            expert.matrices.map(|matrix| [matrix.rows(), matrix.cols()]),
            [[shape.inner, shape.width], [shape.inner, shape.width], [shape.width, shape.inner]]
        );
        let (places, factors) =
            self.upload(&expert, 3 * tokens.len() * shape.width * shape.inner)?;
        while !tokens.is_empty() {
            let (start, count) =
                (self.tokens.len(), tokens.len().min(inner_rows - self.tokens.len()));
            self.tokens.extend(tokens.split_off(..count).expect("there are that many"));
            factors.inspect(|&place| self.factors.resize(start + count, place));
            self.waiting.push((places, start..start + count));
            if self.tokens.len() == inner_rows {
                self.dispatch_waiting();
            }
        }
        Ok(first_row as u32)
    }

    /// Writes each token's weighted sum to its row of `out`. Every token has the same number of `choices`,
    /// which are added in the order given.
    pub fn finish(mut self, choices: &[Choice], out: &mut [f32]) -> Result<()> {
        self.dispatch_waiting();
        assert_eq!(out.len(), self.x.len());
        assert!(choices.iter().all(|choice| (choice.row as usize) < self.written));
        let (shape, stream, targets) = (self.buffers.sizes.shape, &mut self.gpu.stream, &mut [out]);
        let top_k = choices.len() * shape.width / self.x.len();
        for (slab, cols) in self.buffers.slabs() {
            let height = (stream.capacity().result_floats / cols.len()).min(MOST_WORKGROUPS);
            for (choices, first) in choices.chunks(height * top_k).zip((0..).step_by(height)) {
                let (rows, start) = (choices.len() / top_k, first * shape.width + cols.start);
                stream.make_room(
                    Room { result_floats: rows * cols.len(), ..Room::default() },
                    targets,
                )?;
                let delivery =
                    Delivery { target: 0, start, stride: shape.width, rows, cols: cols.len() };
                let record = Combination {
                    choices: stream.list(choices),
                    top_k: top_k as u32,
                    cols: cols.len() as u32,
                    output: stream.deliver(delivery) as u32,
                };
                let buffers = Buffers {
                    weights: slab.clone(),
                    input: slab.clone(),
                    output: stream.results.clone(),
                };
                stream.dispatch(
                    Shader::Combine,
                    record,
                    buffers,
                    [cols.len().div_ceil(64), rows, 1],
                );
            }
        }
        stream.finish(targets)?;
        stream.counters.multiply_adds += (3 * self.written * shape.width * shape.inner) as u64;
        Ok(())
    }

    /// Adds an expert to a submission that has room for it and for its `multiply_adds`. It returns the
    /// places of its matrices, and of the down projection's column scales.
    fn upload(
        &mut self,
        expert: &Expert,
        multiply_adds: usize,
    ) -> Result<([Place; 3], Option<u32>)> {
        let [gate, up, down] = expert.matrices.each_ref().map(RowShape::of);
        let parts = [gate?, up?, down?];
        let (shapes, layouts) = (parts.map(|(shape, _)| shape), parts.map(|(_, layout)| layout));
        if self.shapes.is_none() {
            self.gpu.set_operand(&self.form(&shapes[0]), self.x, &mut [])?;
        }
        let is_like_first = *self.shapes.get_or_insert(shapes) == shapes;
        let has_column_scales = shapes[0].has_column_scales || shapes[1].has_column_scales;
        if !is_like_first || has_column_scales || self.form(&shapes[0]) != self.form(&shapes[1]) {
            return Err(Error::Unsupported("experts whose inputs differ in form"));
        }

        let biases = expert.biases.map(|biases| biases.map(bytemuck::cast_slice::<_, u8>));
        let sections = layouts
            .iter()
            .flat_map(|it| [it.values, it.scales, it.column_scales])
            .chain(biases.into_iter().flatten());
        let upload_bytes = sections.map(|bytes| bytes.len().next_multiple_of(UPLOAD_ALIGN)).sum();
        if self.gpu.stream.room().count(Room { upload_bytes, result_floats: 0, multiply_adds }) == 0
        {
            self.dispatch_waiting();
            self.gpu.stream.submit(&mut [])?;
        }
        let stream = &mut self.gpu.stream;
        let [gate, up, down] = [0, 1, 2].map(|part| {
            let mut place = Place::upload(stream, &layouts[part])?;
            if let Some(biases) = biases {
                place.biases = stream.upload(biases[part])? as u32;
            }
            Ok(place)
        });
        let factors = stream.upload(layouts[2].column_scales)? as u32;
        stream.charge(multiply_adds);
        stream.counters.experts += 1;
        stream.counters.expert_bytes += upload_bytes as u64;
        Ok(([gate?, up?, down?], shapes[2].has_column_scales.then_some(factors)))
    }

    fn form(&self, shape: &RowShape) -> Form<'static> {
        Form::new(self.gpu.kernel(self.method, shape.format), shape, &[])
    }

    /// Dispatches the gate, the up projection, the activation and the down projection of the waiting experts.
    fn dispatch_waiting(&mut self) {
        let Some(shapes) = self.shapes.filter(|_| !self.waiting.is_empty()) else { return };
        let ExpertBuffers { sizes, inner, inner_operand, .. } = &self.buffers;
        let (cols, down_form) = (sizes.shape.inner, self.form(&shapes[2]));
        let kernels = shapes.map(|shape| self.gpu.kernel(self.method, shape.format));
        let (up_start, stream) = (sizes.inner_rows * cols, &mut self.gpu.stream);
        let uploads = stream.uploads.clone();
        for (part, start) in [(0, 0), (1, up_start)] {
            let mut tiles = Tiles::new(kernels[part], shapes[part], 0..cols);
            for (places, rows) in &self.waiting {
                tiles.add(
                    places[part],
                    self.tokens[rows.clone()].iter().copied(),
                    start + rows.start * cols,
                );
            }
            tiles.dispatch(stream, [&uploads, &self.gpu.operand, inner]);
        }
        let (up, factors) = (Some((up_start, self.joining)), std::mem::take(&mut self.factors));
        let source =
            Source { buffer: inner.clone(), start: 0, rows: self.tokens.len(), up, factors };
        down_form.prepare(stream, source, inner_operand, 0);
        for (slab, cols) in self.buffers.slabs() {
            let mut tiles = Tiles::new(kernels[2], shapes[2], cols.clone());
            for (places, rows) in &self.waiting {
                let output = (self.written + rows.start) * cols.len();
                tiles.add(places[2], rows.clone().map(|row| row as u32), output);
            }
            tiles.dispatch(stream, [&uploads, inner_operand, slab]);
        }
        self.written += self.tokens.len();
        self.waiting.clear();
        self.tokens.clear();
    }
}
