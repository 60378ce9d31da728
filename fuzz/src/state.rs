//! The targets for session files, prefix checkpoints and hotlists.

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::LazyLock;

use tempfile::TempDir;
use waste_cache::Hotlist;
use waste_model::{
    Generation, Generator, Logits, Model, Observer, Prefixes, Progress, Segment, Session,
    SessionFile, Stage, testing,
};

use crate::edits::Input;
use crate::models::{CONTAINERS, Files, IMAGE, folder, options, read, weights};

const TOKENS: [u32; 4] = [1, 318, 318, 2];
/// The tokens of a batch after those, and of the pass that is paused after that batch.
const BATCH: [u32; 2] = [3, 4];
const PAUSED: [u32; 3] = [5, 6, 7];

static MODEL: LazyLock<(Model, TempDir)> = LazyLock::new(|| {
    let dir = weights(&CONTAINERS[0]);
    (Model::open(&dir, &options().chunk(17)).unwrap(), dir)
});

/// A session that has evaluated [`TOKENS`], with an image among them.
fn session_with_prompt(model: &Model) -> Session {
    let mut session = model.session().unwrap();
    let image = model.encode_image(&model.decode_image(IMAGE).unwrap(), &mut ()).unwrap();
    session.attach(1, image).unwrap();
    model.eval(&mut session, &TOKENS, &mut ()).unwrap();
    session
}

/// A session file in the C engine's format, which holds one position with every float 0.
fn c_engine_session() -> Vec<u8> {
    let header = [0x5341_4457_u32, 1, 4, 128, 3, 32, 4, 4, 32, 16, 32, 2, 1, 0, 0, 0];
    let words = [&header[..], &vec![0; 3 * 3 * 32 * (32 + 9)], &[1], &[0; 80 + 128]].concat();
    words.into_iter().flat_map(u32::to_le_bytes).collect()
}

/// A session file of version 1 with the fingerprint of `ours`. It holds what the C engine's does.
fn session_of_version_1(ours: &[u8]) -> Vec<u8> {
    let numbers = [2_u32, 1, 0, 0, 4, 1, 2].map(u32::to_le_bytes).concat();
    let floats = vec![0; 4 * (3 * 3 * 32 * (32 + 9) + 80)];
    let mut file =
        [&ours[..8], &[1, 0, 0, 0], &ours[12..44], &numbers, b"null", &floats, &[0; 4]].concat();
    testing::correct_checksums(&mut file);
    file
}

/// Stops a pass after so many layers.
struct StopAfter(usize);

impl Observer for StopAfter {
    fn progress(&mut self, progress: Progress) -> ControlFlow<()> {
        let left = self.0.checked_sub(usize::from(progress.stage == Stage::Forward));
        self.0 = left.map_or(ControlFlow::Break(()), ControlFlow::Continue)?;
        ControlFlow::Continue(())
    }
}

/// Loads the file at `path`, and works on a prompt for so many layers. That work is saved there.
fn work_on_prompt(model: &Model, path: &Path, layers: usize) -> waste_model::Result<()> {
    let mut generator = Generator::new(model)?.resumable(Some(SessionFile::new(path)));
    generator.load(path, &mut ())?;
    let (generation, mut observer) = (Generation::new().max_tokens(1), StopAfter(layers));
    generator.generate(&[5; 33], &generation, &mut observer, |_| ControlFlow::Continue(()))?;
    generator.save_turn(&mut ())
}

/// A session file or a prefix checkpoint is refused and changes nothing, or evaluation can
/// continue from it. An input that starts with 255 is for a reply that the server keeps for its page.
pub fn session(data: &[u8]) {
    if let [u8::MAX, edits @ ..] = data {
        return crate::page_replies::stored_reply(Input(edits));
    }
    static VALID: LazyLock<Files> = LazyLock::new(|| {
        let (model, dir) = (&MODEL.0, folder([("c-engine", c_engine_session())]));
        model
            .load_session(&mut model.session().unwrap(), dir.path().join("c-engine"), &mut ())
            .unwrap();
        model
            .save_session(&session_with_prompt(model), &[3], dir.path().join("ours"), &mut ())
            .unwrap();
        let [ours, old, unfinished] =
            ["ours", "old", "unfinished"].map(|name| dir.path().join(name));
        fs::write(&old, session_of_version_1(&fs::read(&ours).unwrap())).unwrap();
        model.load_session(&mut model.session().unwrap(), old, &mut ()).unwrap();
        fs::copy(ours, &unfinished).unwrap();
        work_on_prompt(model, &unfinished, 6).unwrap_err();
        let mut prefixes = Prefixes::open(model, &dir, 1 << 30, &mut ()).unwrap();
        let mut key = prefixes.key();
        key.extend(&TOKENS);
        let mut session = session_with_prompt(model);
        prefixes.save(&mut session, &key, Logits::Last);
        key.extend(&[&BATCH[..], &PAUSED].concat());
        model.eval(&mut session, &BATCH, &mut ()).unwrap();
        session.checkpoint_at(key.tokens().len() - 1).unwrap();
        let segment = Segment::new(&mut session, &PAUSED).pausable(true);
        model.forward(&mut [segment], &mut StopAfter(3)).unwrap_err();
        prefixes.start_progress_save(&mut session, &key).write(Some(&session));
        read(dir.path()).into_iter().filter(|(_, bytes)| !bytes.is_empty()).collect()
    });
    let (model, mut input, dir) = (&MODEL.0, Input(data), folder(&*VALID));
    let (name, valid) = *input.pick(&Vec::from_iter(&*VALID));
    // Edits favour the start of what they are given, which may be a root or some part of the index.
    let mut start = 0;
    if valid.starts_with(b"WASTESES\x02") {
        let index = u64::from_le_bytes(valid[4104..4112].try_into().unwrap()) as usize;
        start = *input.pick(&[0, 4096, index, index + 200, index + 400]).min(&valid.len());
    }
    let (path, mut bytes) =
        (dir.path().join(name), [&valid[..start], &input.patch(&valid[start..])].concat());
    // The checksums are corrected, so that the damage reaches the code behind those checks.
    if name != "c-engine" {
        testing::correct_checksums(&mut bytes);
    }
    fs::write(&path, bytes).unwrap();

    let mut session = model.session().unwrap();
    if name.ends_with(".prefix") {
        let mut prefixes = Prefixes::open(model, &dir, 1 << 30, &mut ()).unwrap();
        let mut key = prefixes.key();
        key.extend(&[&TOKENS[..], &BATCH, &PAUSED].concat());
        for key in [key.prefix(TOKENS.len() + 1), key] {
            let len = prefixes.restore(&mut session, &key).unwrap();
            assert_eq!(len, session.tokens().len());
            session.checkpoint_at(key.tokens().len() - 1).unwrap();
            prefixes.resume(&mut session, &key);
            let rest = Segment::new(&mut session, &key.tokens()[len..]).pausable(true);
            let _ = model.forward(&mut [rest], &mut ());
        }
    } else {
        model.eval(&mut session, &[7], &mut ()).unwrap();
        if model.load_session(&mut session, &path, &mut ()).is_err() {
            assert!(session.tokens() == [7] && session.logits().is_some());
        } else if name == "unfinished" {
            let _ = work_on_prompt(model, &path, 4);
        }
    }
    let _ = model.eval(&mut session, &[318], &mut ());
}

/// A hotlist never keeps a model from opening, and one that is accepted survives a round trip.
pub fn hotlist(data: &[u8]) {
    static VALID: LazyLock<Vec<u8>> = LazyLock::new(|| {
        session_with_prompt(&MODEL.0);
        MODEL.0.save_hotlist().unwrap();
        fs::read(MODEL.1.path().join(Hotlist::FILE_NAME)).unwrap()
    });
    let bytes = Input(data).patch(&VALID);
    if let Ok(hotlist) = Hotlist::parse(&bytes) {
        assert_eq!(Hotlist::parse(&hotlist.to_bytes()).unwrap().to_bytes(), hotlist.to_bytes());
        let dir = folder([("hot", bytes)]);
        let model = Model::open(&MODEL.1, &options().hotlist(dir.path().join("hot"))).unwrap();
        model.eval(&mut model.session().unwrap(), &[1], &mut ()).unwrap();
        model.save_hotlist().unwrap();
    }
}
