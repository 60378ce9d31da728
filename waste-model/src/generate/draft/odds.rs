//! Deciding how long a draft pays, from how often guesses were right and how long passes took.

use super::lookup::LONGEST;
use crate::compute::MAX_DECODE_TOKENS;

/// How many wrong guesses the first belief is worth.
const PRIOR_WEIGHT: f64 = 1.5;
/// Matches up to this length occur by chance, and say little about longer ones.
const SHORT: usize = 2;
/// The share of a record that each new observation leaves standing.
const MEMORY: f64 = 0.98;
/// What a drafted token is believed to cost at first, in plain passes.
const PRIOR_COST: f64 = 0.5;
/// The least speed-up that is worth the risk of being wrong about it.
const MARGIN: f64 = 1.1;
const CLASSES: usize = MAX_DECODE_TOKENS.ilog2() as usize;

pub(super) struct Odds {
    /// After short matches and after long ones: the guesses that were wrong, and that would have been
    /// in [ordinary text](usual_risk).
    guesses: [(f64, f64); 2],
    /// The seconds of a pass over one token.
    plain: Option<f64>,
    /// What each drafted token adds to that, as a share, by the size class of the pass.
    costs: [f64; CLASSES],
    /// A class that has not been tried takes after the last that was.
    tried: [bool; CLASSES],
}

fn class(drafted: usize) -> usize {
    drafted.ilog2() as usize
}

/// How often the token after a match of this length differs from the one that followed it before.
fn usual_risk(matched: usize) -> f64 {
    2.5 / (matched.min(LONGEST) as f64 + 2.5)
}

impl Odds {
    pub fn new() -> Self {
        Self { guesses: [(0.0, 0.0); _], plain: None, costs: [PRIOR_COST; _], tried: [false; _] }
    }

    /// Notes whether a guess that followed a match of this length was right.
    pub fn guessed(&mut self, matched: usize, was_right: bool) {
        let (wrong, usual) = &mut self.guesses[usize::from(matched > SHORT)];
        *wrong = *wrong * MEMORY + f64::from(!was_right);
        *usual = *usual * MEMORY + usual_risk(matched);
    }

    /// Notes the time of a pass over one token and `drafted` more.
    pub fn timed(&mut self, drafted: usize, seconds: f64) {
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

    fn chance(&self, matched: usize) -> f64 {
        let (wrong, usual) = self.guesses[usize::from(matched > SHORT)];
        (1.0 - usual_risk(matched) * (wrong + PRIOR_WEIGHT) / (usual + PRIOR_WEIGHT)).max(0.0)
    }

    /// How many of `most` guesses that follow a match of this length give the most tokens a second.
    pub fn length(&self, matched: usize, most: usize) -> usize {
        let (mut best, mut chance, mut tokens) = ((MARGIN, 0), 1.0, 1.0);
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
        let mut odds = Odds::new();
        let pass = |_| {
            let drafted = odds.length(LONGEST, MAX_DECODE_TOKENS - 1);
            odds.timed(drafted, 1.0 + cost * drafted as f64);
            let seen = if are_right { drafted + 1 } else { 1 };
            (0..seen).for_each(|_| odds.guessed(LONGEST, are_right));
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
        let mut odds = Odds::new();
        odds.timed(0, 1.0);
        assert_eq!([1, 2, 3].map(|matched| odds.length(matched, MAX_DECODE_TOKENS - 1)), [0; 3]);
    }
}
