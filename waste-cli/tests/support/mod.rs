//! Running the binary in a folder of its own, and a hub to run it against.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{fs, io, thread};

use serde_json::Value;
use tempfile::TempDir;

/// A working directory that holds the random container `m`, and the store.
pub struct Sandbox(TempDir);

impl Sandbox {
    pub fn new() -> Self {
        let sandbox = Self(tempfile::tempdir().unwrap());
        sandbox.waste(&["synth", "tiny", "m"]).succeeds();
        sandbox
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn waste(&self, args: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_waste"));
        // Windows cannot open a socket without this variable.
        command.env_clear().envs(std::env::var_os("SystemRoot").map(|root| ("SystemRoot", root)));
        command.env("WASTE_HOME", self.path("store")).env("WASTE_THREADS", "1");
        command.current_dir(&self.0).args(args);
        command
    }
}

/// Runs a command, and asserts how it ends.
pub trait CommandExt {
    /// The output of a run that ends with `code`.
    fn exits(&mut self, code: i32) -> Output;

    fn succeeds(&mut self) -> String {
        String::from_utf8(self.exits(0).stdout).unwrap()
    }

    fn json(&mut self) -> Value {
        let text = self.succeeds();
        assert_eq!(text.lines().count(), 1, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    fn fails(&mut self, code: i32, naming: &str) {
        let message = String::from_utf8(self.exits(code).stderr).unwrap();
        assert!(message.contains(naming), "{naming:?} is not in {message:?}");
    }
}

impl CommandExt for Command {
    fn exits(&mut self, code: i32) -> Output {
        let output = self.output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(code), "{self:?}: {message}");
        output
    }
}

/// A mock hub, which serves the files of one folder under any model id.
pub struct Hub {
    pub endpoint: String,
    requests: Arc<AtomicUsize>,
}

impl Hub {
    pub fn serve(dir: PathBuf) -> Self {
        Self::relay(dir, |_, response, mut stream| stream.write_all(response))
    }

    /// `deliver` gets the lines of each request, with the response that is due.
    pub fn relay(
        dir: PathBuf,
        deliver: impl Fn(&[String], &[u8], &TcpStream) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let hub = Self { endpoint, requests: Arc::default() };
        let requests = hub.requests.clone();
        let shared = Arc::new((dir, deliver));
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                requests.fetch_add(1, SeqCst);
                let shared = shared.clone();
                thread::spawn(move || {
                    let head = request(&stream)?;
                    (shared.1)(&head, &respond(&head, &shared.0), &stream)
                });
            }
        });
        hub
    }

    pub fn requests(&self) -> usize {
        self.requests.load(SeqCst)
    }
}

/// Reads a request's head. If the hub is used as a proxy, it answers the tunnelled request itself.
fn request(mut stream: &TcpStream) -> io::Result<Vec<String>> {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    if head.first().is_some_and(|line| line.starts_with("CONNECT")) {
        stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        return request(stream);
    }
    Ok(head)
}

fn respond(head: &[String], dir: &Path) -> Vec<u8> {
    let target = head.first().and_then(|line| line.split(' ').nth(1)).unwrap_or_default();
    let range = head.iter().find_map(|line| {
        let line = line.to_lowercase();
        let (first, last) = line.strip_prefix("range: bytes=")?.split_once('-')?;
        Some((first.parse::<usize>().ok()?, last.parse().unwrap_or(usize::MAX)))
    });
    let (status, body) = match (fs::read(dir.join(target.rsplit('/').next().unwrap())), range) {
        (Err(_), _) => ("404 Not Found".to_owned(), Vec::new()),
        (Ok(file), None) => ("200 OK".to_owned(), file),
        (Ok(file), Some((first, last))) => {
            let (last, size) = (last.min(file.len() - 1), file.len());
            let status = format!("206 Partial\r\nContent-Range: bytes {first}-{last}/{size}");
            (status, file[first..=last].to_vec())
        }
    };
    let length = body.len();
    let head =
        format!("HTTP/1.1 {status}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n");
    [head.into_bytes(), body].concat()
}
