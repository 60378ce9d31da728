//! A trunk that streams, and mirrors: other places for the same bits.

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use crate::support::{distance, record};
use tempfile::{TempDir, tempdir};
use waste_model::format::Manifest;
use waste_model::format::synth::{self, Shape};
use waste_model::{Error, Model, Observer, Options, Plan, Precision, Progress};

/// With layers enough that the ring is smaller than the trunk.
fn container(shape: Shape, seed: u64) -> TempDir {
    let (dir, mut config) = (tempdir().unwrap(), shape.config());
    config["num_hidden_layers"] = 6.into();
    synth::write(dir.path(), &config, &shape.settings(), seed).unwrap();
    dir
}

/// A prompt of two batches, then single tokens.
fn run(model: &Model) -> Vec<f32> {
    let (mut session, ids) = (model.session().unwrap(), Vec::from_iter(3..73));
    [0..67, 67..68, 68..70].map(|step| record(model, &mut session, &ids[step]).logits).concat()
}

/// The context is given, so that its memory does not enlarge the cache.
fn at_floor(dir: &Path, options: Options) -> Options {
    let options = options.context(4096);
    let least = Plan::for_container(dir, &options.clone().budget(1)).unwrap().least_budget();
    options.budget(least)
}

#[test]
fn a_streamed_trunk_gives_the_same_bits() {
    for (shape, precision) in [
        (Shape::Tiny, Precision::Fast),
        (Shape::TinyLinear, Precision::Exact),
        (Shape::TinyGranite, Precision::Fast),
    ] {
        let (dir, options) = (container(shape, 1), Options::default().precision(precision));
        let resident = Model::open(&dir, &options).unwrap();
        let Plan { streaming_floor_bytes: least, floor_bytes, .. } = *resident.plan();
        let expected = run(&resident);
        for budget in [least, (least + floor_bytes) / 2, floor_bytes - 1] {
            let options = options.clone().budget(budget);
            assert!(matches!(Model::open(&dir, &options), Err(Error::Budget { .. })));
            let model = Model::open(&dir, &options.stream_trunk(true)).unwrap();
            assert_eq!(distance(&run(&model), &expected), 0.0, "{shape:?} at {budget}");
            let streamed = model.plan().streamed_bytes;
            assert!(streamed > 0 && model.stats().bytes_read >= 3 * streamed);
        }
    }
}

#[test]
fn the_live_figures_follow_a_pass_that_is_under_way() {
    /// Notes the misses, the experts in use and the bytes read before each layer, and at the end.
    struct Watcher<'a>(&'a Model, Vec<(u64, usize, u64)>);

    impl Observer for Watcher<'_> {
        fn progress(&mut self, _: Progress) -> ControlFlow<()> {
            let (stats, map) = (self.0.live_stats(), self.0.expert_map(0));
            let used = (0..6).flat_map(|layer| map.layer(layer)).filter(|expert| expert.is_used);
            self.1.push((stats.misses, used.count(), stats.bytes_read));
            ControlFlow::Continue(())
        }
    }

    let dir = container(Shape::TinyGranite, 1);
    let options = at_floor(dir.path(), Options::default().stream_trunk(true));
    let model = Model::open(&dir, &options).unwrap();
    let mut watcher = Watcher(&model, Vec::new());
    model.eval(&mut model.session().unwrap(), &[1], &mut watcher).unwrap();
    let plan = model.plan();
    for (layer, &(misses, used, _)) in watcher.1.iter().enumerate() {
        assert_eq!([misses as usize, used], [layer * plan.experts_per_token; 2]);
    }
    let (misses, _, bytes) = watcher.1[6];
    assert!(plan.streamed_bytes > 0 && bytes >= plan.streamed_bytes + misses * plan.record_bytes);
}

#[test]
fn damage_to_a_streamed_matrix_is_named_and_the_next_request_works() {
    let dir = container(Shape::Tiny, 1);
    let (manifest, path) = (Manifest::load(&dir).unwrap(), dir.path().join("trunk.bin"));
    let options = at_floor(dir.path(), Options::default().stream_trunk(true));
    let expected = run(&Model::open(&dir, &options).unwrap());
    let entry = manifest.find("model.layers.4.self_attn.o_proj.weight").unwrap();
    let sound = fs::read(&path).unwrap();
    let mut flipped = sound.clone();
    flipped[entry.values.start as usize] ^= 1;

    let cut = &sound[..entry.values.start as usize];
    for (bytes, cause) in [(&flipped[..], entry.name.as_str()), (cut, "trunk.bin")] {
        let model = Model::open(&dir, &options).unwrap();
        fs::write(&path, bytes).unwrap();
        let failure = model.eval(&mut model.session().unwrap(), &[1], &mut ()).unwrap_err();
        assert!(failure.to_string().contains(cause), "{failure}");
        fs::write(&path, &sound).unwrap();
        assert!(run(&model) == expected);
    }
}

fn copy_banks(from: &TempDir, layers: impl IntoIterator<Item = usize>) -> TempDir {
    let dir = tempdir().unwrap();
    for name in layers.into_iter().map(|layer| format!("experts-L{layer}.bin")) {
        fs::copy(from.path().join(&name), dir.path().join(&name)).unwrap();
    }
    dir
}

fn spoil_banks(dir: &TempDir, spoil: impl Fn(&mut Vec<u8>)) {
    for path in (1..6).map(|layer| dir.path().join(format!("experts-L{layer}.bin"))) {
        if let Ok(mut bytes) = fs::read(&path) {
            spoil(&mut bytes);
            fs::write(path, bytes).unwrap();
        }
    }
}

#[test]
fn no_mirror_changes_a_bit_whatever_becomes_of_it() {
    let dir = container(Shape::Tiny, 1);
    let options = at_floor(dir.path(), Options::default().io_threads(4));
    let expected = run(&Model::open(&dir, &options).unwrap());
    let record_bytes = Manifest::load(&dir).unwrap().record_layout().record_bytes();

    let [partial, cut, flipped] = [2..4, 1..6, 1..6].map(|layers| copy_banks(&dir, layers));
    let (foreign, empty) = (container(Shape::Tiny, 2), tempdir().unwrap());
    let mirrors = [&partial, &cut, &flipped, &foreign, &empty].map(TempDir::path);
    let options = mirrors.iter().fold(options.mirror("absent"), Options::mirror);
    let model = Model::open(&dir, &options).unwrap();
    assert!(run(&model) == expected);
    spoil_banks(&cut, Vec::clear);
    spoil_banks(&flipped, |bytes| {
        bytes.chunks_mut(record_bytes).for_each(|record| record[99] ^= 7)
    });
    assert!(run(&model) == expected);
}

#[test]
fn a_whole_mirror_stands_in_for_the_container_s_own_banks() {
    let dir = container(Shape::Tiny, 1);
    let mirror = copy_banks(&dir, 1..6);
    let options = at_floor(dir.path(), Options::default().mirror(mirror.path()));
    let model = Model::open(&dir, &options).unwrap();
    let expected = run(&model);
    spoil_banks(&dir, Vec::clear);
    assert!(run(&model) == expected);
    spoil_banks(&mirror, Vec::clear);
    let failure = model.eval(&mut model.session().unwrap(), &[1], &mut ()).map(drop);
    assert!(matches!(failure, Err(Error::Expert { path, .. }) if path.starts_with(&dir)));
}

#[test]
fn fewer_experts_run_as_a_model_configured_for_so_many() {
    for (shape, key) in
        [(Shape::Tiny, "num_experts_per_token"), (Shape::TinyGranite, "num_experts_per_tok")]
    {
        let (dir, options) = (container(shape, 1), Options::default());
        let fewer = run(&Model::open(&dir, &options.clone().experts_per_token(2)).unwrap());
        let mut manifest = Manifest::load(&dir).unwrap().to_json();
        manifest["config"][key] = 2.into();
        fs::write(dir.path().join("manifest.json"), manifest.to_string()).unwrap();
        waste_model::format::Container::seal(&dir).unwrap();
        assert!(run(&Model::open(&dir, &options).unwrap()) == fewer);
        let refusal = Model::open(&dir, &options.experts_per_token(3)).unwrap_err();
        assert!(matches!(refusal, Error::Option { name: "experts_per_token", .. }));
    }
}
