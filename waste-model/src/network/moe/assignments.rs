//! Grouping the tokens of a batch by the experts that they chose.

use std::cmp::Reverse;

use waste_cache::Demand;
use waste_format::model as spec;

/// The choices of a batch, grouped by expert.
pub(super) struct Assignments {
    /// The chosen experts, the most popular first.
    pub demands: Vec<Demand>,
    /// The tokens of each expert, one expert after another.
    pub tokens: Vec<u32>,
    /// For each choice, its place among its expert's tokens.
    ranks: Vec<u32>,
    /// For each expert, where its tokens start, and where its outputs do once it has run.
    pub first_token: Vec<u32>,
    pub first_output: Vec<u32>,
}

impl Assignments {
    pub fn new(moe: &spec::Moe, tokens: usize) -> Self {
        Self {
            demands: Vec::with_capacity(moe.experts),
            tokens: vec![0; tokens * moe.top_k],
            ranks: vec![0; tokens * moe.top_k],
            first_token: vec![0; moe.experts],
            first_output: vec![0; moe.experts],
        }
    }

    /// Groups `chosen`, which has `top_k` experts for each token. If a token names an expert twice,
    /// the expert runs once, and both choices take its output.
    pub fn group(&mut self, chosen: &[u32], top_k: usize) {
        let counts = &mut self.first_token;
        counts.fill(0);
        self.demands.clear();
        for (choice, &expert) in chosen.iter().enumerate() {
            let count = &mut counts[expert as usize];
            if *count == 0 {
                self.demands.push(Demand { expert, tokens: 0 });
            }
            *count += u32::from(!chosen[choice - choice % top_k..choice].contains(&expert));
            self.ranks[choice] = *count - 1;
        }
        self.demands.iter_mut().for_each(|demand| demand.tokens = counts[demand.expert as usize]);
        // Long jobs first keep the threads busy while the short ones are still being read.
        self.demands.sort_unstable_by_key(|demand| (Reverse(demand.tokens), demand.expert));
        let mut start = 0;
        for demand in &self.demands {
            self.first_token[demand.expert as usize] = start;
            start += demand.tokens;
        }
        for (choice, (&expert, rank)) in chosen.iter().zip(&self.ranks).enumerate() {
            self.tokens[(self.first_token[expert as usize] + rank) as usize] =
                (choice / top_k) as u32;
        }
    }

    /// The row of the outputs that answers a choice of `expert`.
    pub fn output_row(&self, choice: usize, expert: u32) -> usize {
        (self.first_output[expert as usize] + self.ranks[choice]) as usize
    }
}
