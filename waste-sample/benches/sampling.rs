//! Choosing one token from Kimi's 163,840 logits.

use std::hint::black_box;

use criterion::{Criterion, criterion_group, criterion_main};
use waste_sample::{Sampler, Sampling};

const VOCAB: usize = 163_840;

/// Bell-shaped logits with this standard deviation.
fn logits(spread: f32) -> Vec<f32> {
    let mut state = 1u32;
    let mut uniform = || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        state as f32 / u32::MAX as f32 - 0.5
    };
    (0..VOCAB).map(|_| spread * (0..12).map(|_| uniform()).sum::<f32>()).collect()
}

fn sample(c: &mut Criterion) {
    let warm = || Sampling::new().temperature(0.8).seed(1);
    let methods = [
        ("greedy", Sampling::new()),
        ("temperature", warm()),
        ("top-k", warm().top_k(40).top_p(0.95)),
        ("top-p", warm().top_p(0.95)),
        ("min-p", warm().min_p(0.05).repeat_penalty(1.1)),
        ("typical", warm().typical_p(0.9)),
    ];
    for (shape, logits) in [("peaked", logits(5.0)), ("flat", logits(0.5))] {
        for (name, sampling) in &methods {
            let mut sampler = Sampler::new(sampling, VOCAB).expect("the settings are valid");
            let id = format!("sample/{name}/{shape}");
            c.bench_function(&id, |b| b.iter(|| sampler.sample(black_box(&logits))));
        }
    }
}

criterion_group!(benches, sample);
criterion_main!(benches);
