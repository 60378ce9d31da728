//! Paused passes that outlast their process.

use waste_model::{Logits, Prefixes, Segment};

use super::{CancelAfter, Case, MIDDLE, others};

impl Case {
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
