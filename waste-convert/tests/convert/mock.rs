//! A hub on the loopback interface, with a second port as its file host.

use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::thread;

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
    HangUp,
    /// Sends half the body, then closes.
    Truncate,
    /// Sends half the body, then nothing.
    Stall,
    IgnoreRange,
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

    fn answer(&self, mut stream: TcpStream, at_hub: bool) -> io::Result<()> {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let lines: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        let header = |name: &str| lines.iter().find_map(|line| line.strip_prefix(name));
        let Some(target) = header("GET ") else { return Ok(()) };
        let range = header("range: bytes=").and_then(|range| range.split_once('-'));
        let request = Request {
            at_hub,
            path: target.split(' ').next().unwrap().to_owned(),
            range: range.map(|(first, last)| (first.parse().unwrap(), last.parse().unwrap())),
            authorization: header("authorization: ").map(str::to_owned),
        };
        let number = {
            let mut log = self.log.lock().unwrap();
            log.push(request.clone());
            log.len() - 1
        };
        let name = request.path.rsplit('/').next().unwrap();
        let file = fs::read(self.dir.join(name));
        let behaviour = (self.script)(number, &request);
        let (status, header, body) = match (behaviour, &file, request.range) {
            (Behaviour::HangUp, ..) => return Ok(()),
            (Behaviour::Status(status), ..) => (status, "retry-after: 0\r\n".into(), &[][..]),
            (_, Err(_), _) => (404, String::new(), &[][..]),
            _ if at_hub && name.ends_with(".safetensors") => {
                (302, format!("location: {}/{name}\r\n", self.file_host), &[][..])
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
        let partial = matches!(behaviour, Behaviour::Truncate | Behaviour::Stall);
        stream.write_all(&[head.as_bytes(), &body[..body.len() >> u8::from(partial)]].concat())?;
        if matches!(behaviour, Behaviour::Stall) {
            // Until the client gives up.
            stream.read_to_end(&mut Vec::new())?;
        }
        Ok(())
    }
}
