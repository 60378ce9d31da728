//! An HTTP client for the soak test. Each request has a connection of its own.

use std::io::Read;
use std::net::SocketAddr;

use serde_json::Value;
use ureq::{Agent, Body, http};

pub const CHAT: &str = "/v1/chat/completions";
pub const TEXT: &str = "/v1/completions";

#[derive(Clone, Copy)]
pub struct Client(pub SocketAddr);

/// A response whose headers have come. Dropping it closes the connection.
pub struct Response {
    pub status: u16,
    body: Body,
}

fn agent() -> Agent {
    Agent::config_builder().proxy(None).http_status_as_error(false).build().new_agent()
}

impl Client {
    pub fn post(self, path: &str, body: &str) -> Response {
        let request = agent().post(self.url(path)).content_type("application/json");
        request.send(body).unwrap().into()
    }

    pub fn get(self, path: &str) -> Response {
        agent().get(self.url(path)).call().unwrap().into()
    }

    pub fn metric(self, name: &str) -> f64 {
        let (text, name) = (self.get("/metrics").text(), format!("waste_{name} "));
        text.lines().find_map(|line| line.strip_prefix(&name)).unwrap().parse().unwrap()
    }

    fn url(self, path: &str) -> String {
        format!("http://{}{path}", self.0)
    }
}

impl From<http::Response<Body>> for Response {
    fn from(response: http::Response<Body>) -> Self {
        Self { status: response.status().as_u16(), body: response.into_body() }
    }
}

impl Response {
    pub fn text(mut self) -> String {
        self.body.read_to_string().unwrap()
    }

    pub fn json(self) -> Value {
        serde_json::from_str(&self.text()).unwrap()
    }

    /// Closes the connection as soon as the body has begun.
    pub fn leave_early(self) {
        self.body.into_reader().read_exact(&mut [0]).unwrap();
    }

    /// The content of the first choice of a streamed chat, which must end properly.
    pub fn streamed_content(self) -> String {
        let text = self.text();
        let events = text.strip_suffix("data: [DONE]\n\n").unwrap().split_terminator("\n\n");
        let mut content = String::new();
        for event in events.filter(|event| !event.starts_with(':')) {
            let event: Value = serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap();
            content.extend(event["choices"][0]["delta"]["content"].as_str());
        }
        content
    }
}
