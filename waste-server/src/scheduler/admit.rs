//! Starting queued replies, each from the longest prefix that has been computed before.

use std::rc::Rc;
use std::time::Instant;

use waste_model::{PrefixKey, Result};

use super::Scheduler;
use super::choice::Choice;
use super::claims::MemoryClaim;
use super::job::Job;
use super::progress::PrefillProgress;
use super::submission::ReplyHandle;
use super::writers::LendableSession;
use crate::memory::Purpose;

/// A reply in the queue.
pub(super) struct WaitingReply {
    pub handle: ReplyHandle,
    /// The number of its request, counted in order of arrival.
    pub arrival: u64,
    /// The key of its prompt in the prefix cache. It is computed when the reply is first considered.
    pub key: Option<PrefixKey>,
}

impl<'a> Scheduler<'a> {
    /// Starts as many queued replies as there is room for.
    ///
    /// Requests with the fewest running replies go first, and among those the oldest. A reply is
    /// overtaken otherwise only while it waits for another one to compute its prefix.
    pub(super) fn admit(&mut self) {
        self.resume_set_aside();
        if !self.set_aside.is_empty() {
            return;
        }
        let (parallel, mut position) = (self.shared.settings.parallel, 0);
        while self.jobs.len() + position < parallel && position < self.waiting.len() {
            let running = |handle: &ReplyHandle| {
                self.jobs
                    .iter()
                    .filter(|job| Rc::ptr_eq(&job.choice.handle.submission, &handle.submission))
                    .count()
            };
            let rest = &mut self.waiting.make_contiguous()[position..];
            rest.sort_by_cached_key(|waiting| (running(&waiting.handle), waiting.arrival));
            let WaitingReply { handle, key, .. } = &mut self.waiting[position];
            let handle = handle.clone();
            let key = key.take().unwrap_or_else(|| handle.prompt().key(self.prefixes.key()));
            let earlier = self.interrupted.recall(&handle, &key).to_vec();
            let positions = key.tokens().len() + earlier.len();
            let claim = MemoryClaim::of(self.shared, &handle, positions, true);
            let awaits_prefix = self.is_being_computed(&key);
            if awaits_prefix || !self.has_room_for(claim) {
                self.waiting[position].key = Some(key);
                if !awaits_prefix {
                    return;
                }
                position += 1;
                continue;
            }
            self.waiting.remove(position);
            match self.start(&handle, key, &earlier, claim) {
                Ok(()) => self.sample(self.jobs.len() - 1),
                Err(error) => self.report(&handle, &error),
            }
        }
    }

    /// Whether a running prompt, or a session that is being written to disk, will soon supply at
    /// least half of the tokens of `key` that the prefix cache lacks.
    fn is_being_computed(&self, key: &PrefixKey) -> bool {
        let gives_half = |common: usize| {
            let saved = self.prefixes.reusable(key);
            common > saved && 2 * (common - saved) >= key.tokens().len() - saved
        };
        let running = self.jobs.iter().filter(|job| job.is_prefilling).filter_map(|job| {
            Some(job.choice.key.common(key)).filter(|&common| common > job.session.tokens().len())
        });
        let lent = self.jobs.iter().filter(|job| job.session.is_lent()).map(|job| &job.choice.key);
        let lent = lent.chain(self.retired.iter().map(|retired| &retired.key));
        running.chain(lent.map(|other| other.common(key))).any(gives_half)
    }

    pub(super) fn has_room_for(&self, claim: MemoryClaim) -> bool {
        let claims = [self.claims(), vec![claim]].concat();
        (self.jobs.is_empty() || self.can_finish(&claims)) && !self.must_wait_for_writes(claim.now)
    }

    /// Makes a job of a reply. `earlier` holds the tokens that an interrupted try had generated.
    pub(super) fn start(
        &mut self,
        handle: &ReplyHandle,
        key: PrefixKey,
        earlier: &[u32],
        claim: MemoryClaim,
    ) -> Result<()> {
        tracing::debug!("starting a reply");
        let mut choice = Choice::start(self.shared, handle.clone(), key, earlier)?;
        self.scores.raise_limit(self.shared.request_memory.covered(Purpose::Scores));
        choice.recall_scores(&mut self.scores);
        self.start_job(choice, claim)?;
        let job = self.jobs.last().expect("the job that has just started");
        self.shared.metrics.prompt_tokens.add(job.choice.prompt_len());
        self.shared.metrics.cached_tokens.add(job.cached);
        Ok(())
    }

    /// Gives a reply a session with as many of its tokens as have been computed before, and makes it
    /// the newest job.
    pub(super) fn start_job(&mut self, mut choice: Choice<'a>, claim: MemoryClaim) -> Result<()> {
        let (model, plan) = (&self.shared.model, self.shared.model.plan());
        let handle = &choice.handle;
        // A batch has checked that a reply fits beside all that is kept, other than parked sessions.
        let is_batch = self.is_batch();
        let may_lack_room = !is_batch || self.jobs.is_empty() || self.interrupted.bytes() > 0;
        self.make_room_for_checkpoints(choice.key.tokens().len());
        let (key, prompt_len, unscored) =
            (&choice.key, choice.prompt_len(), choice.next_to_score());
        // A token that lacks its score needs the logits before it, so reuse ends there.
        let scored = unscored.map(|position| key.prefix(position));
        let reusable = scored.as_ref().unwrap_or(key);
        let saved = self.prefixes.reusable(reusable);
        // The user's next question may go back to the start of a long run of tool calls.
        if let Some(lasting) = handle.request().lasting.filter(|&lasting| lasting < saved) {
            self.prefixes.touch(&key.prefix(lasting + 1));
        }
        let parked = self.interrupted.best(key, self.shared.layers(), plan.recurrent_bytes == 0);
        let parked = parked.filter(|&(index, progress)| {
            let parked = self.interrupted.get(index);
            let claim = MemoryClaim::of(
                self.shared,
                handle,
                parked.positions.max(key.tokens().len()),
                true,
            );
            let checkpoints = parked.session.checkpoints() as u64 * plan.recurrent_bytes;
            let is_better = progress > saved || (progress == saved && saved > 0);
            let resumes_at = progress.min(parked.session.tokens().len());
            let skips_scores = unscored.is_some_and(|position| resumes_at >= position);
            is_better && !skips_scores && self.has_room_for(claim.plus(checkpoints))
        });

        let (session, reused, inherited_positions) = match parked {
            _ if choice.reason.is_some() => (model.session()?, prompt_len, 0),
            Some((index, progress)) => {
                let mut parked = self.interrupted.take(index);
                if parked.session.paused().is_none() {
                    parked.session.rewind(progress);
                }
                (parked.session, progress, parked.positions)
            }
            None => {
                // At first room is made only for the restored copy. Making more could evict the very
                // checkpoint that is about to be restored.
                self.prefixes.touch(reusable);
                if may_lack_room {
                    self.make_room(plan.session_bytes(saved));
                }
                let mut session = model.session()?;
                let reused = self.prefixes.restore(&mut session, reusable)?;
                (session, reused, 0)
            }
        };
        if let Some((mut next, logits)) = choice.pass_scores().zip(session.logits()) {
            next.take(session.tokens().len() - 1, logits);
            choice.add_scores(next.scores, &mut self.scores);
        }
        let cached = reused.min(prompt_len);
        let progress = PrefillProgress::start(choice.key.tokens().len(), reused, Instant::now());
        self.jobs_started += 1;
        let mut job = Job {
            id: self.jobs_started,
            choice,
            session: LendableSession::new(session),
            encoding: None,
            attached_until: 0,
            cached,
            progress: progress.into(),
            is_prefilling: true,
            must_run_alone: false,
            last_pass: 0,
            inherited_positions,
            granted: claim.now,
            allotted: None,
            shared_end: None,
            reusable: 0,
        };
        if !is_batch {
            self.plan_checkpoints(&mut job);
        }
        if may_lack_room {
            let used = self.granted_bytes() + self.writing_bytes();
            let free = self.memory.capacity.saturating_sub(used);
            job.granted = claim.now.max(job.claim().now.min(free));
        }
        self.jobs.push(job);
        if may_lack_room {
            self.make_room(0);
        }
        if !is_batch {
            self.resume_newest();
        }
        Ok(())
    }

    /// Asks a job's session to keep checkpoints of its recurrent state as it computes the prompt.
    /// They may take half of the free memory, so that older checkpoints are not all evicted.
    fn plan_checkpoints(&self, job: &mut Job) {
        let (model, size) = (&self.shared.model, self.shared.model.plan().recurrent_bytes);
        let free = self
            .memory
            .capacity
            .saturating_sub(self.granted_bytes() + self.writing_bytes() + job.claim().now);
        let most = free.checked_div(2 * size).map_or(0, |count| count.max(1) as usize);
        for position in job.checkpoint_positions(model) {
            let claims = [self.claims(), vec![job.claim().plus(size)]].concat();
            let has_room = job.session.checkpoints() < most
                && self.can_finish(&claims)
                && !self.must_wait_for_writes(job.claim().now + size);
            if !has_room || job.session.checkpoint_at(position).is_err() {
                return;
            }
        }
    }
}
