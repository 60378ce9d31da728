//! Conversations in which the model thinks.

use std::fs;
use std::ops::ControlFlow;

use serde_json::json;
use waste_model::format::synth::{self, Shape};
use waste_model::format::{Container, Manifest};
use waste_model::tokenizer::{ChatOptions, Request};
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

#[test]
fn a_template_is_given_the_switch_the_effort_and_variables_also_after_a_load() {
    let (dir, shape) = (tempfile::tempdir().unwrap(), Shape::TinyGranite);
    synth::write(dir.path(), &shape.config(), &shape.settings(), 1).unwrap();
    let template = "{{ note }}{{ reasoning_effort }}{% for m in messages %}[{{ m.content }}]{% endfor %}\
        {% if add_generation_prompt %}[{{ '</think>' if enable_thinking is false else '<think>' }}{% endif %}";
    fs::write(dir.path().join("chat_template.jinja"), template).unwrap();
    fs::write(dir.path().join("specials.json"), "[]").unwrap();
    fs::remove_file(dir.path().join("chat.json")).unwrap();
    let mut manifest = Manifest::load(&dir).unwrap();
    manifest.record_checksums(&dir, || ControlFlow::Continue(())).unwrap();
    Container::publish(&dir, manifest).unwrap();
    let model = Model::open(&dir, &Options::default().threads(1)).unwrap();

    let generation =
        Generation::new().sampling(Sampling::new().bias(b'm'.into(), 100.0)).max_tokens(2);
    let saved = tempfile::tempdir().unwrap();
    let file = saved.path().join("session");
    for (conversation, thought, start, end) in [
        (Conversation::new(&model), "mm", "N[a][<think>mm", "</think>"),
        (Conversation::thinking(&model, Some("max")), "mm", "Nhigh[a][<think>mm", "</think>"),
        (Conversation::without_thinking(&model), "", "Nlow[a][</think>mm", "][b][</think>mm"),
    ] {
        let say = |conversation: &mut Conversation, text| {
            let reply = conversation.say(text, &generation, &mut (), |_| ControlFlow::Continue(()));
            assert_eq!(reply.unwrap().reasoning, thought);
        };
        let mut first =
            conversation.unwrap().options(ChatOptions::new().variable("note", "N".into()));
        say(&mut first, "a");
        first.save(&file, &mut ()).unwrap();
        drop(first);
        let mut second = Conversation::new(&model).unwrap();
        second.load(&file, &mut ()).unwrap();
        say(&mut second, "b");
        let text = model.tokenizer().unwrap().decode(second.tokens());
        let rest = text.strip_prefix(start).unwrap_or_else(|| panic!("{text}"));
        assert!(rest.trim_start().starts_with(end) && rest.contains("][b]["), "{text}");
    }
}
