//! The forward pass on four true-width layers of Kimi-Linear, with every expert cached.
#![allow(missing_docs)]

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use waste_model::format::synth::{self, Shape};
use waste_model::{Model, Options};

fn forward(criterion: &mut Criterion) {
    let (dir, mut config) = (tempfile::tempdir().unwrap(), Shape::LinearSlice.config());
    config["num_experts"] = 32.into();
    synth::write(dir.path(), &config, &Shape::LinearSlice.settings(), 1).unwrap();
    let model = Model::open(&dir, &Options::default()).unwrap();
    let (mut session, ids) = (model.session().unwrap(), (0..256).collect::<Vec<u32>>());

    let mut group = criterion.benchmark_group(model.backend().name());
    for tokens in [1, 2, 4, 8, 16, 256] {
        group.throughput(Throughput::Elements(tokens as u64));
        group.bench_function(format!("forward/{tokens}"), |bencher| {
            bencher.iter(|| {
                if session.tokens().len() >= 256 {
                    session.reset();
                }
                model.eval(&mut session, &ids[..tokens], &mut ()).unwrap()[0]
            });
        });
    }
}

criterion_group!(benches, forward);
criterion_main!(benches);
