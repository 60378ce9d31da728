//! The sizes of a GPU's buffers, which a caller can plan with before it opens the device.

use crate::shaders::records::TILE_ROWS;
use crate::{Adapter, Error, Result};

/// Every upload starts at a multiple of this, so that shaders can read it in vectors.
pub(crate) const UPLOAD_ALIGN: usize = 16;
/// One submission is filled while the one before it runs.
pub(crate) const SLOTS: usize = 2;
/// Smaller buffers share blocks of this size, and larger ones get memory of their own.
pub(crate) const MEMORY_BLOCK: usize = 4 << 20;
/// Resident pieces that are smaller than a block lie side by side on shelves of this size.
pub(crate) const SHELF_BYTES: usize = 8 * MEMORY_BLOCK;

/// What a submission may upload, and what it may return, for each token of the largest batch. Small batches
/// come of small budgets, and so get small buffers.
const UPLOAD_BYTES_PER_TOKEN: usize = 64 << 10;
const RESULT_BYTES_PER_TOKEN: usize = 32 << 10;
/// Past this many tokens the two stay as they are.
const MOST_SCALED_TOKENS: usize = 2048;
/// The experts of a layer take at least this many submissions, so that copying overlaps with multiplying.
const LEAST_SUBMISSIONS: usize = 4;
/// The operand holds a whole batch of up to this many columns in floats. Wider ones take several passes.
const OPERAND_COLS: usize = 8192;
/// The most pairs of a token and an expert whose inner activations are held at once.
const INNER_ROWS: usize = 2048;
/// The most workgroups along one side of a dispatch that every adapter allows.
pub(crate) const MOST_WORKGROUPS: usize = 65_535;
/// What an expert's upload may take besides its weights and biases.
const EXPERT_PADDING: usize = 16 * UPLOAD_ALIGN;

/// The largest work that a GPU will be given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Workload {
    tokens: usize,
    rows: usize,
    cols: usize,
    matrix_bytes: usize,
    experts: Option<ExpertShape>,
}

/// The sizes of a layer's experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ExpertShape {
    pub width: usize,
    pub inner: usize,
    pub top_k: usize,
    /// The size of the largest upload of one expert, and of all that a batch may choose.
    bytes: usize,
    layer_bytes: usize,
}

impl Workload {
    /// Batches of up to so many tokens, with nothing to multiply yet.
    pub fn new(tokens: usize) -> Self {
        Self { tokens: tokens.max(1), rows: 1, cols: 1, matrix_bytes: 0, experts: None }
    }

    /// The same work for batches of another size.
    pub fn tokens(self, tokens: usize) -> Self {
        Self { tokens: tokens.max(1), ..self }
    }

    /// Adds products with a matrix of this shape, whose stored weights have so many `bytes`.
    pub fn matrix(self, [rows, cols]: [usize; 2], bytes: usize) -> Self {
        let (rows, cols) = (self.rows.max(rows), self.cols.max(cols));
        Self { rows, cols, matrix_bytes: self.matrix_bytes.max(bytes), ..self }
    }

    /// Adds layers of `count` experts, of which a token chooses `top_k`. An expert has `width` inputs and
    /// outputs, `inner` activations, and up to so many `bytes` of stored weights.
    pub fn experts(
        self,
        [width, inner]: [usize; 2],
        bytes: usize,
        count: usize,
        top_k: usize,
    ) -> Self {
        let bytes = bytes + 4 * (width + 2 * inner) + EXPERT_PADDING;
        let layer_bytes = bytes.saturating_mul(count);
        Self { experts: Some(ExpertShape { width, inner, top_k, bytes, layer_bytes }), ..self }
    }
}

/// The buffers with which one adapter does a [`Workload`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sizes {
    pub(crate) tokens: usize,
    /// The bytes that one submission may upload, and those that it may return.
    pub(crate) upload_bytes: usize,
    pub(crate) result_bytes: usize,
    /// The bytes of the prepared input of a product.
    pub(crate) operand_bytes: usize,
    pub(crate) experts: Option<ExpertSizes>,
}

/// The buffers between the input of experts and their sum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ExpertSizes {
    pub shape: ExpertShape,
    /// The rows of the gate, of the up projection, and of the down projection's operand.
    pub inner_rows: usize,
    /// The rows of outputs, which are one for each choice of a batch.
    pub output_rows: usize,
    /// The outputs are cut into slabs of this many columns, since one buffer may not hold them all.
    pub slab_cols: usize,
}

/// The bytes of one token's operand in floats, which is its largest form.
pub(crate) fn operand_row_bytes(cols: usize) -> usize {
    4 * cols.next_multiple_of(128)
}

impl Sizes {
    /// Fails with [`Error::TooLarge`] if the adapter's limit on buffers rules the workload out.
    pub fn new(adapter: &Adapter, workload: &Workload) -> Result<Self> {
        let (limit, Workload { tokens, rows, matrix_bytes, .. }) =
            (adapter.largest_buffer, *workload);
        let within_limit = |least: usize, wanted: usize| match least <= limit {
            true => Ok(wanted.clamp(least, limit).next_multiple_of(UPLOAD_ALIGN)),
            false => Err(Error::TooLarge { needed: least, limit }),
        };
        let (width, expert_bytes, layer_bytes) =
            workload.experts.map_or((0, 0, 0), |it| (it.width, it.bytes, it.layer_bytes));
        let (cols, scaled) = (workload.cols.max(width), tokens.min(MOST_SCALED_TOKENS));

        // An upload holds at least an expert, or a tile's rows in floats with some to spare.
        let least = expert_bytes.max((TILE_ROWS + 8) * operand_row_bytes(cols));
        let useful = (layer_bytes / LEAST_SUBMISSIONS).max(matrix_bytes + 4 * tokens * cols);
        let upload_bytes = within_limit(least, useful.min(scaled * UPLOAD_BYTES_PER_TOKEN))?;
        // Up to three products share an input, and so a submission.
        let useful = 4 * tokens * (3 * rows).max(width);
        let least = 4 * (tokens * TILE_ROWS).max(width);
        let result_bytes = within_limit(least, useful.min(scaled * RESULT_BYTES_PER_TOKEN))?;
        let least = operand_row_bytes(cols).max(tokens * operand_row_bytes(width));
        let operand_bytes =
            within_limit(least, tokens * operand_row_bytes(cols.min(OPERAND_COLS)))?;

        let experts = workload.experts.map(|shape| {
            let (output_rows, row_bytes) =
                (tokens * shape.top_k, 2 * operand_row_bytes(shape.inner));
            let wanted = output_rows.min(INNER_ROWS) * row_bytes;
            let inner_rows = within_limit(row_bytes, wanted)? / row_bytes;
            let tile_bytes = 4 * output_rows * TILE_ROWS;
            let tiles = within_limit(tile_bytes, limit)? / tile_bytes;
            Ok(ExpertSizes {
                shape,
                inner_rows,
                output_rows,
                slab_cols: width.min(tiles * TILE_ROWS),
            })
        });
        Ok(Self {
            tokens,
            upload_bytes,
            result_bytes,
            operand_bytes,
            experts: experts.transpose()?,
        })
    }

    /// The bytes of the buffers through which the CPU sends and receives. A driver may put them in RAM or
    /// on the device.
    pub fn transfer_bytes(&self) -> u64 {
        (SLOTS * (allocated(self.upload_bytes) + allocated(self.result_bytes))) as u64
    }

    /// The bytes of the buffers that only the device uses.
    pub fn device_bytes(&self) -> u64 {
        let experts = self.experts.iter().flat_map(|sizes| {
            [sizes.inner_bytes(), sizes.inner_operand_bytes()].into_iter().chain(sizes.slab_bytes())
        });
        // The rest is for the table of records, and for the unused ends of a block and of a shelf.
        let rest = 2 * MEMORY_BLOCK + SHELF_BYTES;
        let own = [self.upload_bytes, self.result_bytes, self.operand_bytes, rest];
        own.into_iter().chain(experts).map(allocated).sum::<usize>() as u64
    }
}

impl ExpertSizes {
    /// The bytes of the gate and the up projection together.
    pub fn inner_bytes(&self) -> usize {
        2 * 4 * self.inner_rows * self.shape.inner
    }

    pub fn inner_operand_bytes(&self) -> usize {
        self.inner_rows * operand_row_bytes(self.shape.inner)
    }

    /// The bytes of each slab of outputs.
    pub fn slab_bytes(&self) -> impl Iterator<Item = usize> {
        let (width, firsts) = (self.shape.width, (0..self.shape.width).step_by(self.slab_cols));
        firsts.map(move |first| 4 * self.output_rows * self.slab_cols.min(width - first))
    }
}

/// The memory that a buffer of so many bytes takes, with its share of what is left over in a block.
pub(crate) fn allocated(bytes: usize) -> usize {
    if bytes < MEMORY_BLOCK { bytes.next_power_of_two() } else { bytes + bytes / 64 }
}
