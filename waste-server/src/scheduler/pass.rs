//! Choosing the next forward pass, and running it.
//!
//! Replies that are decoding share one pass. Long prompts share another, which is paused between
//! layers so that decoding and prefill each get half of the time. Images count as prefill, and are
//! encoded one block of the vision tower at a time.

use std::ops::ControlFlow;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use waste_model::{Error, Observer, Progress};

use super::Scheduler;
use super::echo::PassScores;
use super::job::Job;
use super::progress::PromptChunk;
use super::submission::ReplyHandle;
use crate::shared::Shared;

/// The seconds for which a prompt runs before it yields to other work, unless one layer takes longer.
const TIME_SLICE_SECONDS: f64 = 0.05;

/// Says when a pass over prompts is to pause.
#[derive(Clone, Copy)]
struct TimeSlice {
    /// How long it may run while other work is ready.
    seconds: f64,
    /// Whether other work is ready now.
    has_other_work: bool,
    /// The next layer at which other prompts are paused. From there they can share the pass.
    merge_layer: Option<usize>,
}

impl Scheduler<'_> {
    /// Does the next piece of work, and says whether any was ready.
    pub(super) fn step(&mut self) -> bool {
        self.make_way_for_oldest();
        let ready: Vec<_> = (0..self.jobs.len()).filter(|&index| self.grant(index)).collect();
        self.make_room(0);
        let lacks_image =
            |&index: &usize| self.jobs[index].next_image(self.shared.model.plan()).is_some();
        let (lacking_image, ready): (Vec<_>, Vec<_>) = ready.into_iter().partition(lacks_image);
        let (long, mut short): (Vec<_>, _) =
            ready.iter().partition(|&&i| self.jobs[i].is_pausable());
        if (long.is_empty() && lacking_image.is_empty()) || short.is_empty() {
            self.prefill_lead = 0.0;
        }
        let started = Instant::now();
        // The budget has room for one encoding, so an image that has begun is finished first.
        let begun = self.jobs.iter().position(|job| job.encoding.is_some());
        let image = begun.or(lacking_image.first().copied());
        if let Some(index) = image.filter(|_| self.is_image_next || long.is_empty())
            && self.prefill_lead <= 0.0
        {
            self.is_image_next = false;
            self.encode_image(index);
            self.prefill_lead += started.elapsed().as_secs_f64();
        } else if !long.is_empty() && self.prefill_lead <= 0.0 {
            self.is_image_next = true;
            let group = self.group(&long);
            let layer = self.jobs[group[0]].layer();
            self.pass(
                &group,
                Some(TimeSlice {
                    seconds: TIME_SLICE_SECONDS.max(-self.prefill_lead),
                    has_other_work: group.len() < ready.len() || image.is_some(),
                    merge_layer: long
                        .iter()
                        .map(|&i| self.jobs[i].layer())
                        .filter(|&l| l > layer)
                        .min(),
                }),
            );
            self.prefill_lead += started.elapsed().as_secs_f64();
        } else if !short.is_empty() {
            if let Some(&alone) = short.iter().find(|&&index| self.jobs[index].must_run_alone) {
                short = vec![alone];
            }
            self.unpaused_pass(&short);
            self.prefill_lead -= started.elapsed().as_secs_f64();
        } else {
            return false;
        }
        true
    }

    /// Runs a whole pass for the jobs at the indices `members`, or a draft if only one reply is running.
    pub(super) fn unpaused_pass(&mut self, members: &[usize]) {
        match self.jobs[..] {
            [ref job] if job.uncomputed() == 1 && !job.is_prefilling && self.drafter.is_some() => {
                self.draft()
            }
            _ => self.pass(members, None),
        }
    }

    /// Chooses the long prompts that run next, and lists them from the oldest on.
    ///
    /// Prompts take turns. But one that is less than halfway through the layers waits for those behind
    /// it to catch up, so that the remaining experts are read once for all of them.
    fn group(&self, long: &[usize]) -> Vec<usize> {
        let (plan, job) = (self.shared.model.plan(), |index: usize| &self.jobs[index]);
        let layers = self.shared.layers();
        let due = long.iter().copied().min_by_key(|&index| job(index).last_pass).expect("a prompt");
        let may_join = |leader: usize, other: usize, tokens: usize| {
            let may_share = !job(leader).must_run_alone && !job(other).must_run_alone;
            let (first, second) = (job(leader).chunk(plan), job(other).chunk(plan));
            // A short prompt would wait for the whole of a much longer one.
            let are_alike = first.max(second) <= 4 * first.min(second);
            other != leader && may_share && are_alike && tokens + second <= plan.batch_tokens
        };
        let behind = long.iter().copied().filter(|&other| {
            let can_meet = job(other).layer() < job(due).layer() && 2 * job(due).layer() <= layers;
            // A prompt starts each of its chunks at layer 0, so waiting for more than its first
            // chunk could starve the one that is due.
            let is_first_pass = job(other).session.tokens().len() <= job(other).cached;
            can_meet && is_first_pass && may_join(due, other, job(due).chunk(plan))
        });
        let leader = behind.min_by_key(|&index| job(index).layer()).unwrap_or(due);

        let (mut group, mut tokens) = (vec![leader], job(leader).chunk(plan));
        for &other in long {
            if job(other).layer() == job(leader).layer() && may_join(leader, other, tokens) {
                tokens += job(other).chunk(plan);
                group.push(other);
            }
        }
        group.sort_unstable();
        group
    }

    /// Takes a job's next image through one more block of the vision tower.
    pub(super) fn encode_image(&mut self, index: usize) {
        let (shared, job) = (self.shared, &mut self.jobs[index]);
        let begun = job.encoding.take();
        let Some((start, picture)) = job.next_image(shared.model.plan()) else { return };
        let end = start + picture.positions();
        tracing::debug!("encoding a block of an image");
        let encoding = begun.map_or_else(|| shared.model.start_image(picture.clone(), &mut ()), Ok);
        let stepped = encoding.and_then(|mut encoding| {
            match encoding.step()? {
                None => job.encoding = Some(encoding),
                Some(image) => {
                    job.session.attach(start, image)?;
                    job.attached_until = end;
                    shared.metrics.images.add(1);
                }
            }
            Ok(())
        });
        if let Err(error) = stepped {
            self.fail(index, &error);
        }
    }

    /// Runs a speculative pass for the only running reply, which may gain several tokens from it.
    fn draft(&mut self) {
        let (shared, Job { choice, session, last_pass, must_run_alone, .. }) =
            (self.shared, &mut self.jobs[0]);
        let Some(drafter) = &mut self.drafter else { return };
        self.passes += 1;
        (*last_pass, *must_run_alone) = (self.passes, false);
        let mut observer = PassObserver::single(shared, &choice.handle);
        let (before, seen, mut choosing) = (choice.reply().len(), session.tokens().len(), Ok(()));
        drafter.propose(choice.key.tokens(), choice.handle.prompt().max_tokens - before);
        let pass = drafter.step(&shared.model, session, &mut observer, |logits| {
            let known = choice.reply().len();
            choosing = choice.advance(logits);
            // Tokens that a grammar forces have a pass of their own.
            let &[token] = &choice.reply()[known..] else { return None };
            (choosing.is_ok() && choice.reason.is_none()).then_some(token)
        });
        match pass.and(choosing) {
            Ok(()) => {
                let tokens = session.tokens().len() - seen;
                self.count_pass(tokens);
                self.save_or_finish(0, before, true);
            }
            Err(Error::Cancelled) => {}
            Err(error) => self.fail(0, &error),
        }
    }

    /// Records a finished pass.
    fn count_pass(&mut self, tokens: usize) {
        self.shared.metrics.passes.add(1);
        self.shared.metrics.pass_tokens.add(tokens);
        self.age_kept_state(tokens);
    }

    /// Runs one pass for the jobs at the indices `members`, which are in ascending order. With a
    /// `slice`, the pass may be paused between layers.
    fn pass(&mut self, members: &[usize], slice: Option<TimeSlice>) {
        let (shared, plan) = (self.shared, self.shared.model.plan());
        self.passes += 1;
        let is_member = |(index, job)| members.binary_search(&index).is_ok().then_some(job);
        let mut jobs: Vec<&mut Job> =
            self.jobs.iter_mut().enumerate().filter_map(is_member).collect();
        // The model attends for the single tokens at the start of a pass together.
        jobs.sort_by_key(|job| job.chunk(plan) > 1);
        jobs.iter_mut().for_each(|job| job.last_pass = self.passes);
        let prompts = jobs.iter().filter(|job| job.is_prefilling).map(|job| PromptChunk {
            handle: job.choice.handle.clone(),
            progress: job.progress.clone(),
            positions: job.session.tokens().len()..job.session.tokens().len() + job.chunk(plan),
        });
        let mut observer = PassObserver {
            prompts: prompts.collect(),
            shared,
            handles: jobs.iter().map(|job| job.choice.handle.clone()).collect(),
            scores: jobs.iter().map(|job| job.choice.pass_scores()).collect(),
            tokens: jobs.iter().map(|job| job.chunk(plan) as u64).sum(),
            first_layer: jobs[0].layer(),
            started: Instant::now(),
            slice,
        };
        let mut segments: Vec<_> = jobs.iter_mut().map(|job| job.segment(plan)).collect();
        match shared.model.forward(&mut segments, &mut observer) {
            Ok(()) => {
                for (job, scores) in jobs.iter_mut().zip(observer.scores) {
                    job.must_run_alone = false;
                    if let Some(PassScores { scores, .. }) = scores {
                        job.choice.add_scores(scores, &mut self.scores);
                    }
                }
                self.count_pass(observer.tokens as usize);
                // This goes backwards, since a job that ends is removed from the list.
                members.iter().rev().for_each(|&index| self.sample(index));
            }
            Err(Error::Cancelled) => shared.metrics.pauses.add(slice.is_some().into()),
            Err(_) if members.len() > 1 => {
                jobs.iter_mut().for_each(|job| job.must_run_alone = true)
            }
            Err(error) => self.fail(members[0], &error),
        }
    }
}

/// Stops a pass between two layers, when its time is up or nobody wants its result. It also
/// scores the prompts that ask for that, and reports the progress of all prompts.
struct PassObserver<'a> {
    shared: &'a Shared,
    handles: Vec<ReplyHandle>,
    /// For each segment whose prompt is being scored, its new scores.
    scores: Vec<Option<PassScores>>,
    prompts: Vec<PromptChunk>,
    tokens: u64,
    first_layer: usize,
    started: Instant,
    slice: Option<TimeSlice>,
}

impl<'a> PassObserver<'a> {
    /// An observer that stops the pass only if its client leaves or the server shuts down.
    fn single(shared: &'a Shared, handle: &ReplyHandle) -> Self {
        let (handles, started) = (vec![handle.clone()], Instant::now());
        Self {
            shared,
            handles,
            scores: Vec::new(),
            prompts: Vec::new(),
            tokens: 1,
            first_layer: 0,
            started,
            slice: None,
        }
    }
}

impl Observer for PassObserver<'_> {
    fn logits(&mut self, segment: usize, position: usize, logits: &[f32]) {
        if let Some(Some(scores)) = self.scores.get_mut(segment) {
            scores.take(position, logits);
        }
    }

    fn progress(&mut self, progress: Progress) -> ControlFlow<()> {
        let layer = (progress.done / self.tokens) as usize;
        self.prompts.iter().for_each(|chunk| chunk.reach_layer(self.shared, layer));
        let should_stop = match self.slice {
            _ if self.shared.is_stopping.load(SeqCst) => true,
            // Stopping would cost the other replies their token.
            None => self.handles.iter().all(ReplyHandle::is_abandoned),
            Some(TimeSlice { seconds, has_other_work, merge_layer }) => {
                let is_wanted = has_other_work || self.shared.has_new_work.load(SeqCst);
                let is_due = is_wanted && self.started.elapsed().as_secs_f64() >= seconds;
                (is_due && layer > self.first_layer)
                    || merge_layer == Some(layer)
                    || self.handles.iter().any(ReplyHandle::is_abandoned)
            }
        };
        if should_stop { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}
