//! Where weights lie and how work is shared out must not change a result.

mod ngram;

use std::path::Path;

use crate::support::{distance, record};
use tempfile::TempDir;
use waste_model::format::Manifest;
use waste_model::format::synth::{self, Shape};
use waste_model::{CachePolicy, Model, Options, Plan, Precision, Segment};

const SHAPES: [Shape; 3] = [Shape::Tiny, Shape::TinyLinear, Shape::TinyGranite];

fn container(shape: Shape) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    synth::write(dir.path(), &shape.config(), &shape.settings(), 1).unwrap();
    dir
}

fn ids(count: u32) -> Vec<u32> {
    (0..count).map(|i| (i * i * 7 + i * 13 + 5) % 256).collect()
}

/// The logits of a prompt that is longer than the smallest batch, then of short steps.
fn run(dir: &Path, options: &Options) -> Vec<f32> {
    let model = Model::open(dir, options).unwrap();
    let (mut session, ids) = (model.session().unwrap(), ids(140));
    let steps = [0..129, 129..130, 130..131, 131..133, 133..140];
    steps.into_iter().flat_map(|step| record(&model, &mut session, &ids[step]).logits).collect()
}

#[test]
fn placement_changes_no_bit() {
    for shape in SHAPES {
        let dir = container(shape);
        for precision in [Precision::Fast, Precision::Exact] {
            let base = Options::default().context(4096).precision(precision).threads(2);
            let floor = Plan::for_container(&dir, &base).unwrap().floor_bytes;
            let tight = base.clone().budget(floor);
            assert!(Plan::for_container(&dir, &tight).unwrap().batch_tokens < 129);
            let expected = run(dir.path(), &base);
            let others = [
                tight.clone(),
                tight.clone().lookahead(0).direct_io(false).verify(true),
                tight.clone().threads(1).io_threads(0).cache_policy(CachePolicy::Lru),
                base.clone().threads(5),
            ];
            for options in others {
                assert!(run(dir.path(), &options) == expected, "{shape:?} {options:?}");
            }
        }
    }
}

#[test]
fn prompts_around_the_chunk_size_run_as_token_by_token() {
    for shape in SHAPES {
        let (dir, exact) = (container(shape), Options::default().precision(Precision::Exact));
        let [single, chunked] =
            [1, 24].map(|n| Model::open(&dir, &exact.clone().chunk(n)).unwrap());
        let expected = record(&single, &mut single.session().unwrap(), &ids(49)).logits;
        for count in [23, 24, 25, 49] {
            let got = record(&chunked, &mut chunked.session().unwrap(), &ids(count)).logits;
            assert_eq!(distance(&got, &expected[..got.len()]), 0.0, "{shape:?} with {count}");
        }
    }
}

#[test]
fn sessions_in_one_batch_run_as_when_alone() {
    for shape in SHAPES {
        let options = Options::default().precision(Precision::Exact).chunk(10);
        let dir = container(shape);
        let (model, ids) = (Model::open(&dir, &options).unwrap(), ids(40));
        let [mut a, mut b] = [model.session().unwrap(), model.session().unwrap()];
        for (first, second) in [(0..13, 20..24), (13..14, 24..40)] {
            let mut both = [Segment::new(&mut a, &ids[first]), Segment::new(&mut b, &ids[second])];
            model.forward(&mut both, &mut ()).unwrap();
        }
        for together in [a, b] {
            let mut alone = model.session().unwrap();
            let alone = model.eval(&mut alone, together.tokens(), &mut ()).unwrap();
            assert_eq!(together.logits(), Some(alone), "{shape:?}");
        }
    }
}

#[test]
fn a_clone_and_a_reset_session_continue_like_the_original() {
    for shape in SHAPES {
        let dir = container(shape);
        let (model, ids) = (Model::open(&dir, &Options::default()).unwrap(), ids(12));
        let mut session = model.session().unwrap();
        let start = record(&model, &mut session, &ids[..9]);
        let mut clone = session.try_clone().unwrap();
        assert_eq!(clone.logits(), session.logits());
        assert_eq!(record(&model, &mut session, &ids[9..]), record(&model, &mut clone, &ids[9..]));
        session.reset();
        assert_eq!(session.logits(), None);
        assert_eq!(record(&model, &mut session, &ids[..9]), start);
    }
}

#[test]
fn another_model_with_other_options_disturbs_nothing() {
    let dirs = [Shape::Tiny, Shape::TinyGranite].map(container);
    let a = Model::open(&dirs[0], &Options::default()).unwrap();
    let before = record(&a, &mut a.session().unwrap(), &ids(5));
    let options = Options::default().backend(waste_model::Backend::portable()).threads(3);
    let b = Model::open(&dirs[1], &options.precision(Precision::Exact)).unwrap();
    record(&b, &mut b.session().unwrap(), &ids(5));
    assert_eq!(record(&a, &mut a.session().unwrap(), &ids(5)), before);
    let foreign = b.eval(&mut a.session().unwrap(), &[1], &mut ()).map(drop);
    assert!(matches!(foreign, Err(waste_model::Error::ForeignSession)));
}

#[test]
fn fast_arithmetic_stays_near_exact() {
    for shape in SHAPES {
        let dir = container(shape);
        let exact = run(dir.path(), &Options::default().precision(Precision::Exact));
        let size = (exact.iter().map(|v| v * v).sum::<f32>() / exact.len() as f32).sqrt();
        for backend in waste_model::Backend::available() {
            // A flipped route moves a few positions far, so the median is what rounding bounds.
            let fast = run(dir.path(), &Options::default().backend(backend));
            let mut errors: Vec<f32> =
                fast.iter().zip(&exact).map(|(a, b)| (a - b).abs()).collect();
            errors.sort_by(f32::total_cmp);
            let median = errors[errors.len() / 2];
            assert!(median < 0.1 * size, "{shape:?} on {}: {median} of {size}", backend.name());
        }
    }
}

#[test]
fn a_saved_hotlist_warms_the_next_open_and_a_bad_one_is_ignored() {
    let dir = container(Shape::Tiny);
    let misses = || {
        let model = Model::open(&dir, &Options::default()).unwrap();
        model.eval(&mut model.session().unwrap(), &ids(3), &mut ()).unwrap();
        model.save_hotlist().unwrap();
        model.stats().misses
    };
    let cold = misses();
    assert!(cold > 0);
    assert_eq!(misses(), 0);
    std::fs::write(dir.path().join("usage.waste"), "not a hotlist").unwrap();
    assert_eq!(misses(), cold);
}

#[test]
fn the_last_rows_of_a_vocabulary_of_49_155_are_computed() {
    const VOCAB: usize = 49_155;
    let (dir, mut config) = (tempfile::tempdir().unwrap(), Shape::TinyGranite.config());
    config["vocab_size"] = VOCAB.into();
    synth::write(dir.path(), &config, &Shape::TinyGranite.settings(), 1).unwrap();
    // The last three rows of the head become copies of the first three.
    let (manifest, path) = (Manifest::load(&dir).unwrap(), dir.path().join("trunk.bin"));
    let head =
        manifest.entry(manifest.model().head.as_ref().unwrap_or(&manifest.model().embedding));
    let mut trunk = std::fs::read(&path).unwrap();
    for range in [&head.values, &head.scales] {
        let part = &mut trunk[range.start as usize..range.end as usize];
        let row = part.len() / VOCAB;
        part.copy_within(..3 * row, (VOCAB - 3) * row);
    }
    std::fs::write(path, trunk).unwrap();
    let mut manifest = manifest.clone();
    manifest.record_checksums(&dir, || std::ops::ControlFlow::Continue(())).unwrap();
    waste_model::format::Container::publish(&dir, manifest).unwrap();

    for (precision, tokens) in
        [Precision::Fast, Precision::Exact].into_iter().flat_map(|p| [(p, 1), (p, 19)])
    {
        let model = Model::open(&dir, &Options::default().precision(precision)).unwrap();
        let logits = record(&model, &mut model.session().unwrap(), &ids(tokens)).logits;
        assert_eq!(logits.len(), tokens as usize * VOCAB);
        for row in logits.chunks(VOCAB) {
            let size = distance(&row[..3], &[0.0; 3]);
            assert!(distance(&row[..3], &row[VOCAB - 3..]) < 1e-4 * size);
        }
    }
}
