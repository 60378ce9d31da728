//! A model's GPU at work: which products it takes, and what happens when it fails.

use waste_format::Container;
use waste_gpu::{Counters, Fault, Gpu, Resident, Weights};
use waste_io::DirectFile;
use waste_kernels::{Engine, Matrix, Method};

use super::stand_in::StandIn;
use super::{GpuPlan, GpuStats, selection};
use crate::observer::{Stage, report};
use crate::weights::trunk::{Home, TrunkView, Weight, pieces};
use crate::{Observer, Options, Plan, Result};

/// The device, for as long as it works.
struct LiveGpu {
    gpu: Gpu,
    /// By their numbers in [`Home::Gpu`].
    held: Vec<Resident>,
}

/// Does the products that a plan gives to its GPU.
pub(crate) struct Offload {
    device: Option<LiveGpu>,
    plan: GpuPlan,
    /// The tokens of the prompt that the present pass belongs to, or 0 if it decodes.
    prompt_tokens: usize,
    stats: GpuStats,
    stand_in: StandIn,
}

impl Offload {
    /// Opens the GPU and uploads the matrices that it holds, or gives the reason why the GPU has failed.
    pub fn start(
        container: &Container,
        plan: &Plan,
        gpu_plan: &GpuPlan,
        options: &Options,
        observer: &mut dyn Observer,
    ) -> Result<Result<Self, String>> {
        let failed = |error: waste_gpu::Error| {
            Ok(Err(format!("{} has failed, since {error}", gpu_plan.device.name)))
        };
        let (adapter, _) =
            selection::choose(options, plan.threads)?.expect("the plan has found it");
        let mut gpu = match Gpu::open(&adapter, gpu_plan.sizes) {
            Ok(gpu) => gpu,
            Err(error) => return failed(error),
        };
        if options.gpu.findings.fails_to_open {
            gpu.fail_after(1, Fault::Destroyed);
        }
        let entry = |name: &String| container.manifest().find(name).expect("the plan has found it");
        let entries = Vec::from_iter(gpu_plan.held.iter().map(entry));
        let file = DirectFile::open(container.trunk_path(), options.access())?;
        let (mut held, mut done, mut outcome) = (Vec::new(), 0, Ok(()));
        for entry in &entries {
            report(observer, Stage::Trunk, done, gpu_plan.trunk_bytes as usize)?;
            let resident = held.push_mut(Resident::default());
            pieces::read(&file, entry, |piece| {
                outcome = outcome.clone().and_then(|()| gpu.extend(resident, piece.matrix()));
            })?;
            if let Err(error) = outcome {
                return failed(error);
            }
            done += entry.bytes() as usize;
        }
        let freed_by_failure = if gpu_plan.device.shares_memory { gpu_plan.trunk_bytes } else { 0 };
        let stand_in = StandIn::new(
            container.trunk_path().as_ref(),
            entries,
            freed_by_failure + plan.surplus_bytes,
        )?;
        let (device, stats) = (Some(LiveGpu { gpu, held }), GpuStats::default());
        Ok(Ok(Self { device, plan: gpu_plan.clone(), prompt_tokens: 0, stats, stand_in }))
    }

    /// Announces products for a prompt of so many tokens in all, or for decoding if they are 0. The size of a
    /// batch has no say, since it follows the budget.
    pub fn start_pass(&mut self, prompt_tokens: usize) {
        (self.prompt_tokens, self.stand_in.outcome) = (prompt_tokens, Ok(()));
    }

    /// Whether the GPU works, and the pass is a prompt of at least so many tokens.
    fn is_long_enough(&self, from_tokens: Option<usize>) -> bool {
        self.device.is_some() && from_tokens.is_some_and(|least| self.prompt_tokens >= least)
    }

    fn uploads_matrix(&self, matrix: Matrix) -> bool {
        self.is_long_enough(self.plan.trunk_from_tokens)
            && matrix.layout().is_some_and(|it| Gpu::supports(it.encoding))
    }

    /// Whether a product with `weight` is for [`multiply`](Self::multiply).
    pub fn takes(&self, trunk: TrunkView, weight: &Weight) -> bool {
        matches!(weight.home, Home::Gpu(_)) || self.uploads_matrix(trunk.matrix(weight))
    }

    /// Multiplies every row of `x` by each weight. If the CPU has to stand in and cannot read a matrix, the
    /// results are wrong, and [`check`](Self::check) fails.
    pub fn multiply(
        &mut self,
        engine: &mut Engine,
        trunk: TrunkView,
        method: Method,
        x: &[f32],
        mut products: Vec<(&Weight, &mut [f32])>,
    ) {
        let done = self.attempt(|LiveGpu { gpu, held }| {
            let products = products.iter_mut().map(|(weight, out)| match weight.home {
                Home::Gpu(number) => (Weights::Resident(&held[number]), &mut **out),
                Home::Resident | Home::Window => (Weights::Host(trunk.matrix(weight)), &mut **out),
            });
            gpu.matmul(method, x, products)
        });
        for (weight, out) in products.into_iter().filter(|_| done.is_none()) {
            match weight.home {
                Home::Gpu(number) => self.stand_in.multiply(engine, number, method, x, out),
                Home::Resident | Home::Window => {
                    engine.matmul(method, x, [(trunk.matrix(weight), out)])
                }
            }
        }
    }

    /// Multiplies by a block-diagonal matrix if that is for the GPU, and says whether it has.
    pub fn try_block_diagonal(
        &mut self,
        method: Method,
        matrix: Matrix,
        blocks: usize,
        x: &[f32],
        out: &mut [f32],
    ) -> bool {
        let work = |device: &mut LiveGpu| {
            device.gpu.block_diagonal_matmul(method, Weights::Host(matrix), blocks, x, out)
        };
        self.uploads_matrix(matrix) && self.attempt(work).is_some()
    }

    /// Whether the routed experts of this pass are for [`run_experts`](Self::run_experts).
    pub fn takes_experts(&self) -> bool {
        self.is_long_enough(self.plan.experts_from_tokens)
    }

    /// Gives the result of `work`, unless the GPU fails in it.
    pub fn run_experts<T>(
        &mut self,
        work: impl FnOnce(&mut Gpu) -> waste_gpu::Result<T>,
    ) -> Option<T> {
        let before = self.stats.submissions;
        let result = self.attempt(|device| work(&mut device.gpu));
        self.stats.expert_submissions += self.stats.submissions - before;
        result
    }

    /// Runs `work` if the device is still there, and gives the device up if that fails.
    fn attempt<T>(&mut self, work: impl FnOnce(&mut LiveGpu) -> waste_gpu::Result<T>) -> Option<T> {
        let device = self.device.as_mut()?;
        let before = device.gpu.counters();
        let result = work(device);
        add_counters(&mut self.stats, before, device.gpu.counters());
        result.inspect_err(|error| self.give_up(error)).ok()
    }

    fn give_up(&mut self, error: &waste_gpu::Error) {
        (self.device, self.stats.has_failed) = (None, true);
        let advice = match self.stand_in.spare_bytes < self.plan.trunk_bytes {
            true => {
                ", and reads the GPU's part of the trunk for every token until the model is opened again"
            }
            false => "",
        };
        tracing::warn!(
            "{} has failed, since {error}; the CPU takes over{advice}",
            self.plan.device.name
        );
    }

    /// Fails if a product of this pass could not be done at all.
    pub fn check(&mut self) -> Result<()> {
        std::mem::replace(&mut self.stand_in.outcome, Ok(()))
    }

    pub fn stats(&self) -> GpuStats {
        self.stats
    }

    /// For tests: destroys the device once it has been given so many more submissions.
    pub fn lose_after(&mut self, submissions: u64) {
        self.device
            .iter_mut()
            .for_each(|device| device.gpu.fail_after(submissions, Fault::Destroyed));
    }
}

fn add_counters(stats: &mut GpuStats, before: Counters, after: Counters) {
    stats.products += after.products - before.products;
    stats.experts += after.experts - before.experts;
    stats.expert_bytes += after.expert_bytes - before.expert_bytes;
    stats.multiply_adds += after.multiply_adds - before.multiply_adds;
    stats.submissions += after.submissions - before.submissions;
    stats.waits += after.waits - before.waits;
    stats.uploaded_bytes += after.uploaded_bytes - before.uploaded_bytes;
    stats.returned_bytes += after.returned_bytes - before.returned_bytes;
}
