//! Starting the replies that wait, from as much as has been computed before.

use std::rc::Rc;

use waste_model::{PrefixKey, Result};

use super::Scheduler;
use super::choice::Choice;
use super::claims::{Claim, can_finish};
use super::job::Job;
use super::submission::ReplyHandle;
use super::writers::LendableSession;

pub(super) struct Waiting {
    pub handle: ReplyHandle,
    pub arrival: u64,
    /// Of its prompt, once it is near enough to the front.
    pub key: Option<PrefixKey>,
}

impl Scheduler<'_> {
    /// Replies start in order of arrival, those of the requests with the fewest running first. Besides,
    /// only one that waits for another's prompt is overtaken.
    pub(super) fn admit(&mut self) {
        let (parallel, mut place) = (self.shared.settings.parallel, 0);
        while self.jobs.len() + place < parallel && place < self.waiting.len() {
            let running = |handle: &ReplyHandle| {
                self.jobs
                    .iter()
                    .filter(|job| Rc::ptr_eq(&job.choice.handle.submission, &handle.submission))
                    .count()
            };
            let rest = &mut self.waiting.make_contiguous()[place..];
            rest.sort_by_cached_key(|waiting| (running(&waiting.handle), waiting.arrival));
            let Waiting { handle, key, .. } = &mut self.waiting[place];
            let (handle, request) = (handle.clone(), handle.request());
            let key = key.take().unwrap_or_else(|| request.key(self.prefixes.key()));
            let earlier = self.leftovers.recall(&handle, &key).to_vec();
            let positions = key.tokens().len() + earlier.len();
            let claim = Claim::of(self.shared, handle.request(), positions, true);
            let is_early = self.is_being_computed(&key);
            if is_early || !self.has_room_for(claim) {
                self.waiting[place].key = Some(key);
                if !is_early {
                    return;
                }
                place += 1;
                continue;
            }
            self.waiting.remove(place);
            match self.start(&handle, key, &earlier, claim) {
                Ok(()) => self.settle(self.jobs.len() - 1),
                Err(error) => self.report(&handle, &error),
            }
        }
    }

    /// Whether a running prompt, or a session that is being written, is about to give at least half
    /// of what `key` still lacks.
    fn is_being_computed(&self, key: &PrefixKey) -> bool {
        let gives_half = |common: usize| {
            let saved = self.prefixes.reusable(key);
            common > saved && 2 * (common - saved) >= key.tokens().len() - saved
        };
        let running = self.jobs.iter().filter(|job| job.is_new).filter_map(|job| {
            Some(job.choice.key.common(key)).filter(|&common| common > job.session.tokens().len())
        });
        let lent = self.jobs.iter().filter(|job| job.session.is_lent()).map(|job| &job.choice.key);
        let lent = lent.chain(self.retired.iter().map(|retired| &retired.key));
        running.chain(lent.map(|other| other.common(key))).any(gives_half)
    }

    fn has_room_for(&self, claim: Claim) -> bool {
        let claims = [self.claims(), vec![claim]].concat();
        (self.jobs.is_empty() || can_finish(&claims, self.capacity))
            && !self.must_wait_for_writes(claim.now)
    }

    fn start(
        &mut self,
        handle: &ReplyHandle,
        key: PrefixKey,
        earlier: &[u32],
        claim: Claim,
    ) -> Result<()> {
        let (model, plan) = (&self.shared.model, self.shared.model.plan());
        let choice = Choice::start(self.shared, handle.clone(), key, earlier)?;
        let (key, request) = (&choice.key, handle.request());
        let saved = self.prefixes.reusable(key);
        let parked = self.leftovers.best(key, self.shared.layers(), plan.recurrent_bytes == 0);
        let parked = parked.filter(|&(index, progress)| {
            let parked = self.leftovers.get(index);
            let claim =
                Claim::of(self.shared, request, parked.positions.max(key.tokens().len()), true);
            let checkpoints = parked.session.checkpoints() as u64 * plan.recurrent_bytes;
            let is_better = progress > saved || (progress == saved && saved > 0);
            is_better && self.has_room_for(claim.plus(checkpoints))
        });

        let (session, reused, inherited) = match parked {
            _ if choice.reason.is_some() => (model.session()?, request.prompt.len(), 0),
            Some((index, progress)) => {
                let mut parked = self.leftovers.take(index);
                if parked.session.paused().is_none() {
                    parked.session.rewind(progress);
                }
                (parked.session, progress, parked.positions)
            }
            None => {
                // Room is made only for the copy at first, lest it cost the checkpoint itself.
                self.prefixes.touch(key);
                self.make_room(plan.session_bytes(saved.min(request.prompt.len() + earlier.len())));
                let mut session = model.session()?;
                let reused = self.prefixes.restore(&mut session, key)?;
                (session, reused, 0)
            }
        };
        let cached = reused.min(request.prompt.len());
        self.shared.metrics.prompt_tokens.add(request.prompt.len());
        self.shared.metrics.cached_tokens.add(cached);
        let (is_new, is_suspect, served, held) = (true, false, 0, claim.now);
        self.jobs_started += 1;
        let mut job = Job {
            id: self.jobs_started,
            choice,
            session: LendableSession::new(session),
            encoding: None,
            attached: 0,
            cached,
            is_new,
            is_suspect,
            served,
            inherited,
            held,
        };
        self.plan_checkpoints(&mut job);
        let free = self.capacity.saturating_sub(self.held() + self.writing_bytes());
        job.held = held.max(job.claim().now.min(free));
        self.jobs.push(job);
        self.make_room(0);
        Ok(())
    }

    /// They may take half of the memory that no reply holds, so that older ones are not all lost.
    fn plan_checkpoints(&self, job: &mut Job) {
        let (model, size) = (&self.shared.model, self.shared.model.plan().recurrent_bytes);
        let free =
            self.capacity.saturating_sub(self.held() + self.writing_bytes() + job.claim().now);
        let most = free.checked_div(2 * size).map_or(0, |count| count.max(1) as usize);
        for position in job.landmarks(model) {
            let claims = [self.claims(), vec![job.claim().plus(size)]].concat();
            let has_room = job.session.checkpoints() < most
                && can_finish(&claims, self.capacity)
                && !self.must_wait_for_writes(job.claim().now + size);
            if !has_room || job.session.checkpoint_at(position).is_err() {
                return;
            }
        }
    }
}
