//! The hits that routes get from the real cache, and from Belady's optimum.

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;

use waste_cache::{Demand, ExpertCache, Kind, Options, Policy, SetupError, Shape, Source};

use super::routes::Token;

struct Blank;

impl Source for Blank {
    type Error = Infallible;

    fn read(&self, _: usize, _: u32, _: &mut [u8]) -> Result<(), Infallible> {
        Ok(())
    }
}

/// The smallest shape that has every expert of these tokens.
pub fn shape(tokens: &[Token], slots: usize) -> Shape {
    let routes = || tokens.iter().flatten();
    let layers = routes().map(|route| route.layer + 1).max().unwrap_or(1);
    let experts = routes().flat_map(|route| &route.experts).max().map_or(1, |&id| id as usize + 1);
    Shape { layers, experts, record_bytes: 4096, slots }
}

/// The cache starts empty. It has no reader threads, so that every run gives the same count.
pub fn cache_hits(tokens: &[Token], slots: usize, policy: Policy) -> Result<u64, SetupError> {
    let options = Options::default().readers(0).policy(policy);
    let mut cache = ExpertCache::new(Blank, shape(tokens, slots), options)?;
    for token in tokens {
        cache.advance(1);
        for route in token {
            let demands: Vec<_> =
                route.experts.iter().map(|&expert| Demand { expert, tokens: 1 }).collect();
            let mut reads = cache.request(route.layer, &demands, Kind::Decode);
            while reads.next_wave(usize::MAX).expect("a blank read succeeds").is_some() {}
        }
    }
    Ok(cache.stats().hits)
}

/// After each route, the optimum keeps the experts that are needed soonest, of those that it had and
/// those that it has just read. No policy gets more hits.
pub fn optimal_hits(tokens: &[Token], slots: usize) -> u64 {
    let routes: Vec<_> = tokens.iter().flatten().collect();
    let (mut next_uses, mut later) = (vec![Vec::new(); routes.len()], HashMap::new());
    for (time, route) in routes.iter().enumerate().rev() {
        for &expert in &route.experts {
            let next = later.insert((route.layer, expert), time);
            next_uses[time].extend(next.map(|next| (next, expert)));
        }
    }
    // An expert is held under the time of its next use, which also tells its layer.
    let (mut held, mut hits) = (BTreeSet::new(), 0);
    for (time, (route, next_uses)) in routes.iter().zip(next_uses).enumerate() {
        hits += route.experts.iter().filter(|&&expert| held.remove(&(time, expert))).count() as u64;
        held.extend(next_uses);
        while held.len() > slots {
            held.pop_last();
        }
    }
    hits
}
