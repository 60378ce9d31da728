//! The cache under a real model's routing, and with a hotlist that the C engine wrote.

use std::convert::Infallible;
use std::fs;
use std::ops::ControlFlow;
use std::path::PathBuf;

use waste_cache::{Demand, ExpertCache, Hotlist, Kind, Options, Policy, Shape, Source};

struct Blank;

impl Source for Blank {
    type Error = Infallible;

    fn read(&self, _: usize, _: u32, _: &mut [u8]) -> Result<(), Infallible> {
        Ok(())
    }
}

fn fixture(path: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("WASTE_FIXTURES").expect("WASTE_FIXTURES is not set")).join(path)
}

fn hit_percent(trace: &[Vec<Vec<u32>>], slots: usize, group: usize, options: Options) -> f64 {
    let shape = Shape { layers: 26, experts: 256, record_bytes: 4096, slots };
    let mut cache = ExpertCache::new(Blank, shape, options).unwrap();
    for token in trace {
        cache.advance(1);
        for (layer, experts) in token.iter().enumerate() {
            let demands: Vec<_> =
                experts.iter().map(|&expert| Demand { expert, tokens: 1 }).collect();
            for demands in demands.chunks(group) {
                let mut reads = cache.request(layer, demands, Kind::Decode);
                while reads.next_wave(8).unwrap().is_some() {}
            }
        }
    }
    100.0 * cache.stats().hit_rate().unwrap()
}

#[test]
fn kimi_routing_gives_the_hit_rates_of_an_independent_simulation() {
    let text = fs::read_to_string(fixture("public/routing/trace_kimi_300.jsonl")).unwrap();
    let layers = |line| serde_json::from_str::<serde_json::Value>(line).unwrap()["layers"].take();
    let trace: Vec<_> =
        text.lines().map(|line| serde_json::from_value(layers(line)).unwrap()).collect();
    let expected =
        [(Policy::Frequency, [22.0, 32.3, 46.2, 54.7]), (Policy::Lru, [0., 23., 42., 53.])];
    for (policy, percents) in expected {
        // Half, one, two and three times the 26 × 8 experts that a token uses.
        for (slots, percent) in [104, 208, 416, 624].into_iter().zip(percents) {
            let options = Options::default().policy(policy);
            // The simulation looks experts up one by one. Pinning a layer's hits first can only
            // help, and helps LRU much when the cache holds exactly one token.
            let single = hit_percent(&trace, slots, 1, options.clone().readers(0));
            let whole = hit_percent(&trace, slots, 8, options);
            let report = format!("{policy:?}, {slots} slots: {single:.1}% and {whole:.1}%");
            println!("{report}");
            assert!((single - percent).abs() <= 0.6 && whole >= percent - 1.0, "{report}");
        }
    }
}

#[test]
fn the_c_engines_hotlist_warms_the_cache() {
    let list = Hotlist::load(fixture("generated/tiny-linear/session/usage.waste")).unwrap();
    let shape = Shape { layers: 4, experts: 8, record_bytes: 4096, slots: 32 };
    let mut cache = ExpertCache::new(Blank, shape, Options::default()).unwrap();
    assert_eq!(cache.warm(&list, |_, _| ControlFlow::Continue(())), 24);
    let hits = |list: &Hotlist| -> Vec<_> {
        list.entries().iter().map(|entry| (entry.layer, entry.expert, entry.hits)).collect()
    };
    assert_eq!(hits(&cache.hotlist()), hits(&list));
}
