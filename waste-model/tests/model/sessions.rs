//! Session files.

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use tempfile::tempdir;
use waste_model::format::synth::{self, Shape};
use waste_model::testing;
use waste_model::{
    Conversation, Error, Generation, Generator, KvBits, Model, Options, Precision, Sampling,
};

use crate::support::distance;

fn options() -> Options {
    Options::default().threads(1).vision(true)
}

fn say(conversation: &mut Conversation, text: &str) -> Vec<u32> {
    let generation =
        Generation::new().max_tokens(9).sampling(Sampling::new().temperature(2.0).seed(1));
    conversation.say(text, &generation, &mut (), |_| ControlFlow::Continue(())).unwrap().tokens
}

fn extend(generator: &mut Generator, prompt: &[u32]) {
    let generation = Generation::new().max_tokens(3).ignore_eos(true);
    generator.generate(prompt, &generation, &mut (), |_| ControlFlow::Continue(())).unwrap();
}

fn logits(generator: &mut Generator) -> Vec<f32> {
    generator.session(&mut ()).unwrap().logits().unwrap().to_vec()
}

#[test]
fn a_loaded_sequence_goes_on_to_the_bit() {
    for shape in [Shape::Tiny, Shape::TinyLinear, Shape::TinyGranite] {
        let (dir, prompt) = (tempdir().unwrap(), Vec::from_iter(1..70));
        synth::write(dir.path(), &shape.config(), &shape.settings(), 1).unwrap();
        let (first, path) = (Model::open(&dir, &options()).unwrap(), dir.path().join("saved"));
        let mut running = Generator::new(&first).unwrap();
        extend(&mut running, &prompt);
        running.save(&path, &mut ()).unwrap();

        let second = Model::open(&dir, &options().context(200).threads(2)).unwrap();
        let mut resumed = Generator::new(&second).unwrap();
        extend(&mut resumed, &[9, 9]);
        resumed.load(&path, &mut ()).unwrap();
        [&mut running, &mut resumed].into_iter().for_each(|each| extend(each, &prompt[..20]));
        assert!(
            running.tokens() == resumed.tokens() && logits(&mut running) == logits(&mut resumed)
        );
        #[cfg(unix)]
        assert_eq!(std::os::unix::fs::MetadataExt::mode(&path.metadata().unwrap()) & 0o077, 0);
    }
}

#[test]
fn a_conversation_keeps_its_system_text_its_thinking_and_its_images() {
    let dir = testing::vision_container();
    let (model, path) = (Model::open(&dir, &options()).unwrap(), dir.path().join("saved"));
    for running in [
        Conversation::thinking(&model, Some("low")),
        Conversation::new(&model),
        Conversation::raw(&model),
    ] {
        let mut running = running.unwrap().system("Be brief.");
        let picture = model.decode_image(&testing::bitmap([60, 50], 1)).unwrap();
        running.attach(model.encode_image(&picture, &mut ()).unwrap());
        say(&mut running, "One");
        running.save(&path, &mut ()).unwrap();
        let mut resumed = Conversation::new(&model).unwrap();
        resumed.load(&path, &mut ()).unwrap();
        resumed.save(dir.path().join("again"), &mut ()).unwrap();
        assert!(fs::read(&path).unwrap() == fs::read(dir.path().join("again")).unwrap());
        for _ in ["as it is", "after a reset"] {
            assert_eq!(say(&mut running, "Two"), say(&mut resumed, "Two"));
            assert_eq!(running.tokens(), resumed.tokens());
            [&mut running, &mut resumed].into_iter().for_each(Conversation::reset);
        }
    }
}

#[test]
fn a_file_that_is_damaged_too_long_or_of_other_weights_changes_nothing() {
    let (dir, shape) = (tempdir().unwrap(), Shape::Tiny);
    let (path, container) = (dir.path().join("saved"), |seed| dir.path().join(format!("{seed}")));
    let open = |seed, context| {
        synth::write(container(seed + context), &shape.config(), &shape.settings(), seed as u64)
            .unwrap();
        Model::open(container(seed + context), &options().context(context)).unwrap()
    };
    let (model, other, short) = (open(1, 100), open(2, 100), open(1, 8));
    let mut generator = Generator::new(&model).unwrap();
    extend(&mut generator, &[1, 2, 3, 4, 5, 6]);
    generator.save(&path, &mut ()).unwrap();
    for (model, cause) in [(&other, "other weights"), (&short, "9 positions do not fit")] {
        let refusal = Generator::new(model).unwrap().load(&path, &mut ()).unwrap_err();
        assert!(refusal.to_string().contains(cause), "{refusal}");
    }

    let (sound, mut twin) = (fs::read(&path).unwrap(), Generator::new(&model).unwrap());
    twin.load(&path, &mut ()).unwrap();
    let flip = |at: usize| [&sound[..at], &[sound[at] ^ 1], &sound[at + 1..]].concat();
    let flips = (0..110).chain([sound.len() / 2, sound.len() - 1]).map(flip);
    // One root may be lost, since the other is the same.
    let mut rootless = flip(4096);
    rootless[8192] ^= 1;
    let cuts = [0, 11, 50, 999, sound.len() - 1].map(|len| sound[..len].to_vec());
    for damaged in flips.chain(cuts).chain([rootless]) {
        fs::write(&path, damaged).unwrap();
        assert!(matches!(generator.load(&path, &mut ()), Err(Error::Session { .. })));
    }
    assert!(matches!(generator.load(dir.path(), &mut ()), Err(Error::State { .. })));
    assert!(matches!(generator.save(dir.path(), &mut ()), Err(Error::State { .. })));
    assert!(generator.tokens() == twin.tokens() && logits(&mut generator) == logits(&mut twin));
}

/// Every sample has seen the tokens 1 to 4, and has 5 pending.
#[test]
fn a_stored_session_of_each_version_opens_at_each_width() {
    let (samples, dir) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples"), tempdir().unwrap());
    let open = |bits| {
        let options = options().precision(Precision::Exact).kv_bits(bits);
        Model::open(samples.join("model"), &options).unwrap()
    };
    let models = [KvBits::F32, KvBits::F16, KvBits::I8].map(open);
    let mut cold = models[0].session().unwrap();
    let expected = models[0].eval(&mut cold, &[1, 2, 3, 4, 5], &mut ()).unwrap();
    let assert_loads = |model: &Model, path: &Path, limit: f32| {
        let mut loaded = model.session().unwrap();
        let pending = model.load_session(&mut loaded, path, &mut ()).unwrap();
        assert_eq!((loaded.tokens(), &pending[..]), (&[1, 2, 3, 4][..], &[5][..]));
        model.save_session(&loaded, &pending, dir.path().join("again"), &mut ()).unwrap();
        let found = model.eval(&mut loaded, &pending, &mut ()).unwrap();
        assert!(distance(found, expected) < limit, "{}", distance(found, expected));
    };
    for name in ["v1.session", "v2.session"] {
        for (model, limit) in models.iter().zip([5e-4, 5e-3, 5e-2]) {
            assert_loads(model, &samples.join(name), limit);
            fs::rename(dir.path().join("again"), dir.path().join("narrow")).unwrap();
            assert_loads(&models[0], &dir.path().join("narrow"), limit);
        }
    }
}

#[test]
fn a_file_of_version_1_is_checked_to_its_last_byte() {
    let samples = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples");
    let (model, dir) =
        (Model::open(samples.join("model"), &options()).unwrap(), tempdir().unwrap());
    let (sound, path) = (fs::read(samples.join("v1.session")).unwrap(), dir.path().join("old"));
    let flip = |at: usize| [&sound[..at], &[sound[at] ^ 1], &sound[at + 1..]].concat();
    let flips = (0..110).chain([sound.len() / 2, sound.len() - 1]).map(flip);
    let mut session = model.session().unwrap();
    for damaged in flips.chain([sound[..sound.len() - 1].to_vec(), [&sound[..], &[0]].concat()]) {
        fs::write(&path, damaged).unwrap();
        let outcome = model.load_session(&mut session, &path, &mut ());
        assert!(matches!(outcome, Err(Error::Session { .. })));
    }
}
