//! Tool calls from the library, with a grammar that leaves a random model no other reply.
#![cfg(feature = "grammar")]

use std::ops::ControlFlow;

use serde_json::{Value, json};
use waste_model::format::synth::{self, Shape};
use waste_model::tokenizer::Request;
use waste_model::{Finish, Generation, Generator, Grammars, Model, Options, ReplyInProgress};

#[test]
fn a_generator_streams_and_returns_the_call_that_a_request_demands() {
    let (dir, shape) = (tempfile::tempdir().unwrap(), Shape::Tiny);
    synth::write(dir.path(), &shape.config(), &shape.settings(), 1).unwrap();
    let model = Model::open(&dir, &Options::default().threads(1)).unwrap();
    let parameters = json!({"type": "object", "properties": {"port": {"const": "Brest"}},
        "required": ["port"], "additionalProperties": false});
    let json = json!({
        "tools": [{"function": {"name": "tide", "strict": true, "parameters": parameters}}],
        "tool_choice": "required", "parallel_tool_calls": false, "thinking": false,
        "messages": [{"role": "user", "content": "When?"}],
    });
    let (tokenizer, request) = (model.tokenizer().unwrap(), Request::new(&json));
    let grammar = tokenizer.reply_grammar(&request).unwrap().unwrap();
    let reply = ReplyInProgress::new(&model, &Generation::new().max_tokens(300))
        .unwrap()
        .parser(tokenizer.reply_parser(&request))
        .constraint(Grammars::new(&model).unwrap().lark(&grammar).unwrap());

    // The grammar decides the reply, so a short prompt will do.
    let (mut generator, mut streamed) = (Generator::new(&model).unwrap(), Vec::new());
    let reply = generator.generate_with(&[63], reply, &mut (), |delta| {
        streamed.extend_from_slice(delta.calls);
        ControlFlow::Continue(())
    });
    let reply = reply.unwrap();
    assert_eq!((reply.finish, &reply.calls), (Finish::StopId, &streamed));
    let [call] = &reply.calls[..] else { panic!("{reply:?}") };
    let arguments: Value = serde_json::from_str(&call.arguments).unwrap();
    assert_eq!((&*call.name, arguments), ("tide", json!({"port": "Brest"})));
    assert_eq!(generator.tokens()[1..], reply.tokens);
}
