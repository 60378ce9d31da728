//! The stored samples of trellis codes, whose meaning no release may change.

use std::fs;
use std::path::Path;

use waste_format::Container;
use waste_model::{Backend, Model, Options, Precision};

use crate::support::{experts, tensor};

/// Between them they have several bands, every size of block, padded rows and column scales. The
/// checksums are of the plain decoder's weights, and the logits are those of the same weights in F32.
#[test]
fn the_samples_keep_their_weights_and_their_logits() {
    for (name, checksum, expected) in [
        ("v2-t2", 0x47BD_8DB5, [-0.77809, -0.42432, 1.99456, 0.14308]),
        ("v2-t3", 0x9F15_9FCC, [3.70432, 0.62580, -0.29395, 0.14474]),
        ("v2-t4", 0x3238_0AAA, [-2.46197, 0.37723, 3.91129, -0.80647]),
    ] {
        let dir =
            Path::new(env!("CARGO_MANIFEST_DIR")).join("../waste-format/tests/samples").join(name);
        let container = Container::open(&dir).unwrap();
        let trunk = fs::read(container.trunk_path()).unwrap();
        let tensors =
            container.model().tensors().into_iter().map(|t| tensor(&container, &trunk, t));
        let weights = tensors.chain(experts(&container, 0)).flatten();
        let bytes: Vec<u8> = weights.flat_map(f32::to_le_bytes).collect();
        assert_eq!(crc32fast::hash(&bytes), checksum, "{name}");

        for backend in Backend::available() {
            let options =
                Options::default().precision(Precision::Exact).backend(backend).context(8);
            let model = Model::open(&dir, &options).unwrap();
            let mut session = model.session().unwrap();
            let logits = model.eval(&mut session, &[1, 5, 2], &mut ()).unwrap();
            let is_near = logits.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-4);
            assert!(is_near, "{name} on {}: {logits:?}", backend.name());
        }
    }
}
