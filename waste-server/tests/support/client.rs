//! HTTP on a bare socket, so that a test decides every byte and when to hang up.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};

use serde_json::Value;

pub const CHAT: &str = "/v1/chat/completions";
pub const TEXT: &str = "/v1/completions";

#[derive(Clone, Copy)]
pub struct Client(pub SocketAddr);

/// A response whose headers have come.
pub struct Response {
    pub status: u16,
    /// The status line and the headers, in lower case.
    pub head: String,
    reader: BufReader<TcpStream>,
}

impl Client {
    /// `line` is the method and the path, and each of `headers` ends in CRLF.
    pub fn send(self, line: &str, headers: &str, body: &[u8]) -> TcpStream {
        let mut stream = TcpStream::connect(self.0).unwrap();
        let head = format!("{line} HTTP/1.1\r\nHost: test\r\nConnection: close\r\n{headers}\r\n");
        stream.write_all(&[head.as_bytes(), body].concat()).unwrap();
        stream
    }

    /// Sends a `POST`, without waiting for its response.
    pub fn start(self, path: &str, body: impl AsRef<[u8]>) -> TcpStream {
        let length = format!("Content-Length: {}\r\n", body.as_ref().len());
        self.send(&format!("POST {path}"), &length, body.as_ref())
    }

    pub fn post(self, path: &str, body: &Value) -> Response {
        Response::of(self.start(path, body.to_string()))
    }

    pub fn get(self, path: &str) -> Response {
        Response::of(self.send(&format!("GET {path}"), "", b""))
    }

    /// The reply to a request that must succeed.
    pub fn ask(self, path: &str, body: &Value) -> Value {
        let response = self.post(path, body);
        let (status, json) = (response.status, response.json());
        assert!(status == 200 && json["error"].is_null(), "{status} {json}");
        json
    }

    pub fn metric(self, name: &str) -> f64 {
        let (text, name) = (self.get("/metrics").text(), format!("waste_{name} "));
        text.lines().find_map(|line| line.strip_prefix(&name)).unwrap().parse().unwrap()
    }
}

impl Response {
    pub fn of(stream: TcpStream) -> Self {
        let (mut reader, mut head) = (BufReader::new(stream), String::new());
        while !head.ends_with("\r\n\r\n") {
            assert!(reader.read_line(&mut head).unwrap() > 0, "closed after {head:?}");
        }
        Self { status: head[9..12].parse().unwrap(), head: head.to_lowercase(), reader }
    }

    /// The next chunk of a chunked body.
    pub fn chunk(&mut self) -> Option<String> {
        let mut size = String::new();
        self.reader.read_line(&mut size).ok()?;
        let size = usize::from_str_radix(size.trim(), 16).ok().filter(|&size| size > 0)?;
        let mut bytes = vec![0; size + 2];
        self.reader.read_exact(&mut bytes).unwrap();
        Some(String::from_utf8(bytes[..size].to_vec()).unwrap())
    }

    pub fn text(mut self) -> String {
        let length = self.head.lines().find_map(|line| line.strip_prefix("content-length: "));
        match length.map(|length| length.parse().unwrap()) {
            Some(length) => std::io::read_to_string(self.reader.take(length)).unwrap(),
            None => std::iter::from_fn(|| self.chunk()).collect(),
        }
    }

    pub fn json(self) -> Value {
        serde_json::from_str(&self.text()).unwrap()
    }

    /// The events of a stream, which must end properly.
    pub fn events(self) -> Vec<Value> {
        let text = self.text();
        let events = text.strip_suffix("data: [DONE]\n\n").unwrap().split_terminator("\n\n");
        let data = events.filter(|event| !event.starts_with(':'));
        data.map(|event| serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap())
            .collect()
    }
}

/// The strings at `pointer` in the first choice of each event, joined.
pub fn joined(events: &[Value], pointer: &str) -> String {
    events.iter().filter_map(|event| event["choices"][0].pointer(pointer)?.as_str()).collect()
}
