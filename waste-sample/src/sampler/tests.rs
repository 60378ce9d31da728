use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// The definition: sort everything, and use the library's `exp` in double precision. `slack` moves
/// both targets, which shows where rounding may decide.
fn naive(logits: &[f32], sampling: &Sampling, share: f64, slack: f64) -> u32 {
    let mut ids: Vec<usize> = (0..logits.len()).collect();
    ids.sort_by(|&a, &b| logits[b].partial_cmp(&logits[a]).unwrap());
    let max = f64::from(logits[ids[0]]);
    if sampling.temperature == 0.0 || !max.is_finite() {
        return ids[0] as u32;
    }
    if (1..logits.len()).contains(&sampling.top_k) {
        ids.truncate(sampling.top_k);
    } else if sampling.top_p == 1.0 {
        ids.sort();
    }
    let weight =
        |id: usize| ((f64::from(logits[id]) - max) / f64::from(sampling.temperature)).exp();
    let mut sum = 0.0;
    let add = |&id: &usize| {
        sum += weight(id);
        sum
    };
    let running: Vec<f64> = ids.iter().map(add).collect();
    let reach =
        |target: f64| running.partition_point(|&m| m < target * (1.0 + slack)).min(ids.len() - 1);
    let kept =
        if sampling.top_p < 1.0 { running[reach(f64::from(sampling.top_p) * sum)] } else { sum };
    ids[reach(share * kept)] as u32
}

fn picks(sampling: &Sampling, logits: &[f32], count: usize) -> Vec<u32> {
    let mut sampler = Sampler::new(sampling, logits.len()).unwrap();
    (0..count).map(|_| sampler.sample(logits)).collect()
}

fn every_method() -> Vec<Sampling> {
    let warm = || Sampling::new().temperature(1.0).seed(1);
    let cuts = [warm(), warm().top_k(3), warm().top_p(0.999), warm().top_k(3).top_p(0.9)];
    let filtered = cuts.clone().map(|sampling| sampling.min_p(0.01).typical_p(0.9));
    [Sampling::new(), warm().typical_p(0.5)].into_iter().chain(cuts).chain(filtered).collect()
}

fn logits() -> impl Strategy<Value = Vec<f32>> {
    let logit = prop_oneof![
        8 => -12.0f32..12.0,
        4 => (-3i8..=12).prop_map(f32::from),
        1 => prop::sample::select(&[-0.0, -200.0, f32::NEG_INFINITY][..]),
    ];
    prop_oneof![prop::collection::vec(logit.clone(), 1..40), prop::collection::vec(logit, 40..1200)]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn picks_are_those_of_the_definition(
        logits in logits(),
        temperature in prop_oneof![1 => Just(0.0), 6 => 0.05f32..3.0, 2 => 3.0f32..1e4],
        top_k in prop_oneof![3 => Just(0), 2 => 1usize..50, 1 => 50usize..1300],
        top_p in prop_oneof![Just(1.0), 0.01f32..1.0],
        seed: u64,
    ) {
        let sampling = Sampling::new().temperature(temperature).top_k(top_k).top_p(top_p).seed(seed);
        let mut random = Random::new(Some(seed));
        for pick in picks(&sampling, &logits, 6) {
            let share = random.fraction();
            let mut allowed = [0.0, -2e-6, 2e-6].into_iter().map(|s| naive(&logits, &sampling, share, s));
            prop_assert!(allowed.any(|id| id == pick), "picked {pick}");
        }
    }
}

/// The picks are those of the C engine 0.6.8 on the same logits.
#[test]
fn a_seed_gives_the_picks_of_the_c_engine() {
    let logits: Vec<f32> = (0..1000).map(|id| (id * 7919 % 257) as f32 / 32.0).collect();
    for (temperature, top_k, top_p, seed, expected) in [
        (0.0, 0, 1.0, 1, [166, 166, 166, 166, 166, 166, 166, 166]),
        (0.7, 0, 1.0, 0, [11, 536, 151, 841, 868, 788, 59, 354]),
        (1.0, 1000, 1.0, 42, [573, 225, 414, 632, 680, 28, 27, 153]),
        (1.3, 40, 1.0, 7, [830, 889, 118, 498, 498, 75, 921, 150]),
        (0.5, 0, 0.9, 42, [450, 921, 557, 268, 86, 423, 423, 498]),
        (2.0, 300, 0.5, u64::MAX, [236, 932, 782, 27, 884, 600, 86, 509]),
    ] {
        let sampling =
            Sampling::new().temperature(temperature).top_k(top_k).top_p(top_p).seed(seed);
        assert_eq!(picks(&sampling, &logits, 8), expected, "{sampling:?}");
    }
}

#[test]
fn ties_go_to_the_lowest_id() {
    let mut logits = vec![-1.0; 1000];
    (logits[300], logits[301], logits[999]) = (-0.0, 0.0, 0.0);
    let warm = || Sampling::new().temperature(1.0);
    for sampling in [Sampling::new(), warm().top_k(1), warm().top_p(1e-6)] {
        assert_eq!(picks(&sampling, &logits, 5), [300; 5], "{sampling:?}");
    }
}

#[test]
fn masked_and_broken_logits_are_not_chosen() {
    let (masked, nan) = (f32::NEG_INFINITY, f32::NAN);
    for sampling in every_method() {
        assert_eq!(picks(&sampling, &[nan, masked, -5.0, nan, masked], 20), [2; 20]);
        assert_eq!(picks(&sampling, &[1.0, nan, f32::INFINITY, 2.0], 5), [2; 5]);
        assert_eq!(picks(&sampling, &[nan, masked, nan, nan], 5), [0; 5]);
    }
}

#[test]
fn the_ends_of_the_random_range_choose_tokens_with_weight() {
    let (weights, highest) = ([0.0, 1.0, 0.25, 0.0], 1.0 - f64::EPSILON / 2.0);
    let (logits, scale) = (weights.map(f32::ln), Scale::new(0.0, 1.0));
    let pick = |share| weights::pick_in_order(&logits, scale, &mut [0.0], share);
    assert_eq!([0.0, highest].map(pick), [1, 2]);
    let mut candidates = [0, 1, 2, 3].map(|id| Candidate::new(id, weights[id].ln(), weights[id]));
    assert_eq!([0.0, 1.3].map(|target| ranking::reach(&mut candidates, target).0), [1, 2]);
}

#[test]
fn extreme_temperatures_are_greedy_or_uniform() {
    let logits = [0.0, 30.0, f32::NEG_INFINITY, -30.0];
    let sampling = |temperature| Sampling::new().temperature(temperature).seed(3);
    assert_eq!(picks(&sampling(f32::from_bits(1)), &logits, 9), [1; 9]);
    let hot = picks(&sampling(f32::MAX), &logits, 50);
    assert_eq!([0, 1, 2, 3].map(|id| hot.contains(&id)), [true, true, false, true]);
}

#[test]
fn only_a_seed_makes_choices_repeat() {
    let (logits, warm) = ([0.0; 1000], Sampling::new().temperature(1.0));
    assert_ne!(picks(&warm, &logits, 20), picks(&warm, &logits, 20));
    let seeded = |seed| picks(&warm.clone().seed(seed), &logits, 20);
    assert_eq!(seeded(0), seeded(0x853c_49e6_748f_ea9b));
    assert_ne!(seeded(0), seeded(1));
}

#[test]
fn settings_out_of_range_are_refused() {
    for bad in [-0.1, f32::INFINITY, f32::NAN] {
        let error = Sampler::new(&Sampling::new().temperature(bad), 4).unwrap_err();
        assert!(matches!(error, SamplingError::Temperature(_)));
    }
    for bad in [0.0, -1.0, 1.01, f32::NAN] {
        assert!(matches!(Sampling::new().top_p(bad).validate(), Err(SamplingError::TopP(_))));
        assert!(Sampling::new().typical_p(bad).validate().is_err());
        assert_eq!(Sampling::new().min_p(bad).validate().is_ok(), bad == 0.0);
        assert_eq!(Sampling::new().repeat_penalty(bad).validate().is_ok(), bad > 1.0);
    }
}

#[test]
fn biases_and_penalties_count_as_openai_defines_them() {
    let logits = [3.0, 1.9, 0.0];
    assert_eq!(picks(&Sampling::new().bias(2, 2.0).bias(2, 1.5), &logits, 2), [2, 2]);
    assert_eq!(picks(&Sampling::new().penalties(2.0, 0.0), &logits, 5), [0, 1, 0, 0, 0]);
    assert_eq!(picks(&Sampling::new().penalties(0.0, 1.0), &logits, 7), [0, 0, 1, 0, 1, 0, 2]);
    let refusal = |sampling| Sampler::new(&sampling, 3).unwrap_err();
    assert_eq!(refusal(Sampling::new().bias(3, 1.0)), SamplingError::BiasedToken(3));
    assert!(matches!(refusal(Sampling::new().bias(0, f32::NAN)), SamplingError::Adjustment(_)));
}

#[test]
fn an_accepted_token_leaves_the_sampler_as_a_chosen_one_does() {
    let sampling = Sampling::new().temperature(2.0).penalties(0.5, 0.5).seed(7);
    let sampling = sampling.repeat_penalty(3.0).repeat_last_n(8).min_p(0.1);
    let logits: Vec<_> = (0..40).map(|id| (id as f32).sin()).collect();
    let (expected, mut sampler) =
        (picks(&sampling, &logits, 20), Sampler::new(&sampling, 40).unwrap());
    expected[..10].iter().for_each(|&token| sampler.accept(token));
    assert!(expected[10..].iter().all(|&token| sampler.sample(&logits) == token));
}

/// The expected count and sum of the ids are of those that the logits processors of `transformers` 5.27
/// leave on the same logits, after a prompt of every third id.
#[test]
fn the_filters_keep_the_tokens_that_transformers_keeps() {
    let logits: Vec<f32> = (0..2000).map(|id| (id * 7919 % 2003) as f32 / 128.0 - 12.0).collect();
    let prompt: Vec<u32> = (0..2000).step_by(3).collect();
    for (temperature, top_k, top_p, min_p, typical_p, penalty, expected) in [
        (1.0, 0, 1.0, 0.05, 1.0, 1.0, (384, 381171)),
        (0.7, 0, 1.0, 0.3, 1.0, 1.3, (73, 73120)),
        (1.0, 0, 1.0, 0.0, 0.9, 1.0, (295, 292929)),
        (2.0, 0, 1.0, 0.0, 0.2, 1.0, (138, 135937)),
        (0.5, 0, 1.0, 0.0, 0.5, 0.8, (63, 60384)),
        (1.5, 300, 1.0, 0.5, 1.0, 1.0, (134, 133006)),
        (1.0, 0, 0.8, 0.01, 1.0, 1.1, (211, 209113)),
        (1.0, 0, 0.95, 0.4, 1.0, 1.0, (118, 117111)),
        (1.2, 0, 0.9, 0.0, 0.7, 1.0, (192, 190586)),
        (0.8, 400, 0.95, 0.05, 0.6, 1.2, (125, 123223)),
        (6.0, 0, 1.0, 0.1, 0.95, 2.0, (1300, 1297927)),
    ] {
        let sampling = Sampling::new().temperature(temperature).top_k(top_k).top_p(top_p).seed(1);
        let sampling = sampling.min_p(min_p).typical_p(typical_p);
        let sampling = sampling.repeat_penalty(penalty).repeat_last_n(usize::MAX);
        let mut sampler = Sampler::new(&sampling, logits.len()).unwrap();
        sampler.set_prompt(&prompt);
        let adjusted = sampler.adjustments.apply(&logits, None);
        let scale = Scale::new(weights::max(adjusted), temperature);
        let mut filters = Filters::new(&sampling, logits.len());
        let ids: Vec<_> = filters.keep(adjusted, scale).iter().map(|kept| kept.id).collect();
        assert_eq!((ids.len(), ids.iter().sum::<u32>()), expected, "{sampling:?}");
        assert!(ids.contains(&sampler.sample(&logits)));
    }
}

#[test]
fn the_tokens_that_are_kept_are_picked_in_proportion() {
    let logits = [0.4f32, 0.3, 0.2, 0.06, 0.04].map(f32::ln);
    let warm = || Sampling::new().temperature(1.0).seed(1);
    // The entropy is 1.35 nats, to which the surprisals of 0.3 and 0.2 are nearest.
    for (sampling, shares) in [
        (warm().min_p(0.6), [4.0 / 7.0, 3.0 / 7.0, 0.0, 0.0, 0.0]),
        (warm().typical_p(0.45), [0.0, 0.6, 0.4, 0.0, 0.0]),
    ] {
        let picks = picks(&sampling, &logits, 2000);
        for (id, share) in (0..).zip(shares) {
            let found = picks.iter().filter(|&&pick| pick == id).count() as f64 / 2000.0;
            assert!((found - share).abs() <= 0.08 * share, "{sampling:?} {id} {found}");
        }
    }
}

#[test]
fn the_repeat_penalty_covers_a_window_of_the_prompt_and_the_reply() {
    let replies = |sampling: Sampling, logits: [f32; 3]| {
        let mut sampler = Sampler::new(&sampling.repeat_penalty(2.0), 3).unwrap();
        sampler.set_prompt(&[u32::MAX, 0]);
        [(); 5].map(|()| sampler.sample(&logits))
    };
    let window = |tokens| Sampling::new().repeat_last_n(tokens);
    assert_eq!(replies(window(0), [4.0, 3.5, 3.0]), [0; 5]);
    assert_eq!(replies(window(1), [4.0, 3.5, 3.0]), [1, 0, 1, 0, 1]);
    assert_eq!(replies(window(2), [-3.0, -3.5, -4.0]), [1, 2, 0, 1, 2]);
    assert_eq!(replies(window(usize::MAX), [4.0, 3.5, 3.0]), [1, 2, 0, 0, 0]);
    // A bias is added before the penalty divides, and the presence penalty is subtracted after.
    assert_eq!(replies(window(1).bias(0, 4.0), [0.0, 3.5, 3.0]), [1, 0, 1, 0, 1]);
    assert_eq!(replies(window(9).penalties(1.0, 0.0), [4.0, 1.25, 0.0])[..2], [0, 1]);
}
