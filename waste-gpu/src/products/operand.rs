//! Preparing the input of a product on the device.

use waste_kernels::Activation;
use wgpu::Buffer;

use super::Gpu;
use super::weights::RowShape;
use crate::device::{Buffers, Room, Stream};
use crate::shaders::records::{ABSENT, ActivationKind, Preparation};
use crate::shaders::{Format, Kernel, Shader};
use crate::sizes::{MOST_WORKGROUPS, UPLOAD_ALIGN};
use crate::{Error, Result};

/// The columns that one workgroup prepares.
const SPAN: usize = 1024;

/// The form in which a product takes its input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Form<'a> {
    cols: usize,
    is_rotated: bool,
    is_packed: bool,
    column_scales: &'a [u8],
}

/// Rows of floats on the device, from which an operand is made.
pub(super) struct Source {
    pub buffer: Buffer,
    pub start: usize,
    pub rows: usize,
    /// If the rows are a gate, this has the place of the up projection and the way to join the two.
    pub up: Option<(usize, Joining)>,
    /// For each row, the place of its column scales among the uploads. It is empty if there are none.
    pub factors: Vec<u32>,
}

/// An activation as the shader takes it.
#[derive(Clone, Copy)]
pub(super) struct Joining(ActivationKind, [f32; 2]);

impl Joining {
    pub fn of(activation: Activation) -> Result<Self> {
        Ok(match activation {
            Activation::Silu => Self(ActivationKind::Silu, [0.0; 2]),
            Activation::Situ { gate_bound, up_bound: None } => {
                Self(ActivationKind::Situ, [gate_bound, 0.0])
            }
            Activation::Situ { gate_bound, up_bound: Some(up_bound) } => {
                Self(ActivationKind::BoundedSitu, [gate_bound, up_bound])
            }
            Activation::ClampedSwiglu { alpha, limit } => {
                Self(ActivationKind::ClampedSwiglu, [alpha, limit])
            }
            Activation::ClampedSilu { limit } => Self(ActivationKind::ClampedSilu, [0.0, limit]),
            _ => return Err(Error::Unsupported("this activation")),
        })
    }
}

/// The words of one token's operand for a kernel. 128 columns are 128 floats, or 32 words and 4 scales.
pub(super) fn row_words(kernel: Kernel, cols: usize) -> usize {
    Form { cols, is_rotated: false, is_packed: kernel == Kernel::PackedTile, column_scales: &[] }
        .row_words()
}

impl<'a> Form<'a> {
    pub fn new(kernel: Kernel, shape: &RowShape, column_scales: &'a [u8]) -> Self {
        let is_rotated = matches!(shape.format, Format::Trellis(_));
        Self {
            cols: shape.cols,
            is_rotated,
            is_packed: kernel == Kernel::PackedTile,
            column_scales,
        }
    }

    pub fn row_words(&self) -> usize {
        self.cols.div_ceil(128) * if self.is_packed { 36 } else { 128 }
    }

    /// Writes `source` in this form to the rows of `operand` from `first` on.
    pub fn prepare(&self, stream: &mut Stream, source: Source, operand: &Buffer, first: usize) {
        let Joining(activation, constants) =
            source.up.map_or(Joining(ActivationKind::Silu, [0.0; 2]), |(_, joining)| joining);
        let record = Preparation {
            cols: self.cols as u32,
            input: source.start as u32,
            up: source.up.map_or(ABSENT, |(start, _)| start as u32),
            activation: activation as u32,
            constants,
            is_rotated: self.is_rotated.into(),
            factors: if source.factors.is_empty() { ABSENT } else { stream.list(&source.factors) },
            is_packed: self.is_packed.into(),
            output: (first * self.row_words()) as u32,
            output_words: self.row_words() as u32,
        };
        let buffers = Buffers {
            weights: stream.uploads.clone(),
            input: source.buffer,
            output: operand.clone(),
        };
        stream.dispatch(
            Shader::Prepare,
            record,
            buffers,
            [self.cols.div_ceil(SPAN), source.rows, 1],
        );
    }
}

impl Gpu {
    /// Uploads the rows of `x`, and makes them the operand.
    pub(super) fn set_operand(
        &mut self,
        form: &Form,
        x: &[f32],
        targets: &mut [&mut [f32]],
    ) -> Result<()> {
        let stream = &mut self.stream;
        let factor_bytes = form.column_scales.len().next_multiple_of(UPLOAD_ALIGN);
        let height = ((stream.capacity().upload_bytes - factor_bytes) / (4 * form.cols))
            .min(MOST_WORKGROUPS);
        for (x, first) in x.chunks(height * form.cols).zip((0..).step_by(height)) {
            stream.make_room(
                Room { upload_bytes: factor_bytes + 4 * x.len(), ..Room::default() },
                targets,
            )?;
            let (rows, place) = (x.len() / form.cols, stream.upload(form.column_scales)? as u32);
            let factors = vec![place; if factor_bytes > 0 { rows } else { 0 }];
            let start = stream.upload(bytemuck::cast_slice(x))? / 4;
            let source = Source { buffer: stream.uploads.clone(), start, rows, up: None, factors };
            form.prepare(stream, source, &self.operand, first);
        }
        Ok(())
    }
}
