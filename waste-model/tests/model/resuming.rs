//! Prompts that are stopped, and go on in the same generator or from its file.

use std::fs;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use serde_json::json;
use tempfile::TempDir;
use waste_model::format::synth::{self, Shape};
use waste_model::{
    Conversation, Error, Generation, Generator, Model, Observer, Options, Plan, Precision, Prefill,
    Progress, ReplyDelta, SessionFile, Stage, testing,
};

/// With a pending token, it takes batches of 17, 16 and 16, which alone would be steps of decoding.
const PROMPT_TOKENS: u32 = 48;
const HISTORY: [u32; 3] = [5, 6, 7];

/// Stops a prefill after so many layers, and records what it is told.
#[derive(Default)]
struct Watch {
    layers_left: Option<usize>,
    /// The tokens and the layers that were resumed.
    resumed: Option<(usize, usize)>,
    /// The lowest position that was computed.
    first_routed: Option<usize>,
    progress: Vec<(u64, u64)>,
}

fn stop_after(layers: usize) -> Watch {
    Watch { layers_left: Some(layers), ..Watch::default() }
}

impl Observer for Watch {
    fn prefill(&mut self, prefill: Prefill) {
        self.resumed = Some((prefill.resumed, prefill.resumed_layers));
    }

    fn progress(&mut self, progress: Progress) -> ControlFlow<()> {
        self.progress.push((progress.done, progress.total));
        match self.layers_left.as_mut().filter(|_| progress.stage == Stage::Forward) {
            Some(0) => return ControlFlow::Break(()),
            Some(left) => *left -= 1,
            None => {}
        }
        ControlFlow::Continue(())
    }

    fn route(&mut self, route: &waste_model::Route) {
        self.first_routed = Some(self.first_routed.unwrap_or(usize::MAX).min(route.position));
    }
}

fn go_on(_: ReplyDelta) -> ControlFlow<()> {
    ControlFlow::Continue(())
}

fn prompt(changed_from: u32) -> Vec<u32> {
    (0..PROMPT_TOKENS).map(|at| at * 11 % 200 + u32::from(at >= changed_from)).collect()
}

fn extend(generator: &mut Generator, prompt: &[u32], watch: &mut Watch) -> Result<(), Error> {
    generator.generate(prompt, &Generation::new().max_tokens(1), watch, go_on).map(drop)
}

/// The logits after a prompt and its reply, on which every bit of the state bears.
fn finish(generator: &mut Generator, prompt: &[u32]) -> (Vec<f32>, Watch) {
    let mut watch = Watch::default();
    extend(generator, prompt, &mut watch).unwrap();
    (generator.session(&mut ()).unwrap().logits().unwrap().to_vec(), watch)
}

fn options() -> Options {
    Options::default().threads(1).context(200).chunk(20)
}

struct Case {
    dir: TempDir,
    model: Model,
}

impl Case {
    fn new(shape: Shape, options: &Options) -> Self {
        let dir = tempfile::tempdir().unwrap();
        synth::write(dir.path(), &shape.config(), &shape.settings(), 1).unwrap();
        Self { model: Model::open(&dir, options).unwrap(), dir }
    }

    fn path(&self) -> PathBuf {
        self.dir.path().join("saved")
    }

    fn layers(&self) -> usize {
        self.model.manifest().model().layers.len()
    }

    fn after_history(&self) -> Generator<'_> {
        let mut generator = Generator::new(&self.model).unwrap();
        extend(&mut generator, &HISTORY, &mut Watch::default()).unwrap();
        generator
    }

    /// What a generator that keeps nothing gives.
    fn expected(&self, prompt: &[u32]) -> Vec<f32> {
        finish(&mut self.after_history(), prompt).0
    }

    /// A generator that has been stopped after so many layers. It has saved no turn by itself.
    fn stopped(&self, layers: usize, path: Option<&Path>) -> Generator<'_> {
        path.into_iter().for_each(|path| fs::write(path, []).unwrap());
        let mut generator = self.after_history().resumable(path.map(SessionFile::new));
        let before = generator.tokens().to_vec();
        let outcome = extend(&mut generator, &prompt(PROMPT_TOKENS), &mut stop_after(layers));
        assert!(matches!(outcome, Err(Error::Cancelled)) && generator.tokens() == before);
        generator
    }

    /// What a new process makes of the file.
    fn reopened(&self) -> Generator<'_> {
        let file = Some(SessionFile::new(self.path()));
        let mut generator = Generator::new(&self.model).unwrap().resumable(file);
        generator.load(self.path(), &mut ()).unwrap();
        generator
    }

    /// The stopped generator itself, and one that has only its file.
    fn both(&self, layers: usize) -> [Generator<'_>; 2] {
        self.stopped(layers, Some(&self.path()));
        [self.stopped(layers, None), self.reopened()]
    }
}

#[test]
fn the_same_prompt_goes_on_from_its_layer_to_the_bit() {
    for shape in [Shape::Tiny, Shape::TinyGranite] {
        for precision in [Precision::Fast, Precision::Exact] {
            let case = Case::new(shape, &options().precision(precision));
            let (whole, layers) = (prompt(PROMPT_TOKENS), case.layers());
            let expected = case.expected(&whole);
            for (stop, resumed) in [(1, (0, 1)), (layers, (17, 0)), (2 * layers + 1, (33, 1))] {
                for mut generator in case.both(stop) {
                    let (logits, watch) = finish(&mut generator, &whole);
                    assert!(logits == expected, "{shape:?} at {precision:?} after {stop}");
                    assert_eq!(watch.resumed, Some(resumed));
                    assert!(watch.progress.is_sorted() && watch.progress[0].0 > 0);
                    assert_eq!(
                        watch.progress.last(),
                        Some(&(49 * layers as u64, 49 * layers as u64))
                    );
                }
            }
        }
    }
}

#[test]
fn batches_as_short_as_a_step_of_decoding_are_cut_as_they_always_are() {
    let case = Case::new(Shape::TinyGranite, &options().chunk(4));
    for prompt in [prompt(PROMPT_TOKENS), prompt(9)] {
        for mut generator in case.both(5 * case.layers() + 1) {
            let (logits, watch) = finish(&mut generator, &prompt);
            assert!(logits == case.expected(&prompt) && watch.resumed >= Some((8, 0)));
        }
    }
}

#[test]
fn another_prompt_uses_what_it_can_and_never_computes_the_history_again() {
    for (shape, can_rewind) in [(Shape::Tiny, false), (Shape::TinyGranite, true)] {
        let case = Case::new(shape, &options());
        let rewound = |tokens| if can_rewind { tokens } else { 0 };
        let shorter = prompt(PROMPT_TOKENS)[..32].to_vec();
        for (other, resumed) in
            [(prompt(40), 33), (prompt(20), rewound(21)), (shorter, rewound(32)), (vec![1, 2], 0)]
        {
            let expected = case.expected(&other);
            for mut generator in case.both(2 * case.layers() + 1) {
                let (logits, watch) = finish(&mut generator, &other);
                assert!(
                    logits == expected && watch.resumed == Some((resumed, 0)),
                    "{shape:?} {resumed}"
                );
                assert_eq!(watch.first_routed, Some(HISTORY.len() + resumed));
            }
        }
    }
}

#[test]
fn a_stopped_generator_saves_and_continues_as_it_was() {
    let case = Case::new(Shape::Tiny, &options());
    let mut stopped = case.stopped(case.layers() + 1, Some(&case.path()));
    let [ours, theirs] = ["ours", "theirs"].map(|name| case.dir.path().join(name));
    stopped.save(&ours, &mut ()).unwrap();
    case.after_history().save(&theirs, &mut ()).unwrap();
    assert!(fs::read(ours).unwrap() == fs::read(theirs).unwrap());

    // Saving the same turn again keeps the work.
    stopped.save_turn(&mut ()).unwrap();
    assert!(finish(&mut stopped, &[]).0 == case.expected(&[]));
    let whole = prompt(PROMPT_TOKENS);
    assert_eq!(finish(&mut case.reopened(), &whole).1.resumed, Some((17, 1)));
    // That generator has not saved its turn, as if it had been killed during the reply.
    let (logits, watch) = finish(&mut case.reopened(), &whole);
    assert!(logits == case.expected(&whole) && watch.resumed == Some((49, 0)));
}

/// A chat saves such a turn if it is stopped after it has dropped old turns in mid-reply.
#[test]
fn a_new_turn_keeps_the_work_on_its_pending_tokens() {
    let (case, whole) = (Case::new(Shape::Tiny, &options()), prompt(PROMPT_TOKENS));
    let other = case.dir.path().join("other");
    case.model.save_session(&case.model.session().unwrap(), &whole, &other, &mut ()).unwrap();
    let expected = finish(&mut Generator::new(&case.model).unwrap(), &whole).0;
    for (stop, resumed) in [(1, (0, 1)), (case.layers() + 1, (16, 1))] {
        case.after_history().save(case.path(), &mut ()).unwrap();
        let mut generator = case.reopened();
        generator.load(&other, &mut ()).unwrap();
        extend(&mut generator, &[], &mut stop_after(stop)).unwrap_err();
        generator.save_turn(&mut ()).unwrap();
        let (logits, watch) = finish(&mut case.reopened(), &[]);
        assert!(logits == expected && watch.resumed == Some(resumed), "{:?}", watch.resumed);
    }
}

#[test]
fn work_that_is_damaged_or_of_another_precision_starts_over() {
    let (case, whole) = (Case::new(Shape::Tiny, &options()), prompt(PROMPT_TOKENS));
    case.stopped(case.layers(), Some(&case.path()));
    let sound = fs::read(case.path()).unwrap();
    let at = sound.len() - 2000;
    fs::write(case.path(), [&sound[..at], &[!sound[at]], &sound[at + 1..]].concat()).unwrap();
    let (logits, watch) = finish(&mut case.reopened(), &whole);
    assert!(logits == case.expected(&whole) && watch.resumed == Some((0, 0)));
    // The damaged rows have not been kept for the new work.
    assert_eq!(finish(&mut case.reopened(), &whole).1.resumed, Some((49, 0)));

    let exact = options().precision(Precision::Exact).kv_bits(case.model.plan().kv_bits);
    let exact = Case { model: Model::open(&case.dir, &exact).unwrap(), dir: case.dir };
    assert_eq!(finish(&mut exact.reopened(), &whole).1.resumed, Some((0, 0)));
}

#[test]
fn at_the_floor_the_copy_of_the_state_and_the_paused_batch_go_to_disk() {
    let roomy = Case::new(Shape::Tiny, &options());
    let floor = Plan::for_container(&roomy.dir, &options()).unwrap().floor_bytes;
    let case =
        Case { model: Model::open(&roomy.dir, &options().budget(floor)).unwrap(), dir: roomy.dir };
    let (whole, expected) = (prompt(PROMPT_TOKENS), case.expected(&prompt(PROMPT_TOKENS)));
    for is_reopened in [false, true] {
        let stopped = case.stopped(case.layers() + 1, Some(&case.path()));
        let mut generator = if is_reopened { case.reopened() } else { stopped };
        let (logits, watch) = finish(&mut generator, &whole);
        assert!(logits == expected && watch.resumed == Some((17, 1)), "{:?}", watch.resumed);
    }
    let mut stopped = case.stopped(case.layers() + 1, Some(&case.path()));
    assert!(case.model.borrowed_bytes() <= case.model.plan().lendable_bytes);
    let (logits, watch) = finish(&mut stopped, &prompt(3));
    assert!(logits == case.expected(&prompt(3)) && watch.first_routed == Some(HISTORY.len()));
    // Without a file there is no place for it, and the prompt is one pass.
    let (logits, watch) =
        finish(&mut case.stopped(case.layers() + 1, None), &prompt(PROMPT_TOKENS));
    assert!(logits == case.expected(&prompt(PROMPT_TOKENS)) && watch.resumed == Some((0, 0)));
}

#[test]
fn a_save_that_fails_does_not_end_the_prefill() {
    let (case, whole) = (Case::new(Shape::Tiny, &options()), prompt(PROMPT_TOKENS));
    let file = SessionFile::new(case.dir.path().join("no/where"));
    let mut generator = case.after_history().resumable(Some(file));
    assert!(finish(&mut generator, &whole).0 == case.expected(&whole));
    assert!(matches!(generator.save_turn(&mut ()), Err(Error::State { .. })));
}

#[test]
fn the_last_turn_stays_in_the_file_until_a_new_sequence_has_one() {
    let (case, whole) = (Case::new(Shape::Tiny, &options()), prompt(PROMPT_TOKENS));
    case.after_history().save(case.path(), &mut ()).unwrap();
    let mut generator = case.reopened();
    generator.reset();
    extend(&mut generator, &whole, &mut stop_after(case.layers())).unwrap_err();
    let mut generator = case.reopened();
    assert_eq!(generator.tokens(), case.after_history().tokens());
    generator.reset();
    assert_eq!(finish(&mut generator, &whole).1.resumed, Some((16, 0)));
}

#[test]
fn work_is_resumed_only_for_the_same_image() {
    let dir = testing::vision_container();
    let model = Model::open(&dir, &options().vision(true)).unwrap();
    let say = |conversation: &mut Conversation, salt, watch: &mut Watch| {
        let picture = model.decode_image(&testing::bitmap([60, 50], salt)).unwrap();
        conversation.detach();
        conversation.attach(model.encode_image(&picture, &mut ()).unwrap());
        conversation.say("What is this?", &Generation::new().max_tokens(1), watch, go_on)
    };
    for (salt, is_resumed) in [(1, true), (2, false)] {
        let mut conversation = Conversation::raw(&model).unwrap().resumable(None);
        let (layers, mut watch) = (model.manifest().model().layers.len(), Watch::default());
        say(&mut conversation, 1, &mut stop_after(layers + 1)).unwrap_err();
        say(&mut conversation, salt, &mut watch).unwrap();
        let (tokens, layers) = watch.resumed.unwrap();
        assert_eq!((tokens > 0, layers > 0), (is_resumed, is_resumed));
    }
}

#[test]
fn a_message_keeps_the_time_at_which_it_was_begun() {
    let dir = tempfile::tempdir().unwrap();
    let shape = Shape::TinyGranite;
    synth::write(dir.path(), &shape.config(), &shape.settings(), 1).unwrap();
    // Its nanoseconds differ each time, as a date does after midnight.
    let template = "{{ strftime_now('%N') }}{% for m in messages %}{{ m.content }}\n{% endfor %}";
    fs::remove_file(dir.path().join("chat.json")).unwrap();
    fs::write(
        dir.path().join("tokenizer_config.json"),
        json!({"chat_template": template}).to_string(),
    )
    .unwrap();
    waste_model::format::Container::seal(dir.path()).unwrap();
    let case = Case { model: Model::open(&dir, &options()).unwrap(), dir };
    let open =
        || Conversation::new(&case.model).unwrap().resumable(Some(SessionFile::new(case.path())));
    let (text, generation) = ("When is high tide? ".repeat(3), Generation::new().max_tokens(1));
    open().say(&text, &generation, &mut stop_after(2 * case.layers() + 1), go_on).unwrap_err();
    let (mut conversation, mut watch) = (open(), Watch::default());
    conversation.load(case.path(), &mut ()).unwrap();
    conversation.say(&text, &generation, &mut watch, go_on).unwrap();
    assert!(matches!(watch.resumed, Some((20.., 1))), "{:?}", watch.resumed);
}

/// The sample has the turn of the others, and the work on a prompt as far as one batch and one layer.
#[test]
fn the_work_in_a_stored_session_of_version_2_goes_on() {
    let samples = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples");
    let model = Model::open(samples.join("model"), &options().precision(Precision::Exact)).unwrap();
    let case = Case { model, dir: tempfile::tempdir().unwrap() };
    let ids = Vec::from_iter((1..45).map(|at| at % 24));
    fs::write(case.path(), fs::read(samples.join("v2.session")).unwrap()).unwrap();
    let (found, watch) = finish(&mut case.reopened(), &ids[5..]);
    let expected = finish(&mut Generator::new(&case.model).unwrap(), &ids).0;
    assert!(watch.resumed == Some((20, 1)) && crate::support::distance(&found, &expected) < 5e-4);
}

#[test]
fn unused_work_stays_until_another_prompt_has_finished_a_batch() {
    let case = Case::new(Shape::TinyGranite, &options());
    case.stopped(2 * case.layers(), Some(&case.path()));
    let saved = fs::read(case.path()).unwrap();
    for (layers, is_kept) in [(1, true), (case.layers(), false)] {
        extend(&mut case.reopened(), &prompt(3), &mut stop_after(layers)).unwrap_err();
        assert_eq!(fs::read(case.path()).unwrap() == saved, is_kept);
    }
}

#[test]
fn a_file_that_is_cut_inside_its_work_keeps_its_turn() {
    let (case, whole) = (Case::new(Shape::TinyGranite, &options()), prompt(PROMPT_TOKENS));
    case.after_history().save(case.path(), &mut ()).unwrap();
    let turn = fs::read(case.path()).unwrap().len();
    extend(&mut case.reopened(), &whole, &mut stop_after(2 * case.layers() + 1)).unwrap_err();
    let (sound, expected) = (fs::read(case.path()).unwrap(), case.expected(&whole));
    for len in [turn, turn.midpoint(sound.len()), sound.len() - 1] {
        fs::write(case.path(), &sound[..len]).unwrap();
        let (logits, watch) = finish(&mut case.reopened(), &whole);
        assert!(logits == expected && watch.resumed == Some((0, 0)), "{len}");
        assert_eq!(finish(&mut case.reopened(), &whole).1.resumed, Some((49, 0)));
    }
    fs::write(case.path(), &sound[..turn - 1]).unwrap();
    assert!(Generator::new(&case.model).unwrap().load(case.path(), &mut ()).is_err());
}

#[test]
fn abandoned_work_gives_its_space_back() {
    let case = Case::new(Shape::TinyGranite, &options());
    let len = |path: &Path| path.metadata().unwrap().len();
    case.after_history().save(case.path(), &mut ()).unwrap();
    extend(&mut case.reopened(), &[7; 190], &mut stop_after(9 * case.layers())).unwrap_err();
    let (mut generator, before) = (case.reopened(), len(&case.path()));
    extend(&mut generator, &[1, 2], &mut Watch::default()).unwrap();
    generator.save_turn(&mut ()).unwrap();
    assert!(2 * len(&case.path()) < before, "{before}");
    assert!(finish(&mut case.reopened(), &[3]).0 == finish(&mut generator, &[3]).0);
}
