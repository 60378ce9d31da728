//! Conversations in which the model thinks.

use std::ops::ControlFlow;

use serde_json::json;
use waste_model::format::synth::{self, Shape};
use waste_model::tokenizer::Request;
use waste_model::{Conversation, Finish, Generation, Model, Options, ReplyDelta, Sampling};

#[test]
fn turns_that_are_cut_short_add_up_to_the_rendered_conversation() {
    let (dir, shape) = (tempfile::tempdir().unwrap(), Shape::Tiny);
    synth::write(dir.path(), &shape.config(), &shape.settings(), 1).unwrap();
    let model = Model::open(&dir, &Options::default().threads(1)).unwrap();
    assert!(Conversation::thinking(&model, Some("medium")).is_err());
    let mut conversation = Conversation::thinking(&model, Some("max")).unwrap().system("Be brief.");

    let only_m = Sampling::new().bias(b'm'.into(), 100.0);
    let generation = Generation::new().sampling(only_m).max_tokens(3).stop_text("m");
    let mut shown = String::new();
    for text in ["One", "Two"] {
        let show = |piece: ReplyDelta| {
            shown += piece.reasoning;
            ControlFlow::Continue(())
        };
        let reply = conversation.say(text, &generation, &mut (), show).unwrap();
        assert_eq!((&*reply.reasoning, &*reply.text, reply.finish), ("mmm", "", Finish::MaxTokens));
    }
    assert_eq!(shown, "mmmmmm");
    let request = json!({"thinking_effort": "max", "messages": [
        {"role": "system", "content": "Be brief."}, {"role": "user", "content": "One"},
        {"role": "assistant", "reasoning_content": "mmm"}, {"role": "user", "content": "Two"},
    ]});
    let prompt = model.tokenizer().unwrap().render(&Request::new(&request)).unwrap();
    assert_eq!(conversation.tokens(), [prompt.ids(), &[b'm'.into(); 3]].concat());
}
