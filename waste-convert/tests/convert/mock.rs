//! A hub on the loopback interface, with a second port as its file host.
//!
//! Like the real hub, it signs a redirect for the range that the request named, if it named one.

use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use serde_json::json;
use sha2::{Digest, Sha256};

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Clone, Debug)]
pub struct Request {
    /// Whether it came to the hub rather than to the file host.
    pub at_hub: bool,
    pub path: String,
    pub range: Option<(usize, usize)>,
    pub authorization: Option<String>,
}

#[derive(Clone, Copy)]
pub enum Behaviour {
    Serve,
    Status(u16),
    /// A status with the hub's own code for it.
    Refuse(u16, &'static str),
    HangUp,
    /// Sends half the body, then closes.
    Truncate,
    /// Sends half the body, then nothing.
    Stall,
    /// Sends a byte now and then.
    Trickle,
    IgnoreRange,
    /// Sends the body with its first byte changed.
    Corrupt,
    /// Sends this in place of the file.
    Send(&'static str),
    /// Sends even a large file from the hub's own port, as some mirrors do.
    Direct,
    /// Redirects to the same path on the hub that has this port, as other mirrors do.
    Forward(u16),
}

type Script = dyn Fn(usize, &Request) -> Behaviour + Send + Sync;

pub struct Hub {
    pub endpoint: String,
    file_host: String,
    dir: PathBuf,
    script: Box<Script>,
    log: Mutex<Vec<Request>>,
}

impl Hub {
    /// Serves `dir` as any repository. `script` gets each request and its number.
    pub fn start(
        dir: &Path,
        script: impl Fn(usize, &Request) -> Behaviour + Send + Sync + 'static,
    ) -> Arc<Self> {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [endpoint, file_host] =
            listeners.each_ref().map(|l| format!("http://{}", l.local_addr().unwrap()));
        let (script, log) = (Box::new(script), Mutex::default());
        let hub = Arc::new(Self { endpoint, file_host, dir: dir.into(), script, log });
        for (listener, at_hub) in listeners.into_iter().zip([true, false]) {
            let hub = hub.clone();
            thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    let hub = hub.clone();
                    thread::spawn(move || hub.answer(stream, at_hub));
                }
            });
        }
        hub
    }

    /// The requests since the last call.
    pub fn take_log(&self) -> Vec<Request> {
        std::mem::take(&mut self.log.lock().unwrap())
    }

    fn listing(&self) -> Vec<u8> {
        let files = crate::snapshot(&self.dir).into_iter().map(|(name, bytes)| {
            let lfs = is_in_lfs(&name).then(|| json!({ "sha256": sha256(&bytes) }));
            json!({ "rfilename": name, "size": bytes.len(), "lfs": lfs })
        });
        json!({ "sha": COMMIT, "siblings": files.collect::<Vec<_>>() }).to_string().into()
    }

    fn answer(&self, mut stream: TcpStream, at_hub: bool) -> io::Result<()> {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let lines: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        let header = |name: &str| lines.iter().find_map(|line| line.strip_prefix(name));
        let Some(target) = header("GET ") else { return Ok(()) };
        let range = header("range: bytes=").and_then(|range| range.split_once('-'));
        let target = target.split(' ').next().unwrap();
        let (path, signed_range) = target.split_once("?range=").unwrap_or((target, ""));
        let asked_range = header("range: bytes=").unwrap_or_default();
        let request = Request {
            at_hub,
            path: path.to_owned(),
            range: range.map(|(first, last)| (first.parse().unwrap(), last.parse().unwrap())),
            authorization: header("authorization: ").map(str::to_owned),
        };
        let number = {
            let mut log = self.log.lock().unwrap();
            log.push(request.clone());
            log.len() - 1
        };
        let name = request.path.rsplit('/').next().unwrap();
        let behaviour = (self.script)(number, &request);
        let file = match behaviour {
            Behaviour::Send(text) => Ok(text.into()),
            _ if request.path.starts_with("/api/models/") => Ok(self.listing()),
            _ => fs::read(self.dir.join(name)),
        };
        let (status, header, body) = match (behaviour, &file, request.range) {
            (Behaviour::HangUp, ..) => return Ok(()),
            (Behaviour::Status(status), ..) => (status, "retry-after: 0\r\n".into(), &[][..]),
            (Behaviour::Refuse(status, code), ..) => {
                (status, format!("x-error-code: {code}\r\n"), &[][..])
            }
            (Behaviour::Forward(port), ..) => {
                (308, format!("location: http://127.0.0.1:{port}{path}\r\n"), &[][..])
            }
            _ if !["", asked_range].contains(&signed_range) => (403, String::new(), &[][..]),
            (_, Err(_), _) => (404, "x-error-code: EntryNotFound\r\n".into(), &[][..]),
            (_, Ok(file), _)
                if at_hub && is_in_lfs(name) && !matches!(behaviour, Behaviour::Direct) =>
            {
                let (host, hash) = (&self.file_host, sha256(file));
                let location = format!("{host}/{name}?range={asked_range}");
                (302, format!("location: {location}\r\nx-linked-etag: \"{hash}\"\r\n"), &[][..])
            }
            (Behaviour::IgnoreRange, Ok(file), _) | (_, Ok(file), None) => {
                (200, String::new(), &file[..])
            }
            (_, Ok(file), Some((first, last))) => (
                206,
                format!("content-range: bytes {first}-{last}/{}\r\n", file.len()),
                &file[first..=last],
            ),
        };
        let head = format!(
            "HTTP/1.1 {status} Mock\r\n{header}x-repo-commit: {COMMIT}\r\ncontent-length: {}\r\n\
             connection: close\r\n\r\n",
            body.len()
        );
        let mut body = body.to_vec();
        match (behaviour, body.first_mut()) {
            (Behaviour::Corrupt, Some(byte)) => *byte ^= 1,
            (Behaviour::Trickle, _) => {
                stream.write_all(head.as_bytes())?;
                return body.chunks(1).try_for_each(|byte| {
                    thread::sleep(Duration::from_millis(20));
                    stream.write_all(byte)
                });
            }
            _ => {}
        }
        let partial = matches!(behaviour, Behaviour::Truncate | Behaviour::Stall);
        stream.write_all(&[head.as_bytes(), &body[..body.len() >> u8::from(partial)]].concat())?;
        if matches!(behaviour, Behaviour::Stall) {
            // Until the client gives up.
            stream.read_to_end(&mut Vec::new())?;
        }
        Ok(())
    }
}

fn is_in_lfs(name: &str) -> bool {
    name.ends_with(".safetensors") || name.ends_with(".model")
}

fn sha256(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}
