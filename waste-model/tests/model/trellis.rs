//! Trellis codes keep the promises of every format: no choice of placement changes a bit.

use std::ops::ControlFlow;

use crate::support::{distance, record};
use tempfile::TempDir;
use waste_model::format::synth::{self, Shape};
use waste_model::format::{self, ExpertFormat, Manifest, Role, Storage, Tensor, Trellis};
use waste_model::{Backend, Generation, Generator, Model, Options, Plan, Precision, Sampling};

const CASES: [(Shape, Trellis); 3] = [
    (Shape::Tiny, Trellis::T3),
    (Shape::TinyLinear, Trellis::T2),
    (Shape::TinyGranite, Trellis::T4),
];

/// It has a T4 trunk, and layers enough that the ring is smaller than the trunk.
fn container(shape: Shape, code: Trellis) -> TempDir {
    let (dir, mut config) = (TempDir::new().unwrap(), shape.config());
    config["num_hidden_layers"] = 6.into();
    let settings =
        shape.settings().with_experts(ExpertFormat::Trellis(code)).with_trunk(Storage::T4);
    let container = synth::write(&dir, &config, &settings, 1).unwrap();
    assert!(container.manifest().quantization().contains("trunk T4"));
    dir
}

/// The logits of a prompt that is longer than the smallest batch, then of short steps.
fn run(model: &Model) -> Vec<f32> {
    let (mut session, ids) = (model.session().unwrap(), Vec::from_iter(3..73));
    [0..67, 67..68, 68..70].map(|step| record(model, &mut session, &ids[step]).logits).concat()
}

#[test]
fn budgets_threads_and_streaming_change_no_bit() {
    for (shape, code) in CASES {
        let dir = container(shape, code);
        for precision in [Precision::Fast, Precision::Exact] {
            let base = Options::default().context(4096).precision(precision).threads(2);
            let Plan { streaming_floor_bytes, floor_bytes, .. } =
                Plan::for_container(&dir, &base).unwrap();
            let expected = run(&Model::open(&dir, &base).unwrap());
            for (options, streams) in [
                (base.clone().threads(5), false),
                (base.clone().budget(floor_bytes).threads(1), false),
                (base.clone().budget(streaming_floor_bytes).stream_trunk(true), true),
            ] {
                let model = Model::open(&dir, &options).unwrap();
                assert_eq!(model.plan().streamed_bytes > 0, streams);
                assert_eq!(distance(&run(&model), &expected), 0.0, "{shape:?} {options:?}");
            }
        }
    }
}

#[test]
fn drafts_change_no_bit() {
    for (shape, code) in CASES {
        let dir = container(shape, code);
        // The bias makes a text that repeats itself, with a slip now and then.
        let sampling = Sampling::new().temperature(1.0).seed(3).bias(7, 10.0);
        let generation = Generation::new().sampling(sampling).max_tokens(30).ignore_eos(true);
        let [(plain, none), (drafted, some)] = [false, true].map(|drafts| {
            let model = Model::open(&dir, &Options::default().drafts(drafts).context(100)).unwrap();
            let mut generator = Generator::new(&model).unwrap();
            let reply = generator
                .generate(&[7; 30], &generation, &mut (), |_| ControlFlow::Continue(()))
                .unwrap();
            let logits = generator.session(&mut ()).unwrap().logits().unwrap().to_vec();
            ((generator.tokens().to_vec(), logits), reply.drafted)
        });
        assert!(plain == drafted && none == 0 && some > 0, "{shape:?} {some}");
    }
}

/// The converter leaves MLA's `kv_b` in Q4G, but the format allows T4 there too.
#[test]
fn fast_arithmetic_stays_near_exact_with_every_projection_in_t4() {
    for (shape, code) in CASES {
        let (dir, model) =
            (TempDir::new().unwrap(), format::Model::from_config(&shape.config()).unwrap());
        let storage =
            |tensor: &Tensor| if tensor.role == Role::Matrix { Storage::T4 } else { Storage::F32 };
        let manifest = Manifest::lay_out(&model, ExpertFormat::Trellis(code), storage).unwrap();
        synth::write_manifest(&dir, manifest, 1, |_, _| ControlFlow::Continue(())).unwrap();
        let exact =
            run(&Model::open(&dir, &Options::default().precision(Precision::Exact)).unwrap());
        let size = (exact.iter().map(|v| v * v).sum::<f32>() / exact.len() as f32).sqrt();
        for backend in Backend::available() {
            let fast = run(&Model::open(&dir, &Options::default().backend(backend)).unwrap());
            // A flipped route moves a few positions far, so the median is what rounding bounds.
            let mut errors = Vec::from_iter(fast.iter().zip(&exact).map(|(a, b)| (a - b).abs()));
            errors.sort_by(f32::total_cmp);
            let median = errors[errors.len() / 2];
            assert!(median < 0.1 * size, "{shape:?} on {}: {median} of {size}", backend.name());
        }
    }
}
