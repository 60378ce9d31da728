//! Checkpoints serve runs of their own width, and narrower ones.

use super::progress::restart;
use super::*;
use crate::support::{distance, record};

fn samples() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples")
}

fn copy_of(sample: &str) -> TempDir {
    let folder = tempdir().unwrap();
    for file in files(&samples().join(sample)) {
        fs::copy(&file, folder.path().join(file.file_name().unwrap())).unwrap();
    }
    folder
}

fn at(container: impl AsRef<Path>, bits: KvBits) -> Model {
    let options = Options::default().threads(1).precision(Precision::Exact);
    Model::open(container, &options.kv_bits(bits)).unwrap()
}

#[test]
fn a_wider_run_never_uses_what_a_narrower_one_computed() {
    for shape in [Shape::Tiny, Shape::TinyGranite] {
        let ((dir, wide), folder, tokens) = (exact(shape), tempdir().unwrap(), ids(20, 1));
        let (models, mut sizes) = ([at(&dir, KvBits::I8), at(&dir, KvBits::F16), wide], vec![0]);
        for model in &models {
            let mut prefixes = on_disk(model, &folder);
            assert!(run(model, &mut prefixes, &tokens, &[]) == (0, cold(model, &tokens)));
            sizes.push(prefixes.disk_bytes());
        }
        assert!(sizes.windows(2).map(|pair| pair[1] - pair[0]).is_sorted_by(|a, b| a < b));
        // An earlier release reads only version 1, which therefore holds only the widest run's.
        let versions = files(folder.path()).into_iter().map(|file| fs::read(file).unwrap()[8]);
        assert_eq!(versions.filter(|&version| version == 1).count(), 2);

        let longer = ids(21, 1);
        for model in &models {
            assert!(
                run(model, &mut on_disk(model, &folder), &longer, &[])
                    == (20, cold(model, &longer))
            );
        }
    }
}

#[test]
fn checkpoints_of_version_1_are_rounded_for_a_narrower_run() {
    let (container, tokens) = (samples().join("model"), [1, 2, 3, 4, 5, 6]);
    let wide = cold(&at(&container, KvBits::F32), &tokens);
    for (bits, limit) in [(KvBits::F16, 2e-3), (KvBits::I8, 2e-2)] {
        let (model, folder) = (at(&container, bits), copy_of("prefixes-v1"));
        let mut prefixes = on_disk(&model, &folder);
        prefixes.set_memory(PLENTY);
        assert_eq!(run(&model, &mut prefixes, &tokens[..5], &[]).0, 5);
        assert_eq!(files(folder.path()).len(), 3);

        let (_, mut from_file, _) = restart(&model, &copy_of("prefixes-v1"), &tokens);
        let logits = model.eval(&mut from_file, &tokens[5..], &mut ()).unwrap();
        assert!(distance(logits, &wide) < limit);
        // The copies in RAM are narrow already.
        files(folder.path()).iter().for_each(|file| fs::remove_file(file).unwrap());
        assert!(run(&model, &mut prefixes, &tokens, &[]) == (5, logits.to_vec()));
    }
}

/// Each sample has a checkpoint after 6 tokens, and the progress after 9. The one with two layers also
/// has a pass over the next 5, which is paused between them.
#[test]
fn stored_checkpoints_of_version_2_still_open() {
    const IDS: [u32; 19] = [3, 14, 15, 9, 2, 6, 5, 3, 5, 8, 9, 7, 9, 3, 2, 3, 8, 4, 6];
    for (family, container, bits) in [
        ("deepseek_v4", "../../../waste-format/tests/samples/v3-sparse", KvBits::I8),
        ("qwen4_exp", "qwen4_exp/model", KvBits::F16),
    ] {
        let [model, wide] = [bits, KvBits::F32].map(|bits| at(samples().join(container), bits));
        let [expected, unrounded] =
            [&model, &wide].map(|model| record(model, &mut model.session().unwrap(), &IDS).logits);
        // Another processor may round a few numbers the other way.
        let limit = 5e-4 + distance(&expected, &unrounded);
        let assert_goes_on = |session: &mut Session| {
            let len = session.tokens().len();
            let found = record(&model, session, &IDS[len..]).logits;
            assert!(distance(&found, &expected[expected.len() / IDS.len() * len..]) < limit);
        };
        let folder = copy_of(&format!("{family}/prefixes-v2"));
        let (_, mut session, _) = restart(&model, &folder, &IDS[..8]);
        assert_eq!(session.tokens().len(), 6);
        assert_goes_on(&mut session);

        let (_, mut session, _) = restart(&model, &folder, &IDS);
        let paused = (family == "qwen4_exp").then_some((&IDS[9..14], 1));
        assert_eq!((session.tokens().len(), session.paused()), (9, paused));
        assert!(one_layer(&model, vec![(&mut session, &IDS[9..14])]));
        assert_goes_on(&mut session);
    }
}
