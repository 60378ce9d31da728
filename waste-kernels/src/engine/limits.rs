//! What this machine's memory bus and multipliers can do, as yardsticks for the kernels.

use std::hint::black_box;
use std::time::Instant;

use crate::attention::peak_int16_loop;
use crate::backends::dispatch;
use crate::backends::isa::{Isa, Simd};
use crate::engine::Engine;
use crate::memory::prefetch;

/// Each figure is the best of this many tries, since other work on the machine can only lower it.
const TRIES: usize = 7;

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
    /// Measures the limits in under a second. `memory` must have been written, and should be
    /// several times the size of the CPU's caches.
    pub fn measure_limits(&mut self, memory: &[u8]) -> Limits {
        const ROUNDS: usize = 50_000;
        let (backend, tasks) = (self.backend(), 32 * self.threads());
        let chunks = memory.chunks(memory.len().div_ceil(tasks).max(1));
        let int16 =
            self.best_rate(0..tasks, |_| dispatch!(backend, |isa| peak_int16_loop(isa, ROUNDS)));
        Limits {
            memory: self.best_rate(chunks, |chunk| dispatch!(backend, |_isa| read(chunk))),
            int8: self
                .best_rate(0..tasks, |_| dispatch!(backend, |isa| isa.peak_int8_loop(ROUNDS))),
            int16: (int16 > 0.0).then_some(int16),
            float: self
                .best_rate(0..tasks, |_| dispatch!(backend, |isa| peak_float_loop(isa, ROUNDS))),
        }
    }

    /// Measures units of work per second. `work` returns how many units it did.
    fn best_rate<I: Iterator + Clone + Send>(
        &mut self,
        items: I,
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
        (0..TRIES).map(rate).fold(0.0, f64::max)
    }
}

#[inline(always)]
fn read(bytes: &[u8]) -> usize {
    let (lines, mut sum) = (bytes.as_chunks::<64>().0, [0u64; 8]);
    for line in lines {
        prefetch(line, 2048);
        let words: [u64; 8] = bytemuck::cast(*line);
        for i in 0..8 {
            sum[i] ^= words[i];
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
