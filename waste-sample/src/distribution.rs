//! Turning logits into probabilities.

/// The softmax of logits over a whole vocabulary.
#[derive(Clone, Copy, Debug)]
pub struct Distribution<'a> {
    logits: &'a [f32],
    best: usize,
    log_sum: f64,
}

impl<'a> Distribution<'a> {
    /// The distribution of finite `logits`, such as a model gives.
    ///
    /// # Panics
    ///
    /// If there are no logits.
    pub fn new(logits: &'a [f32]) -> Self {
        let higher = |best: usize, id: usize| if logits[id] > logits[best] { id } else { best };
        let best = (0..logits.len()).reduce(higher).expect("at least one logit");
        let max = f64::from(logits[best]);
        let sum: f64 = logits.iter().map(|&logit| (f64::from(logit) - max).exp()).sum();
        Self { logits, best, log_sum: max + sum.ln() }
    }

    /// The natural logarithm of a token's probability.
    ///
    /// # Panics
    ///
    /// If `id` is outside the vocabulary.
    #[inline]
    pub fn log_probability(&self, id: usize) -> f64 {
        f64::from(self.logits[id]) - self.log_sum
    }

    /// Up to `count` ids, by falling probability and then by id.
    pub fn likeliest(&self, count: usize) -> Vec<usize> {
        if count <= 1 {
            return vec![self.best; count];
        }
        let mut ids: Vec<_> = (0..self.logits.len()).collect();
        // Adding 0 makes −0 tie with 0.
        let order = |a: &usize, b: &usize| {
            (self.logits[*b] + 0.0).total_cmp(&(self.logits[*a] + 0.0)).then(a.cmp(b))
        };
        if count < ids.len() {
            ids.select_nth_unstable_by(count, order);
            ids.truncate(count);
        }
        ids.sort_unstable_by(order);
        ids
    }

    /// The id of the likeliest token. The lowest id wins a tie.
    pub fn best(&self) -> usize {
        self.best
    }

    /// The Kullback-Leibler divergence KL(self ‖ other), in nats.
    ///
    /// # Panics
    ///
    /// If `other` has fewer logits.
    pub fn divergence(&self, other: &Self) -> f64 {
        let term = |id| {
            let ours = self.log_probability(id);
            ours.exp() * (ours - other.log_probability(id))
        };
        (0..self.logits.len()).map(term).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn probabilities_survive_large_logits_and_ties_go_to_the_lower_id() {
        let distribution = Distribution::new(&[-1000.0, 1000.0, 1000.0]);
        assert!((distribution.log_probability(2).exp() - 0.5).abs() < 1e-12);
        assert_eq!((distribution.best(), distribution.likeliest(9)), (1, vec![1, 2, 0]));
    }

    #[test]
    fn divergence_is_weighted_by_the_first_distribution() {
        let skewed = [9f32.ln(), 0.0];
        let (even, skewed) = (Distribution::new(&[0.0, 0.0]), Distribution::new(&skewed));
        assert!((even.divergence(&skewed) - (5f64 / 3.0).ln()).abs() < 1e-6);
        assert!((skewed.divergence(&even) - 0.368_064_2).abs() < 1e-6);
    }
}
