//! The experts of a layer, from their input to their weighted sum.

use std::cell::RefCell;

use proptest::prelude::*;
use proptest::test_runner::TestRunner;
use waste_gpu::{Choice, Expert, Gpu, Workload};
use waste_kernels::{Activation, Backend, Encoding, Method};

use crate::support::*;

const SHAPE: [usize; 2] = [160, 96];
const EXPERTS: usize = 5;
const TOP_K: usize = 2;
const MOST_TOKENS: usize = 500;

pub fn workload() -> Workload {
    Workload::new(MOST_TOKENS).experts(SHAPE, 3 * 4 * SHAPE[0] * SHAPE[1], EXPERTS, TOP_K)
}

/// Random experts, tokens and routes.
pub struct Layer {
    experts: Vec<[Stored; 3]>,
    biases: Option<Vec<[Vec<f32>; 3]>>,
    activation: Activation,
    x: Vec<f32>,
    /// The expert and the weight of each choice, token by token.
    routes: Vec<(usize, f32)>,
}

impl Layer {
    pub fn random(
        encodings: [Encoding; 3],
        activation: Activation,
        tokens: usize,
        seed: u64,
    ) -> Self {
        let ([width, inner], random) = (SHAPE, &mut Random::new(seed));
        let shapes = [[inner, width], [inner, width], [width, inner]];
        let expert =
            |_| [0, 1, 2].map(|part| Stored::random(encodings[part], shapes[part], random));
        let mut experts: Vec<_> = (0..EXPERTS).map(expert).collect();
        experts.iter_mut().for_each(|[_, _, down]| down.add_column_scales(random));
        let biases = |_| shapes.map(|[rows, _]| random.floats(rows));
        let biases = seed.is_multiple_of(2).then(|| (0..EXPERTS).map(biases).collect());
        let weights = random.floats(tokens * TOP_K);
        let routes = weights.into_iter().map(|weight| (random.below(EXPERTS), weight)).collect();
        Self { experts, biases, activation, x: random.floats(tokens * width), routes }
    }

    /// Adds the experts in the order given.
    pub fn run(
        &self,
        gpu: &mut Gpu,
        method: Method,
        order: [usize; EXPERTS],
    ) -> waste_gpu::Result<Vec<f32>> {
        let mut batch = gpu.experts(method, self.activation, &self.x)?;
        let mut choices =
            Vec::from_iter(self.routes.iter().map(|&(_, weight)| Choice { row: 0, weight }));
        for number in order {
            let own = Vec::from_iter(
                (0..choices.len()).filter(|&choice| self.routes[choice].0 == number),
            );
            let mut expert = Expert::new(self.experts[number].each_ref().map(Stored::matrix));
            if let Some(biases) = &self.biases {
                expert = expert.biases(biases[number].each_ref().map(Vec::as_slice));
            }
            let first = batch
                .add(expert, &Vec::from_iter(own.iter().map(|choice| (choice / TOP_K) as u32)))?;
            own.into_iter().zip(first..).for_each(|(choice, row)| choices[choice].row = row);
        }
        let mut out = vec![f32::NAN; self.x.len()];
        batch.finish(&choices, &mut out).map(|()| out)
    }

    fn expected(&self) -> Vec<f32> {
        let (backend, width) = (Backend::portable(), SHAPE[0]);
        let output = |number: usize| {
            let project = |part: usize, x: &[f32]| {
                let mut out = expected(self.experts[number][part].matrix(), x);
                for bias in self.biases.iter().map(|biases| &biases[number][part]) {
                    out.chunks_mut(bias.len()).for_each(|row| backend.add_scaled(row, 1.0, bias));
                }
                out
            };
            let mut gate = project(0, &self.x);
            backend.activate(self.activation, &mut gate, &project(1, &self.x));
            project(2, &gate)
        };
        let (outputs, mut sums) =
            (Vec::from_iter((0..EXPERTS).map(output)), vec![0.0; self.x.len()]);
        for (choice, &(expert, weight)) in self.routes.iter().enumerate() {
            let row = choice / TOP_K * width..(choice / TOP_K + 1) * width;
            backend.add_scaled(&mut sums[row.clone()], weight, &outputs[expert][row]);
        }
        sums
    }
}

#[test]
fn experts_match_the_definition() {
    let Some(adapter) = adapter() else { return };
    let gpu = RefCell::new(open(&adapter, workload()));
    let mixed = [Encoding::Trellis { bits: 2 }, T3, Encoding::Trellis { bits: 4 }];
    for activation in [
        Activation::Silu,
        Activation::Situ { gate_bound: 4.0, up_bound: None },
        Activation::Situ { gate_bound: 2.0, up_bound: Some(3.0) },
        Activation::ClampedSwiglu { alpha: 1.702, limit: 3.0 },
        Activation::ClampedSilu { limit: 2.0 },
    ] {
        let encodings =
            prop::sample::select(vec![[T3; 3], mixed, [Encoding::Mxfp4; 3], [Encoding::Bf16; 3]]);
        let check = |(encodings, tokens, seed)| {
            let layer = Layer::random(encodings, activation, tokens, seed);
            let expected = layer.expected();
            for (method, tolerance) in [(Method::Exact, 2e-5), (Method::Tile, 0.04)] {
                let got = layer.run(&mut gpu.borrow_mut(), method, [0, 1, 2, 3, 4]).unwrap();
                let error = error(&got, &expected);
                prop_assert!(error <= tolerance, "{activation:?} by {method:?} is off by {error}");
            }
            Ok(())
        };
        TestRunner::new(config(8)).run(&(encodings, 1..130usize, any::<u64>()), check).unwrap();
    }
}

#[test]
fn no_bit_depends_on_the_order_of_arrival_or_on_the_buffers() {
    let Some(adapter) = adapter() else { return };
    let layer = Layer::random([Encoding::F32; 3], Activation::Silu, MOST_TOKENS, 2);
    let (mut roomy, mut small) =
        (open(&adapter, workload()), open(&cramped(&adapter, 512 << 10), workload()));
    let expected = layer.run(&mut roomy, Method::Tile, [0, 1, 2, 3, 4]).unwrap();
    assert!(error(&expected, &layer.expected()) <= 2e-5);
    assert!(expected == layer.run(&mut small, Method::Tile, [3, 1, 4, 0, 2]).unwrap());
}

#[test]
fn each_expert_is_uploaded_once_and_only_the_sums_return() {
    let Some(adapter) = adapter() else { return };
    let (layer, mut gpu) =
        (Layer::random([T3; 3], Activation::Silu, MOST_TOKENS, 1), open(&adapter, workload()));
    layer.run(&mut gpu, Method::Tile, [0, 1, 2, 3, 4]).unwrap();
    let packed: usize = layer.experts.iter().flatten().map(|stored| stored.matrix().bytes()).sum();
    let counters = gpu.counters();
    assert_eq!(
        [counters.experts, counters.expert_bytes],
        [EXPERTS as u64, (packed + EXPERTS * 2 * SHAPE[1]) as u64]
    );
    // Each submission also returns a receipt.
    assert_eq!(counters.returned_bytes, 4 * (layer.x.len() as u64 + counters.submissions));
    assert!(counters.submissions <= 2 && counters.waits <= 2, "{counters:?}");
}

#[test]
fn an_abandoned_batch_leaves_nothing_behind() {
    let Some(adapter) = adapter() else { return };
    let (layer, mut gpu) =
        (Layer::random([Encoding::F32; 3], Activation::Silu, 40, 1), open(&adapter, workload()));
    let mut batch = gpu.experts(Method::Exact, Activation::Silu, &layer.x).unwrap();
    for expert in &layer.experts {
        batch.add(Expert::new(expert.each_ref().map(Stored::matrix)), &[7, 8]).unwrap();
    }
    drop(batch);
    assert!(gpu.counters().submissions > 0);
    let got = layer.run(&mut gpu, Method::Exact, [0, 1, 2, 3, 4]).unwrap();
    assert!(error(&got, &layer.expected()) <= 2e-5);
}
