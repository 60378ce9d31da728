//! A mixture of experts: routing a batch, and summing what its experts return.

mod assignments;
mod biases;
mod buffers;
mod experts;
#[cfg(feature = "gpu")]
mod on_gpu;
mod tasks;

use waste_cache::{Demand, ExpertCache, Kind, ReadError};
use waste_format::model as spec;
use waste_kernels::{Method, math::sigmoid};

use self::assignments::Assignments;
use self::buffers::ExpertBuffers;
pub(crate) use self::experts::ExpertReads;
use self::experts::Experts;
use super::architecture::Architecture;
use super::batch::Batch;
use super::mlp::Mlp;
use super::norm::RmsNorm;
use super::preference::Preference;
use super::router::{ExpertTable, Router, RouterKind, best};
use crate::compute::{Arena, Context, MAX_DECODE_TOKENS, Phase, ScratchSizes};
use crate::weights::banks::Banks;
use crate::weights::formats::{ExpertFormat, ExpertViewer};
use crate::weights::trunk::{TrunkLoader, Weight};
use crate::{Observer, Result, Route};

/// With this many choices for each expert, a batch leaves out so few that all are read ahead.
const DENSE_CHOICES: usize = 4;

/// What the routed experts of a layer are given, token by token.
#[derive(Debug, Default)]
pub struct Routed {
    /// A row of the experts' width for each token.
    pub inputs: Vec<f32>,
    /// The experts of each token.
    pub experts: Vec<u32>,
    /// The weight of each of those.
    pub weights: Vec<f32>,
    /// For each expert that has biases, those of its gate and its up projection, in pairs.
    pub biases: Vec<[f32; 2]>,
}

/// A mixture of experts, bound to its weights.
pub(crate) struct Moe {
    layer: usize,
    width: usize,
    logits: Weight,
    router: Router,
    /// With hash routing, the experts of each token id.
    table: Option<ExpertTable>,
    shared: Option<Mlp>,
    /// The vector whose product with a token, through a sigmoid, weighs the shared expert.
    shared_gate: Option<Vec<f32>>,
    latent: Option<Latent>,
    experts: Experts,
}

/// The projections around experts that are narrower than the model.
struct Latent {
    down: Weight,
    norm: Option<RmsNorm>,
    up: Weight,
}

/// The routes of a batch, and room to run them.
pub(crate) struct MoeScratch {
    /// The experts that a token uses, which may be lowered from the model's.
    pub top_k: usize,
    pub preference: Preference,
    experts: usize,
    /// For each token, its experts and their weights.
    chosen: Vec<u32>,
    weights: Vec<f32>,
    guesses: Vec<u32>,
    ratings: Vec<f32>,
    assignments: Assignments,
    buffers: ExpertBuffers,
}

impl MoeScratch {
    pub fn bytes(moe: &spec::Moe, format: &dyn ExpertFormat, tokens: usize) -> usize {
        let lists = 16 * tokens * moe.top_k + (33 + size_of::<Demand>()) * moe.experts;
        lists + ExpertBuffers::bytes(moe, format, tokens)
    }

    pub fn new(moe: &spec::Moe, format: &dyn ExpertFormat, tokens: usize) -> Self {
        Self {
            top_k: moe.top_k,
            preference: Preference::new(moe.experts),
            experts: moe.experts,
            chosen: vec![0; tokens * moe.top_k],
            weights: vec![0.0; tokens * moe.top_k],
            guesses: Vec::with_capacity(moe.experts),
            ratings: vec![0.0; moe.experts + Router::scratch_floats(moe.experts)],
            assignments: Assignments::new(moe, tokens),
            buffers: ExpertBuffers::new(moe, format, tokens),
        }
    }

    pub fn start_batch(&mut self, tokens: usize) {
        self.preference.start_batch(self.reads_every_expert(tokens));
    }

    /// Whether a batch of `tokens` needs so many experts that each layer is read whole.
    pub fn reads_every_expert(&self, tokens: usize) -> bool {
        tokens > MAX_DECODE_TOKENS && tokens * self.top_k >= DENSE_CHOICES * self.experts
    }

    pub fn forget_guesses(&mut self) {
        self.guesses.clear();
    }

    /// Tells `observer` the routes of the layer that ran last.
    pub fn report(&self, layer: usize, batch: &Batch, observer: &mut dyn Observer) {
        let routes = self.chosen.chunks(self.top_k).zip(self.weights.chunks(self.top_k));
        for ((segment, token), (experts, weights)) in batch.rows().zip(routes) {
            let (position, predicted) = (batch.position(segment, token), &self.guesses);
            observer.route(&Route { segment, position, layer, experts, weights, predicted });
        }
    }
}

/// The lengths of two buffers. The first holds the latent input and later the sum of the experts. The
/// second holds each expert's output for each of its tokens.
fn buffers(width: usize, top_k: usize, tokens: usize) -> [usize; 2] {
    [tokens * width, tokens * top_k * width]
}

/// How the cache treats the reads for a batch of `tokens`.
pub(super) fn request_kind(tokens: usize) -> Kind {
    if tokens <= MAX_DECODE_TOKENS { Kind::Decode } else { Kind::Bulk }
}

impl Moe {
    pub fn reserve(moe: &spec::Moe, format: &dyn ExpertFormat, sizes: &mut ScratchSizes) {
        let (tokens, hidden) = (sizes.tokens, moe.router.weight.cols());
        sizes.arena([tokens * moe.experts]);
        sizes.arena(buffers(moe.width, moe.top_k, tokens));
        sizes.arena([tokens * moe.width, tokens * hidden]);
        sizes.worker(Router::scratch_floats(moe.experts), 0);
        moe.shared.iter().for_each(|shared| Mlp::reserve(shared, sizes));
        ExpertBuffers::reserve(moe, format, sizes);
    }

    pub fn bind(
        &Architecture { model, activation, .. }: &Architecture,
        layer: usize,
        moe: &spec::Moe,
        router: RouterKind,
        loader: &mut TrunkLoader,
        viewer: ExpertViewer,
    ) -> Result<Self> {
        Ok(Self {
            layer,
            width: moe.width,
            logits: loader.matrix(&moe.router.weight),
            router: Router::bind(router, &moe.router, loader)?,
            table: ExpertTable::bind(&moe.router, loader)?,
            shared: moe.shared.as_ref().map(|shared| Mlp::bind(shared, activation, loader)),
            shared_gate: moe.shared_gate.as_ref().map(|gate| loader.vector(gate)).transpose()?,
            latent: match &moe.latent {
                Some(latent) => Some(Latent {
                    down: loader.matrix(&latent.down),
                    norm: latent
                        .norm
                        .as_ref()
                        .map(|norm| RmsNorm::bind(norm, model.eps, loader))
                        .transpose()?,
                    up: loader.matrix(&latent.up),
                }),
                None => None,
            },
            experts: Experts::bind(layer, viewer, moe, activation, loader),
        })
    }

    /// Routes every token of `x`, and starts reading the experts that are missing.
    pub fn request<'c>(
        &self,
        cx: &mut Context,
        batch: &Batch,
        x: &[f32],
        cache: &'c mut ExpertCache<Banks>,
        arena: &mut Arena,
        s: &mut MoeScratch,
    ) -> ExpertReads<'c> {
        if self.table.is_none() {
            s.preference.look(self.layer, |cached| cache.mark_cached(self.layer, cached));
        }
        self.route(cx, batch, x, arena, s);
        // Waves free their slots as a whole, so large ones would leave the readers without any.
        let kind = request_kind(cx.tokens);
        let wave = cache.slots() / if kind == Kind::Decode { 2 } else { 4 };
        let lookahead = cache.lookahead();
        ExpertReads {
            reads: cache.request(self.layer, &s.assignments.demands, kind),
            wave,
            lookahead,
        }
    }

    /// `out = shared(x) + up(norm(Σ wₑ · expertₑ(down(x))))`
    pub fn forward(
        &self,
        cx: &mut Context,
        x: &[f32],
        request: ExpertReads,
        arena: &mut Arena,
        s: &mut MoeScratch,
        out: &mut [f32],
    ) -> Result<(), ReadError<String>> {
        // Neither needs a routed expert, so both run while the reads are in flight.
        match &self.shared {
            Some(shared) => shared.forward(cx, x, arena, out),
            None => out.fill(0.0),
        }
        let backend = cx.engine.backend();
        if let Some(gate) = &self.shared_gate {
            cx.zip_rows(out, x, |out, x| backend.scale(out, sigmoid(backend.dot(gate, x))));
        }
        let [narrow, outputs] = arena.take(buffers(self.width, s.top_k, cx.tokens));
        if let Some(latent) = &self.latent {
            cx.project(x, [(&latent.down, narrow)]);
        }
        let input = self.latent.is_none().then_some(x);
        self.experts.forward(cx, input, request, s, [narrow, outputs])?;

        let [sum, widened] = arena.take([cx.tokens * self.width, out.len()]);
        let Some(latent) = &self.latent else {
            cx.add(out, 1.0, sum);
            return Ok(());
        };
        latent.norm.iter().for_each(|norm| norm.apply_to_rows(cx, sum));
        cx.project(sum, [(&latent.up, widened)]);
        cx.add(out, 1.0, widened);
        Ok(())
    }

    /// Routes every token of `x`, and adds what its experts would be given to `routed`.
    pub fn preview(
        &self,
        cx: &mut Context,
        batch: &Batch,
        x: &[f32],
        arena: &mut Arena,
        s: &mut MoeScratch,
        routed: &mut Routed,
    ) {
        self.route(cx, batch, x, arena, s);
        if let Some(biases) = self.experts.biases(cx).filter(|_| routed.biases.is_empty()) {
            routed.biases = biases.all_gate_up();
        }
        routed.experts.extend(&s.chosen[..cx.tokens * s.top_k]);
        routed.weights.extend(&s.weights[..cx.tokens * s.top_k]);
        let [narrow] = arena.take([cx.tokens * self.width]);
        if let Some(latent) = &self.latent {
            cx.project(x, [(&latent.down, narrow)]);
        }
        routed.inputs.extend(if self.latent.is_some() { narrow } else { x });
    }

    fn route(
        &self,
        cx: &mut Context,
        batch: &Batch,
        x: &[f32],
        arena: &mut Arena,
        s: &mut MoeScratch,
    ) {
        let (backend, experts) = (cx.engine.backend(), self.logits.rows());
        let [logits] = arena.take([cx.tokens * experts]);
        // A near tie decides which weights run at all, so this product is never rounded.
        cx.multiply(Phase::Routing, Method::Exact, x, [(&self.logits, logits)]);
        if let Some(table) = &self.table {
            for (token, chosen) in batch.histories().zip(s.chosen.chunks_mut(s.top_k)) {
                chosen.copy_from_slice(table.experts(token.id(), s.top_k));
            }
        }
        let bonus = s.preference.bonus(self.layer);
        let routes = s.chosen.chunks_mut(s.top_k).zip(s.weights.chunks_mut(s.top_k));
        cx.engine.for_each(logits.chunks_mut(experts).zip(routes), |worker, (scores, route)| {
            let (chosen, weights) = route;
            let ratings = self.router.rate(backend, scores, &mut worker.floats);
            if self.table.is_none() {
                if let Some(bonus) = bonus {
                    self.router.prefer(bonus, scores, ratings);
                }
                best(ratings, chosen);
            }
            self.router.weigh(backend, scores, chosen, weights);
        });
        s.assignments.group(&s.chosen[..cx.tokens * s.top_k], s.top_k);
        cx.profiler.lap(Phase::Routing);
    }

    /// The table of a hash router, whose choices need no guess.
    pub(super) fn table(&self) -> Option<&ExpertTable> {
        self.table.as_ref()
    }

    /// The `count` experts that the router rates highest for any token of `x`.
    pub fn guess<'s>(
        &self,
        cx: &mut Context,
        x: &[f32],
        count: usize,
        arena: &mut Arena,
        s: &'s mut MoeScratch,
    ) -> &'s [u32] {
        let (backend, experts) = (cx.engine.backend(), self.logits.rows());
        let [logits] = arena.take([cx.tokens * experts]);
        cx.multiply(Phase::Routing, Method::Vector, x, [(&self.logits, logits)]);
        let (highest, room) = s.ratings.split_at_mut(experts);
        highest.fill(f32::NEG_INFINITY);
        for scores in logits.chunks_mut(experts) {
            let ratings = self.router.rate(backend, scores, room);
            if let Some(bonus) = s.preference.bonus(self.layer) {
                self.router.prefer(bonus, scores, ratings);
            }
            for (highest, rating) in highest.iter_mut().zip(ratings) {
                *highest = highest.max(*rating);
            }
        }
        s.guesses.resize(count.min(experts), 0);
        best(highest, &mut s.guesses);
        cx.profiler.lap(Phase::Routing);
        &s.guesses
    }
}
