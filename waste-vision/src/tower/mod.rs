//! The vision transformer and its projector.

mod attention;
mod rope;

use std::ops::ControlFlow;

use waste_kernels::math::{exp, sigmoid};
use waste_kernels::{Engine, Matrix, Method, Sizes};

use self::attention::{Attention, BLOCK};
use self::rope::Rope;
use crate::{Config, Picture};

/// How many patches go through the matrices together.
const BATCH_PATCHES: usize = 512;

/// The borrowed weights of a vision tower. Below, `D` is the width of a patch's vector and `H` that
/// of an embedding.
#[derive(Clone, Debug)]
pub struct Tower<'a> {
    /// Its shape.
    pub config: &'a Config,
    /// The patch embedding, `[D, 3 · patch²]`.
    pub patch: Matrix<'a>,
    /// The learned position embeddings: a row of `D` for each cell of the table, row by row.
    pub table: Matrix<'a>,
    /// The blocks in order.
    pub blocks: Vec<Block<'a>>,
    /// The weight of the norm after the last block, `[D]`.
    pub final_norm: &'a [f32],
    /// The projector's two matrices, `[4D, 4D]` and `[H, 4D]`.
    pub projector: [Matrix<'a>; 2],
    /// The weight of the projector's norm, `[H]`.
    pub projector_norm: &'a [f32],
}

/// The weights of one block.
#[derive(Clone, Copy, Debug)]
pub struct Block<'a> {
    /// The weights of the norms before attention and before the MLP.
    pub norms: [&'a [f32]; 2],
    /// The projection to queries, keys and values, and the output projection.
    pub attention: [Matrix<'a>; 2],
    /// The MLP's up and down projections.
    pub mlp: [Matrix<'a>; 2],
}

impl Config {
    /// What an [`Engine`] needs to run such a tower.
    pub fn engine_sizes(&self) -> Sizes {
        let mut sizes = Sizes::for_columns(self.widest());
        sizes.worker_floats = attention::worker_floats(self).max(self.width);
        sizes
    }

    /// The floats of working memory for an image of this many patches.
    pub fn scratch_floats(&self, patches: usize) -> usize {
        self.buffers(patches).iter().sum()
    }

    fn widest(&self) -> usize {
        let (patch, qkv) = (3 * self.preparation.patch.pow(2), 3 * self.heads * self.head_dim);
        patch.max(qkv).max(self.inner).max(4 * self.width)
    }

    /// The lengths of the scratch buffers: the residual stream, queries, keys and values of all
    /// patches, and then a narrow and a wide buffer for one batch.
    fn buffers(&self, patches: usize) -> [usize; 6] {
        let (all, batch) = (self.heads * self.head_dim, BATCH_PATCHES.min(patches));
        let padded = patches.next_multiple_of(BLOCK) * all;
        let lengths = [
            patches * self.width,
            patches * all,
            padded,
            padded,
            batch * self.width,
            batch * self.widest(),
        ];
        lengths.map(|len| len.next_multiple_of(16))
    }
}

/// The engine, and the two buffers that every step uses for a batch of patches.
struct Context<'a> {
    engine: &'a mut Engine,
    method: Method,
    narrow: &'a mut [f32],
    wide: &'a mut [f32],
}

impl Tower<'_> {
    /// Writes the [embeddings](Picture::positions) of `picture` to `out`.
    ///
    /// `engine` needs at least the sizes of [`Config::engine_sizes`], and `scratch` must be
    /// [`Config::scratch_floats`] zeros. Before each block, `progress` gets the number of blocks
    /// that are done, and may stop the work.
    ///
    /// # Panics
    ///
    /// If a size is not as the config says.
    pub fn encode_picture(
        &self,
        engine: &mut Engine,
        method: Method,
        picture: &Picture,
        scratch: &mut [f32],
        out: &mut [f32],
        mut progress: impl FnMut(usize) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        for number in 0..self.blocks.len() {
            progress(number)?;
            self.encode_block(engine, method, picture, number, scratch, out);
        }
        ControlFlow::Continue(())
    }

    /// Calls [`encode_picture`](Self::encode_picture), with the engine and the method as a pair.
    #[deprecated = "use `encode_picture`"]
    pub fn encode(
        &self,
        (engine, method): (&mut Engine, Method),
        picture: &Picture,
        scratch: &mut [f32],
        out: &mut [f32],
        progress: impl FnMut(usize) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        self.encode_picture(engine, method, picture, scratch, out, progress)
    }

    /// Does one block's share of [`encode_picture`](Self::encode_picture). The blocks must be run in order, with the
    /// same `scratch`, and the last writes `out`. The engine may do other work between them.
    ///
    /// # Panics
    ///
    /// If a size is not as the config says, or there is no block of this `number`.
    pub fn encode_block(
        &self,
        engine: &mut Engine,
        method: Method,
        picture: &Picture,
        number: usize,
        mut scratch: &mut [f32],
        out: &mut [f32],
    ) {
        let (config, grid, patches) = (self.config, picture.grid(), 4 * picture.positions());
        let [x, queries, keys, values, narrow, wide] = config
            .buffers(patches)
            .map(|len| scratch.split_off_mut(..len).expect("`scratch_floats`"));
        let all = config.heads * config.head_dim;
        let (x, queries) = (&mut x[..patches * config.width], &mut queries[..patches * all]);
        let rope = Rope::new(config.head_dim, grid);
        let mut attention = Attention { config, grid, queries, keys, values, rope };
        let cx = &mut Context { engine, method, narrow, wide };

        if number == 0 {
            self.embed(cx, picture, x);
        }
        self.blocks[number].forward(cx, &mut attention, x);
        if number + 1 == self.blocks.len() {
            self.project(cx, grid[0], x, out);
        }
    }

    /// `x = patch · pixels + table(row, column)`
    fn embed(&self, cx: &mut Context, picture: &Picture, x: &mut [f32]) {
        let (backend, width, grid) = (cx.engine.backend(), self.config.width, picture.grid());
        for (first, x) in (0..).step_by(BATCH_PATCHES).zip(x.chunks_mut(BATCH_PATCHES * width)) {
            let pixels = &mut cx.wide[..x.len() / width * self.patch.cols()];
            picture.normalize(first, pixels);
            cx.engine.matmul(Method::Exact, pixels, [(self.patch, x)]);
        }
        // For bilinear interpolation: the two cells of the table between which a patch lies on one
        // axis, and their weights.
        let between = |axis: usize, index: usize| {
            let size = self.config.table[axis];
            let place = ((index as f32 + 0.5) * (size as f32 / grid[axis] as f32) - 0.5).max(0.0);
            [
                (place as usize, 1.0 - place.fract()),
                ((place as usize + 1).min(size - 1), place.fract()),
            ]
        };
        cx.engine.for_each(x.chunks_mut(width).enumerate(), |worker, (patch, x)| {
            for (row, down) in between(1, patch / grid[0]) {
                for (column, across) in between(0, patch % grid[0]) {
                    let entry = &mut worker.floats[..width];
                    backend.decode_row(&self.table, row * self.config.table[0] + column, entry);
                    backend.add_scaled(x, down * across, entry);
                }
            }
        });
    }

    /// `out = norm(second · gelu(first · tile))`, for each 2 × 2 tile of normalised patches.
    fn project(&self, cx: &mut Context, across: usize, x: &mut [f32], out: &mut [f32]) {
        let (backend, width, [first, second]) =
            (cx.engine.backend(), self.config.width, self.projector);
        cx.engine.for_rows(x, width, |_, row| {
            backend.rms_norm(row, self.final_norm, self.config.epsilon)
        });
        for (start, out) in
            (0..).step_by(BATCH_PATCHES / 4).zip(out.chunks_mut(BATCH_PATCHES / 4 * second.rows()))
        {
            let len = out.len() / second.rows() * 4 * width;
            let (tiles, inner) = (&mut cx.narrow[..len], &mut cx.wide[..len]);
            for (tile, halves) in (start..).zip(tiles.chunks_mut(4 * width)) {
                let corner = tile / (across / 2) * 2 * across + tile % (across / 2) * 2;
                for (patch, half) in
                    [corner, corner + across].into_iter().zip(halves.chunks_mut(2 * width))
                {
                    half.copy_from_slice(&x[patch * width..][..2 * width]);
                }
            }
            cx.engine.matmul(cx.method, tiles, [(first, inner)]);
            activate(cx.engine, inner, 4 * width, gelu_erf);
            cx.engine.matmul(cx.method, inner, [(second, out)]);
        }
        let epsilon = self.config.projector_epsilon;
        cx.engine.for_rows(out, second.rows(), |_, row| {
            backend.rms_norm(row, self.projector_norm, epsilon)
        });
    }
}

impl Block<'_> {
    /// `x += attention(norm(x))`, then `x += mlp(norm(x))`.
    fn forward(&self, cx: &mut Context, attention: &mut Attention, x: &mut [f32]) {
        let Config { width, inner, epsilon, .. } = *attention.config;
        let ([to_qkv, from_heads], [up, down]) = (self.attention, self.mlp);
        for (first, x) in (0..).step_by(BATCH_PATCHES).zip(x.chunks(BATCH_PATCHES * width)) {
            let len = cx.norm_and_project(x, self.norms[0], epsilon, to_qkv);
            attention.store(cx.engine, first, &mut cx.wide[..len]);
        }
        attention.attend(cx.engine);
        for (x, heads) in x
            .chunks_mut(BATCH_PATCHES * width)
            .zip(attention.queries.chunks(BATCH_PATCHES * from_heads.cols()))
        {
            add_product(cx.engine, cx.method, x, from_heads, heads, cx.narrow);
            let len = cx.norm_and_project(x, self.norms[1], epsilon, up);
            activate(cx.engine, &mut cx.wide[..len], inner, gelu_tanh);
            add_product(cx.engine, cx.method, x, down, &cx.wide[..len], cx.narrow);
        }
    }
}

impl Context<'_> {
    /// Computes `wide = matrix · norm(x)`, and returns the length of the result.
    fn norm_and_project(&mut self, x: &[f32], norm: &[f32], epsilon: f32, matrix: Matrix) -> usize {
        let (backend, input) = (self.engine.backend(), &mut self.narrow[..x.len()]);
        self.engine.for_rows(input, norm.len(), |number, row| {
            row.copy_from_slice(&x[number * norm.len()..][..norm.len()]);
            backend.rms_norm(row, norm, epsilon);
        });
        let len = x.len() / norm.len() * matrix.rows();
        self.engine.matmul(self.method, input, [(matrix, &mut self.wide[..len])]);
        len
    }
}

/// `x += matrix · input`
fn add_product(
    engine: &mut Engine,
    method: Method,
    x: &mut [f32],
    matrix: Matrix,
    input: &[f32],
    scratch: &mut [f32],
) {
    let (backend, width, product) = (engine.backend(), matrix.rows(), &mut scratch[..x.len()]);
    engine.matmul(method, input, [(matrix, product)]);
    engine
        .for_rows(x, width, |row, x| backend.add_scaled(x, 1.0, &product[row * width..][..width]));
}

fn activate(
    engine: &mut Engine,
    x: &mut [f32],
    width: usize,
    function: impl Fn(f32) -> f32 + Sync,
) {
    let backend = engine.backend();
    engine.for_rows(x, width, |_, row| {
        backend.vectorize(
            #[inline(always)]
            || {
                for x in row {
                    *x = function(*x);
                }
            },
        );
    });
}

/// `x/2 · (1 + tanh(√(2/π) · (x + 0.044715 x³)))`
#[inline(always)]
fn gelu_tanh(x: f32) -> f32 {
    x * sigmoid(1.595_769_2 * (x + 0.044_715 * x * x * x))
}

/// `x/2 · (1 + erf(x/√2))`, by formula 7.1.26 of Abramowitz and Stegun, whose erf is within 1.5e-7.
#[inline(always)]
fn gelu_erf(x: f32) -> f32 {
    let z = x.abs() * std::f32::consts::FRAC_1_SQRT_2;
    let t = 1.0 / (1.0 + 0.327_591_1 * z);
    let series = 0.254_829_6
        + t * (-0.284_496_72 + t * (1.421_413_8 + t * (-1.453_152_1 + t * 1.061_405_4)));
    let tail = 0.5 * t * series * exp(-z * z);
    x * if x < 0.0 { tail } else { 1.0 - tail }
}
