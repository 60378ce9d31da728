//! Servers of tiny random models.

mod client;

use std::net::TcpListener;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{self, JoinHandle};

pub use client::*;
use serde_json::{Value, json};
use tempfile::TempDir;
use waste_model::format::synth::{self, Shape};
use waste_model::{Options, Precision};
use waste_server::{Server, Settings};

/// A random container. Its tokens are the 256 bytes, some that have no text, and six control tokens.
pub fn container(shape: Shape) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    synth::write(dir.path(), &shape.config(), &shape.settings(), 1).unwrap();
    dir
}

pub fn exact() -> Options {
    Options::default().threads(1).precision(Precision::Exact)
}

/// A server that stops when dropped.
pub struct Running {
    pub client: Client,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Running {
    pub fn start(dir: impl AsRef<Path>, options: &Options, settings: Settings) -> Self {
        let server = Server::open(dir, options, settings, &mut ()).unwrap();
        let (listener, stop) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<AtomicBool>::default());
        let (client, flag) = (Client(listener.local_addr().unwrap()), stop.clone());
        let thread = thread::spawn(move || server.run(listener, || flag.load(SeqCst)).unwrap());
        Self { client, stop, thread: Some(thread) }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.stop.store(true, SeqCst);
        let ending = self.thread.take().map(JoinHandle::join);
        assert!(thread::panicking() || matches!(ending, Some(Ok(()))));
    }
}

/// A `logit_bias` under which a random model writes nothing but letters.
pub fn letters() -> Value {
    (b'a'..=b'z').map(|byte| (byte.to_string(), 100)).collect()
}

/// A text of `len` letters. Different salts give texts that differ from their first letter on.
pub fn prose(len: usize, salt: usize) -> String {
    let letter = |i: usize| char::from(b'a' + ((i * i / 3 + i * salt + salt) % 26) as u8);
    (0..len).map(letter).collect()
}

/// The object `base`, with the members of `more` added or replaced.
pub fn with(mut base: Value, more: Value) -> Value {
    for (key, value) in more.as_object().unwrap() {
        base[key] = value.clone();
    }
    base
}

pub fn completion(prompt: &str, tokens: usize) -> Value {
    json!({"prompt": prompt, "max_tokens": tokens, "logit_bias": letters()})
}

pub fn chat(text: &str, tokens: usize) -> Value {
    let messages = json!([{"role": "user", "content": text}]);
    json!({"messages": messages, "max_tokens": tokens, "logit_bias": letters(), "thinking": false})
}
