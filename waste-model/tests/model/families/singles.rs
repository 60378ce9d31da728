//! A pass over many sessions that add one token each, as a batch runs it.

use serde_json::json;
use waste_model::format::{Settings, synth};
use waste_model::{Model, Precision, Segment};

use super::{configs, ids, options};
use crate::state::sparse_families;

/// More than MLA absorbs at once, and more than the head has room for in any case.
const SESSIONS: usize = 35;

#[test]
fn many_single_tokens_give_the_bits_that_each_gives_alone() {
    let windowed = json!({
        "model_type": "gpt_oss", "num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 32,
        "vocab_size": 270, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16,
    });
    let latent = configs().pop().unwrap();
    for config in [windowed, latent, sparse_families::config("deepseek_v32")] {
        let dir = tempfile::tempdir().unwrap();
        synth::write(&dir, &config, &Settings::default(), 1).unwrap();
        let model = Model::open(&dir, &options().precision(Precision::Exact)).unwrap();
        // The sessions are at three positions, and each goes on with a token of its own.
        let starts = [5, 11, 14].map(|len| {
            let mut session = model.session().unwrap();
            model.eval(&mut session, &ids(len, len), &mut ()).unwrap();
            session
        });
        let start = |number: usize| starts[number % 3].try_clone().unwrap();
        let mut sessions: Vec<_> = (0..=SESSIONS).map(start).collect();
        let tokens = ids(SESSIONS as u32 + 4, 7);
        // The last session has a longer segment, and the second pass reads what the first has stored.
        let next = |number: usize| &tokens[number..][..if number < SESSIONS { 1 } else { 4 }];
        for _ in 0..2 {
            let each = sessions.iter_mut().enumerate();
            let mut segments: Vec<_> =
                each.map(|(number, session)| Segment::new(session, next(number))).collect();
            model.forward(&mut segments, &mut ()).unwrap();
        }
        for number in [0, 1, 23, 24, 32, SESSIONS - 1, SESSIONS] {
            let mut alone = start(number);
            model.eval(&mut alone, &next(number).repeat(2), &mut ()).unwrap();
            assert!(
                alone.logits() == sessions[number].logits(),
                "{} {number}",
                config["model_type"]
            );
        }
    }
}
