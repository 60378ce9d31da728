//! A conversation that is edited, stopped and restarted stays the same as its session file.

use std::fs;
use std::path::Path;

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use waste_model::{Ask, Conversation, Error, Model, Options, Precision, SessionFile};

use crate::dropping::{CHAT, RAW, assert_same, begin, go_on, granite, only_m, open};
use crate::editing::{Cancel, after, recurrent, windowed};

fn restart<'m>(model: &'m Model, path: &Path) -> Conversation<'m> {
    let mut loaded =
        begin(CHAT, model).resumable(Some(SessionFile::new(path))).keep_checkpoints(true);
    loaded.load(path, &mut ()).map(|()| loaded).unwrap()
}

#[test]
fn any_series_of_edits_gives_the_conversation_of_the_turns_that_are_left() {
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    for dir in [granite(None), recurrent(), windowed()] {
        let options = Options::default().precision(Precision::Exact).threads(1).context(200);
        let model = Model::open(&dir, &options.budget(64 << 20)).unwrap();
        let path = dir.path().join("saved");
        after(begin(CHAT, &model), &["A"]).save(&path, &mut ()).unwrap();
        let mut edited = restart(&model, &path);
        // Each turn has its message and the length of its reply.
        let (mut system, mut turns) = ("Be brief.", vec![("A", 2)]);
        for step in 0..22 {
            let (last, tokens) = (turns.len() - 1, 1 + random.next_u32() as usize % 3);
            let message = ["B", "Longer"][random.next_u32() as usize % 2];
            let ask = match random.next_u32() % 7 {
                0 | 1 if last < 2 => Some(Ask::Message(message)),
                2 => Some(Ask::Retry),
                3 if turns[last].1 < 4 => Some(Ask::Continue),
                0 | 1 | 4 if last > 0 => {
                    assert_eq!(edited.undo().unwrap(), turns.pop().unwrap().0);
                    None
                }
                5 => {
                    system = message;
                    edited.set_system(Some(system), &mut ()).unwrap();
                    None
                }
                _ => {
                    edited = restart(&model, &path);
                    None
                }
            };
            if let Some(ask) = ask {
                let outcome = match random.next_u32() % 3 {
                    0 => edited.ask(ask, &only_m(tokens), &mut Cancel, go_on),
                    _ => edited.ask(ask, &only_m(tokens), &mut (), go_on),
                };
                match (outcome.map(|reply| reply.tokens.len()), ask) {
                    (Err(Error::Cancelled), _) => continue,
                    (added, Ask::Message(_)) => turns.push((message, added.unwrap())),
                    (added, Ask::Retry) => turns[last].1 = added.unwrap(),
                    (added, _) => turns[last].1 += added.unwrap(),
                }
            }
            edited.save_turn(&mut ()).unwrap();
            if step % 4 == 1 {
                let mut expected = begin(CHAT, &model).system(system);
                for &(message, tokens) in &turns {
                    expected.say(message, &only_m(tokens), &mut (), go_on).unwrap();
                }
                assert_same(&model, &restart(&model, &path), &expected);
            }
        }
    }
}

#[test]
fn a_stopped_prompt_goes_on_as_the_start_of_a_longer_one() {
    for dir in [granite(None), recurrent(), windowed()] {
        let options = Options::default().precision(Precision::Exact).threads(1).context(200);
        let model = Model::open(&dir, &options.budget(64 << 20)).unwrap();
        let (path, short) = (dir.path().join("saved"), "x".repeat(20));
        let long = format!("{short}yy");
        let expected = after(begin(RAW, &model), &["A", &long]);
        for is_restarted in [false, true] {
            after(begin(RAW, &model), &["A"]).save(&path, &mut ()).unwrap();
            let mut found = restart(&model, &path);
            let stopped = found.say(&short, &only_m(2), &mut Cancel, go_on);
            assert!(matches!(stopped, Err(Error::Cancelled)));
            if is_restarted {
                found = restart(&model, &path);
            }
            let found = after(found, &[&long]);
            assert_same(&model, &found, &expected);
        }
        // The copy of the state that is made beside a paused batch leads back to the turn.
        let mut found = after(begin(RAW, &model).resumable(None), &["A"]);
        for text in [&short, &long] {
            assert!(found.say(text, &only_m(2), &mut Cancel, go_on).is_err());
        }
        assert_same(&model, &after(found, &["B"]), &after(begin(RAW, &model), &["A", "B"]));
    }
}

/// Writes a file of version 1 in which no token has been through the model, so that it has no floats.
fn save_as_version_1(conversation: &Conversation, path: &Path) {
    conversation.save(path, &mut ()).unwrap();
    let (tokens, note) = (conversation.tokens(), br#"{"raw":false,"system":"Be brief."}"#);
    let counts = [tokens.len() as u32, 0, 0, 0, note.len() as u32];
    // Both versions start with the same mark, their number and the fingerprint.
    let mut bytes = fs::read(path).unwrap()[..44].to_vec();
    bytes[8] = 1;
    bytes.extend(counts.iter().chain(tokens).flat_map(|word| word.to_le_bytes()).chain(*note));
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    fs::write(path, bytes).unwrap();
}

#[test]
fn a_file_of_version_1_takes_each_edit() {
    let dir = granite(None);
    let (model, path) = (open(&dir, 200), dir.path().join("saved"));
    let saved = after(begin(CHAT, &model), &["A", "B"]);
    let check = |edit: &dyn Fn(&mut Conversation), expected: &Conversation| {
        save_as_version_1(&saved, &path);
        let mut loaded = restart(&model, &path);
        edit(&mut loaded);
        loaded.save_turn(&mut ()).unwrap();
        assert_same(&model, &restart(&model, &path), expected);
    };
    check(&|own| assert_eq!(own.undo().unwrap(), "B"), &after(begin(CHAT, &model), &["A"]));
    let other = after(begin(CHAT, &model).system("S"), &["A", "B"]);
    check(&|own| own.set_system(Some("S"), &mut ()).unwrap(), &other);
    let retry = |own: &mut Conversation| {
        assert!(own.ask(Ask::Retry, &only_m(1), &mut Cancel, go_on).is_err());
        assert_eq!(restart(&model, &path).tokens(), saved.tokens());
        for ask in [Ask::Retry, Ask::Continue] {
            own.ask(ask, &only_m(1), &mut (), go_on).unwrap();
        }
    };
    check(&retry, &saved);
}
