//! Setting the newest replies aside when the oldest outgrows the memory that they have left it.
//!
//! Such a reply gives up its session, and keeps its tokens, its sampler and its grammar. Its client
//! notices only a pause. When there is room again it goes on before any reply in the queue, from
//! whatever the prefix cache has kept, and computes the rest anew.

use super::Scheduler;
use super::choice::Choice;
use super::claims::MemoryClaim;

/// A reply that has begun, and has no session now.
pub(super) struct SetAsideReply<'a> {
    /// The id that its job had.
    pub job: u64,
    pub choice: Choice<'a>,
    /// The prompt tokens that it did not have to compute when it started.
    cached: usize,
    /// The memory that it holds.
    pub bytes: u64,
}

impl<'a> Scheduler<'a> {
    /// Sets replies aside until the oldest has room for its next pass.
    pub(super) fn make_way_for_oldest(&mut self) {
        while let [oldest, .., _] = &self.jobs[..]
            && self.granted_bytes() - oldest.granted + oldest.claim().now > self.memory.capacity
        {
            self.set_newest_aside();
        }
    }

    pub(super) fn set_newest_aside(&mut self) {
        let newest = self.jobs.last().expect("a running reply");
        let (job, cached, bytes) = (newest.id, newest.cached, newest.claim().kept);
        let choice = self.end_job(self.jobs.len() - 1, bytes);
        self.set_aside.push_front(SetAsideReply { job, choice, cached, bytes });
        self.shared.metrics.set_aside.add(1);
    }

    /// Lets the replies that were set aside go on, from the oldest, as far as there is room.
    pub(super) fn resume_set_aside(&mut self) {
        while let Some(reply) = self.set_aside.pop_front() {
            let (handle, positions) =
                (reply.choice.handle.clone(), reply.choice.key.tokens().len());
            let claim = MemoryClaim::of(self.shared, &handle, positions, true);
            if self.writers.is_writing_for(reply.job) || !self.has_room_for(claim) {
                return self.set_aside.push_front(reply);
            }
            self.resume(reply, claim);
        }
    }

    /// Makes a reply that was set aside the newest job.
    pub(super) fn resume(&mut self, reply: SetAsideReply<'a>, claim: MemoryClaim) {
        let handle = reply.choice.handle.clone();
        match self.start_job(reply.choice, claim) {
            Ok(()) => {
                let index = self.jobs.len() - 1;
                self.jobs[index].cached = reply.cached;
                self.sample(index);
            }
            Err(error) => self.report(&handle, &error),
        }
    }

    /// Ends those of them whose clients have left, or `all` of them, and says how many it has ended.
    pub(super) fn drop_set_aside(&mut self, all: bool) -> usize {
        let (ended, kept): (Vec<_>, _) = std::mem::take(&mut self.set_aside)
            .into_iter()
            .partition(|reply| all || reply.choice.handle.is_abandoned());
        self.set_aside = kept.into();
        ended.iter().for_each(|reply| self.keep_tokens(&reply.choice));
        ended.len()
    }

    /// The memory that they hold.
    pub(super) fn set_aside_bytes(&self) -> u64 {
        self.set_aside.iter().map(|reply| reply.bytes).sum()
    }
}
