//! Session files and the prefix cache.

use std::fs;
use std::path::PathBuf;

use waste_model::{Error, Logits, Model, Prefixes, Session, testing};

use super::{Case, MIDDLE, exact, others};
use crate::saves::blobs;

/// The bytes of an empty note, which is the last blob of a new file.
const NOTE_BYTES: usize = "null".len();

impl Case {
    fn save(&self, session: &Session) -> PathBuf {
        let path = self.dir.path().join("saved.session");
        // A new file has its blobs in a known order.
        fs::write(&path, []).unwrap();
        self.model.save_session(session, &[], &path, &mut ()).unwrap();
        path
    }

    /// Saves `session`, and loads the file into one that has held other tokens.
    pub(super) fn through_file(&self, session: &Session) -> Session {
        let mut loaded = self.model.session().unwrap();
        self.model.eval(&mut loaded, &others(2), &mut ()).unwrap();
        self.model.load_session(&mut loaded, self.save(session), &mut ()).unwrap();
        loaded
    }

    pub(super) fn a_file_fits_any_context_and_the_plan(&self) {
        let mut early = self.model.session().unwrap();
        self.model.eval(&mut early, &self.ids[..3], &mut ()).unwrap();
        self.assert_holds(&mut self.through_file(&early), 3);

        let path = self.save(&self.middle);
        let short = Model::open(&self.dir, &exact().context(MIDDLE + 4)).unwrap();
        let mut session = short.session().unwrap();
        short.load_session(&mut session, &path, &mut ()).unwrap();
        let logits = short.eval(&mut session, &self.ids[MIDDLE..MIDDLE + 4], &mut ()).unwrap();
        assert!(logits == self.logits(MIDDLE + 4));

        // After whole blocks, and with every window full, the plan's figures are exact.
        let (mut session, plan) = (self.middle(), self.model.plan());
        self.model.eval(&mut session, &self.ids[MIDDLE..24], &mut ()).unwrap();
        let rest = 4 * 24 + NOTE_BYTES + 4 * self.logits(1).len();
        let floats = (blobs(&fs::read(self.save(&session)).unwrap()).len() - rest) as u64;
        assert_eq!(floats, 24 * plan.position_bytes + plan.recurrent_bytes);
        assert!(plan.session_bytes(24) > floats && plan.session_bytes(70) == plan.state_bytes);
    }

    pub(super) fn a_damaged_file_is_an_error(&self) {
        let (path, mut session) = (self.save(&self.middle), self.middle());
        let sound = fs::read(&path).unwrap();
        let blobs = blobs(&sound);
        let seal = |mut bytes: Vec<u8>| {
            testing::correct_checksums(&mut bytes);
            bytes
        };
        let set =
            |at: usize, word: u32| [&sound[..at], &word.to_le_bytes(), &sound[at + 4..]].concat();
        let ids: &[u8] = bytemuck::cast_slice(&self.ids[..MIDDLE]);
        let tokens = sound.windows(ids.len()).position(|window| window == ids).unwrap();
        // The index starts with the width, whether there are logits, and the number of runs.
        let (seen, last_token) = (blobs.end + 12, tokens + 4 * (MIDDLE - 1));
        let mut load = |bytes: Vec<u8>| {
            fs::write(&path, bytes).unwrap();
            self.model.load_session(&mut session, &path, &mut ()).map(|_| session.try_clone())
        };
        for damaged in [
            sound[..sound.len() / 2].to_vec(),
            set(blobs.start.midpoint(blobs.end), 7),
            seal(set(seen, MIDDLE as u32 - 2)),
            seal(set(last_token, 270)),
        ] {
            assert!(matches!(load(damaged), Err(Error::Session { .. })));
        }

        // Only a file with a fitting checksum gets this far. Its results mean nothing.
        let fill = |value: f32| {
            let mut bytes = sound.clone();
            for floats in [blobs.start..tokens, tokens + ids.len()..blobs.end - NOTE_BYTES] {
                bytes[floats]
                    .chunks_mut(4)
                    .for_each(|float| float.copy_from_slice(&value.to_le_bytes()));
            }
            bytes
        };
        for body in [fill(f32::NAN), fill(f32::MAX), set(last_token, Session::UNKNOWN_TOKEN)] {
            let outcome = load(seal(body))
                .and_then(|session| self.model.eval(&mut session?, &others(4), &mut ()).map(drop));
            assert!(matches!(outcome, Ok(()) | Err(Error::NotFinite { .. })), "{outcome:?}");
        }
    }

    pub(super) fn a_prompt_goes_on_from_each_checkpoint(&self) {
        let (model, folder) = (&self.model, self.dir.path().join("prefixes"));
        let open = || Prefixes::open(model, &folder, 1 << 30, &mut ()).unwrap();
        let key = |prefixes: &Prefixes, tokens: &[u32]| {
            let mut key = prefixes.key();
            key.extend(tokens);
            key
        };
        // Two saves give two entries of rows, which meet in the middle of a block.
        let (mut prefixes, mut session) = (open(), model.session().unwrap());
        [3, 16, 17, 38].into_iter().for_each(|position| session.checkpoint_at(position).unwrap());
        for call in [0..13, 13..41] {
            model.eval(&mut session, &self.ids[call.clone()], &mut ()).unwrap();
            let key = key(&prefixes, &self.ids[..call.end]);
            assert!(prefixes.save(&mut session, &key, Logits::Last));
        }
        self.assert_holds(&mut session, 41);

        drop(prefixes);
        let mut prefixes = open();
        for (common, checkpoint) in [(7, 3), (14, 13), (16, 16), (30, 17), (39, 38), (41, 41)] {
            let key = key(&prefixes, &[&self.ids[..common], &[260]].concat());
            let reused = if model.plan().recurrent_bytes == 0 { common } else { checkpoint };
            assert_eq!(prefixes.restore(&mut session, &key).unwrap(), reused);
            self.assert_holds(&mut session, reused);
        }
    }
}
