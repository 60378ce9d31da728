use waste_cache::{Demand, Kind, Policy};

use crate::support::*;

/// Both policies by their definitions, with a scan for the victim.
#[test]
fn victims_are_those_of_a_plain_model() {
    for policy in [Policy::Frequency, Policy::Lru] {
        let (mut cache, _) = cache(12, readers(0).policy(policy));
        let (mut score, mut held, mut random) = ([0f64; 40], Vec::new(), 1u64);
        let (mut fast, mut slow, decay) = ([0f64; 40], [0f64; 40], 0.5f64.powf(1.0 / 32.0));
        for token in 1..3000 {
            random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let expert = ((random >> 33) % 40).min((random >> 48) % 40) as usize;
            if policy == Policy::Lru {
                score[expert] = f64::from(token);
            } else {
                for other in 0..40 {
                    let chosen = f64::from(other == expert);
                    fast[other] = 0.5 * fast[other] + 0.5 * chosen;
                    slow[other] = decay * slow[other] + (1.0 - decay) * chosen;
                    score[other] = 0.25 * fast[other] + 0.75 * slow[other];
                }
            }
            let hit = held.contains(&expert);
            if !hit {
                held.sort_by(|&a: &usize, &b| score[b].total_cmp(&score[a]));
                held.truncate(11);
                held.push(expert);
            }
            cache.advance(1);
            assert_eq!(decode(&mut cache, 0, [expert as u32]), u64::from(hit), "token {token}");
        }
    }
}

#[test]
fn among_equals_the_expert_whose_layer_comes_last_is_evicted() {
    for current in 0..4 {
        let (mut cache, _) = cache(4, readers(0));
        cache.advance(1);
        (0..4).for_each(|layer| assert_eq!(decode(&mut cache, layer, [7]), 0));
        decode(&mut cache, current, [8]);
        let map = cache.monitor().map(0);
        let kept = [0, 1, 2, 3].map(|ahead| map.layer((current + ahead) % 4)[7].is_cached);
        assert_eq!(kept, [false, true, true, true], "at layer {current}");
    }
}

/// A prompt of 2,000 tokens that favours one expert of each layer.
fn prompt(cache: &mut Cache) {
    let tokens = |expert| if expert == 500 { 1500 } else { 30 + expert % 11 };
    let all: Vec<_> = (0..896).map(|expert| Demand { expert, tokens: tokens(expert) }).collect();
    cache.advance(2000);
    for layer in 0..4 {
        cache.read_ahead(layer);
        cache.settle();
        run(cache, layer, &all, Kind::Bulk);
    }
}

#[test]
fn a_long_prompt_spares_the_hot_experts_and_keeps_its_own() {
    for policy in [Policy::Frequency, Policy::Lru] {
        let (mut cache, _) = cache(200, readers(2).policy(policy));
        // The long prompt needs enough rarely chosen experts to take its slots from.
        decode(&mut cache, 3, 100..300);
        heat(&mut cache, 3, 0..150);
        prompt(&mut cache);
        cache.advance(1);
        assert_eq!(decode(&mut cache, 3, 0..150), 150, "{policy:?}");
        for layer in 0..4 {
            assert_eq!(decode(&mut cache, layer, [500]), 1, "{policy:?}");
        }
    }
}

#[test]
fn a_long_prompt_fills_free_slots() {
    let (mut cache, disk) = cache(4 * EXPERTS, readers(2));
    prompt(&mut cache);
    prompt(&mut cache);
    assert_eq!(disk.take_log().len(), 4 * EXPERTS);
}
