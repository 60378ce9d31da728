//! Choosing the next forward pass, and running it.
//!
//! Replies that need a few tokens share one pass. A long prompt has a pass of its own, shared with
//! other prompts, which is paused between layers so that each side gets half of the time. An image
//! is encoded on the side of the long prompts, one block of the vision tower at a time.

use std::ops::ControlFlow;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use waste_model::{Error, Observer, Progress};

use super::Scheduler;
use super::job::Job;
use super::submission::ReplyHandle;
use crate::shared::Shared;

/// The seconds for which a prompt runs before it makes way, unless one layer takes longer.
const SLICE: f64 = 0.05;

/// When a pass over prompts pauses.
#[derive(Clone, Copy)]
struct Slice {
    seconds: f64,
    /// Whether other work is ready now.
    has_rivals: bool,
    /// Where other prompts are paused, which can share the rest of the pass.
    meeting: Option<usize>,
}

impl Scheduler<'_> {
    /// Does the next piece of work, and says whether any was ready.
    pub(super) fn step(&mut self) -> bool {
        let ready: Vec<_> = (0..self.jobs.len()).filter(|&index| self.grant(index)).collect();
        self.make_room(0);
        let lacks_image =
            |&index: &usize| self.jobs[index].next_image(self.shared.model.plan()).is_some();
        let (blind, ready): (Vec<_>, Vec<_>) = ready.into_iter().partition(lacks_image);
        let (long, mut short): (Vec<_>, _) = ready.iter().partition(|&&i| self.jobs[i].is_long());
        if (long.is_empty() && blind.is_empty()) || short.is_empty() {
            self.lead = 0.0;
        }
        let started = Instant::now();
        // The budget has room for one encoding, so an image that has begun is finished first.
        let begun = self.jobs.iter().position(|job| job.encoding.is_some());
        let image = begun.or(blind.first().copied());
        if let Some(index) = image.filter(|_| self.is_image_next || long.is_empty())
            && self.lead <= 0.0
        {
            self.is_image_next = false;
            self.encode_image(index);
            self.lead += started.elapsed().as_secs_f64();
        } else if !long.is_empty() && self.lead <= 0.0 {
            self.is_image_next = true;
            let group = self.group(&long);
            let layer = self.jobs[group[0]].layer();
            self.pass(
                &group,
                Some(Slice {
                    seconds: SLICE.max(-self.lead),
                    has_rivals: group.len() < ready.len() || image.is_some(),
                    meeting: long
                        .iter()
                        .map(|&i| self.jobs[i].layer())
                        .filter(|&l| l > layer)
                        .min(),
                }),
            );
            self.lead += started.elapsed().as_secs_f64();
        } else if !short.is_empty() {
            if let Some(&suspect) = short.iter().find(|&&index| self.jobs[index].is_suspect) {
                short = vec![suspect];
            }
            match self.jobs[..] {
                [ref job] if job.unseen() == 1 && !job.is_new && self.drafter.is_some() => {
                    self.draft()
                }
                _ => self.pass(&short, None),
            }
            self.lead -= started.elapsed().as_secs_f64();
        } else {
            return false;
        }
        true
    }

    /// The prompts that run next, in order of age. They take turns, except that one which is less
    /// than halfway waits for those behind it, so that the rest of the experts are read once for all.
    fn group(&self, long: &[usize]) -> Vec<usize> {
        let (plan, job) = (self.shared.model.plan(), |index: usize| &self.jobs[index]);
        let layers = self.shared.layers();
        let due = long.iter().copied().min_by_key(|&index| job(index).served).expect("a prompt");
        let may_join = |leader: usize, other: usize, tokens: usize| {
            let are_sound = !job(leader).is_suspect && !job(other).is_suspect;
            let (first, second) = (job(leader).chunk(plan), job(other).chunk(plan));
            // A short prompt would wait for the whole of a much longer one.
            let are_alike = first.max(second) <= 4 * first.min(second);
            other != leader && are_sound && are_alike && tokens + second <= plan.batch_tokens
        };
        let behind = long.iter().copied().filter(|&other| {
            let can_meet = job(other).layer() < job(due).layer() && 2 * job(due).layer() <= layers;
            // One that has ended a pass of its own meanwhile could go round for ever.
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
    fn encode_image(&mut self, index: usize) {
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
                    job.attached = end;
                    shared.metrics.images.add(1);
                }
            }
            Ok(())
        });
        if let Err(error) = stepped {
            self.fail(index, &error);
        }
    }

    /// A pass for the only reply, which may get it several tokens further.
    fn draft(&mut self) {
        let (shared, Job { choice, session, served, is_suspect, .. }) =
            (self.shared, &mut self.jobs[0]);
        let Some(drafter) = &mut self.drafter else { return };
        self.passes += 1;
        (*served, *is_suspect) = (self.passes, false);
        let mut watch = Watch::single(shared, &choice.handle);
        let (before, seen, mut choosing) = (choice.reply().len(), session.tokens().len(), Ok(()));
        drafter.propose(choice.key.tokens(), choice.handle.request().max_tokens - before);
        let pass = drafter.step(&shared.model, session, &mut watch, |logits| {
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
                self.conclude(0, before, true);
            }
            Err(Error::Cancelled) => {}
            Err(error) => self.fail(0, &error),
        }
    }

    fn count_pass(&mut self, tokens: usize) {
        self.shared.metrics.passes.add(1);
        self.shared.metrics.pass_tokens.add(tokens);
        if self.leftovers.bytes() > self.capacity / 4 {
            self.leftovers.age(tokens, self.shared.layers());
            self.make_room(0);
        }
    }

    /// `members` are in ascending order.
    fn pass(&mut self, members: &[usize], slice: Option<Slice>) {
        let (shared, plan) = (self.shared, self.shared.model.plan());
        self.passes += 1;
        let is_member = |(index, job)| members.contains(&index).then_some(job);
        let mut jobs: Vec<&mut Job> =
            self.jobs.iter_mut().enumerate().filter_map(is_member).collect();
        jobs.iter_mut().for_each(|job| job.served = self.passes);
        let mut watch = Watch {
            shared,
            handles: jobs.iter().map(|job| job.choice.handle.clone()).collect(),
            tokens: jobs.iter().map(|job| job.chunk(plan) as u64).sum(),
            first_layer: jobs[0].layer(),
            started: Instant::now(),
            slice,
        };
        let mut segments: Vec<_> = jobs.iter_mut().map(|job| job.segment(plan)).collect();
        match shared.model.forward(&mut segments, &mut watch) {
            Ok(()) => {
                jobs.iter_mut().for_each(|job| job.is_suspect = false);
                self.count_pass(watch.tokens as usize);
                // From the last, since a job that ends leaves the list.
                members.iter().rev().for_each(|&index| self.settle(index));
            }
            Err(Error::Cancelled) => shared.metrics.pauses.add(slice.is_some().into()),
            Err(_) if members.len() > 1 => jobs.iter_mut().for_each(|job| job.is_suspect = true),
            Err(error) => self.fail(members[0], &error),
        }
    }
}

/// Stops a pass between two layers.
struct Watch<'a> {
    shared: &'a Shared,
    handles: Vec<ReplyHandle>,
    tokens: u64,
    first_layer: usize,
    started: Instant,
    slice: Option<Slice>,
}

impl<'a> Watch<'a> {
    /// For work that only its client's leaving or a shutdown stops.
    fn single(shared: &'a Shared, handle: &ReplyHandle) -> Self {
        let (handles, started) = (vec![handle.clone()], Instant::now());
        Self { shared, handles, tokens: 1, first_layer: 0, started, slice: None }
    }
}

impl Observer for Watch<'_> {
    fn progress(&mut self, progress: Progress) -> ControlFlow<()> {
        let layer = (progress.done / self.tokens) as usize;
        let should_stop = match self.slice {
            _ if self.shared.is_stopping.load(SeqCst) => true,
            // Stopping would cost the other replies their token.
            None => self.handles.iter().all(ReplyHandle::is_abandoned),
            Some(Slice { seconds, has_rivals, meeting }) => {
                let is_wanted = has_rivals || self.shared.has_news.load(SeqCst);
                let is_due = is_wanted && self.started.elapsed().as_secs_f64() >= seconds;
                (is_due && layer > self.first_layer)
                    || meeting == Some(layer)
                    || self.handles.iter().any(ReplyHandle::is_abandoned)
            }
        };
        if should_stop { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}
