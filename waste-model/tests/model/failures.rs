//! Damaged weights, refused requests and cancellation: an error each time, and nothing lost.

use std::ops::ControlFlow;
use std::path::Path;

use tempfile::TempDir;
use waste_model::format::synth::{self, Shape};
use waste_model::format::{ExpertFormat, Manifest, Part, Settings, Storage};
use waste_model::{Error, Model, Observer, Options, Plan, Precision, Progress};

fn container(shape: Shape, settings: &Settings) -> (TempDir, Manifest) {
    let dir = tempfile::tempdir().unwrap();
    synth::write(dir.path(), &shape.config(), settings, 1).unwrap();
    let manifest = Manifest::load(dir.path()).unwrap();
    (dir, manifest)
}

fn tiny() -> (TempDir, Manifest) {
    container(Shape::Tiny, &Shape::Tiny.settings())
}

/// Changes a file in place, and returns its earlier bytes.
fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let before = std::fs::read(path).unwrap();
    let mut bytes = before.clone();
    change(&mut bytes);
    std::fs::write(path, bytes).unwrap();
    before
}

fn failure(dir: &TempDir, options: &Options) -> String {
    let run =
        |model: Model| model.eval(&mut model.session().unwrap(), &[0, 1, 2], &mut ()).map(drop);
    Model::open(dir, options).and_then(run).unwrap_err().to_string()
}

/// Stops at the report of progress with this number.
struct StopAt(usize);

impl Observer for StopAt {
    fn progress(&mut self, _: Progress) -> ControlFlow<()> {
        self.0 -= 1;
        if self.0 == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

#[test]
fn a_pass_cancelled_at_any_layer_leaves_the_session_as_it_was() {
    for shape in [Shape::Tiny, Shape::TinyGranite] {
        let (dir, manifest) = container(shape, &shape.settings());
        let model = Model::open(&dir, &Options::default().chunk(2)).unwrap();
        let mut session = model.session().unwrap();
        let before = model.eval(&mut session, &[1, 2, 3], &mut ()).unwrap().to_vec();
        let mut undisturbed = session.try_clone().unwrap();
        for report in 1..=2 * manifest.model().layers.len() {
            let result = model.eval(&mut session, &[9, 8, 7, 6], &mut StopAt(report));
            assert!(matches!(result, Err(Error::Cancelled)));
            assert_eq!((session.tokens(), session.logits()), (&[1, 2, 3][..], Some(&before[..])));
        }
        let expected = model.eval(&mut undisturbed, &[4], &mut ()).unwrap();
        assert_eq!(model.eval(&mut session, &[4], &mut ()).unwrap(), expected);
        assert!(matches!(
            Model::open_with(&dir, &Options::default(), &mut StopAt(1)),
            Err(Error::Cancelled)
        ));
    }
}

#[test]
fn a_bank_cut_while_open_names_the_expert_and_the_next_request_works() {
    let (dir, manifest) = tiny();
    let whole = Model::open(&dir, &Options::default()).unwrap();
    let expected = whole.eval(&mut whole.session().unwrap(), &[5, 6], &mut ()).unwrap().to_vec();

    let model = Model::open(&dir, &Options::default()).unwrap();
    let bank = manifest.banks().last().unwrap();
    let (mut session, path) = (model.session().unwrap(), dir.path().join(&bank.file));
    let bytes = edit(&path, Vec::clear);
    let message = model.eval(&mut session, &[5, 6], &mut ()).unwrap_err().to_string();
    for part in [&bank.file, &format!("of layer {}", bank.layer), "short read"] {
        assert!(message.contains(part), "{message}");
    }
    std::fs::write(&path, bytes).unwrap();
    assert_eq!(model.eval(&mut session, &[5, 6], &mut ()).unwrap(), expected);
}

#[test]
fn swapped_records_and_flipped_bits_are_refused() {
    let (dir, manifest) = tiny();
    let (layout, bank) = (manifest.record_layout(), &manifest.banks()[0]);
    let (path, size) = (dir.path().join(&bank.file), layout.record_bytes());
    let flip = |record: &mut [u8]| record[layout.values(Part::Up).start] ^= 1;
    let bytes = edit(&path, |bytes| bytes.chunks_mut(size).for_each(flip));
    for options in [Options::default(), Options::default().skip_checks(true).verify(true)] {
        let message = failure(&dir, &options);
        assert!(message.contains(&bank.file) && message.contains("checksum"), "{message}");
    }
    let unchecked = Model::open(&dir, &Options::default().skip_checks(true)).unwrap();
    unchecked.eval(&mut unchecked.session().unwrap(), &[0, 1, 2], &mut ()).unwrap();

    std::fs::write(&path, [&bytes[size..], &bytes[..size]].concat()).unwrap();
    assert!(failure(&dir, &Options::default()).contains(&bank.file));
}

#[test]
fn a_trunk_value_that_is_not_finite_is_named() {
    for storage in [Storage::Q4G, Storage::Bf16, Storage::F32] {
        let (dir, manifest) = container(Shape::Tiny, &Shape::Tiny.settings().with_trunk(storage));
        let (model, trunk) = (manifest.model(), dir.path().join("trunk.bin"));
        for tensor in
            [&model.embedding, &model.final_norm].into_iter().chain(model.layers[1].tensors())
        {
            let entry = manifest.entry(tensor);
            let floats = if entry.storage.is_quantized() { &entry.scales } else { &entry.values };
            let sound = edit(&trunk, |bytes| bytes[floats.start as usize..][..4].fill(0xff));
            let message = failure(&dir, &Options::default());
            assert!(message.contains(&tensor.name) && message.contains("trunk.bin"), "{message}");
            std::fs::write(&trunk, sound).unwrap();
        }
    }
}

#[test]
fn an_expert_weight_that_is_not_finite_is_an_error() {
    let (dir, manifest) =
        container(Shape::Tiny, &Shape::Tiny.settings().with_experts(ExpertFormat::Bf16));
    let (layout, bank) = (manifest.record_layout(), &manifest.banks()[0]);
    let spoil = |record: &mut [u8]| record[layout.values(Part::Gate)][..2].fill(0xff);
    edit(&dir.path().join(&bank.file), |bytes| {
        bytes.chunks_mut(layout.record_bytes()).for_each(spoil)
    });
    for precision in [Precision::Fast, Precision::Exact] {
        let message = failure(&dir, &Options::default().skip_checks(true).precision(precision));
        assert!(message.contains(&format!("layer {} gave a value that is not finite", bank.layer)));
    }
}

#[test]
fn impossible_requests_change_nothing() {
    let (dir, manifest) = tiny();
    let model = Model::open(&dir, &Options::default().context(4)).unwrap();
    let mut session = model.session().unwrap();
    let mut eval = |ids: &[u32]| model.eval(&mut session, ids, &mut ()).map(drop);
    assert!(matches!(eval(&[]), Err(Error::EmptyPrompt)));
    assert!(matches!(eval(&[1, manifest.model().vocab as u32]), Err(Error::UnknownToken { .. })));
    assert!(matches!(
        eval(&[1; 5]),
        Err(Error::ContextFull { needed: 5, room: 4, context: 4, .. })
    ));
    eval(&[1; 4]).unwrap();
    assert!(matches!(eval(&[1]), Err(Error::ContextFull { room: 0, .. })));
}

#[test]
fn impossible_options_are_named() {
    let ((dir, _), options) = (tiny(), Options::default());
    let floor = Plan::for_container(&dir, &options).unwrap().floor_bytes;
    assert!(failure(&dir, &options.clone().budget(floor - 1)).contains(&floor.to_string()));
    assert!(failure(&dir, &options.clone().context(usize::MAX)).starts_with("context"));
    assert!(failure(&dir, &options.clone().threads(usize::MAX)).starts_with("threads"));
    assert!(failure(&dir, &options.clone().lookahead(65)).contains("lookahead"));
    assert!(failure(&dir, &options.cpus("1023".parse().unwrap())).contains("1023"));
}

#[test]
fn another_models_tokenizer_is_refused_by_name() {
    let mut config = Shape::TinyGranite.config();
    config["vocab_size"] = 4096.into();
    let (large, (small, _)) = (tempfile::tempdir().unwrap(), tiny());
    synth::write(large.path(), &config, &Shape::TinyGranite.settings(), 1).unwrap();
    for name in ["tokenizer.model", "specials.json"] {
        let theirs = std::fs::read(large.path().join(name)).unwrap();
        let ours = edit(&small.path().join(name), |bytes| *bytes = theirs);
        std::fs::write(large.path().join(name), ours).unwrap();
    }
    for dir in [&large, &small] {
        let message = failure(dir, &Options::default());
        assert!(message.contains("tokenizer.model: the checksum"), "{message}");
        // The C engine's containers have no checksums.
        let mut manifest = Manifest::load(dir).unwrap().to_json();
        manifest.as_object_mut().unwrap().remove("checksums");
        std::fs::write(dir.path().join("manifest.json"), manifest.to_string()).unwrap();
        let message = failure(dir, &Options::default());
        assert!(message.contains("tokenizer.model: it has"), "{message}");
    }
}

#[cfg(unix)]
#[test]
fn an_exclusive_open_is_shared_within_a_process() {
    let ((dir, _), options) = (tiny(), Options::default().exclusive(true));
    // A lock through another descriptor is as foreign as another process's.
    let other = std::fs::File::open(&dir).unwrap();
    let [first, second] =
        [dir.path(), &dir.path().join(".")].map(|path| Model::open(path, &options).unwrap());
    drop(first);
    assert!(other.try_lock().is_err());
    drop(second);
    other.try_lock().unwrap();
    assert!(matches!(Model::open(&dir, &options), Err(Error::Busy { .. })));
    Model::open(&dir, &Options::default()).unwrap();
}
