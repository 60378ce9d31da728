//! A long prompt goes on from wherever it was saved, and leaves no trail of states behind.

use super::*;

/// A model with sliding windows, which a batch of 100 tokens overwrites.
fn windowed(options: &Options) -> (TempDir, Model) {
    let config = serde_json::json!({
        "model_type": "qwen3_moe", "num_hidden_layers": 3, "hidden_size": 32, "vocab_size": 262,
        "num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": 257,
        "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
        "use_sliding_window": true, "sliding_window": 20,
    });
    let dir = tempdir().unwrap();
    synth::write(&dir, &config, &Default::default(), 1).unwrap();
    let model = Model::open(&dir, options).unwrap();
    (dir, model)
}

pub(super) fn save_progress(prefixes: &mut Prefixes, session: &mut Session, key: &PrefixKey) {
    let mut pending = prefixes.start_progress_save(session, key);
    pending.write(Some(session));
    assert!(prefixes.finish_save(pending));
}

/// Starts on `tokens` as a new process would.
pub(super) fn restart(
    model: &Model,
    folder: &TempDir,
    tokens: &[u32],
) -> (Prefixes, Session, PrefixKey) {
    let (mut prefixes, mut session) = (on_disk(model, folder), model.session().unwrap());
    let key = key(&prefixes, tokens);
    prefixes.restore(&mut session, &key).unwrap();
    prefixes.resume(&mut session, &key);
    (prefixes, session, key)
}

/// The stored number of each file's kind, in ascending order, without those of rows.
fn kinds(folder: &TempDir) -> Vec<u8> {
    let kinds = files(folder.path()).into_iter().map(|file| fs::read(file).unwrap()[12]);
    let mut kinds: Vec<u8> = kinds.filter(|&kind| kind != 3).collect();
    kinds.sort_unstable();
    kinds
}

#[test]
fn a_restart_after_every_layer_changes_no_bit() {
    let options = Options::default().threads(1);
    let cases = [
        open(Shape::Tiny, 1, Precision::Fast),
        exact(Shape::TinyGranite),
        windowed(&options.clone().kv_bits(KvBits::I8)),
    ];
    for (_dir, model) in cases {
        let (folder, tokens, mut expected) =
            (tempdir().unwrap(), ids(130, 1), model.session().unwrap());
        let (layers, is_recurrent) =
            (model.manifest().model().layers.len(), model.plan().recurrent_bytes > 0);
        for batch in [0..30, 30..130] {
            model.eval(&mut expected, &tokens[batch.clone()], &mut ()).unwrap();
            for layer in 0..layers {
                let (mut prefixes, mut session, key) = restart(&model, &folder, &tokens);
                let paused = (layer > 0).then_some((&tokens[batch.clone()], layer));
                assert_eq!((session.tokens().len(), session.paused()), (batch.start, paused));
                let is_done = one_layer(&model, vec![(&mut session, &tokens[batch.clone()])]);
                if is_done && batch.end == tokens.len() {
                    assert!(session.logits() == expected.logits());
                    assert!(prefixes.save(&mut session, &key, Logits::Last));
                    assert_eq!(kinds(&folder), [2]);
                    let next = model.eval(&mut session, &[7], &mut ()).unwrap();
                    assert!(next == model.eval(&mut expected, &[7], &mut ()).unwrap());
                } else {
                    save_progress(&mut prefixes, &mut session, &key);
                    let state = (is_recurrent && !session.tokens().is_empty()).then_some(4);
                    let pause = (!is_done).then_some(5);
                    assert_eq!(kinds(&folder), Vec::from_iter(state.into_iter().chain(pause)));
                }
            }
        }
    }
}

#[test]
fn a_batch_starts_over_if_its_saved_layers_cannot_serve() {
    let options = Options::default().threads(1).precision(Precision::Exact);
    let ((dir, model), folder, tokens) = (windowed(&options), tempdir().unwrap(), ids(130, 1));
    let (mut prefixes, mut session, key) = restart(&model, &folder, &tokens);
    model.eval(&mut session, &tokens[..30], &mut ()).unwrap();
    assert!(!one_layer(&model, vec![(&mut session, &tokens[30..])]));
    save_progress(&mut prefixes, &mut session, &key);
    drop(prefixes);

    let start = |model: &Model, tokens: &[u32]| restart(model, &folder, tokens).1;
    for other in [options.clone().chunk(99), options.clone().kv_bits(KvBits::F16)] {
        let session = start(&Model::open(&dir, &other).unwrap(), &tokens);
        assert_eq!((session.tokens().len(), session.paused()), (30, None));
    }
    assert_eq!(start(&model, &tokens[..129]).paused(), None);

    // Other tokens find the window as it was before the pass, and so they do after a damaged file.
    let edited = [&tokens[..30], &[7]].concat();
    let pause = files(folder.path()).into_iter().find(|file| fs::read(file).unwrap()[12] == 5);
    let pause = pause.unwrap();
    for is_sound in [true, false] {
        let mut session = start(&model, &tokens);
        assert_eq!(session.paused().is_some(), is_sound);
        assert!(model.eval(&mut session, &[7], &mut ()).unwrap() == cold(&model, &edited));
        assert_eq!(pause.exists(), is_sound);
        if let Ok(mut bytes) = fs::read(&pause) {
            *bytes.iter_mut().nth_back(9).unwrap() ^= 1;
            fs::write(&pause, bytes).unwrap();
        }
    }
}

#[test]
fn a_state_between_batches_replaces_only_that_of_its_own_prompt() {
    let ((_dir, model), folder, first) = (exact(Shape::Tiny), tempdir().unwrap(), ids(60, 1));
    let second = [&first[..25], &ids(35, 2)].concat();
    let (mut prefixes, mut session, key) = restart(&model, &folder, &first);
    let mut memory = in_memory(&model, PLENTY);
    let memory_key = super::key(&memory, &first);
    session.checkpoint_at(10).unwrap();
    let mut copy = session.try_clone().unwrap();
    copy.checkpoint_at(10).unwrap();
    for batch in first[..20].chunks(5) {
        for (prefixes, session, key) in
            [(&mut prefixes, &mut session, &key), (&mut memory, &mut copy, &memory_key)]
        {
            model.eval(session, batch, &mut ()).unwrap();
            save_progress(prefixes, session, key);
        }
    }
    for (prefixes, key) in [(&prefixes, &key), (&memory, &memory_key)] {
        assert_eq!([7, 17, 22].map(|len| prefixes.reusable(&key.prefix(len))), [0, 10, 20]);
    }
    drop(prefixes);

    let (mut prefixes, mut session, other) = restart(&model, &folder, &second);
    model.eval(&mut session, &second[20..40], &mut ()).unwrap();
    save_progress(&mut prefixes, &mut session, &other);
    assert_eq!([&key, &other].map(|key| prefixes.reusable(key)), [20, 40]);

    // The older state stays until the newer one is on disk.
    model.eval(&mut session, &second[40..50], &mut ()).unwrap();
    let unwritten = prefixes.start_progress_save(&mut session, &other);
    assert!(!prefixes.finish_save(unwritten));
    assert_eq!((prefixes.reusable(&other), kinds(&folder)), (40, vec![1, 4, 4]));
}
