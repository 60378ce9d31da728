//! Conversations that go on in a full context by dropping their oldest turns.

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use tempfile::{TempDir, tempdir};
use waste_model::format::synth::{self, Shape};
use waste_model::format::{Container, Manifest};
use waste_model::tokenizer::ChatOptions;
use waste_model::{
    Conversation, DroppedTurns, Error, Finish, Generation, Generator, Image, Model, Observer,
    Options, Precision, Prefill, Progress, Reply, ReplyDelta, Sampling, SessionFile, testing,
};

use crate::support::distance;

/// A system turn of its own, and control tokens that are followed by text.
pub const MARKED: &str = "{{ note }}{% for m in messages %}<|open|>{{ m.role[0] }}\n{{ m.content }}\
    <|end_of_msg|>\n{% endfor %}{% if add_generation_prompt %}<|open|>a\n{% endif %}";
/// No control token, the system text inside the first message, and thoughts.
pub const MERGED: &str = "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}Q:\
    {{ messages[0].content + '/' if loop.first and messages[0].role == 'system' }}{{ m.content }}\nA:\
    {% else %}{{ m.content }}\n{% endif %}{% endfor %}\
    {% if add_generation_prompt %}{{ '</think>' if enable_thinking is false else '<think>' }}{% endif %}";

pub type Start = for<'m> fn(&'m Model) -> waste_model::Result<Conversation<'m>>;

pub const CHAT: Start = |model| Conversation::new(model);
pub const RAW: Start = |model| Conversation::raw(model);
pub const THINKING: Start = |model| Conversation::thinking(model, None);

/// A model whose state can rewind, with `chat.json` unless it is given a template.
pub fn granite(template: Option<&str>) -> TempDir {
    let (dir, shape) = (tempdir().unwrap(), Shape::TinyGranite);
    synth::write(dir.path(), &shape.config(), &shape.settings(), 1).unwrap();
    if let Some(template) = template {
        fs::write(dir.path().join("chat_template.jinja"), template).unwrap();
        fs::remove_file(dir.path().join("chat.json")).unwrap();
        if !template.contains("<|") {
            fs::write(dir.path().join("specials.json"), "[]").unwrap();
        }
        let mut manifest = Manifest::load(&dir).unwrap();
        manifest.record_checksums(&dir, || ControlFlow::Continue(())).unwrap();
        Container::publish(&dir, manifest).unwrap();
    }
    dir
}

pub fn open(dir: &TempDir, context: usize) -> Model {
    let options = Options::default().precision(Precision::Exact).threads(1).context(context);
    Model::open(dir, &options).unwrap()
}

pub fn begin(start: Start, model: &Model) -> Conversation<'_> {
    start(model).unwrap().system("Be brief.").drop_old_turns(true)
}

/// Notes each drop and each prompt, and may stop the work that follows a drop.
#[derive(Default)]
struct Log {
    drops: Vec<DroppedTurns>,
    prefills: Vec<Prefill>,
    /// The reports of progress that may follow a drop.
    patience: Option<usize>,
}

impl Log {
    fn turns(&self) -> usize {
        self.drops.iter().map(|drop| drop.turns).sum()
    }
}

impl Observer for Log {
    fn dropping(&mut self, dropped: DroppedTurns) {
        self.drops.push(dropped);
    }

    fn prefill(&mut self, prefill: Prefill) {
        self.prefills.push(prefill);
    }

    fn progress(&mut self, _: Progress) -> ControlFlow<()> {
        match self.patience.as_mut().filter(|_| !self.drops.is_empty()) {
            Some(0) => return ControlFlow::Break(()),
            Some(patience) => *patience -= 1,
            None => {}
        }
        ControlFlow::Continue(())
    }
}

pub fn go_on(_: ReplyDelta) -> ControlFlow<()> {
    ControlFlow::Continue(())
}

/// A reply that is the same whatever goes before it.
pub fn only_m(tokens: usize) -> Generation {
    Generation::new().sampling(Sampling::new().bias(b'm'.into(), 100.0)).max_tokens(tokens)
}

fn message(number: usize) -> String {
    format!("Tide {number}?\n")
}

fn say(conversation: &mut Conversation, number: usize, log: &mut Log) -> Reply {
    conversation.say(&message(number), &only_m(2), log, go_on).unwrap()
}

/// Takes turns from number `first` until there have been so many `drops`, and returns the next number.
fn say_until(conversation: &mut Conversation, first: usize, drops: usize, log: &mut Log) -> usize {
    let is_last = |&number: &usize| {
        say(conversation, number, log);
        log.drops.len() >= drops
    };
    (first..99).find(is_last).unwrap() + 1
}

/// A conversation of these turns, of which none is dropped.
fn fresh(start: Start, model: &Model, turns: std::ops::Range<usize>) -> Conversation<'_> {
    let mut conversation = begin(start, model).drop_old_turns(false);
    turns.for_each(|number| drop(say(&mut conversation, number, &mut Log::default())));
    conversation
}

/// Saves only the tokens and their state, so that nothing says where the turns are.
pub fn save_bare(conversation: &Conversation, model: &Model, path: &Path) -> Vec<f32> {
    let mut generator = Generator::new(model).unwrap();
    conversation.save(path, &mut ()).unwrap();
    generator.load(path, &mut ()).unwrap();
    generator.save(path, &mut ()).unwrap();
    generator.session(&mut ()).unwrap().logits().unwrap().to_vec()
}

/// Asserts that two conversations have the same tokens, and states that predict the same.
#[track_caller]
pub fn assert_same(model: &Model, found: &Conversation, expected: &Conversation) {
    let text =
        |conversation: &Conversation| model.tokenizer().unwrap().decode(conversation.tokens());
    assert_eq!((text(found), found.tokens()), (text(expected), expected.tokens()));
    let dir = tempdir().unwrap();
    let logits = [found, expected].map(|each| save_bare(each, model, &dir.path().join("saved")));
    assert!(distance(&logits[0], &logits[1]) < 1e-3);
}

#[test]
fn what_is_left_is_a_new_conversation_in_every_format_also_without_a_list_of_turns() {
    for (template, start, context) in [
        (None, CHAT, 140),
        (None, THINKING, 400),
        (None, RAW, 50),
        (Some(MARKED), CHAT, 100),
        (Some(MERGED), CHAT, 140),
    ] {
        let dir = granite(template);
        let (model, path) = (open(&dir, context), dir.path().join("saved"));
        let (mut conversation, mut log) = (begin(start, &model), Log::default());
        let end = say_until(&mut conversation, 0, 2, &mut log);
        let (first, expected) = (log.turns(), fresh(start, &model, log.turns()..end));
        assert!(
            first + 1 < end && log.drops.iter().all(|drop| drop.positions > context / 4),
            "{end} turns, {:?}",
            log.drops
        );
        assert_same(&model, &conversation, &expected);
        let transcript = conversation.transcript();
        assert!((0..end).all(|number| transcript.matches(&message(number)).count() == 1));
        assert_eq!(transcript.matches("mm").count(), end, "{transcript}");

        // A file with no note ends with a whole reply, which these two did not leave.
        if transcript.contains("[thinking]") || conversation.is_raw() {
            continue;
        }
        save_bare(&expected, &model, &path);
        let (mut loaded, mut log) = (begin(start, &model), Log::default());
        loaded.load(&path, &mut ()).unwrap();
        assert_eq!(loaded.transcript(), expected.transcript());
        let end = say_until(&mut loaded, end, 1, &mut log);
        assert_same(&model, &loaded, &fresh(start, &model, first + log.turns()..end));
    }
}

#[test]
fn turns_that_no_file_lists_are_found_among_thoughts_and_in_raw_text() {
    let dir = tempdir().unwrap();
    let path = dir.path().join("saved");
    for (template, start) in [(None, THINKING), (Some(MERGED), CHAT)] {
        let dir = granite(template);
        let model = open(&dir, 400);
        let (saved, mut loaded) = (fresh(start, &model, 0..3), begin(start, &model));
        save_bare(&saved, &model, &path);
        loaded.load(&path, &mut ()).unwrap();
        assert_eq!(loaded.transcript(), saved.transcript());
    }
    let dir = granite(None);
    let model = open(&dir, 45);
    save_bare(&fresh(RAW, &model, 0..4), &model, &path);
    let mut loaded = begin(RAW, &model);
    loaded.load(&path, &mut ()).unwrap();
    say(&mut loaded, 4, &mut Log::default());
    assert_eq!(
        model.tokenizer().unwrap().decode(loaded.tokens()),
        "mmTide 2?\nmmTide 3?\nmmTide 4?\nmm"
    );
    assert_eq!(loaded.transcript(), String::from_iter((0..5).map(|number| message(number) + "mm")));
}

#[test]
fn the_system_turn_is_neither_rendered_nor_computed_again() {
    let dir = granite(Some(MARKED));
    let (model, path) = (open(&dir, 100), dir.path().join("saved"));
    let options = ChatOptions::new().variable("note", "Today.".into());
    let (mut first, mut log) = (begin(CHAT, &model).options(options), Log::default());
    say(&mut first, 0, &mut log);
    first.save(&path, &mut ()).unwrap();
    let mut second = Conversation::new(&model).unwrap().drop_old_turns(true);
    second.load(&path, &mut ()).unwrap();
    let system = "Today.<|open|>s\nBe brief.<|end_of_msg|>\n<|open|>u\n";
    let check = |conversation: &Conversation, log: &Log| {
        let text = model.tokenizer().unwrap().decode(conversation.tokens());
        assert!(text.starts_with(system) && !text.contains("Tide 0"), "{text}");
        assert!(log.prefills.last().unwrap().position >= "Today.Be brief.".len());
    };
    say_until(&mut second, 1, 1, &mut log);
    check(&second, &log);
    second.say(&"x".repeat(60), &only_m(2), &mut log, go_on).unwrap();
    check(&second, &log);
    assert!(!model.tokenizer().unwrap().decode(second.tokens()).contains("Tide"));
}

#[test]
fn a_reply_that_reaches_the_limit_goes_on_until_it_is_alone() {
    let dir = granite(None);
    let model = open(&dir, 140);
    let (mut conversation, mut log) =
        (fresh(CHAT, &model, 0..3).drop_old_turns(true), Log::default());
    // The last of the text is always held back, since it may be the start of the stop text.
    let (generation, mut shown) = (only_m(usize::MAX).stop_text("mmx"), String::new());
    let show = |delta: ReplyDelta| {
        shown += delta.text;
        ControlFlow::Continue(())
    };
    let reply = conversation.say("On", &generation, &mut log, show).unwrap();
    assert_eq!((reply.finish, log.turns(), conversation.room()), (Finish::ContextFull, 3, 0));
    assert!(log.drops.last().unwrap().in_reply);
    assert!(reply.text == shown && shown == "m".repeat(reply.tokens.len()));
    assert!(conversation.transcript().ends_with(&format!("On\n\n[assistant]\n{shown}\n\n")));

    let mut alone = fresh(CHAT, &model, 0..0);
    assert_eq!(alone.say("On", &generation, &mut (), go_on).unwrap().tokens, reply.tokens);
    assert_eq!(alone.tokens(), conversation.tokens());
}

#[test]
fn a_stop_while_a_reply_makes_room_keeps_the_reply() {
    let dir = granite(None);
    let model = open(&dir, 140);
    let mut conversation = fresh(CHAT, &model, 0..2).drop_old_turns(true);
    let mut log = Log { patience: Some(1), ..Log::default() };
    let reply = conversation.say("On", &only_m(99).stop_text("mmx"), &mut log, go_on).unwrap();
    assert_eq!((reply.finish, reply.text.len()), (Finish::Stopped, reply.tokens.len()));

    let mut expected = fresh(CHAT, &model, log.turns()..2);
    expected.say("On", &only_m(reply.tokens.len()), &mut (), go_on).unwrap();
    for each in [&mut conversation, &mut expected] {
        say(each, 2, &mut Log::default());
    }
    assert_same(&model, &conversation, &expected);
}

#[test]
fn a_message_that_is_refused_or_stopped_drops_nothing() {
    let (dir, long) = (granite(None), "x".repeat(60));
    let model = open(&dir, 140);
    let mut calm = fresh(CHAT, &model, 0..3);
    let refusal = calm.say(&long, &only_m(2), &mut (), go_on);
    assert!(matches!(refusal, Err(Error::ContextFull { room: ..60, .. })), "dropping is opt-in");

    let mut troubled = fresh(CHAT, &model, 0..3).drop_old_turns(true);
    let mut log = Log { patience: Some(1), ..Log::default() };
    let refusal = troubled.say(&long.repeat(2), &only_m(2), &mut log, go_on);
    assert!(matches!(refusal, Err(Error::ContextFull { room: 140, .. })) && log.drops.is_empty());
    assert!(matches!(troubled.say(&long, &only_m(2), &mut log, go_on), Err(Error::Cancelled)));
    assert_eq!(log.drops.len(), 1);
    assert_eq!((troubled.tokens(), troubled.transcript()), (calm.tokens(), calm.transcript()));
    for each in [&mut calm, &mut troubled] {
        say(each, 3, &mut Log::default());
    }
    assert_same(&model, &troubled, &calm);
}

#[test]
fn the_work_after_a_drop_outlasts_a_stop_and_the_file_keeps_every_turn() {
    let (dir, long) = (granite(None), "x".repeat(90));
    let options = Options::default().precision(Precision::Exact).threads(1).context(140).chunk(20);
    let (model, path) = (Model::open(&dir, &options).unwrap(), dir.path().join("saved"));
    for text in ["Is it high or low?", &long] {
        let mut calm = fresh(CHAT, &model, 0..3).drop_old_turns(true);
        calm.save(&path, &mut ()).unwrap();
        let restart = || {
            let mut loaded = begin(CHAT, &model).resumable(Some(SessionFile::new(&path)));
            loaded.load(&path, &mut ()).map(|()| loaded).unwrap()
        };
        let patience = Some(model.manifest().model().layers.len() + 1);
        let (mut stopped, mut log) = (restart(), Log { patience, ..Log::default() });
        assert!(matches!(stopped.say(text, &only_m(2), &mut log, go_on), Err(Error::Cancelled)));
        let restarted = restart();
        assert_eq!(restarted.tokens(), calm.tokens());

        calm.say(text, &only_m(2), &mut (), go_on).unwrap();
        for mut again in [restarted, stopped] {
            let mut log = Log::default();
            again.say(text, &only_m(2), &mut log, go_on).unwrap();
            assert!(log.drops.len() == 1 && log.prefills[0].resumed > 0, "{:?}", log.prefills);
            assert_same(&model, &again, &calm);
        }
    }
}

#[test]
fn dropped_text_outlasts_saves_and_a_shorter_context() {
    let dir = granite(None);
    let (path, models) =
        (dir.path().join("saved"), [200, 110, 30].map(|context| open(&dir, context)));
    let (mut conversation, mut log) = (begin(CHAT, &models[0]), Log::default());
    let end = say_until(&mut conversation, 0, 1, &mut log) + 1;
    say(&mut conversation, end - 1, &mut log);
    conversation.save(&path, &mut ()).unwrap();
    let refusal = Conversation::new(&models[1]).unwrap().load(&path, &mut ());
    assert!(matches!(refusal, Err(Error::Session { .. })));

    let mut shorter = Conversation::new(&models[1]).unwrap().drop_old_turns(true);
    shorter.load(&path, &mut log).unwrap();
    assert_eq!((log.drops.len(), shorter.transcript()), (2, conversation.transcript()));
    say(&mut shorter, end, &mut log);
    assert_same(&models[1], &shorter, &fresh(CHAT, &models[1], log.turns()..end + 1));

    // Not even the last turn fits the third context.
    shorter.save(&path, &mut ()).unwrap();
    for _ in ["too long", "empty"] {
        let mut shortest = Conversation::new(&models[2]).unwrap().drop_old_turns(true);
        shortest.load(&path, &mut ()).unwrap();
        assert_eq!((shortest.tokens(), shortest.transcript()), (&[][..], shorter.transcript()));
        shortest.save(&path, &mut ()).unwrap();
    }
    shorter.reset();
    assert_eq!(shorter.transcript(), "[system]\nBe brief.\n\n");
}

#[test]
fn images_move_with_their_turns_in_a_state_that_cannot_rewind() {
    let dir = testing::vision_container();
    let options = Options::default().precision(Precision::Exact).threads(1).context(190);
    let model = Model::open(&dir, &options.clone().vision(true)).unwrap();
    let images = [1, 2, 3, 4].map(|salt| {
        let picture = model.decode_image(&testing::bitmap([56, 56], salt)).unwrap();
        model.encode_image(&picture, &mut ()).unwrap()
    });
    let show = |images: &[Image], first: usize, log: &mut Log| {
        let mut conversation = begin(CHAT, &model);
        for (number, image) in images.iter().enumerate().skip(first) {
            conversation.attach(image.clone());
            say(&mut conversation, number, log);
        }
        conversation
    };
    let mut log = Log::default();
    let conversation = show(&images, 0, &mut log);
    assert_eq!(log.turns(), 2);
    let expected = show(&images, 2, &mut log);
    assert_same(&model, &conversation, &expected);
    assert_eq!(conversation.transcript().matches("[user]\n[image]\nTide").count(), 4);

    // A model that was opened without its tower still has the images of a file.
    let (blind, path) = (Model::open(&dir, &options).unwrap(), dir.path().join("saved"));
    save_bare(&expected, &model, &path);
    let mut loaded = begin(CHAT, &blind);
    loaded.load(&path, &mut ()).unwrap();
    assert_eq!(loaded.transcript(), expected.transcript());
    say_until(&mut loaded, 4, 1, &mut Log::default());
    assert!(!model.tokenizer().unwrap().decode(loaded.tokens()).contains("Tide 2"));
}

#[test]
fn the_c_engines_tokens_are_the_first_to_go() {
    let (dir, shape) = (tempdir().unwrap(), Shape::Tiny);
    synth::write(dir.path(), &shape.config(), &shape.settings(), 1).unwrap();
    // A file of 30 positions, in which every float is 0.
    let header = [0x5341_4457_u32, 1, 4, 128, 3, 32, 4, 4, 32, 16, 32, 2, 30, 0, 0, 0];
    let words = [&header[..], &vec![0; 3 * 3 * 32 * (32 + 9)], &[30], &[0; 30 * 80 + 128]].concat();
    let (model, path) = (open(&dir, 140), dir.path().join("saved"));
    fs::write(&path, Vec::from_iter(words.into_iter().flat_map(u32::to_le_bytes))).unwrap();
    let (mut conversation, mut log) = (begin(CHAT, &model), Log::default());
    conversation.load(&path, &mut ()).unwrap();
    (0..2).for_each(|number| drop(say(&mut conversation, number, &mut log)));
    let transcript = conversation.transcript();
    save_bare(&conversation, &model, &path);
    conversation.load(&path, &mut ()).unwrap();
    assert!(conversation.transcript() == transcript && transcript.contains("30 tokens of the C"));

    let end = say_until(&mut conversation, 2, 1, &mut log);
    assert_same(&model, &conversation, &fresh(CHAT, &model, log.turns() - 1..end));
}
