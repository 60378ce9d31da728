//! The case for the files in which a server keeps the web page's replies.

use std::io::{self, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;
use std::{fs, thread};

use serde_json::Value;
use waste_server::{Server, Settings};

use crate::edits::Input;
use crate::models::{CONTAINERS, folder, options};

const ID: &str = "0123456789abcdef0123456789abcdef";
const VALID: &str = r#"{"waste_page_reply":1}
{"type":"thinking","text":"é"}
{"type":"text","text":"a\n"}
{"type":"end","reason":"stop","prompt_tokens":9,"reply_tokens":5,"tokens_per_second":0.5}
"#;

/// A stored reply never keeps a server from starting. It is unknown, or is sent up to its last event.
pub(crate) fn stored_reply(input: Input) {
    let (dir, state) = (folder(&CONTAINERS[0]), tempfile::tempdir().unwrap());
    let (replies, bytes) = (state.path().join("page-replies"), input.patch(VALID.as_bytes()));
    fs::create_dir(&replies).unwrap();
    fs::write(replies.join(format!("{ID}.jsonl")), &bytes).unwrap();
    let settings = Settings::default().state_dir(state.path());
    let server = Server::open(&dir, &options().context(64), settings, &mut ()).unwrap();

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
    // A response of HTTP 1.0 is not chunked, and ends with its connection.
    write!(stream, "GET /ui/replies/{ID} HTTP/1.0\r\n\r\n").unwrap();
    let client = thread::spawn(|| io::read_to_string(stream).unwrap());
    server.run(listener, || client.is_finished()).unwrap();
    let response = client.join().unwrap();
    if bytes == VALID.as_bytes() || !response.starts_with("HTTP/1.0 404") {
        let (_, last) = response.rsplit_once("\ndata: ").expect(&response);
        let last: Value = serde_json::from_str(last).unwrap();
        assert!(last["type"] == "end" || last["type"] == "error", "{response}");
    }
}
