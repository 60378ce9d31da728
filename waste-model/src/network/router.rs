//! Choosing and weighing a token's experts.

use waste_format::model as spec;
use waste_kernels::Backend;

use super::preference::Bonus;
use crate::weights::trunk::TrunkLoader;
use crate::{Error, Result};

/// How a router's logits become scores.
#[derive(Clone, Copy)]
pub(crate) enum RouterKind {
    Sigmoid,
    Softmax,
    /// The logits themselves compete, and a softmax over the chosen ones weighs them.
    TopKSoftmax,
    SqrtSoftplus,
}

impl RouterKind {
    pub fn of(router: &spec::Router) -> Result<Self> {
        match router.kind {
            spec::RouterKind::Sigmoid => Ok(Self::Sigmoid),
            spec::RouterKind::Softmax => Ok(Self::Softmax),
            spec::RouterKind::TopKSoftmax => Ok(Self::TopKSoftmax),
            spec::RouterKind::SqrtSoftplus => Ok(Self::SqrtSoftplus),
            other => Err(Error::unsupported("router", &other)),
        }
    }
}

/// The runs of consecutive experts, and how many of them stay eligible.
#[derive(Clone, Copy)]
struct Groups {
    count: usize,
    keep: usize,
}

/// The experts of each token id, which a hash router takes whatever their scores.
pub(super) struct ExpertTable {
    experts: Vec<u32>,
    row_len: usize,
}

impl ExpertTable {
    /// Reads and checks the table of `router`, if it has one.
    pub fn bind(router: &spec::Router, loader: &TrunkLoader) -> Result<Option<Self>> {
        let Some(table) = &router.expert_ids else { return Ok(None) };
        let values = loader.vector(table)?;
        router.check_expert_ids(&values).map_err(|error| error.in_file(loader.path()))?;
        let experts = values.into_iter().map(|expert| expert as u32).collect();
        Ok(Some(Self { experts, row_len: table.cols() }))
    }

    /// The first `top_k` experts of a token. One that is named twice counts twice.
    pub fn experts(&self, id: u32, top_k: usize) -> &[u32] {
        &self.experts[id as usize * self.row_len..][..top_k]
    }
}

/// How router logits become a choice of experts.
pub(super) struct Router {
    kind: RouterKind,
    logit_bias: Option<Vec<f32>>,
    bias: Option<Vec<f32>>,
    groups: Option<Groups>,
    renormalize: bool,
    scale: f32,
}

impl Router {
    pub fn bind(kind: RouterKind, router: &spec::Router, loader: &TrunkLoader) -> Result<Self> {
        let read = |bias: &Option<_>| bias.as_ref().map(|bias| loader.vector(bias)).transpose();
        let (logit_bias, bias) = (read(&router.logit_bias)?, read(&router.bias)?);
        let spec::Router { groups, renormalize, scale, .. } = *router;
        let groups = groups.map(|spec::Groups { count, keep, .. }| Groups { count, keep });
        Ok(Self { kind, logit_bias, bias, groups, renormalize, scale })
    }

    /// The floats of scratch memory that [`rate`](Self::rate) needs.
    pub fn scratch_floats(experts: usize) -> usize {
        2 * experts
    }

    /// Turns `logits` into scores, and returns what the experts compete with: the biased scores,
    /// and minus infinity outside the best groups.
    pub fn rate<'a>(
        &self,
        backend: Backend,
        logits: &mut [f32],
        scratch: &'a mut [f32],
    ) -> &'a mut [f32] {
        if let Some(bias) = &self.logit_bias {
            backend.add_scaled(logits, 1.0, bias);
        }
        match self.kind {
            RouterKind::Sigmoid => backend.sigmoid(logits),
            RouterKind::SqrtSoftplus => backend.sqrt_softplus(logits),
            RouterKind::Softmax => backend.softmax(logits),
            RouterKind::TopKSoftmax => {}
        }
        let (ratings, scratch) = scratch.split_at_mut(logits.len());
        ratings.copy_from_slice(logits);
        if let Some(bias) = &self.bias {
            backend.add_scaled(ratings, 1.0, bias);
        }
        if let Some(groups) = self.groups {
            exclude_groups(groups, ratings, &mut scratch[..groups.count]);
        }
        ratings
    }

    /// Lets cached experts gain on the others in the `ratings` that [`rate`](Self::rate) gave for
    /// `scores`. The groups have been chosen by then.
    pub fn prefer(&self, bonus: Bonus, scores: &[f32], ratings: &mut [f32]) {
        // A selection bias is added to the scores, so beside one the bonus is in their units too.
        match (self.kind, &self.bias) {
            (RouterKind::Softmax, None) => bonus.apply_to_logits(scores, ratings),
            _ => bonus.apply(scores, ratings),
        }
    }

    /// The weight of each chosen expert, from the scores that [`rate`](Self::rate) left.
    pub fn weigh(&self, backend: Backend, scores: &[f32], chosen: &[u32], weights: &mut [f32]) {
        for (weight, &expert) in weights.iter_mut().zip(chosen) {
            *weight = scores[expert as usize];
        }
        match self.kind {
            RouterKind::TopKSoftmax => backend.softmax(weights),
            RouterKind::Sigmoid | RouterKind::Softmax | RouterKind::SqrtSoftplus => {}
        }
        let total = if self.renormalize { weights.iter().sum::<f32>() + 1e-20 } else { 1.0 };
        weights.iter_mut().for_each(|weight| *weight = *weight / total * self.scale);
    }
}

/// Rates each group by its two best experts, and excludes all but the best groups.
fn exclude_groups(groups: Groups, ratings: &mut [f32], merits: &mut [f32]) {
    let size = ratings.len() / groups.count;
    for (merit, group) in merits.iter_mut().zip(ratings.chunks(size)) {
        let mut pair = [0; 2];
        best(group, &mut pair);
        *merit = group[pair[0] as usize] + group[pair[1] as usize];
    }
    for (number, group) in ratings.chunks_mut(size).enumerate() {
        let beats = |other: &usize| (merits[*other], number) > (merits[number], *other);
        if (0..groups.count).filter(beats).count() >= groups.keep {
            group.fill(f32::NEG_INFINITY);
        }
    }
}

/// Writes the places of the highest ratings, best first and the lower place first on a tie.
/// They are distinct even if some ratings are NaN.
pub(super) fn best(ratings: &[f32], chosen: &mut [u32]) {
    let count = chosen.len();
    for (expert, &rating) in ratings.iter().enumerate() {
        let mut place = expert.min(count);
        while place > 0 && rating > ratings[chosen[place - 1] as usize] {
            if place < count {
                chosen[place] = chosen[place - 1];
            }
            place -= 1;
        }
        if place < count {
            chosen[place] = expert as u32;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Grouped routing by sorting, step by step as the models define it.
    fn reference(router: &Router, logits: &[f32], k: usize) -> Vec<(u32, f64)> {
        let total: f64 = logits.iter().map(|&l| f64::from(l).exp()).sum();
        let score = |e: usize| match router.kind {
            RouterKind::Softmax => f64::from(logits[e]).exp() / total,
            RouterKind::SqrtSoftplus => f64::from(logits[e]).exp().ln_1p().sqrt(),
            _ => 1.0 / (1.0 + f64::from(-logits[e]).exp()),
        };
        let biased = |e: usize| score(e) + f64::from(router.bias.as_ref().unwrap()[e]);
        let ranked = |mut experts: Vec<usize>| {
            experts.sort_by(|&a, &b| biased(b).total_cmp(&biased(a)).then(a.cmp(&b)));
            experts
        };
        let Groups { count, keep } = router.groups.unwrap();
        let size = logits.len() / count;
        let mut groups: Vec<_> =
            (0..count).map(|g| ranked((g * size..(g + 1) * size).collect())).collect();
        groups.sort_by(|a, b| {
            (biased(b[0]) + biased(b[1])).total_cmp(&(biased(a[0]) + biased(a[1])))
        });
        let chosen = &ranked(groups[..keep].concat())[..k];
        let sum = if router.renormalize { chosen.iter().map(|&e| score(e)).sum() } else { 1.0 };
        chosen.iter().map(|&e| (e as u32, score(e) / sum * f64::from(router.scale))).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn grouped_routing_matches_a_plain_reference(
            logits in vec(-4f32..4.0, 24), bias in vec(-0.5f32..0.5, 24), kind in 0..3usize,
            renormalize: bool, count in prop::sample::select(vec![3, 4, 6]), keep in 1..3usize,
            k in 1..=4usize,
        ) {
            let kind = [RouterKind::Softmax, RouterKind::Sigmoid, RouterKind::SqrtSoftplus][kind];
            let groups = Some(Groups { count, keep });
            let router =
                Router { kind, logit_bias: None, bias: Some(bias), groups, renormalize, scale: 2.5 };
            let (mut scores, mut scratch) = (logits.clone(), vec![0.0; Router::scratch_floats(24)]);
            let (mut chosen, mut weights) = (vec![0; k], vec![0.0; k]);
            best(router.rate(Backend::best(), &mut scores, &mut scratch), &mut chosen);
            router.weigh(Backend::best(), &scores, &chosen, &mut weights);
            for (i, (expert, weight)) in reference(&router, &logits, k).into_iter().enumerate() {
                prop_assert_eq!(chosen[i], expert);
                prop_assert!((f64::from(weights[i]) - weight).abs() < 1e-5);
            }
        }
    }

    /// The choice of three experts, and their weights, if only the last expert is cached.
    fn preferring(router: &Router, logits: &[f32], deviations: f32) -> ([u32; 3], [f32; 3]) {
        let cached = Vec::from_iter((1..=logits.len()).map(|number| number == logits.len()));
        let (mut scores, mut scratch) = (logits.to_vec(), vec![0.0; 2 * logits.len()]);
        let (mut chosen, mut weights) = ([0; 3], [0.0; 3]);
        let ratings = router.rate(Backend::best(), &mut scores, &mut scratch);
        router.prefer(Bonus { deviations, cached: &cached }, &scores, ratings);
        best(ratings, &mut chosen);
        router.weigh(Backend::best(), &scores, &chosen, &mut weights);
        (chosen, weights)
    }

    fn plain(kind: RouterKind) -> Router {
        Router { kind, logit_bias: None, bias: None, groups: None, renormalize: false, scale: 1.0 }
    }

    #[test]
    fn a_cached_expert_wins_within_its_bonus_and_keeps_its_true_weight() {
        let (logits, total) = ([3.0, 2.0, 1.0, 0.0], (0..4).map(|l| (l as f32).exp()).sum::<f32>());
        let biased = |kind| Router { bias: Some(vec![0.0, 0.0, 0.0, -0.01]), ..plain(kind) };
        // Each gap is that between the last two ratings, over the standard deviation, worked by hand.
        for (router, gap, weight) in [
            (plain(RouterKind::Softmax), 1.0 / 1.118, 1.0 / total),
            (plain(RouterKind::TopKSoftmax), 1.0 / 1.118, 1.0 / (total - 1f32.exp())),
            (biased(RouterKind::Softmax), 0.0651 / 0.2394, 1.0 / total),
            (biased(RouterKind::Sigmoid), 0.2411 / 0.1732, 0.5),
            (plain(RouterKind::SqrtSoftplus), 0.3134 / 0.3414, 2f32.ln().sqrt()),
        ] {
            assert_eq!(preferring(&router, &logits, 0.98 * gap).0, [0, 1, 2]);
            for deviations in [1.02 * gap, 10.0] {
                let (chosen, weights) = preferring(&router, &logits, deviations);
                assert_eq!(chosen, [0, 1, 3]);
                assert!((weights[2] - weight).abs() < 1e-5);
            }
        }
    }

    #[test]
    fn no_bonus_opens_an_excluded_group() {
        for kind in [RouterKind::Softmax, RouterKind::Sigmoid] {
            let router = Router { groups: Some(Groups { count: 2, keep: 1 }), ..plain(kind) };
            let (chosen, _) = preferring(&router, &[1.0, 3.0, 2.0, -200.0, -200.0, 0.9], 10.0);
            assert_eq!(chosen, [1, 2, 0]);
        }
    }

    #[test]
    fn a_bias_of_the_logits_both_chooses_and_weighs() {
        let (kind, logit_bias) = (RouterKind::TopKSoftmax, Some(vec![0.0, 1.0 + 3f32.ln(), -2.0]));
        let router =
            Router { kind, logit_bias, bias: None, groups: None, renormalize: false, scale: 1.0 };
        let (mut scores, mut chosen, mut weights) = ([1.0, 0.0, 2.0], [0; 2], [0.0; 2]);
        best(router.rate(Backend::best(), &mut scores, &mut [0.0; 6]), &mut chosen);
        router.weigh(Backend::best(), &scores, &chosen, &mut weights);
        assert_eq!(chosen, [1, 0]);
        assert!((weights[0] - 0.75).abs() < 1e-6 && (weights[1] - 0.25).abs() < 1e-6);
    }

    #[test]
    fn ties_go_to_the_lower_expert_and_the_lower_group() {
        let (mut ratings, mut chosen) = ([0.5; 8], [9; 3]);
        exclude_groups(Groups { count: 4, keep: 2 }, &mut ratings, &mut [0.0; 4]);
        assert_eq!(
            ratings.map(f32::is_finite),
            [true, true, true, true, false, false, false, false]
        );
        best(&ratings, &mut chosen);
        assert_eq!(chosen, [0, 1, 2]);
        best(&[f32::NAN; 5], &mut chosen);
        assert_eq!(chosen, [0, 1, 2]);
    }
}
