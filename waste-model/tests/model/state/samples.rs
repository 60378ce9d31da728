//! Stored sessions and checkpoints, which pin the layout of strided rows and of windows of rows.
//!
//! Each sample has seen [`SEEN`] tokens. Its checkpoints were saved after 5, 6 and all of those, so
//! that one entry of rows ends no block.

use std::fs;
use std::path::{Path, PathBuf};

use waste_model::{Model, Prefixes, Session};

use super::exact;
use crate::saves::blobs;
use crate::support::{distance, record};

const IDS: [u32; 19] = [3, 14, 15, 9, 2, 6, 5, 3, 5, 8, 9, 7, 9, 3, 2, 3, 8, 4, 6];
/// It lies inside a block, with every window full and more blocks than an indexer chooses.
const SEEN: usize = 14;

fn samples() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples")
}

fn check(family: &str, container: &str) {
    let (sample, scratch) = (samples().join(family), tempfile::tempdir().unwrap());
    let model = Model::open(samples().join(container), &exact()).unwrap();
    let expected = record(&model, &mut model.session().unwrap(), &IDS).logits;
    let assert_holds = |session: &mut Session, len: usize| {
        assert_eq!(session.tokens(), &IDS[..len]);
        let found = record(&model, session, &IDS[len..]).logits;
        assert!(distance(&found, &expected[expected.len() / IDS.len() * len..]) < 5e-4);
    };
    let mut session = model.session().unwrap();
    model.load_session(&mut session, sample.join("v1.session"), &mut ()).unwrap();
    assert_holds(&mut session, SEEN);

    // Misread keys might still choose the same blocks, so the floats are compared too.
    let [new, old] = ["new", "old"].map(|name| scratch.path().join(name));
    model.load_session(&mut session, sample.join("v1.session"), &mut ()).unwrap();
    model.save_session(&session, &[], &old, &mut ()).unwrap();
    session.reset();
    model.eval(&mut session, &IDS[..SEEN], &mut ()).unwrap();
    model.save_session(&session, &[], &new, &mut ()).unwrap();
    let [new, old] = [new, old].map(|path| {
        let bytes = fs::read(path).unwrap();
        bytemuck::pod_collect_to_vec::<u8, f32>(&bytes[blobs(&bytes)])
    });
    assert!(distance(&new, &old) < 5e-4);

    for file in sample.join("prefixes-v1").read_dir().unwrap().map(Result::unwrap) {
        fs::copy(file.path(), scratch.path().join(file.file_name())).unwrap();
    }
    let mut prefixes = Prefixes::open(&model, &scratch, 1 << 20, &mut ()).unwrap();
    for (len, checkpoint) in [(6, 5), (SEEN, 6), (SEEN + 1, SEEN)] {
        let mut key = prefixes.key();
        key.extend(&IDS[..len]);
        prefixes.restore(&mut session, &key).unwrap();
        assert_holds(&mut session, checkpoint);
    }
}

#[test]
fn compressed_attention_still_opens() {
    check("deepseek_v4", "../../../waste-format/tests/samples/v3-sparse");
}

#[test]
fn sparse_mla_with_a_pooled_indexer_still_opens() {
    check("glm5_next", "glm5_next/model");
}

#[test]
fn sparse_gqa_with_an_ngram_table_still_opens() {
    check("qwen4_exp", "qwen4_exp/model");
}
