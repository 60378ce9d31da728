//! Saves that add to a session file, and crashes in the middle of them.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use waste_model::format::synth::{self, Shape};
use waste_model::{Conversation, Model, Options, Session, testing};

const ROOTS: [Range<usize>; 2] = [4096..4128, 8192..8224];
const DATA_START: usize = 12288;

/// Where the blobs of a file lie, if it has been saved only once.
pub fn blobs(file: &[u8]) -> Range<usize> {
    DATA_START..u64::from_le_bytes(file[ROOTS[0].start + 8..][..8].try_into().unwrap()) as usize
}

/// The bytes that differ between two files, or that only the second has.
fn changed(before: &[u8], after: &[u8]) -> usize {
    let differing = before.iter().zip(after).filter(|(old, new)| old != new).count();
    differing + after.len().saturating_sub(before.len())
}

struct Case {
    dir: TempDir,
    model: Model,
    session: Session,
}

impl Case {
    fn new(shape: Shape) -> Self {
        let dir = tempfile::tempdir().unwrap();
        synth::write(dir.path(), &shape.config(), &shape.settings(), 1).unwrap();
        let model = Model::open(&dir, &Options::default().threads(1).context(400)).unwrap();
        Self { session: model.session().unwrap(), model, dir }
    }

    fn path(&self) -> PathBuf {
        self.dir.path().join("saved")
    }

    /// Adds so many tokens, saves, and returns the file.
    fn turn(&mut self, tokens: u32) -> Vec<u8> {
        let start = self.session.tokens().len() as u32;
        let tokens = Vec::from_iter((start..start + tokens).map(|at| at * 7 % 200));
        self.model.eval(&mut self.session, &tokens, &mut ()).unwrap();
        self.model.save_session(&self.session, &[], self.path(), &mut ()).unwrap();
        fs::read(self.path()).unwrap()
    }

    fn load(&self, path: &Path) -> Session {
        let mut loaded = self.model.session().unwrap();
        self.model.load_session(&mut loaded, path, &mut ()).unwrap();
        loaded
    }

    /// Checks that the file goes on exactly as the session does.
    fn assert_saved(&self) {
        let mut both = [self.load(&self.path()), self.session.try_clone().unwrap()];
        for each in &mut both {
            self.model.eval(each, &[9], &mut ()).unwrap();
        }
        assert!(both[0].tokens() == both[1].tokens() && both[0].logits() == both[1].logits());
    }

    /// The bytes of the state and the logits, and those of one position.
    fn sizes(&self) -> [usize; 2] {
        let (plan, vocab) = (self.model.plan(), self.model.manifest().model().vocab);
        [plan.recurrent_bytes as usize + 4 * vocab, plan.position_bytes as usize + 4]
    }
}

#[test]
fn a_turn_writes_its_own_rows_and_reuses_the_space_of_the_state() {
    for shape in [Shape::Tiny, Shape::TinyGranite] {
        let mut case = Case::new(shape);
        let ([state, position], mut before) = (case.sizes(), case.turn(250));
        for turn in 0..12 {
            // A session that has been loaded knows the file as well as the one that wrote it.
            if turn == 6 {
                case.session = case.load(&case.path());
            }
            let after = case.turn(2);
            assert!(changed(&before, &after) < state + 2 * position + 1500, "turn {turn}");
            before = after;
        }
        assert!(before.len() < DATA_START + 2 * state + 274 * position + 6000);
        case.assert_saved();
    }
}

#[test]
fn the_same_tokens_with_other_rows_are_written_anew() {
    let mut case = Case::new(Shape::TinyGranite);
    case.turn(40);
    case.turn(30);
    // Steps of decoding round in another way than a prefill does.
    let tokens = case.session.tokens().to_vec();
    for kept in [45, 0] {
        assert!(case.session.rewind(kept));
        for token in &tokens[kept..] {
            case.model.eval(&mut case.session, &[*token], &mut ()).unwrap();
        }
        case.turn(1);
        case.assert_saved();
    }
}

#[test]
fn an_image_and_a_long_note_are_written_once() {
    let dir = testing::vision_container();
    let model = Model::open(&dir, &Options::default().threads(1).vision(true)).unwrap();
    let path = dir.path().join("saved");
    let mut conversation = Conversation::raw(&model).unwrap().system("tide ".repeat(60_000));
    let picture = model.decode_image(&testing::bitmap([120, 100], 1)).unwrap();
    let image = model.encode_image(&picture, &mut ()).unwrap();
    let embeddings: &[u8] = bytemuck::cast_slice(&image.embeddings()[..16]);
    conversation.attach(image.clone());
    let [first, second] = ["One", "Two"].map(|text| {
        let generation = waste_model::Generation::new().max_tokens(1);
        let go_on = |_: waste_model::ReplyDelta| std::ops::ControlFlow::Continue(());
        conversation.say(text, &generation, &mut (), go_on).unwrap();
        conversation.save(&path, &mut ()).unwrap();
        fs::read(&path).unwrap()
    });
    assert!(changed(&first, &second) < 100_000);
    assert_eq!(second.windows(embeddings.len()).filter(|bytes| *bytes == embeddings).count(), 1);
}

/// A save writes its data, then one root, and then the other.
#[test]
fn a_save_that_is_torn_anywhere_leaves_a_whole_turn() {
    let mut case = Case::new(Shape::Tiny);
    let mut before = case.turn(5);
    let torn_path = case.dir.path().join("torn");
    for round in 0..5 {
        let (old, after) = (case.session.tokens().len(), case.turn(3));
        let held = |bytes: &[u8]| {
            fs::write(&torn_path, bytes).unwrap();
            case.load(&torn_path).tokens().len()
        };
        let overlay = |file: &mut Vec<u8>, part: Range<usize>| {
            file.resize(file.len().max(part.end), 0);
            file[part.clone()].copy_from_slice(&after[part]);
        };
        // Before the sync, the disk may have taken any part of the data.
        for cut in (DATA_START..after.len()).step_by(after.len() / 16) {
            for part in [DATA_START..cut, cut..after.len()] {
                let mut torn = before.clone();
                overlay(&mut torn, part);
                assert_eq!(held(&torn), old);
            }
        }
        let mut torn = before.clone();
        overlay(&mut torn, DATA_START..after.len());
        let mut roots = ROOTS;
        roots.rotate_left(usize::from(round == 3));
        for (number, root) in roots.into_iter().enumerate() {
            for end in (root.start..=root.end).step_by(4) {
                overlay(&mut torn, root.start..end);
                let counts = number == 1 || end == root.end;
                assert_eq!(held(&torn), if counts { old + 3 } else { old });
            }
            // The next save then finds a file whose roots differ, and writes the older one first.
            if (round, number) == (2, 0) {
                fs::write(case.path(), &torn).unwrap();
            }
        }
        before = fs::read(case.path()).unwrap();
    }
    case.assert_saved();
}

#[test]
fn damage_to_the_last_turn_is_not_taken_for_a_torn_save() {
    let mut case = Case::new(Shape::Tiny);
    let (first, sound) = (case.turn(5), case.turn(3));
    let load = |at: usize| {
        fs::write(case.path(), [&sound[..at], &[sound[at] ^ 1], &sound[at + 1..]].concat())
            .unwrap();
        let mut session = case.model.session().unwrap();
        case.model.load_session(&mut session, case.path(), &mut ()).map(|_| session.tokens().len())
    };
    for at in (first.len()..sound.len()).step_by(4001).chain([sound.len() - 1]) {
        assert!(load(at).unwrap_err().to_string().contains("damaged"));
    }
    assert!(ROOTS.iter().all(|root| load(root.start).unwrap() == 8));
}

#[test]
fn a_save_heals_a_damaged_file_unless_nothing_could_tell_it_of_the_damage() {
    let mut case = Case::new(Shape::TinyGranite);
    for sign in ["time", "failed load", "other session", "none"] {
        fs::write(case.path(), []).unwrap();
        let mut file = case.turn(5);
        let saved_at = case.path().metadata().unwrap().modified().unwrap();
        let in_rows = blobs(&file).end - 100;
        file[in_rows] ^= 1;
        fs::write(case.path(), file).unwrap();
        let time = if sign == "time" { std::time::UNIX_EPOCH } else { saved_at };
        fs::File::options().write(true).open(case.path()).unwrap().set_modified(time).unwrap();
        let path = case.path();
        match sign {
            "failed load" => drop(case.model.load_session(&mut case.session, &path, &mut ())),
            "other session" => case.session = case.session.try_clone().unwrap(),
            _ => {}
        }
        case.turn(1);
        // The last case shows that a save reads no earlier turn of a file that it knows.
        let loaded = case.model.load_session(&mut case.model.session().unwrap(), &path, &mut ());
        assert_eq!(loaded.is_ok(), sign != "none", "{sign}");
    }
}

#[test]
fn a_reader_never_sees_half_a_save() {
    let mut case = Case::new(Shape::Tiny);
    case.turn(1);
    let (path, Case { model, session, .. }) = (case.path(), &mut case);
    let model = &*model;
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            for token in 0..20 {
                model.eval(session, &[token], &mut ()).unwrap();
                model.save_session(session, &[], &path, &mut ()).unwrap();
            }
        });
        let mut loaded = model.session().unwrap();
        for _ in (0..200).take_while(|_| !writer.is_finished()) {
            model.load_session(&mut loaded, &path, &mut ()).unwrap();
            assert!(loaded.tokens()[1..].iter().copied().eq(0..loaded.tokens().len() as u32 - 1));
        }
    });
}

#[cfg(unix)]
#[test]
fn a_save_in_place_respects_links_and_keeps_the_file_private() {
    use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

    let mut case = Case::new(Shape::Tiny);
    let [real, backup] = ["real", "backup"].map(|name| case.dir.path().join(name));
    case.turn(5);
    fs::rename(case.path(), &real).unwrap();
    symlink(&real, case.path()).unwrap();
    fs::set_permissions(&real, fs::Permissions::from_mode(0o644)).unwrap();
    let inode = real.metadata().unwrap().ino();
    let second = case.turn(1);
    assert_eq!(
        (real.metadata().unwrap().ino(), real.metadata().unwrap().mode() & 0o777),
        (inode, 0o600)
    );

    fs::hard_link(&real, &backup).unwrap();
    case.turn(1);
    assert!(fs::read(&backup).unwrap() == second && case.path().is_symlink());
    case.assert_saved();

    // Nothing of a forgotten sequence stays.
    let inode = real.metadata().unwrap().ino();
    case.session.reset();
    case.model.eval(&mut case.session, &[99], &mut ()).unwrap();
    assert!(case.turn(1).len() < second.len() && real.metadata().unwrap().ino() != inode);
}
