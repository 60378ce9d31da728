//! A conversation that is changed becomes the one that would have been held from the start.

use std::fs;
use std::ops::ControlFlow;

use serde_json::json;
use tempfile::{TempDir, tempdir};
use waste_model::format::Settings;
use waste_model::format::synth::{self, Shape};
use waste_model::{
    Ask, Conversation, Error, Generation, Model, Observer, Options, Precision, Progress, Reply,
    ReplyDelta, Sampling, SessionFile, testing,
};

use crate::dropping::{
    CHAT, MARKED, MERGED, RAW, THINKING, assert_same, begin, go_on, granite, only_m, open,
    save_bare,
};

pub fn recurrent() -> TempDir {
    let (dir, shape) = (tempdir().unwrap(), Shape::Tiny);
    synth::write(&dir, &shape.config(), &shape.settings(), 1).unwrap();
    dir
}

pub fn windowed() -> TempDir {
    let config = json!({
        "model_type": "gpt_oss", "num_hidden_layers": 2, "intermediate_size": 32, "sliding_window": 9,
        "hidden_size": 32, "vocab_size": 270, "num_local_experts": 4, "num_experts_per_tok": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16,
    });
    let dir = tempdir().unwrap();
    synth::write(&dir, &config, &Settings::default(), 1).unwrap();
    dir
}

/// A reply that depends on all of the state.
fn greedy(model: &Model, tokens: usize) -> Generation {
    Generation::new().sampling(model.ban_eos(Sampling::new())).max_tokens(tokens)
}

fn ask(conversation: &mut Conversation, ask: Ask, generation: &Generation) -> Reply {
    conversation.ask(ask, generation, &mut (), go_on).unwrap()
}

pub fn after<'m>(mut conversation: Conversation<'m>, messages: &[&str]) -> Conversation<'m> {
    for message in messages {
        ask(&mut conversation, Ask::Message(message), &only_m(2));
    }
    conversation
}

pub struct Cancel;

impl Observer for Cancel {
    fn progress(&mut self, progress: Progress) -> ControlFlow<()> {
        if progress.done > 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

#[test]
fn checkpoints_let_any_state_retry_and_undo_without_computing_again() {
    for dir in [granite(None), recurrent(), windowed()] {
        // An automatic budget has next to nothing to lend for a model this small.
        let options = Options::default().precision(Precision::Exact).threads(1).context(200);
        let model = Model::open(&dir, &options.budget(64 << 20)).unwrap();
        let start = || after(Conversation::new(&model).unwrap().keep_checkpoints(true), &["A"]);
        let (mut edited, mut expected) = (start().resumable(None), start());
        ask(&mut edited, Ask::Message("B"), &only_m(12));
        // A message that is stopped leaves work in the session.
        let stopped = edited.say("Stop", &only_m(2), &mut Cancel, go_on);
        assert!(matches!(stopped, Err(Error::Cancelled)));
        let reply = ask(&mut expected, Ask::Message("B"), &greedy(&model, 4));
        for _ in 0..2 {
            let again = ask(&mut edited, Ask::Retry, &greedy(&model, 4));
            assert_eq!((&again.tokens, again.prefill.tokens), (&reply.tokens, 0));
        }
        ask(&mut edited, Ask::Message("Wrong"), &only_m(12));
        assert_eq!((&*edited.undo().unwrap(), edited.pending_tokens()), ("Wrong", 1));
        assert_same(&model, &edited, &expected);

        // No checkpoint is left for a second turn.
        edited.undo().unwrap();
        assert_same(&model, &after(edited, &["C"]), &after(start(), &["C"]));
    }
}

#[test]
fn a_file_can_be_edited_after_a_restart_and_a_stopped_retry_changes_nothing() {
    for dir in [granite(None), windowed()] {
        let (model, path) = (open(&dir, 200), dir.path().join("saved"));
        let saved = after(begin(CHAT, &model), &["A", "B"]);
        let mut expected = after(begin(CHAT, &model), &["A"]);
        ask(&mut expected, Ask::Message("B"), &greedy(&model, 3));
        for lists_turns in [true, false] {
            saved.save(&path, &mut ()).unwrap();
            if !lists_turns {
                save_bare(&saved, &model, &path);
            }
            let restart = || {
                let mut loaded = begin(CHAT, &model).resumable(Some(SessionFile::new(&path)));
                loaded.load(&path, &mut ()).map(|()| loaded.keep_checkpoints(true)).unwrap()
            };
            let mut loaded = restart();
            let stopped = loaded.ask(Ask::Retry, &only_m(2), &mut Cancel, go_on);
            assert!(matches!(stopped, Err(Error::Cancelled)));
            assert_eq!((loaded.tokens(), restart().tokens()), (saved.tokens(), saved.tokens()));
            ask(&mut loaded, Ask::Retry, &greedy(&model, 3));
            loaded.save_turn(&mut ()).unwrap();
            let mut loaded = restart();
            assert_same(&model, &loaded, &expected);
            loaded.undo().unwrap();
            loaded.save_turn(&mut ()).unwrap();
            assert_same(&model, &restart(), &after(begin(CHAT, &model), &["A"]));
        }
    }
}

#[test]
fn every_format_closes_its_replies_as_before_after_each_edit() {
    let formats =
        [(None, THINKING), (None, RAW), (Some(MARKED), CHAT), (Some(MERGED), CHAT), (None, CHAT)];
    for (template, start) in formats {
        let dir = granite(template);
        let model = open(&dir, 500);
        let mut edited = after(begin(start, &model).system("Old."), &["A"]);
        ask(&mut edited, Ask::Message("Wrong"), &greedy(&model, 2));
        edited.undo().unwrap();
        ask(&mut edited, Ask::Message("B"), &greedy(&model, 2));
        ask(&mut edited, Ask::Retry, &only_m(1));
        ask(&mut edited, Ask::Continue, &only_m(1));
        assert_eq!(edited.set_system(Some("Be brief."), &mut ()).is_err(), edited.is_raw());
        let (edited, expected) =
            (after(edited, &["C"]), after(begin(start, &model), &["A", "B", "C"]));
        assert_same(&model, &edited, &expected);
        assert_eq!(edited.transcript(), expected.transcript());
    }
}

#[test]
fn a_retry_differs_even_with_a_seed_and_is_repeatable() {
    let dir = granite(None);
    let model = open(&dir, 200);
    let sampling = model.ban_eos(Sampling::new().temperature(5.0).seed(1));
    let generation = Generation::new().sampling(sampling).max_tokens(4);
    let replies = || {
        let mut conversation = begin(CHAT, &model);
        let asks = [Ask::Message("A"), Ask::Retry, Ask::Retry];
        asks.map(|each| ask(&mut conversation, each, &generation).tokens)
    };
    let [first, second, third] = replies();
    assert!(first != second && second != third && first != third);
    assert_eq!(replies(), [first, second, third]);
}

#[test]
fn the_parts_of_a_continued_reply_add_up_to_the_whole() {
    let dir = granite(None);
    let model = open(&dir, 200);
    let sampling = model.ban_eos(Sampling::new().temperature(1.0).seed(1).penalties(1.0, 1.0));
    // The second holds its last text back, since that may be the start of the stop text.
    for generation in [Generation::new().sampling(sampling), only_m(1).stop_text("mmx")] {
        let limit = |tokens| generation.clone().max_tokens(tokens);
        let whole = ask(&mut begin(CHAT, &model), Ask::Message("A"), &limit(9));
        let (mut conversation, mut shown) = (begin(CHAT, &model), String::new());
        let parts = [Ask::Message("A"), Ask::Continue, Ask::Continue].map(|each| {
            let show = |delta: ReplyDelta| {
                shown += delta.text;
                ControlFlow::Continue(())
            };
            conversation.ask(each, &limit(3), &mut (), show).unwrap()
        });
        assert_eq!(parts.each_ref().map(|part| &part.tokens[..]).concat(), whole.tokens);
        assert_eq!((&parts.map(|part| part.text).concat(), &shown), (&whole.text, &whole.text));
    }
    let (mut conversation, ended) = (begin(CHAT, &model), only_m(9).stop_text("mm"));
    let refusal = conversation.ask(Ask::Retry, &ended, &mut (), go_on);
    assert!(matches!(refusal, Err(Error::Edit { .. })) && conversation.undo().is_err());
    ask(&mut conversation, Ask::Message("A"), &ended);
    let refusal = conversation.ask(Ask::Continue, &ended, &mut (), go_on).unwrap_err();
    assert!(refusal.to_string().contains("complete"));
}

#[test]
fn a_reply_that_ends_with_the_context_goes_on_after_a_drop() {
    let dir = granite(None);
    let model = open(&dir, 140);
    let fill = |conversation: &mut Conversation| {
        let room = conversation.room();
        ask(conversation, Ask::Continue, &only_m(room));
        assert_eq!(conversation.room(), 0);
        conversation.tokens().to_vec()
    };
    let mut parts = after(begin(CHAT, &model), &["A", "B"]);
    let (room, full) = (parts.room(), fill(&mut parts));
    let stopped = parts.ask(Ask::Continue, &only_m(3), &mut Cancel, go_on);
    assert!(matches!(stopped, Err(Error::Cancelled)) && parts.tokens() == full, "{stopped:?}");
    assert_eq!(ask(&mut parts, Ask::Continue, &only_m(3)).text, "mmm");
    let mut whole = after(begin(CHAT, &model), &["A"]);
    ask(&mut whole, Ask::Message("B"), &only_m(2 + room + 3));
    assert_same(&model, &parts, &whole);

    // Now no older turn is left to make room.
    let full = fill(&mut parts);
    let refusal = parts.ask(Ask::Continue, &only_m(3), &mut (), go_on);
    assert!(matches!(refusal, Err(Error::ContextFull { .. })) && parts.tokens() == full);
}

#[test]
fn thinking_changes_for_later_replies_and_for_a_retry() {
    let dir = granite(None);
    let model = open(&dir, 900);
    let mut edited = after(begin(CHAT, &model), &["A"]);
    edited.set_thinking(true, Some("low"), &mut ()).unwrap();
    assert_eq!((edited.thinks(), edited.thinking_effort()), (Some(true), Some("low")));
    assert_eq!(ask(&mut edited, Ask::Retry, &only_m(2)).reasoning, "mm");
    let low = Conversation::thinking(&model, Some("low")).unwrap().system("Be brief.");
    assert_eq!(edited.tokens(), after(low, &["A"]).tokens());
    assert!(edited.set_thinking(true, Some("hard"), &mut ()).is_err());

    // Each switch closes the last reply in the format that it was written in, also after a load.
    edited.set_thinking(false, None, &mut ()).unwrap();
    let path = dir.path().join("saved");
    edited.save(&path, &mut ()).unwrap();
    edited.load(&path, &mut ()).unwrap();
    let mut edited = after(edited, &["B"]);
    edited.set_thinking(true, None, &mut ()).unwrap();
    let edited = after(edited, &["C"]);
    let text =
        |conversation: Conversation| model.tokenizer().unwrap().decode(conversation.tokens());
    let thinking = text(after(begin(THINKING, &model), &["A", "B", "C"]));
    let plain = text(after(begin(CHAT, &model), &["A", "B", "C"]));
    let start =
        |text: &str, message| text[..text.find(message).unwrap()].rfind("<|open|>").unwrap();
    let second = |text: &str| start(text, ">B<")..start(text, ">C<");
    let mut expected = thinking.clone();
    expected.replace_range(second(&thinking), &plain[second(&plain)]);
    assert!(edited.transcript().ends_with(
        "A\n\n[thinking]\nmm\n\n[user]\nB\n\n[assistant]\nmm\n\n[user]\nC\n\n[thinking]\nmm\n\n"
    ));
    assert_eq!(text(edited), expected);
}

#[test]
fn a_template_that_states_the_effort_first_gets_a_new_start_and_keeps_its_replies() {
    let template = "{{ reasoning_effort }}{% for m in messages %}[{{ m.content }}]{% endfor %}\
        {% if add_generation_prompt %}[{{ '</think>' if enable_thinking is false else '<think>' }}{% endif %}";
    let dir = granite(Some(template));
    let model = open(&dir, 200);
    let text =
        |conversation: &Conversation| model.tokenizer().unwrap().decode(conversation.tokens());
    let mut edited = after(Conversation::without_thinking(&model).unwrap(), &["A"]);
    edited.set_thinking(true, Some("high"), &mut ()).unwrap();
    let mut edited = after(edited, &["B"]);
    assert_eq!(text(&edited), "high[A][</think>mm][B][<think>mm");
    edited.set_system(Some("S"), &mut ()).unwrap();
    assert_eq!(text(&edited), "high[S][A][</think>mm][B][<think>mm");
    edited.set_system(None, &mut ()).unwrap();
    edited.set_thinking(false, None, &mut ()).unwrap();
    assert_eq!(ask(&mut edited, Ask::Retry, &only_m(2)).text, "mm");
    assert_eq!(text(&edited), "low[A][</think>mm][B][</think>mm");
}

#[test]
fn edits_keep_what_was_dropped_and_what_a_stopped_message_would_have_dropped() {
    let dir = granite(None);
    let model = open(&dir, 140);
    let mut edited = after(begin(CHAT, &model).keep_checkpoints(true), &["A", "B", "C", "D"]);
    let stopped = edited.say(&"x".repeat(60), &only_m(2), &mut Cancel, go_on);
    assert!(matches!(stopped, Err(Error::Cancelled)));
    assert_eq!(edited.undo().unwrap(), "D");
    assert_same(&model, &edited, &after(begin(CHAT, &model), &["A", "B", "C"]));

    let (long, transcript) = ("s".repeat(90), edited.transcript());
    let refusal = edited.set_system(Some(&long.repeat(2)), &mut ());
    assert!(matches!(refusal, Err(Error::ContextFull { .. })) && edited.transcript() == transcript);
    edited.set_system(Some(&long), &mut ()).unwrap();
    assert_same(&model, &edited, &after(begin(CHAT, &model).system(&long), &["C"]));
    assert_eq!(edited.transcript(), transcript.replace("Be brief.", &long));
    edited.undo().unwrap();
    assert!(edited.undo().is_err() && edited.transcript().ends_with("B\n\n[assistant]\nmm\n\n"));
}

#[test]
fn images_stay_with_their_turns() {
    let dir = testing::vision_container();
    let options = Options::default().precision(Precision::Exact).threads(1).context(190);
    let model = Model::open(&dir, &options.vision(true)).unwrap();
    let images = [1, 2].map(|salt| {
        let picture = model.decode_image(&testing::bitmap([56, 56], salt)).unwrap();
        model.encode_image(&picture, &mut ()).unwrap()
    });
    let (mut edited, mut expected) = (Conversation::new(&model).unwrap(), begin(CHAT, &model));
    edited = edited.keep_checkpoints(true);
    edited.attach(images[0].clone());
    ask(&mut edited, Ask::Message("A"), &greedy(&model, 2));
    edited.attach(images[1].clone());
    ask(&mut edited, Ask::Retry, &only_m(2));
    assert_eq!(edited.attached().len(), 1);
    let mut edited = after(edited, &["B"]);
    edited.undo().unwrap();
    edited.set_system(Some("Be brief."), &mut ()).unwrap();
    expected.attach(images[0].clone());
    assert_same(&model, &after(edited, &["C"]), &after(expected, &["A", "C"]));
}

#[test]
fn a_state_of_the_c_engine_goes_back_only_as_far_as_its_checkpoints() {
    let dir = recurrent();
    // A file of 30 positions, in which every float is 0.
    let header = [0x5341_4457_u32, 1, 4, 128, 3, 32, 4, 4, 32, 16, 32, 2, 30, 0, 0, 0];
    let words = [&header[..], &vec![0; 3 * 3 * 32 * (32 + 9)], &[30], &[0; 30 * 80 + 128]].concat();
    let (model, path) = (open(&dir, 140), dir.path().join("saved"));
    fs::write(&path, Vec::from_iter(words.into_iter().flat_map(u32::to_le_bytes))).unwrap();
    let load = || {
        let mut loaded = begin(CHAT, &model).keep_checkpoints(true);
        loaded.load(&path, &mut ()).map(|()| loaded).unwrap()
    };
    let mut edited = after(load(), &["Wrong"]);
    edited.undo().unwrap();
    assert!(edited.undo().is_err() && edited.set_system(None, &mut ()).is_err());
    let mut edited = after(edited, &["A", "Wrong"]);
    edited.undo().unwrap();
    assert!(matches!(edited.undo(), Err(Error::Edit { .. })));
    assert_same(&model, &edited, &after(load(), &["A"]));
}

#[test]
fn checkpoints_stay_within_the_budget_and_else_go_beside_the_session_file() {
    let dir = recurrent();
    let options = Options::default().threads(1).context(100);
    let floor = waste_model::Plan::for_container(dir.path(), &options).unwrap().floor_bytes;
    let model = Model::open(&dir, &options.budget(floor)).unwrap();
    for file in [None, Some(SessionFile::new(dir.path().join("saved")))] {
        let has_file = file.is_some();
        let conversation = Conversation::new(&model).unwrap().resumable(file);
        let mut conversation = after(conversation.keep_checkpoints(true), &["A"]);
        assert!(model.borrowed_bytes() <= model.plan().lendable_bytes);
        assert_eq!(ask(&mut conversation, Ask::Retry, &only_m(2)).prefill.tokens == 0, has_file);
    }
}

#[test]
fn checkpoints_are_given_up_when_the_conversation_needs_their_memory() {
    let dir = recurrent();
    let options = Options::default().precision(Precision::Exact).threads(1).context(200);
    let model = Model::open(&dir, &options.budget(64 << 20)).unwrap();
    let start = |keeps| after(Conversation::new(&model).unwrap().keep_checkpoints(keeps), &["A"]);
    let mut edited = start(true);
    let with_copies = model.borrowed_bytes();
    let loan = model.borrow(model.plan().lendable_bytes);
    ask(&mut edited, Ask::Continue, &only_m(2));
    drop(loan);
    assert!(model.borrowed_bytes() < with_copies);
    assert!(ask(&mut edited, Ask::Retry, &only_m(2)).prefill.tokens > 1);
    assert_same(&model, &edited, &start(false));
}
