//! Ranking candidates by falling logit, then id. Selection finds a rank without sorting them all.

use std::cmp::Ordering;

use super::weights::{LANES, Scale, any, locate};

/// A token that may be picked.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Candidate {
    pub id: u32,
    /// What it is ranked by.
    pub logit: f32,
    pub weight: f32,
}

impl Candidate {
    pub fn new(id: usize, logit: f32, weight: f32) -> Self {
        // Adding zero turns −0 into +0, with which it ties.
        Self { id: id as u32, logit: logit + 0.0, weight }
    }

    pub fn weigh(&mut self, scale: Scale) {
        self.weight = scale.weight(self.logit);
    }

    pub fn order(&self, other: &Self) -> Ordering {
        other.logit.total_cmp(&self.logit).then(self.id.cmp(&other.id))
    }
}

/// How many candidates [`top_k`] needs in its buffer, where `k < vocab`.
pub(super) fn buffer_len(k: usize, vocab: usize) -> usize {
    k.saturating_mul(2).max(256).min(vocab)
}

/// The `k` likeliest candidates, in no order and without weights. Logits of −∞ and NaN are left out.
#[inline(always)]
pub(super) fn top_k<'a>(
    logits: &[f32],
    k: usize,
    buffer: &'a mut [Candidate],
) -> &'a mut [Candidate] {
    let (mut len, mut floor) = (0, f32::NEG_INFINITY);
    for (block, start) in logits.chunks(LANES).zip((0..).step_by(LANES)) {
        if !any(block, |logit| logit > floor) {
            continue;
        }
        for (&logit, id) in block.iter().zip(start..) {
            // A later id loses a tie, so a logit equal to the floor is out.
            if logit > floor {
                buffer[len] = Candidate::new(id, logit, 0.0);
                len += 1;
                if len == buffer.len() {
                    (len, floor) =
                        (k, buffer.select_nth_unstable_by(k - 1, Candidate::order).1.logit);
                }
            }
        }
    }
    if len > k {
        buffer[..len].select_nth_unstable_by(k - 1, Candidate::order);
    }
    &mut buffer[..len.min(k)]
}

/// The total weight of the candidates.
pub(super) fn mass(candidates: &[Candidate]) -> f64 {
    candidates.iter().map(|candidate| f64::from(candidate.weight)).sum()
}

/// The first candidate whose cumulative weight reaches `target`, and that weight. At least one
/// candidate must have a weight above 0.
pub(super) fn reach(mut candidates: &mut [Candidate], target: f64) -> (u32, f64) {
    // Equal logits arrive in order, and may be the whole vocabulary.
    if candidates.is_sorted_by(|a, b| a.order(b).is_le()) {
        let (index, before) = locate(candidates.iter().map(|c| f64::from(c.weight)), target);
        return (candidates[index].id, before + f64::from(candidates[index].weight));
    }
    let mut before = 0.0;
    while candidates.len() > 1 {
        let middle = candidates.len() / 2;
        candidates.select_nth_unstable_by(middle, Candidate::order);
        let (earlier, later) = candidates.split_at_mut(middle);
        let through_earlier = before + mass(earlier);
        if through_earlier >= target || later[0].weight == 0.0 {
            candidates = earlier;
        } else {
            (candidates, before) = (later, through_earlier);
        }
    }
    (candidates[0].id, before + mass(candidates))
}
