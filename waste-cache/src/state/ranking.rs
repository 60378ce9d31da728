//! Finding the expert to evict: the one with the lowest priority, allowing for how soon its layer
//! comes round.

use std::mem;

use super::usage::Key;
use crate::{Policy, Shape};

/// An expert's claim to its slot, from 0 up. It is signed because every vector unit can compare
/// those.
pub(super) type Priority = i32;

const UNLISTED: Priority = Priority::MAX;
/// Taking this from the bits of an `f32` halves it, and taking a part of it is close to dividing by
/// that power of two.
const HALVING: usize = 1 << 23;
/// The experts of a layer that share one entry of `blocks`.
const BLOCK: usize = 32;
/// The bit of each place in a block. Older vector units cannot shift each lane by its own count.
const BITS: [u32; BLOCK] = {
    let (mut bits, mut place) = ([0; BLOCK], 0);
    while place < BLOCK {
        bits[place] = 1 << place;
        place += 1;
    }
    bits
};
/// In the tournament, it stands for layers with no listed expert.
const NO_LAYER: i64 = i64::MAX;

/// A tree of minima over experts, blocks of them, and layers.
///
/// Ageing reorders a whole layer, which takes one pass over plain arrays here and would rebuild a
/// heap. No operation depends on the number of slots.
pub(super) struct Ranking {
    priorities: Vec<Priority>,
    blocks: Vec<Priority>,
    /// The lowest priority of each layer.
    lows: Vec<Priority>,
    /// A binary tree whose root is at 1 and whose leaves are the layers. An entry has the lowest
    /// priority less the layer's penalty in its upper half, and the layer in its lower half.
    tournament: Vec<i64>,
    experts: usize,
    blocks_per_layer: usize,
    /// The penalty for coming one layer later. Layers are visited in a cycle, so a slot of the next
    /// layer can pay off at once, and one of the current layer only after a whole token. That one
    /// counts half.
    step: usize,
    /// The layer of the latest request.
    current: usize,
}

#[inline]
fn lowest(priorities: &[Priority]) -> Priority {
    priorities.iter().fold(UNLISTED, |low, &priority| low.min(priority))
}

/// The lowest priority in the first block. A known length lets the compiler unroll the loop.
#[inline]
fn lowest_in_block(priorities: &[Priority]) -> Priority {
    priorities.first_chunk::<BLOCK>().map_or_else(|| lowest(priorities), |block| lowest(block))
}

/// The first place of a priority. It is unpredictable, so a block is searched without branches.
#[inline]
fn position(priorities: &[Priority], low: Priority) -> usize {
    let found = priorities.chunks(BLOCK).enumerate().find_map(|(index, block)| {
        let bits = block.iter().zip(&BITS).map(|(&each, &bit)| if each == low { bit } else { 0 });
        let mask = bits.fold(0, |mask, bit| mask | bit);
        (mask != 0).then(|| index * BLOCK + mask.trailing_zeros() as usize)
    });
    found.expect("a minimum is among its parts")
}

impl Ranking {
    pub fn bytes_per_layer(experts: usize) -> usize {
        let priorities = experts.saturating_add(experts.div_ceil(BLOCK) + 1);
        priorities.saturating_mul(size_of::<Priority>()).saturating_add(2 * size_of::<i64>())
    }

    pub fn new(&Shape { layers, experts, .. }: &Shape, policy: Policy) -> Self {
        let blocks_per_layer = experts.div_ceil(BLOCK);
        Self {
            priorities: vec![UNLISTED; layers * experts],
            blocks: vec![UNLISTED; layers * blocks_per_layer],
            lows: vec![UNLISTED; layers],
            tournament: vec![NO_LAYER; 2 * layers],
            experts,
            blocks_per_layer,
            step: if policy == Policy::Frequency { HALVING / layers } else { 0 },
            current: layers - 1,
        }
    }

    /// The priorities of a layer's experts, and the minima of its blocks.
    #[inline]
    fn layer(&mut self, layer: usize) -> (&mut [Priority], &mut [Priority]) {
        (
            &mut self.priorities[layer * self.experts..][..self.experts],
            &mut self.blocks[layer * self.blocks_per_layer..][..self.blocks_per_layer],
        )
    }

    /// Enters a layer's lowest priority in the tournament.
    #[inline]
    fn enter(&mut self, layer: usize, low: Priority) {
        self.lows[layer] = low;
        // Turns count from the start of this pass, so a turn changes only when its layer is passed.
        let turn = if layer > self.current { layer } else { self.lows.len() + layer };
        let worth = i64::from(low) - (turn * self.step) as i64;
        let mut entry = if low == UNLISTED { NO_LAYER } else { (worth << 32) | layer as i64 };
        let mut node = self.lows.len() + layer;
        while node > 1 {
            self.tournament[node] = entry;
            entry = entry.min(self.tournament[node ^ 1]);
            node /= 2;
        }
        self.tournament[1] = entry;
    }

    /// Makes this the layer whose next turn is furthest off.
    pub fn visit(&mut self, layer: usize) {
        let last = mem::replace(&mut self.current, layer);
        for passed in last.min(layer) + 1..=last.max(layer) {
            self.enter(passed, self.lows[passed]);
        }
    }

    /// Lists an expert, or changes its priority.
    #[inline]
    pub fn set(&mut self, key: Key, priority: Priority) {
        let experts = self.experts as Key;
        let (layer, expert) = ((key / experts) as usize, (key % experts) as usize);
        let (priorities, blocks) = self.layer(layer);
        let (old, block) = (mem::replace(&mut priorities[expert], priority), expert / BLOCK);
        if priority < blocks[block] {
            blocks[block] = priority;
            if priority < self.lows[layer] {
                self.enter(layer, priority);
            }
        } else if old == blocks[block] {
            blocks[block] = lowest_in_block(&priorities[block * BLOCK..]);
            let low = lowest(blocks);
            self.enter(layer, low);
        }
    }

    #[inline]
    pub fn remove(&mut self, key: Key) {
        self.set(key, UNLISTED);
    }

    /// Takes new priorities for all experts of a layer, and keeps those of the listed ones.
    pub fn rerank(&mut self, layer: usize, new: impl Iterator<Item = Priority>) {
        let (priorities, blocks) = self.layer(layer);
        for (priority, new) in priorities.iter_mut().zip(new) {
            *priority = if *priority == UNLISTED { UNLISTED } else { new };
        }
        for (low, block) in blocks.iter_mut().zip(priorities.chunks(BLOCK)) {
            *low = lowest_in_block(block);
        }
        let low = lowest(blocks);
        self.enter(layer, low);
    }

    /// The listed expert that is worth least, with the priority at which it is listed.
    #[inline]
    pub fn first(&mut self) -> Option<(Key, Priority)> {
        let winner = self.tournament[1];
        let layer = (winner != NO_LAYER).then_some(winner as u32 as usize)?;
        let low = self.lows[layer];
        let (priorities, blocks) = self.layer(layer);
        let start = position(blocks, low) * BLOCK;
        let expert = start + position(&priorities[start..], low);
        Some(((layer * self.experts + expert) as Key, low))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_is_that_of_a_plain_scan() {
        let mut state = 1u64;
        let mut random = |bound: usize| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 33) as usize % bound
        };
        for (layers, experts) in [(1, 1), (5, 3), (3, 70), (1, 1100)] {
            let shape = Shape { layers, experts, record_bytes: 1, slots: 1 };
            let mut ranking = Ranking::new(&shape, Policy::Frequency);
            let (mut plain, mut current) = (vec![None; layers * experts], layers - 1);
            for _ in 0..1000 {
                let (key, layer) = (random(plain.len()), random(layers));
                match random(5) {
                    0 => {
                        current = layer;
                        ranking.visit(layer);
                    }
                    1 => {
                        let new: Vec<_> = (0..experts).map(|_| random(1 << 24) as i32).collect();
                        ranking.rerank(layer, new.iter().copied());
                        let row = plain[layer * experts..].iter_mut();
                        row.zip(new).for_each(|(old, new)| *old = old.and(Some(new)));
                    }
                    2 => {
                        let key = ranking.first().map_or(key, |(key, _)| key as usize);
                        plain[key] = None;
                        ranking.remove(key as Key);
                    }
                    _ => ranking.set(key as Key, *plain[key].insert(random(1 << 24) as i32)),
                }
                let wait = |key: Key| (key as usize / experts + layers - 1 - current) % layers;
                let listed = (0..).zip(&plain).filter_map(|(key, low)| Some((key, (*low)?)));
                let first =
                    listed.min_by_key(|&(key, low)| low - (wait(key) * (HALVING / layers)) as i32);
                assert_eq!(ranking.first(), first, "{layers} × {experts}");
            }
        }
    }
}
