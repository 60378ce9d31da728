//! Paused passes that outlast their process.

use std::fs;

use waste_model::{Logits, Prefixes, Segment, testing};

use super::{CancelAfter, Case, MIDDLE, others};

impl Case {
    pub(super) fn a_stored_pause_is_refused_only_for_impossible_choices(&self) {
        let (model, ids, folder) =
            (&self.model, &self.ids[..MIDDLE], self.dir.path().join("lists"));
        let mut prefixes = Prefixes::open(model, &folder, 1 << 30, &mut ()).unwrap();
        let (mut key, mut session) = (prefixes.key(), model.session().unwrap());
        key.extend(ids);
        for layer in 1..self.layers() {
            let segment = Segment::new(&mut session, ids).pausable(true);
            model.forward(&mut [segment], &mut CancelAfter(1)).unwrap_err();
            let mut pending = prefixes.start_progress_save(&mut session, &key);
            pending.write(Some(&session));
            assert!(prefixes.finish_save(pending));
            session.reset();
            prefixes.resume(&mut session, &key);
            assert_eq!(session.paused(), Some((ids, layer)));
        }

        // The choices are the last of the activations, which follow the tokens.
        let mut paths = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path());
        let path = paths.find(|path| path.extension() == Some("prefix".as_ref())).unwrap();
        let (mut file, tokens) = (fs::read(&path).unwrap(), bytemuck::cast_slice::<u32, u8>(ids));
        let start = file.windows(tokens.len()).position(|bytes| bytes == tokens).unwrap();
        let end = start + MIDDLE * (4 + model.plan().paused_token_bytes as usize);
        file[end - 8 * MIDDLE..end].fill(1);
        testing::correct_checksums(&mut file);
        fs::write(&path, file).unwrap();
        session.reset();
        prefixes.resume(&mut session, &key);
        // It may go on only if no layer has chosen yet, so that nothing reads them.
        model.forward(&mut [Segment::new(&mut session, ids).pausable(true)], &mut ()).unwrap();
        assert!(session.logits() == Some(self.logits(MIDDLE)));
    }

    pub(super) fn a_stored_pause_goes_on_with_its_checkpoints(&self) {
        // The pass overwrites every window.
        let (model, end) = (&self.model, MIDDLE + 21);
        let folder = self.dir.path().join("paused");
        let mut prefixes = Prefixes::open(model, folder, 1 << 30, &mut ()).unwrap();
        let (mut key, mut session) = (prefixes.key(), self.middle());
        key.extend(&self.ids[..end]);
        let pass = |session: &mut _, layers| {
            let segment = Segment::new(session, &self.ids[MIDDLE..end]).pausable(true);
            model.forward(&mut [segment], &mut CancelAfter(layers)).is_ok()
        };
        [26, 30].into_iter().for_each(|position| session.checkpoint_at(position).unwrap());
        assert!(!pass(&mut session, self.layers() - 1));
        let mut pending = prefixes.start_progress_save(&mut session, &key);
        pending.write(Some(&session));
        assert!(prefixes.finish_save(pending));

        let mut resume = || {
            let mut session = model.session().unwrap();
            assert_eq!(prefixes.restore(&mut session, &key).unwrap(), MIDDLE);
            [30, 35].into_iter().for_each(|position| session.checkpoint_at(position).unwrap());
            prefixes.resume(&mut session, &key);
            session
        };
        self.assert_holds(&mut resume(), MIDDLE);
        let mut session = resume();
        model.eval(&mut self.middle(), &others(9), &mut ()).unwrap();
        assert!(pass(&mut session, 1) && session.logits() == Some(self.logits(end)));
        assert!(prefixes.save(&mut session, &key, Logits::None));
        self.assert_holds(&mut session, end);

        // Only the checkpoint that both passes were taking is whole.
        let len = prefixes.restore(&mut session, &key.prefix(37)).unwrap();
        assert_eq!(len, if model.plan().recurrent_bytes == 0 { 36 } else { 30 });
        self.assert_holds(&mut session, len);
    }
}
