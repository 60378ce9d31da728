//! Bodies that come in chunks, with no `Content-Length`.

use serde_json::json;
use waste_model::format::synth::Shape;
use waste_server::{Server, Settings};

use crate::support::*;
use crate::tiny;

const CHUNKED: &str = "Transfer-Encoding: chunked\r\n";

fn in_chunks(body: &str, size: usize) -> Vec<u8> {
    let frame = |part: &[u8]| [format!("{:x}\r\n", part.len()).as_bytes(), part, b"\r\n"].concat();
    body.as_bytes().chunks(size).chain([&[][..]]).flat_map(frame).collect()
}

fn post(client: Client, body: &[u8]) -> Response {
    Response::of(client.send(&format!("POST {CHAT}"), CHUNKED, body))
}

#[test]
fn a_chunked_body_gets_the_reply_of_the_same_body_in_one_piece() {
    let server = tiny(Settings::default());
    let expected = server.client.ask(CHAT, &chat("Say h\u{e9}llo.", 8))["choices"].take();
    for (padding, size) in [(0, 1), (0, 9999), (300_000, 7001)] {
        let request = with(chat("Say h\u{e9}llo.", 8), json!({"padding": " ".repeat(padding)}));
        let response = post(server.client, &in_chunks(&request.to_string(), size));
        assert_eq!((response.status, &response.json()["choices"]), (200, &expected));
    }
}

#[test]
fn a_chunked_body_that_is_too_large_or_malformed_is_refused_and_gives_its_memory_back() {
    let (dir, options) = (container(Shape::Tiny), exact().context(512));
    let floor = Server::plan(&dir, &options, &Settings::default()).unwrap().floor_bytes;
    let server = Running::start(&dir, &options.budget(floor), Settings::default());
    let request = chat("Hi", 1).to_string();
    let padded = |len: usize| request.clone() + &" ".repeat(len - request.len());
    // The budget has room for two bodies of the limit's size, so a third would wait for a leak.
    for _ in 0..3 {
        assert_eq!(post(server.client, &in_chunks(&padded(1 << 20), 50_000)).status, 200);
        let cases = [
            (in_chunks(&padded((1 << 20) + 1), 50_000), 413, "limit of 1048576"),
            (b"2\r\n{}\r\nnot a size\r\n".to_vec(), 400, "chunk that is malformed"),
            (in_chunks("", 1), 400, "not valid JSON"),
        ];
        for (body, status, cause) in cases {
            let response = post(server.client, &body);
            assert_eq!(response.status, status);
            assert!(response.json()["error"]["message"].as_str().unwrap().contains(cause));
        }
    }
}
