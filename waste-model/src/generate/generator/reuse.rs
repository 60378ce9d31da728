//! How a prompt is cut into batches, and how much of the work on an earlier one it can use.

use crate::compute::MAX_DECODE_TOKENS;
use crate::options::CacheBonus;
use crate::persist::session_file::layout::Rounding;
use crate::persist::session_file::unfinished::{Outline, SavedWork};
use crate::state::ImagePlace;
use crate::{KvBits, Model, Precision, Session};

/// The tokens that a session has yet to see.
pub(super) struct Prompt<'a> {
    /// The position of the first.
    pub start: usize,
    pub tokens: &'a [u32],
    pub images: Vec<ImagePlace>,
    pub rounding: Rounding,
    batch_tokens: usize,
    can_rewind: bool,
}

/// A share of earlier work. A larger one compares as greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Reuse {
    pub tokens: usize,
    /// Whether the paused batch that follows those can go on.
    pub with_pause: bool,
}

impl<'a> Prompt<'a> {
    pub fn new(model: &Model, session: &Session, start: usize, tokens: &'a [u32]) -> Self {
        let (plan, is_exact) = (model.plan(), model.runtime.lock().precision == Precision::Exact);
        // Batches that are as short as a step of decoding choose their kernels by their own size.
        let step = match plan.batch_tokens {
            most @ ..=MAX_DECODE_TOKENS if !is_exact => even_batch(tokens.len(), most),
            _ => 1,
        };
        Self {
            start,
            tokens,
            images: session.image_places(start),
            rounding: Rounding {
                is_exact,
                experts_per_token: plan.experts_per_token,
                cache_bonus: plan.cache_bonus,
                step,
            },
            batch_tokens: plan.batch_tokens,
            can_rewind: session.can_rewind(),
        }
    }

    /// The size of the batch that follows so many tokens.
    pub fn next_batch(&self, done: usize) -> usize {
        let left = self.tokens.len() - done;
        match self.rounding.step {
            1 => even_batch(left, self.batch_tokens),
            step => left.min(step),
        }
    }

    /// As much of `work` as has the bits that this prompt would get by itself.
    pub fn reuse(&self, work: Outline) -> Reuse {
        if work.rounding != self.rounding {
            return Reuse::default();
        }
        let earlier = work.done.iter().chain(work.paused);
        let common = earlier.zip(self.tokens).take_while(|(old, new)| old == new).count();
        let common = common.min(self.first_other_image(work.images).saturating_sub(self.start));
        let (done, len, step) = (work.done.len(), self.tokens.len(), self.rounding.step);
        let can_go_on = if done == len { work.has_logits } else { done % step == 0 };
        if common >= done && can_go_on {
            let paused = work.paused.len();
            let is_batch = (1..=self.batch_tokens).contains(&paused)
                && (step == 1 || paused == step.min(len - done));
            Reuse { tokens: done, with_pause: is_batch && common == done + paused }
        } else if self.can_rewind {
            // The last token has to give its logits.
            Reuse { tokens: common.min(done).min(len - 1) / step * step, with_pause: false }
        } else {
            Reuse::default()
        }
    }

    /// Whether it starts with all that `work` was done for.
    pub fn continues(&self, work: Outline) -> bool {
        let rest = self.tokens.strip_prefix(work.done);
        rest.is_some_and(|rest| rest.starts_with(work.paused))
            && self.first_other_image(work.images)
                >= self.start + work.done.len() + work.paused.len()
    }

    /// How many tokens of `saved` are left over after `reuse`, and why, for a session of so many `bits`.
    /// A paused batch counts only if no finished token is left over.
    pub fn unused(&self, saved: &SavedWork, reuse: Reuse, bits: KvBits) -> Option<(usize, String)> {
        let work = saved.outline();
        let tokens = match saved.finished() - reuse.tokens {
            0 if !reuse.with_pause => work.paused.len(),
            finished => finished,
        };
        let Rounding { is_exact, experts_per_token, cache_bonus, .. } = work.rounding;
        let cause = if is_exact != self.rounding.is_exact {
            format!("with --precision {}", if is_exact { "exact" } else { "fast" })
        } else if saved.bits() != bits {
            format!("with --kv-bits {}", saved.bits().bits())
        } else if experts_per_token != self.rounding.experts_per_token {
            format!("with --experts-per-token {experts_per_token}")
        } else if cache_bonus != self.rounding.cache_bonus {
            match cache_bonus {
                CacheBonus::OFF => "without --prefer-cached".into(),
                bonus => format!("with --prefer-cached {}", bonus.deviations()),
            }
        } else if saved.suits && self.continues(work) && self.tokens.len() > work.done.len() {
            "in batches of another size, which --chunk and --budget set".into()
        } else {
            "for another prompt".into()
        };
        (tokens > 0).then_some((tokens, cause))
    }

    /// The first position of an image that only one of the two prompts has.
    fn first_other_image(&self, others: &[ImagePlace]) -> usize {
        let same = self.images.iter().zip(others).take_while(|(own, other)| own == other).count();
        let firsts = [self.images.get(same), others.get(same)].into_iter().flatten();
        firsts.map(|place| place.start).min().unwrap_or(usize::MAX)
    }
}

/// Every batch reads its experts anew, so none should be much smaller than the others.
fn even_batch(tokens: usize, most: usize) -> usize {
    tokens.div_ceil(tokens.div_ceil(most))
}
