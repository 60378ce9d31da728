//! Routers that prefer cached experts.

use std::collections::BTreeSet;

use crate::state::sparse_families;
use crate::support::record;
use serde_json::Value;
use tempfile::{TempDir, tempdir};
use waste_model::format::synth::{self, Shape};
use waste_model::{Error, Model, Observer, Options, Plan, Route};

fn container(config: &Value) -> TempDir {
    let dir = tempdir().unwrap();
    synth::write(&dir, config, &Shape::TinyGranite.settings(), 1).unwrap();
    dir
}

fn ids(count: u32) -> Vec<u32> {
    (0..count).map(|i| (i * i * 7 + i * 13 + 5) % 256).collect()
}

/// Reads are synchronous, so that what is cached does not depend on timing.
fn open(dir: &TempDir, bonus: f32, slots: u64) -> Model {
    let options = Options::default().context(128).threads(1).io_threads(0).prefer_cached(bonus);
    let record_bytes = Plan::for_container(dir, &options).unwrap().record_bytes;
    Model::open(dir, &options.expert_cache_limit(slots * record_bytes)).unwrap()
}

/// The experts and the guesses of each token in the first layer that has any. No route affects its input.
#[derive(Default)]
struct FirstLayer {
    layer: Option<usize>,
    experts: Vec<Vec<u32>>,
    guesses: Vec<Vec<u32>>,
}

impl Observer for FirstLayer {
    fn route(&mut self, route: &Route) {
        if *self.layer.get_or_insert(route.layer) == route.layer {
            self.experts.push(route.experts.to_vec());
            self.guesses.push(route.predicted.to_vec());
        }
    }
}

fn decode(model: &Model, tokens: u32) -> FirstLayer {
    let (mut session, mut routes) = (model.session().unwrap(), FirstLayer::default());
    for id in ids(tokens) {
        model.eval(&mut session, &[id], &mut routes).unwrap();
    }
    routes
}

#[test]
fn less_is_read_and_the_best_two_experts_stay() {
    for (shape, slots) in [(Shape::TinyLinear, 12), (Shape::TinyGranite, 12)] {
        let dir = container(&shape.config());
        let [(plain, all), (preferring, fewer)] = [0.0, 1.0].map(|bonus| {
            let model = open(&dir, bonus, slots);
            (decode(&model, 40).experts, model.stats().bytes_read)
        });
        assert!(fewer < all && plain != preferring, "{shape:?} reads {fewer} of {all}");
        assert!(plain.iter().zip(&preferring).all(|(plain, other)| plain[..2] == other[..2]));
    }
}

#[test]
fn a_hash_router_is_left_alone() {
    let mut config = sparse_families::config("deepseek_v4");
    (config["n_routed_experts"], config["num_experts_per_tok"]) = (8.into(), 4.into());
    let dir = container(&config);
    let [plain, preferring] = [0.0, 10.0].map(|bonus| decode(&open(&dir, bonus, 16), 12).experts);
    assert_eq!(plain, preferring);
}

#[test]
fn no_bit_changes_where_no_read_can_be_saved() {
    let dir = container(&Shape::TinyGranite.config());
    // A long prompt reads every expert, whatever is cached. A large cache then keeps them all.
    for (slots, lengths) in [(12, [1, 60]), (24, [100, 1])] {
        let [plain, preferring] = [0.0, 10.0].map(|bonus| {
            let model = open(&dir, bonus, slots);
            let run = |length| record(&model, &mut model.session().unwrap(), &ids(length));
            lengths.map(run)
        });
        assert!(plain == preferring, "with {slots} slots");
    }
}

#[test]
fn lookahead_guesses_with_the_same_preference() {
    let mut config = Shape::TinyGranite.config();
    config["num_local_experts"] = 64.into();
    let dir = container(&config);
    // The most experts that one guess names which no earlier token can have had read.
    let most_new_guesses = |bonus| {
        let options = Options::default().context(128).threads(1).prefer_cached(bonus);
        let FirstLayer { experts, guesses, .. } = decode(&Model::open(&dir, &options).unwrap(), 6);
        let new = |token: usize| {
            let earlier =
                BTreeSet::from_iter(experts[..token].iter().chain(&guesses[..token]).flatten());
            guesses[token].iter().filter(|expert| !earlier.contains(expert)).count()
        };
        (1..6).map(new).max().unwrap()
    };
    assert_eq!([0.0, 10.0].map(most_new_guesses), [3, 2]);
}

#[test]
fn a_bad_bonus_is_refused_by_name() {
    let dir = container(&Shape::TinyGranite.config());
    for bonus in [-0.5, 0.0004, 10.5, f32::NAN, f32::INFINITY] {
        let refusal = Model::open(&dir, &Options::default().prefer_cached(bonus)).unwrap_err();
        assert!(matches!(refusal, Error::Option { name: "prefer_cached", .. }), "{bonus}");
    }
}
