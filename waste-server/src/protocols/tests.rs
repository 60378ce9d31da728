//! A second protocol, served beside the real ones. It shows that a protocol needs nothing but its
//! module and its row in the table, and it is the example for `docs/adding-a-protocol.md`.

#[expect(dead_code, reason = "the tests of the whole server use the rest")]
#[path = "../../tests/support/client.rs"]
mod client;

use std::iter::once;
use std::net::TcpListener;
use std::sync::Arc;
use std::thread;

use axum::http::Method;
use crossbeam_channel::{TryRecvError, bounded};
use serde_json::{Value, json};
use waste_model::format::synth::{self, Shape};
use waste_model::{Options, Sampling};

use self::client::{CHAT, Client, Response};
use super::fields::Fields;
use super::{Conventions, Encoder, Generation, Protocol, Route, StreamEncoder};
use crate::api::{ApiError, Chat, Input, ReplyEvent, Request, ResponseState, Result, Thinking};
use crate::prepare::prepare;
use crate::shared::Shared;
use crate::{Server, Settings};

/// Its key is in a header of its own, its errors are plain strings, and it streams lines of JSON.
fn protocol() -> Protocol {
    Protocol {
        routes: vec![
            Route::generate("/toy/ask", ask),
            Route::query(Method::POST, "/toy/count", |shared, json| {
                let (prepared, _) = prepare(shared, request(&json))?;
                Ok(json!({"tokens": prepared.prompt_tokens()}))
            }),
        ],
        conventions: Conventions {
            api_key: |headers| Some(headers.get("x-key")?.as_bytes()),
            api_key_example: "X-Key: KEY",
            error_body,
        },
    }
}

fn error_body(error: &ApiError) -> Value {
    json!({"error": error.message})
}

fn request(json: &Value) -> Request {
    let conversation = json!({"messages": [{"role": "user", "content": json["question"]}]});
    let input = Input::Chat(Chat { conversation, thinking: Thinking::Off });
    let sampling = Sampling::new().temperature(0.0).bias(b'a'.into(), 100.0);
    Request { max_tokens: Some(3), ..Request::new(input, sampling) }
}

fn ask(_: &Arc<Shared>, json: Value) -> Result<Generation> {
    let encoder = match Fields(&json).boolean("stream")? {
        Some(true) => Encoder::Stream(Box::new(Lines)),
        _ => Encoder::Whole(Box::new(|_, replies| {
            Box::new(once(json!({"answer": replies[0].content}).to_string()))
        })),
    };
    Ok(Generation { request: request(&json), encoder })
}

struct Lines;

impl StreamEncoder for Lines {
    fn content_type(&self) -> &'static str {
        "application/x-ndjson"
    }

    fn start(&mut self, _: &ResponseState) -> String {
        String::new()
    }

    fn event(&mut self, _: &ResponseState, _: usize, event: ReplyEvent) -> String {
        match event {
            ReplyEvent::Content { text, .. } => format!("{}\n", json!({"text": text})),
            _ => String::new(),
        }
    }

    fn keep_alive(&mut self) -> String {
        " ".into()
    }

    fn finish(&mut self, state: &ResponseState) -> String {
        format!("{}\n", json!({"tokens": state.usage.prompt_tokens}))
    }

    fn fail(&mut self, error: &ApiError) -> String {
        format!("{}\n", error_body(error))
    }
}

/// Runs `check` against a server of the real protocols and this one, whose key is `secret`.
fn with_server(check: impl FnOnce(Client)) {
    let (dir, shape) = (tempfile::tempdir().unwrap(), Shape::Tiny);
    synth::write(dir.path(), &shape.config(), &shape.settings(), 1).unwrap();
    let settings = Settings::default().api_key("secret");
    let server = Server::open(&dir, &Options::default().threads(1), settings, &mut ()).unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let client = Client(listener.local_addr().unwrap());
    let protocols = super::all().into_iter().chain([protocol()]).collect();
    thread::scope(|scope| {
        // The server stops when the sender is dropped, also after a failed assertion.
        let (_sender, receiver) = bounded::<()>(0);
        let should_stop = move || receiver.try_recv() == Err(TryRecvError::Disconnected);
        scope.spawn(|| server.serve(protocols, listener, should_stop).unwrap());
        check(client);
    });
}

fn post(client: Client, path: &str, key: &str, body: &Value) -> Response {
    let body = body.to_string();
    let headers = format!("X-Key: {key}\r\nContent-Length: {}\r\n", body.len());
    Response::of(client.send(&format!("POST {path}"), &headers, body.as_bytes()))
}

#[test]
fn a_second_protocol_answers_whole_and_streamed_in_its_own_shapes() {
    with_server(|client| {
        let post = |path, body: Value| post(client, path, "secret", &body);
        assert_eq!(post("/toy/ask", json!({"question": "Hi"})).json(), json!({"answer": "aaa"}));

        let count = post("/toy/count/", json!({"question": "Hi"})).json();
        let stream = post("/toy/ask", json!({"question": "Hi", "stream": true}));
        assert!(stream.head.contains("content-type: application/x-ndjson"));
        let lines: Vec<Value> =
            stream.text().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        let letter = json!({"text": "a"});
        assert_eq!(lines, [letter.clone(), letter.clone(), letter, count]);
    });
}

#[test]
fn each_protocol_has_its_own_header_for_the_key_and_its_own_errors() {
    with_server(|client| {
        let wrong_method = client.send("GET /toy/ask", "X-Key: secret\r\n", b"");
        let cases = [
            (post(client, "/toy/ask", "wrong", &json!({})), 401, "X-Key: KEY"),
            (post(client, "/toy/ask", "secret", &json!({"stream": 1})), 400, "stream"),
            (post(client, "/toy/count", "secret", &json!([])), 400, "a JSON object"),
            (Response::of(wrong_method), 405, "does not take GET"),
        ];
        for (response, status, cause) in cases {
            assert_eq!(response.status, status);
            assert!(response.json()["error"].as_str().unwrap().contains(cause), "{cause}");
        }
        for path in [CHAT, "/nowhere"] {
            let error = post(client, path, "secret", &json!({})).json()["error"].take();
            assert_eq!(error["type"], "authentication_error");
        }
    });
}
