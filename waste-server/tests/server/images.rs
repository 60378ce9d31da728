//! Images in chats.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use waste_model::{Model, testing};
use waste_server::Settings;

use crate::cached;
use crate::support::*;

fn url(file: &[u8]) -> String {
    format!("data:image/x-tga;base64,{}", BASE64_STANDARD.encode(file))
}

fn about(source: &str, later: &[&str]) -> Value {
    let parts = json!([{"type": "image_url", "image_url": {"url": source}}, {"type": "text", "text": "What?"}]);
    let roles = ["assistant", "user"].into_iter().cycle();
    let later = later.iter().zip(roles).map(|(text, role)| json!({"role": role, "content": text}));
    let messages: Value =
        [json!({"role": "user", "content": parts})].into_iter().chain(later).collect();
    with(chat("", 2), json!({"messages": messages, "logprobs": true}))
}

#[test]
fn an_image_is_encoded_once_and_another_is_never_taken_for_it() {
    let (dir, state) = (testing::vision_container(), tempfile::tempdir().unwrap());
    let start =
        |chunk, settings| Running::start(&dir, &exact().vision(true).chunk(chunk), settings);
    let [first, second] = [1, 2].map(|salt| url(&testing::bitmap([150, 100], salt)));
    let server = start(10, Settings::default().state_dir(state.path()));
    let replies = [&first, &second].map(|image| server.client.ask(CHAT, &about(image, &[])));
    assert_ne!(replies[0]["choices"], replies[1]["choices"]);
    let mut other_question = about(&first, &[]);
    other_question["messages"][0]["content"][1]["text"] = "Where?".into();
    server.client.ask(CHAT, &other_question);
    assert_eq!(server.client.metric("images_total"), 2.0);
    drop(server);

    let (server, next) =
        (start(0, Settings::default().state_dir(state.path())), about(&second, &["Yes.", "Why?"]));
    let reply = server.client.ask(CHAT, &next);
    assert!(cached(&reply) > 24 && server.client.metric("images_total") == 0.0);
    assert_eq!(reply["choices"], start(0, Settings::default()).client.ask(CHAT, &next)["choices"]);
}

#[test]
fn a_reply_with_the_placeholder_of_an_image_does_not_block_its_conversation() {
    let (dir, options) = (testing::vision_container(), exact().vision(true));
    let placeholder = Model::open(&dir, &options).unwrap().image_placeholder().unwrap();
    let server = Running::start(&dir, &options, Settings::default());
    let image = url(&testing::bitmap([30, 30], 1));
    let ask = |later: &[&str]| {
        let fields = json!({"logit_bias": [[placeholder, 100]], "logprobs": null});
        server.client.ask(CHAT, &with(about(&image, later), fields))
    };
    let reply = ask(&[]);
    let next = ask(&[reply["choices"][0]["message"]["content"].as_str().unwrap(), "Why?"]);
    assert!(cached(&next) > 0);
}

#[test]
fn a_bad_or_forbidden_image_is_refused_with_its_cause() {
    let (dir, file) = (testing::vision_container(), testing::bitmap([30, 30], 1));
    let path = dir.path().join("my photo.tga");
    std::fs::write(&path, &file).unwrap();
    let path = path.to_str().unwrap();
    let start = |vision, local| {
        Running::start(&dir, &exact().vision(vision), Settings::default().allow_local_images(local))
    };
    let (blind, closed, open) = (start(false, true), start(true, false), start(true, true));
    let cases = [
        (&blind, url(&file), "--vision"),
        (&closed, path.into(), "--allow-local-images"),
        (&closed, format!("FILE://{path}"), "--allow-local-images"),
        (&open, format!("http://{}/health", open.client.0), "fetches nothing"),
        (&open, dir.path().to_str().unwrap().into(), "not a file"),
        (&open, url(&file[..99]), "cut short"),
        (&open, url(b"Hello"), "not a PNG"),
        (&open, "data:image/png;base64,$$".into(), "base64"),
    ];
    for (server, source, cause) in cases {
        let response = server.client.post(CHAT, &about(&source, &[]));
        let (status, error) = (response.status, response.json()["error"].take());
        assert_eq!((status, &error["param"]), (400, &json!("messages[0].content[0]")));
        assert!(error["message"].as_str().unwrap().contains(cause), "{error}");
    }
    let expected = closed.client.ask(CHAT, &about(&url(&file), &[]));
    let as_url =
        format!("file://{}{}", if cfg!(windows) { "/" } else { "" }, path.replace(' ', "%20"));
    for source in [path, &as_url] {
        assert_eq!(open.client.ask(CHAT, &about(source, &[]))["choices"], expected["choices"]);
    }
}
