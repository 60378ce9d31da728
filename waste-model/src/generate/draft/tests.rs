//! Compares drafts of various lengths, which go wrong at various places, with single steps.

use waste_format::synth::{self, Shape};

use super::Drafter;
use crate::{Backend, Model, Options, Precision};

#[test]
fn a_draft_gives_the_bits_of_single_steps_wherever_it_goes_wrong() {
    let text: Vec<u32> = (0..64).map(|i| (i * i * 7 + i * 13 + 5) % 256).collect();
    for shape in [Shape::Tiny, Shape::TinyLinear, Shape::TinyGranite] {
        let dir = tempfile::tempdir().unwrap();
        synth::write(dir.path(), &shape.config(), &shape.settings(), 1).unwrap();
        let fast =
            Backend::available().into_iter().map(|backend| Options::default().backend(backend));
        for options in fast.chain([Options::default().precision(Precision::Exact)]) {
            let model = Model::open(&dir, &options.clone().threads(2)).unwrap();
            let [mut plain, mut drafted] = [(); 2].map(|()| model.session().unwrap());
            let mut drafter = Drafter::new(&model).unwrap();
            for (count, right) in [(2, 1), (2, 2), (16, 16), (16, 5), (3, 2), (7, 1), (1, 1)] {
                let start = plain.tokens().len();
                drafter.tokens = [&text[start..start + right], &vec![0; count - right]].concat();
                drafter.pass_len = count;
                let choose = |logits: &[f32]| {
                    let token = text[plain.tokens().len()];
                    let expected = model.eval(&mut plain, &[token], &mut ()).unwrap();
                    assert!(logits == expected, "{shape:?}, {right} of {count}, {options:?}");
                    Some(text[plain.tokens().len()])
                };
                drafter.step(&model, &mut drafted, &mut (), choose).unwrap();
                assert_eq!(drafted.tokens(), &text[..start + right]);
                assert!(drafted.logits() == plain.logits());
            }
        }
    }
}
