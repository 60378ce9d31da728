//! What this machine's memory bus and multipliers can do, as yardsticks for the kernels.

use std::hint::black_box;
use std::time::Instant;

use crate::attention::peak_int16_loop;
use crate::backends::dispatch;
use crate::backends::isa::{Isa, Simd};
use crate::backends::trellis::Bytes;
use crate::engine::Engine;
use crate::memory::{prefetch, stream};

/// Each figure is the best of this many tries, since other work on the machine can only lower it.
const TRIES: usize = 7;
/// The tries for each [`Hint`].
const MEMORY_TRIES: usize = 3;

/// How a loop that only reads helps the prefetcher. Which way is fastest depends on the CPU.
#[derive(Clone, Copy)]
enum Hint {
    None,
    TwoStreams,
    Near,
    Far,
}

/// Rates that an engine's threads reach together when nothing else holds them back.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// Bytes read from memory in a second.
    pub memory: f64,
    /// Int8 multiply-adds in a second.
    pub int8: f64,
    /// Int16 multiply-adds in a second, if a [`QueryTile`](crate::QueryTile) uses those.
    pub int16: Option<f64>,
    /// `f32` multiply-adds in a second.
    pub float: f64,
}

impl Engine {
    /// Measures the limits, in the time to read `memory` a dozen times and a fraction of a second. It must
    /// have been written, and should be several times the size of the CPU's caches.
    pub fn measure_limits(&mut self, memory: &[u8]) -> Limits {
        const ROUNDS: usize = 50_000;
        let (backend, tasks) = (self.backend(), 32 * self.threads());
        let chunks = memory.chunks(memory.len().div_ceil(tasks).max(1));
        let int16 = self
            .best_rate(0..tasks, TRIES, |_| dispatch!(backend, |isa| peak_int16_loop(isa, ROUNDS)));
        let mut memory = 0f64;
        for hint in [Hint::None, Hint::TwoStreams, Hint::Near, Hint::Far] {
            let work = |chunk| dispatch!(backend, |isa| read(isa, chunk, hint));
            memory = memory.max(self.best_rate(chunks.clone(), MEMORY_TRIES, work));
        }
        Limits {
            memory,
            int8: self.best_rate(0..tasks, TRIES, |_| {
                dispatch!(backend, |isa| isa.peak_int8_loop(ROUNDS))
            }),
            int16: (int16 > 0.0).then_some(int16),
            float: self.best_rate(0..tasks, TRIES, |_| {
                dispatch!(backend, |isa| peak_float_loop(isa, ROUNDS))
            }),
        }
    }

    /// Measures units of work per second. `work` returns how many units it did.
    fn best_rate<I: Iterator + Clone + Send>(
        &mut self,
        items: I,
        tries: usize,
        work: impl Fn(I::Item) -> usize + Sync,
    ) -> f64 {
        let rate = |_| {
            let (units, start) = (parking_lot::Mutex::new(0), Instant::now());
            self.for_each(items.clone(), |_, item| {
                let done = work(item);
                *units.lock() += done;
            });
            units.into_inner() as f64 / start.elapsed().as_secs_f64()
        };
        (0..tries).map(rate).fold(0.0, f64::max)
    }
}

#[inline(always)]
fn read<S: Bytes>(s: S, bytes: &[u8], hint: Hint) -> usize {
    let (pairs, mut sum) = (bytes.as_chunks::<64>().0.as_chunks::<2>().0, s.repeat(0));
    let (lines, half) = (pairs.as_flattened(), pairs.len());
    for (number, pair) in pairs.iter().enumerate() {
        let pair = match hint {
            Hint::TwoStreams => [&lines[number], &lines[half + number]],
            _ => [&pair[0], &pair[1]],
        };
        for line in pair {
            match hint {
                Hint::Near => prefetch(line, 2048),
                Hint::Far => stream(line, 0),
                Hint::None | Hint::TwoStreams => {}
            }
            for register in line.chunks_exact(S::WIDTH) {
                sum = s.xor(sum, bytemuck::pod_read_unaligned(register));
            }
        }
    }
    black_box(sum);
    size_of_val(lines)
}

#[inline(always)]
fn peak_float_loop<S: Simd>(s: S, rounds: usize) -> usize {
    if S::WIDE {
        multiply_add_chains::<S, 12>(s, rounds)
    } else {
        multiply_add_chains::<S, 6>(s, rounds)
    }
}

/// Runs `N` independent chains of multiply-adds, which is enough to hide the multiplier's latency.
#[inline(always)]
fn multiply_add_chains<S: Simd, const N: usize>(s: S, rounds: usize) -> usize {
    let (factor, mut sums) = (s.splat(black_box(0.5)), black_box([s.splat(1.0); N]));
    for _ in 0..rounds {
        for sum in &mut sums {
            *sum = s.mul_add(*sum, factor, factor);
        }
    }
    black_box(sums);
    rounds * N * 16
}
