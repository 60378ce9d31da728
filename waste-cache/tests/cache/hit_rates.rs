//! The benchmark of eviction, and what the default policy gains on real routes.

use waste_cache::Policy;

use crate::replay::{cache_hits, optimal_hits};
use crate::routes::{Route, Token, parse};

/// The start of a reply by Granite 3.1 1B-A400M, which had no part in tuning the policy. A line is a
/// token, with a mask of the chosen experts for each layer.
const GRANITE: &str = include_str!("../data/granite-routes.txt");

fn route(layer: usize, mask: u32) -> Route {
    Route { layer, experts: (0..32).filter(|expert| mask >> expert & 1 == 1).collect() }
}

/// The hits of a plain model that evicts by one frequency with a half-life of 8 tokens.
fn one_half_life_hits(tokens: &[Token], slots: usize) -> u64 {
    let (mut heat, mut held, mut hits) = ([0f64; 24 * 32], Vec::new(), 0);
    for (time, token) in tokens.iter().enumerate() {
        for route in token {
            for key in route.experts.iter().map(|&expert| route.layer * 32 + expert as usize) {
                heat[key] += (time as f64 / 8.0).exp2();
                if held.contains(&key) { hits += 1 } else { held.push(key) }
            }
            held.sort_by(|&a, &b| heat[b].total_cmp(&heat[a]));
            held.truncate(slots);
        }
    }
    hits
}

#[test]
fn the_default_policy_beats_lru_and_a_single_half_life_on_real_routes() {
    let masks = |line: &'static str| line.split(' ').map(|mask| u32::from_str_radix(mask, 16));
    let token = |line| masks(line).enumerate().map(|(n, mask)| route(n, mask.unwrap())).collect();
    let tokens: Vec<Token> = GRANITE.lines().map(token).collect();
    let percent = |hits: u64| 100.0 * hits as f64 / (tokens.len() * 24 * 8) as f64;
    for (slots, gain) in [(192, 1.6), (384, 2.5)] {
        let ours = percent(cache_hits(&tokens, slots, Policy::default()).unwrap());
        let lru = percent(cache_hits(&tokens, slots, Policy::Lru).unwrap());
        let single = percent(one_half_life_hits(&tokens, slots));
        let optimal = percent(optimal_hits(&tokens, slots));
        let report =
            format!("{slots} slots: {ours:.2}% against {lru:.2}%, {single:.2}%, {optimal:.2}%");
        println!("{report}");
        assert!(lru.max(single) + gain < ours && ours < optimal, "{report}");
    }
}

/// Tries every set of experts that could be kept after every request.
fn most_hits(requests: &[u32], held: u32, slots: u32) -> u32 {
    let Some((&wanted, rest)) = requests.split_first() else { return 0 };
    let there = held | wanted;
    let kept = (0..=there).filter(|set| set & !there == 0 && set.count_ones() <= slots);
    (held & wanted).count_ones() + kept.map(|set| most_hits(rest, set, slots)).max().unwrap()
}

#[test]
fn the_optimum_is_that_of_brute_force() {
    let mut random = 1u64;
    for slots in [1, 2, 3].repeat(8) {
        // Three tokens, which each choose one or two of the three experts of two layers.
        let masks: [u32; 6] = std::array::from_fn(|_| {
            random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            1 + (random >> 33) as u32 % 6
        });
        let tokens: Vec<Token> =
            masks.chunks(2).map(|masks| vec![route(0, masks[0]), route(1, masks[1])]).collect();
        let requests: Vec<_> = (0..6).map(|time| masks[time] << (time % 2 * 3)).collect();
        let most = most_hits(&requests, 0, slots);
        assert_eq!(
            optimal_hits(&tokens, slots as usize),
            u64::from(most),
            "{masks:?}, {slots} slots"
        );
    }
}

#[test]
fn both_kinds_of_routes_file_are_read_without_their_prompts() {
    let prompt = "0 0 1 1.0 -1\n1 0 1 1.0 -1\n0 1 1 1.0 -1\n1 1 1 1.0 -1\n";
    let log = format!("\u{feff}{prompt}2 0 3 1.0 0\r\n\n2 1 0 2 0.5 0.5 -1 -1\n{prompt}");
    let expected = Ok(vec![vec![route(0, 0b1000), route(1, 0b101)]]);
    assert_eq!(parse(&log), expected);
    assert_eq!(parse(r#"{"tok": 0, "layers": [[3], [0, 2]]}"#), expected);
    assert_eq!(parse(prompt).unwrap_err(), "it has no decoded token");
    for bad in ["2 0 3", "2 0 x 1.0 -1", "2 0 3 3 0.5 0.5 -1 -1", "{}", r#"{"layers": [[-1]]}"#] {
        assert!(parse(&format!("\n{bad}")).unwrap_err().starts_with("line 2: "), "{bad}");
    }
}
