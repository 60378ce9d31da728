//! The weights of a model, and the one forward pass over them.

use std::path::{Path, PathBuf};

use waste_cache::ExpertCache;
use waste_format::Container;
use waste_io::DirectFile;
use waste_kernels::{Engine, Method};

use crate::banks::{Banks, Decoder};
use crate::batch::{Arithmetic, Batch, Context, Piece, next_batch};
use crate::integrity::CheckPolicy;
use crate::layers::{Embedding, Layer, State, Stream, Tap};
use crate::observer::{Stage, report};
use crate::profile::{Clock, Phase};
use crate::scratch::{HEAD_ROWS, Scratch};
use crate::session::pause;
use crate::trunk::{Binder, Feed, Streamed, Trunk, Weight};
use crate::{Error, Logits, Observer, Precision, Result, Segment, Session};

/// Everything that a pass changes, other than sessions.
pub(crate) struct Runtime {
    pub engine: Engine,
    pub cache: ExpertCache<Banks>,
    pub feed: Feed,
    pub scratch: Scratch,
    pub pieces: Vec<Piece>,
    pub clock: Clock,
    pub precision: Precision,
    /// The most tokens that the scratch memory holds.
    pub batch_tokens: usize,
}

pub(crate) struct Network {
    dir: PathBuf,
    pub trunk: Trunk,
    embedding: Embedding,
    layers: Vec<Layer>,
    head_input: Tap,
    head: Weight,
    logit_multiplier: f32,
}

impl Network {
    /// Reads all of the trunk in `file` but what each layer has `streamed`.
    pub fn load(
        container: &Container,
        file: &DirectFile,
        streamed: &[Streamed],
        policy: CheckPolicy,
        observer: &mut dyn Observer,
    ) -> Result<Self> {
        let model = container.model();
        let mut binder = Binder::new(container.manifest(), file);
        let layers = streamed.iter().enumerate().map(|(layer, streamed)| {
            binder.streamed = Some(streamed);
            Layer::bind(model, layer, &mut binder, || Decoder::of(container, layer))
        });
        let layers = layers.collect::<Result<_>>()?;
        let head = binder.matrix(model.head.as_ref().unwrap_or(&model.embedding));
        Ok(Self {
            dir: container.dir().to_owned(),
            embedding: match model.head {
                None => Embedding::resident(model, &head),
                Some(_) => {
                    Embedding::on_disk(container.manifest(), container.dir(), policy, observer)?
                }
            },
            layers,
            head_input: Tap::bind(model, &model.output_mixer, &model.final_norm, &binder)?,
            head,
            logit_multiplier: model.logit_multiplier,
            trunk: binder.read(observer)?,
        })
    }

    pub fn states(&self, context: usize) -> Option<Vec<State>> {
        self.layers.iter().map(|layer| layer.attention.state(context)).collect()
    }

    /// Runs every token of `segments`, and leaves the results in their sessions uncommitted. A pass
    /// that was paused goes on where it stopped.
    pub fn forward(
        &self,
        runtime: &mut Runtime,
        segments: &mut [Segment],
        observer: &mut dyn Observer,
    ) -> Result<()> {
        let Runtime { engine, cache, feed, scratch, pieces, clock, precision, batch_tokens } =
            runtime;
        let total: usize = segments.iter().map(|segment| segment.tokens.len()).sum();
        let wanted: usize = segments.iter().map(|segment| segment.wanted().len()).sum();
        let wanted = wanted.min(*batch_tokens);
        let is_draft = segments[0].tape.is_some();
        let choose = |tokens| match precision {
            Precision::Fast if is_draft => Arithmetic::Single,
            _ => Arithmetic::new(*precision, tokens),
        };
        let (head_method, arithmetic) =
            (choose(wanted).method(wanted), choose(total.min(*batch_tokens)));
        // Every batch reads its experts anew, so none should be much smaller than the others.
        let limit = total.div_ceil(total.div_ceil(*batch_tokens));
        let can_pause = total <= *batch_tokens && segments.iter().all(|segment| segment.pausable);
        let first = pause::resume(segments, can_pause, scratch);
        let (mut done, work) = (total * first, total * self.layers.len());

        pieces.clear();
        clock.restart();
        while next_batch(pieces, segments, limit) {
            let mut batch = Batch { segments, pieces, blank: None };
            let tokens = batch.tokens();
            let resident = self.trunk.with(&[]);
            let size = tokens * self.head.cols();
            if first == 0 {
                cache.advance(tokens);
                let ids =
                    batch.rows().map(|(segment, token)| batch.segments[segment].tokens[token]);
                let cx = &mut Context::new(engine, clock, resident, arithmetic, tokens);
                self.embedding.forward(cx, ids, &mut scratch.x[..size])?;
                batch.place_images(&mut scratch.x[..size]);
            }
            for (number, layer) in self.layers.iter().enumerate().skip(first) {
                report(observer, Stage::Forward, done, work).inspect_err(|_| {
                    if can_pause && number > 0 {
                        pause::keep(batch.segments, number, self.head.cols(), scratch);
                    }
                })?;
                clock.lap(Phase::Other);
                let weights = self.trunk.with(feed.get(number)?);
                clock.lap(Phase::Waiting);
                let cx = &mut Context::new(engine, clock, weights, arithmetic, tokens);
                layer.forward(
                    self.layers.get(number + 1),
                    cx,
                    &mut batch,
                    cache,
                    scratch,
                    observer,
                )?;
                feed.release();
                check(&self.dir, &scratch.x[..size], number)?;
                done += tokens;
            }
            let cx = &mut Context::new(engine, clock, resident, arithmetic, tokens);
            self.head(cx, head_method, &mut batch, scratch, observer)?;
            clock.lap(Phase::Other);
        }
        // The work is done, so a request to stop comes too late to save any.
        let _ = report(observer, Stage::Forward, work, work);
        Ok(())
    }

    /// Takes back all but `kept` of the `count` tokens of a draft that `session` holds tentatively.
    pub fn take_back(
        &self,
        Runtime { engine, scratch, clock, .. }: &mut Runtime,
        session: &mut Session,
        mut tape: &[f32],
        [kept, count]: [usize; 2],
    ) {
        clock.restart();
        for (layer, state) in self.layers.iter().zip(&mut session.states) {
            layer.attention.take_back(engine, state, &mut tape, [kept, count], &mut scratch.arena);
        }
        clock.lap(Phase::Attention);
    }

    /// Computes the logits that the batch's segments want, a few positions at a time.
    fn head(
        &self,
        cx: &mut Context,
        method: Method,
        batch: &mut Batch,
        s: &mut Scratch,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        let (backend, width, vocab) = (cx.engine.backend(), self.head.cols(), self.head.rows());
        let stream = Stream { x: &s.x, blocks: &s.blocks };
        let mut rows = batch.rows().enumerate().peekable();
        while rows.peek().is_some() {
            let (mut places, mut count) = ([(0, 0); HEAD_ROWS], 0);
            let wanted = |(_, (segment, token)): &(usize, (usize, usize))| {
                batch.segments[*segment].wanted().contains(token)
            };
            for (row, place) in rows.by_ref().filter(wanted).take(HEAD_ROWS) {
                self.head_input.read_row(
                    backend,
                    stream,
                    row,
                    &mut s.input[count * width..][..width],
                );
                places[count] = place;
                count += 1;
            }
            let [logits] = s.arena.take([count * vocab]);
            cx.multiply(Phase::Head, method, &s.input[..count * width], [(&self.head, logits)]);
            backend.scale(logits, self.logit_multiplier);
            check(&self.dir, logits, self.layers.len())?;

            for (logits, (number, token)) in logits.chunks(vocab).zip(places) {
                let position = batch.position(number, token);
                let segment = &mut batch.segments[number];
                if segment.logits == Logits::All {
                    observer.logits(number, position, logits);
                }
                if token + 1 == segment.tokens.len() {
                    segment.session.next_logits.copy_from_slice(logits);
                }
            }
        }
        Ok(())
    }
}

/// Fails unless all that `layer` of the container in `dir` gave is finite.
pub(crate) fn check(dir: &Path, values: &[f32], layer: usize) -> Result<()> {
    // Without an early exit, the loop compiles to vector code.
    match values.iter().fold(true, |all, value| all & value.is_finite()) {
        true => Ok(()),
        false => Err(Error::NotFinite { path: dir.to_owned(), layer }),
    }
}
