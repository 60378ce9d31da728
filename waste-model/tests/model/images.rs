//! Images in sessions, conversations and checkpoints, on a random tower.

use std::ops::ControlFlow;

use waste_model::format::synth::{self, Shape};
use waste_model::testing::{bitmap, vision_container};
use waste_model::{
    Conversation, Error, Generation, Logits, Model, Observer, Options, Plan, Precision, Prefixes,
    Progress, Sampling, Stage,
};

fn options() -> Options {
    Options::default().vision(true).threads(1).precision(Precision::Exact)
}

/// Counts the stages that begin, and may stop one.
#[derive(Default)]
struct Log {
    begun: Vec<Stage>,
    stop: Option<Stage>,
}

impl Observer for Log {
    fn progress(&mut self, Progress { stage, done, .. }: Progress) -> ControlFlow<()> {
        self.begun.extend((done == 0).then_some(stage));
        if self.stop == Some(stage) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

#[test]
fn the_tower_loads_for_the_first_image_and_threads_change_no_bit() {
    let dir = vision_container();
    let [one, three] = [1, 3].map(|threads| {
        let (model, mut log) =
            (Model::open(&dir, &options().threads(threads)).unwrap(), Log::default());
        // It has more patches than go through the matrices at once.
        let picture = model.decode_image(&bitmap([340, 330], 1)).unwrap();
        let [image, _] = [(); 2].map(|()| model.encode_image(&picture, &mut log).unwrap());
        assert_eq!(
            (image.positions(), log.begun),
            (156, vec![Stage::Trunk, Stage::Image, Stage::Image])
        );
        let stopped =
            model.encode_image(&picture, &mut Log { stop: Some(Stage::Image), ..Log::default() });
        assert!(matches!(stopped, Err(Error::Cancelled)));
        image.embeddings().to_vec()
    });
    assert!(one == three);
}

#[test]
fn the_tower_joins_the_floor_only_with_vision() {
    let dir = vision_container();
    let [with, without] =
        [true, false].map(|on| Plan::for_container(&dir, &options().vision(on)).unwrap());
    assert!(
        without.vision_bytes > 0 && with.floor_bytes == without.floor_bytes + without.vision_bytes
    );
    let blind = Model::open(&dir, &options().vision(false)).unwrap();
    assert!(blind.decode_image(b"").unwrap_err().to_string().contains("without vision"));
    drop(blind);

    std::fs::write(dir.path().join("vision.json"), "{").unwrap();
    assert!(Model::open(&dir, &options()).unwrap_err().to_string().contains("vision.json"));
    assert!(Model::open(&dir, &options().vision(false)).is_ok());
    synth::write(&dir, &Shape::Tiny.config(), &Shape::Tiny.settings(), 1).unwrap();
    let refusal = Model::open(&dir, &options()).unwrap().read_image("a.png").unwrap_err();
    assert_eq!(refusal.to_string(), "the model takes no images");
}

#[test]
fn an_image_joins_the_next_message_that_succeeds_and_stays_in_the_conversation() {
    let dir = vision_container();
    let model = Model::open(&dir, &options()).unwrap();
    let talk = |salt, thinks, is_interrupted: bool| {
        let conversation =
            if thinks { Conversation::thinking(&model, None) } else { Conversation::new(&model) };
        let (mut conversation, generation) = (
            conversation.unwrap(),
            Generation::new().max_tokens(40).sampling(Sampling::new().temperature(2.0).seed(1)),
        );
        let say = |conversation: &mut Conversation, stop| {
            let log = &mut Log { stop, ..Log::default() };
            conversation
                .say("What?", &generation, log, |_| ControlFlow::Continue(()))
                .map(|reply| reply.tokens)
        };
        let first = say(&mut conversation, None).unwrap();
        let picture = model.decode_image(&bitmap([60, 50], salt)).unwrap();
        conversation.attach(model.encode_image(&picture, &mut ()).unwrap());
        assert!(!is_interrupted || say(&mut conversation, Some(Stage::Forward)).is_err());
        let later = [(); 2].map(|()| say(&mut conversation, None).unwrap());
        let pad = model.tokenizer().unwrap().control_id("<|media_pad|>").unwrap();
        let chosen = later.concat().into_iter().chain(first).filter(|&id| id == pad).count();
        assert_eq!(conversation.tokens().iter().filter(|&&id| id == pad).count(), 6 + chosen);
        later
    };
    for thinks in [false, true] {
        assert_eq!(talk(1, thinks, true), talk(1, thinks, false));
        assert_ne!(talk(1, thinks, false), talk(90, thinks, false));
    }
}

#[test]
fn a_checkpoint_matches_only_the_same_image() {
    let dir = vision_container();
    let model = Model::open(&dir, &options()).unwrap();
    let (mut prefixes, mut session) = (Prefixes::new(&model), model.session().unwrap());
    prefixes.set_memory(1 << 30);
    let pad = model.tokenizer().unwrap().control_id("<|media_pad|>").unwrap();
    let [(picture, first), (_, second)] = [1, 2].map(|salt| {
        let (picture, mut key) =
            (model.decode_image(&bitmap([50, 20], salt)).unwrap(), prefixes.key());
        key.extend(&[1, 2, 3]);
        key.extend_image(&[pad; 2], &picture);
        (picture, key)
    });
    assert_eq!(
        model.expand_images(&[1, 2, 3, pad], &[2]).unwrap(),
        (first.tokens().to_vec(), vec![3])
    );
    assert!(model.expand_images(&[pad, pad], &[2]).is_err());
    session.attach(3, model.encode_image(&picture, &mut ()).unwrap()).unwrap();
    session.checkpoint_at(3).unwrap();
    model.eval(&mut session, first.tokens(), &mut ()).unwrap();
    assert!(prefixes.save(&mut session, &first, Logits::Last));
    assert_eq!([prefixes.reusable(&first), prefixes.reusable(&second)], [5, 3]);
}
