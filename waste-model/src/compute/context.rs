//! The operations that blocks are written in.

use waste_kernels::{Engine, Method};

use super::{Arithmetic, Phase, Profiler};
use crate::gpu::Offload;
use crate::weights::trunk::{TrunkView, Weight};

/// The threads, the weights and the arithmetic with which one layer runs one batch.
pub(crate) struct Context<'a> {
    pub engine: &'a mut Engine,
    pub gpu: Option<&'a mut Offload>,
    pub profiler: &'a mut Profiler,
    pub trunk: TrunkView<'a>,
    pub arithmetic: Arithmetic,
    /// The number of tokens in the batch.
    pub tokens: usize,
    pub hook: Option<ActivationHook<'a>>,
}

/// A callback for calibration. It is given the names of some trunk matrices, and the rows that they
/// are about to multiply.
pub(crate) type ActivationHook<'a> = &'a mut dyn FnMut(&[&str], &[f32]);

impl<'a> Context<'a> {
    pub fn new(
        engine: &'a mut Engine,
        profiler: &'a mut Profiler,
        trunk: TrunkView<'a>,
        arithmetic: Arithmetic,
        tokens: usize,
    ) -> Self {
        Self { engine, gpu: None, profiler, trunk, arithmetic, tokens, hook: None }
    }

    /// Lets a GPU take its share of the products.
    pub fn with_gpu(self, gpu: &'a mut Option<Offload>) -> Self {
        Self { gpu: gpu.as_mut(), ..self }
    }

    /// Fails if a product has not been done, because its GPU failed and its weights could not be read again.
    pub fn check_products(&mut self) -> crate::Result<()> {
        self.gpu.as_mut().map_or(Ok(()), |gpu| gpu.check())
    }

    /// The method for a matrix that every token of the batch multiplies.
    pub fn method(&self) -> Method {
        self.arithmetic.method(self.tokens)
    }

    /// The method for an expert that `tokens` tokens chose.
    pub fn expert_method(&self, tokens: usize) -> Method {
        match self.arithmetic.method(tokens) {
            method if self.arithmetic == Arithmetic::Draft => method,
            Method::Vector if tokens > 1 && !self.engine.backend().has_tables() => Method::Tile,
            method => method,
        }
    }

    /// Multiplies every row of `x` by each weight.
    pub fn project<const N: usize>(&mut self, x: &[f32], products: [(&Weight, &mut [f32]); N]) {
        self.project_as(Phase::Trunk, self.method(), x, products);
    }

    /// Cuts every row of `x` into `groups` equal runs, and multiplies each by its own run of the
    /// weight's rows. Calibration sees the runs as rows, so all groups share their statistics.
    pub fn project_groups(&mut self, x: &[f32], weight: &Weight, groups: usize, out: &mut [f32]) {
        if let Some(hook) = &mut self.hook {
            hook(&[&weight.name], x);
        }
        self.profiler.lap(Phase::Other);
        let (matrix, method) = (self.trunk.matrix(weight), self.method());
        if self
            .gpu
            .as_mut()
            .is_some_and(|gpu| gpu.try_block_diagonal(method, matrix, groups, x, out))
        {
            return self.profiler.lap(Phase::Gpu);
        }
        self.profiler.count_product(Phase::Trunk, &matrix, self.tokens);
        self.engine.block_diagonal_matmul(method, matrix, groups, x, out);
        self.profiler.lap(Phase::Trunk);
    }

    /// As [`project`](Self::project), with a method of the caller's choice and charged to `phase`.
    pub fn project_as<const N: usize>(
        &mut self,
        phase: Phase,
        method: Method,
        x: &[f32],
        products: [(&Weight, &mut [f32]); N],
    ) {
        if let Some(hook) = &mut self.hook {
            hook(&products.each_ref().map(|(weight, _)| &*weight.name), x);
        }
        self.multiply(phase, method, x, products);
    }

    /// As [`project_as`](Self::project_as), for weights that calibration does not watch.
    pub fn multiply<const N: usize>(
        &mut self,
        phase: Phase,
        method: Method,
        x: &[f32],
        products: [(&Weight, &mut [f32]); N],
    ) {
        self.profiler.lap(Phase::Other);
        // Routers stay on the CPU, so that the reads of experts start without a wait.
        let gpu = self.gpu.as_deref_mut().filter(|_| phase != Phase::Routing);
        let trunk = self.trunk;
        match gpu.filter(|gpu| products.iter().any(|(weight, _)| gpu.takes(trunk, weight))) {
            None => self.multiply_on_cpu(phase, method, x, products),
            Some(gpu) => {
                let (taken, left): (_, Vec<_>) =
                    products.into_iter().partition(|(weight, _)| gpu.takes(trunk, weight));
                gpu.multiply(self.engine, trunk, method, x, taken);
                self.profiler.lap(if gpu.stats().has_failed { phase } else { Phase::Gpu });
                left.into_iter()
                    .for_each(|product| self.multiply_on_cpu(phase, method, x, [product]));
            }
        }
    }

    fn multiply_on_cpu<const N: usize>(
        &mut self,
        phase: Phase,
        method: Method,
        x: &[f32],
        products: [(&Weight, &mut [f32]); N],
    ) {
        let products = products.map(|(weight, out)| (self.trunk.matrix(weight), out));
        for (matrix, _) in &products {
            self.profiler.count_product(phase, matrix, x.len() / matrix.cols());
        }
        self.engine.matmul(method, x, products);
        self.profiler.lap(phase);
    }

    /// Calls `work` on each row of `x` with the same row of `other`.
    pub fn zip_rows(
        &mut self,
        x: &mut [f32],
        other: &[f32],
        work: impl Fn(&mut [f32], &[f32]) + Sync,
    ) {
        let cols = x.len() / self.tokens;
        self.engine.for_rows(x, cols, |row, x| work(x, &other[row * cols..][..cols]));
    }

    /// Adds `bias` to each row of `x`.
    pub fn add_bias(&mut self, x: &mut [f32], bias: &[f32]) {
        let backend = self.engine.backend();
        self.engine.for_rows(x, bias.len(), |_, row| backend.add_scaled(row, 1.0, bias));
    }

    /// `x += factor · other`
    pub fn add(&mut self, x: &mut [f32], factor: f32, other: &[f32]) {
        let backend = self.engine.backend();
        self.zip_rows(x, other, |x, other| backend.add_scaled(x, factor, other));
    }
}
