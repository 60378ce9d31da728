//! Choosing the length of a draft, from how often guesses were right and how long passes took.

use super::lookup::MAX_MATCH;
use crate::compute::MAX_DECODE_TOKENS;

/// The weight of the prior estimate of the error rate, counted in wrong guesses.
const PRIOR_WEIGHT: f64 = 1.5;
/// Matches up to this length occur by chance, and say little about longer ones.
const SHORT_MATCH: usize = 2;
/// The factor by which older observations fade with each new one.
const DECAY: f64 = 0.98;
/// The assumed cost of a drafted token before any is measured, as a share of a pass over one token.
const PRIOR_COST: f64 = 0.5;
/// The least speed-up that is worth the risk of being wrong about it.
const MIN_SPEEDUP: f64 = 1.1;
/// Drafts fall into size classes by the logarithm of their length.
const CLASSES: usize = MAX_DECODE_TOKENS.ilog2() as usize;

/// Estimates how often guesses are right and what they cost, and picks the fastest length of draft.
pub(super) struct DraftPolicy {
    /// The errors after short matches, and those after long ones.
    errors: [Errors; 2],
    /// The seconds of a pass over one token.
    plain: Option<f64>,
    /// For each size class, the share of that time which each drafted token adds.
    costs: [f64; CLASSES],
    /// Whether each class has been measured. The others copy the cost that was measured last.
    tried: [bool; CLASSES],
}

/// Fading counts of wrong guesses.
#[derive(Clone, Copy, Default)]
struct Errors {
    /// The guesses that were wrong.
    wrong: f64,
    /// The guesses that would have been wrong in [ordinary text](usual_risk).
    usual: f64,
}

fn class(drafted: usize) -> usize {
    drafted.ilog2() as usize
}

/// How often the token after a match of this length differs from the one that followed it before.
fn usual_risk(matched: usize) -> f64 {
    2.5 / (matched.min(MAX_MATCH) as f64 + 2.5)
}

impl DraftPolicy {
    pub fn new() -> Self {
        Self {
            errors: [Errors::default(); _],
            plain: None,
            costs: [PRIOR_COST; _],
            tried: [false; _],
        }
    }

    /// Records whether a guess that followed a match of this length was right.
    pub fn record_guess(&mut self, matched: usize, was_right: bool) {
        let Errors { wrong, usual } = &mut self.errors[usize::from(matched > SHORT_MATCH)];
        *wrong = *wrong * DECAY + f64::from(!was_right);
        *usual = *usual * DECAY + usual_risk(matched);
    }

    /// Records the time of a pass over one token and `drafted` more.
    pub fn record_pass(&mut self, drafted: usize, seconds: f64) {
        match (drafted, self.plain) {
            (0, plain) | (_, plain @ None) => {
                self.plain = Some(plain.map_or(seconds, |plain| 0.8 * plain + 0.2 * seconds));
                // A draft that was slow once has to get another chance.
                self.costs
                    .iter_mut()
                    .for_each(|cost| *cost -= 0.002 * (*cost - PRIOR_COST).max(0.0));
            }
            (_, Some(plain)) => {
                let seen = ((seconds / plain - 1.0) / drafted as f64).clamp(0.0, 2.0);
                let (class, cost) = (class(drafted), 0.6 * self.costs[class(drafted)] + 0.4 * seen);
                for other in (0..CLASSES).filter(|&other| other == class || !self.tried[other]) {
                    self.costs[other] = cost;
                }
                self.tried[class] = true;
            }
        }
    }

    /// The probability that a guess is right after a match of this length.
    fn chance(&self, matched: usize) -> f64 {
        let Errors { wrong, usual } = self.errors[usize::from(matched > SHORT_MATCH)];
        (1.0 - usual_risk(matched) * (wrong + PRIOR_WEIGHT) / (usual + PRIOR_WEIGHT)).max(0.0)
    }

    /// The number of guesses, up to `most`, that gives the most tokens a second after such a match.
    pub fn draft_len(&self, matched: usize, most: usize) -> usize {
        let (mut best, mut chance, mut tokens) = ((MIN_SPEEDUP, 0), 1.0, 1.0);
        for drafted in (1..=most).filter(|_| self.plain.is_some()) {
            chance *= self.chance(matched + drafted - 1);
            tokens += chance;
            let speed = tokens / (1.0 + drafted as f64 * self.costs[class(drafted)]);
            if speed > best.0 {
                best = (speed, drafted);
            }
        }
        best.1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The drafted tokens of each of 100 passes after long matches.
    fn lengths(cost: f64, are_right: bool) -> Vec<usize> {
        let mut policy = DraftPolicy::new();
        let pass = |_| {
            let drafted = policy.draft_len(MAX_MATCH, MAX_DECODE_TOKENS - 1);
            policy.record_pass(drafted, 1.0 + cost * drafted as f64);
            let seen = if are_right { drafted + 1 } else { 1 };
            (0..seen).for_each(|_| policy.record_guess(MAX_MATCH, are_right));
            drafted
        };
        (0..100).map(pass).collect()
    }

    #[test]
    fn drafts_grow_while_they_pay_and_stop_when_they_are_wrong_or_slow() {
        let speed = |drafted: usize| (1.0 + drafted as f64) / (1.0 + 0.3 * drafted as f64);
        assert!(
            lengths(0.3, true)[20..]
                .iter()
                .all(|&n| speed(n) > 0.95 * speed(MAX_DECODE_TOKENS - 1))
        );
        assert!(lengths(0.3, false)[30..].iter().all(|&drafted| drafted == 0));
        assert!(lengths(1.2, true)[30..].iter().filter(|&&drafted| drafted > 0).count() < 10);
    }

    #[test]
    fn a_short_match_is_not_drafted_on() {
        let mut policy = DraftPolicy::new();
        policy.record_pass(0, 1.0);
        assert_eq!(
            [1, 2, 3].map(|matched| policy.draft_len(matched, MAX_DECODE_TOKENS - 1)),
            [0; 3]
        );
    }
}
