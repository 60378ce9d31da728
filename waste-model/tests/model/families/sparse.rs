//! The work of sparse attention, as the profile counts it.

use waste_model::format::{Settings, synth};
use waste_model::{Model, Phase};

use super::{ids, options};
use crate::state::sparse_families;

#[test]
fn only_the_indexer_works_more_as_the_context_grows() {
    // Each model has one layer that chooses 8 positions, with 4 queries of 16 from 32 inputs. Qwen's
    // queries come from the matrix of its keys, so they are never skipped.
    for (family, block, skipped) in [("glm_moe_dsa", 1, (4 * 16 + 4) * 32), ("qwen4_exp", 4, 0)] {
        let dir = tempfile::tempdir().unwrap();
        synth::write(&dir, &sparse_families::config(family), &Settings::default(), 1).unwrap();
        let model = Model::open(&dir, &options()).unwrap();
        let mut session = model.session().unwrap();
        let [full, longer, longest] = [8, 12, 24].map(|positions| {
            let before_last = positions - 1 - session.tokens().len() as u32;
            model.eval(&mut session, &ids(before_last, 7), &mut ()).unwrap();
            let before = model.profile();
            model.eval(&mut session, &[5], &mut ()).unwrap();
            let work = model.profile().since(&before);
            [Phase::Attention, Phase::Trunk, Phase::Indexer]
                .map(|phase| work.get(phase).multiply_adds)
        });
        let [attention, trunk, indexer] = full;
        assert_eq!(indexer, 0, "{family}");
        assert_eq!(longer, [attention, trunk + skipped, 12 / block * 4 * 16], "{family}");
        assert_eq!(longest, [attention, trunk + skipped, 24 / block * 4 * 16], "{family}");
    }
}
