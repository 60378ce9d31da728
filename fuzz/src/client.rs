//! An HTTP client that insists on an answer, so that a server that hangs is a finding.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

/// How long a whole response may take. A sanitizer on a busy machine stays far below this.
const TIME_LIMIT: Duration = Duration::from_secs(120);

/// How much of a response the client waits for before it closes the connection.
#[derive(Clone, Copy)]
pub(crate) enum Wait {
    Headers,
    WholeResponse,
}

/// Posts `body` and returns the response with its headers. Panics if that does not arrive in time.
pub(crate) fn post(server: SocketAddr, path: &str, body: &[u8], wait: Wait) -> String {
    let mut stream = TcpStream::connect(server).unwrap();
    stream.set_read_timeout(Some(TIME_LIMIT)).unwrap();
    stream.set_write_timeout(Some(TIME_LIMIT)).unwrap();
    let head = format!(
        "POST {path} HTTP/1.1\r\nConnection: close\r\nContent-Length: {}\r\n\r\n",
        body.len()
    );
    stream.write_all(&[head.as_bytes(), body].concat()).unwrap();

    let deadline = Instant::now() + TIME_LIMIT;
    let mut response = Vec::new();
    let result = receive(stream, &mut response, wait, || Instant::now() > deadline);
    let response = String::from_utf8_lossy(&response).into_owned();
    if let Err(error) = result {
        panic!("the reply never came ({error}); the server sent {response:?}");
    }
    response
}

/// Reads into `response` until it has what `wait` asks for.
///
/// The socket's timeout is not enough, since the server sends keep-alives for a reply that is stuck.
fn receive(
    mut stream: impl Read,
    response: &mut Vec<u8>,
    wait: Wait,
    mut is_late: impl FnMut() -> bool,
) -> io::Result<()> {
    let mut buffer = [0; 16 << 10];
    while !has_arrived(response, wait) {
        if is_late() {
            return Err(ErrorKind::TimedOut.into());
        }
        match stream.read(&mut buffer) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(count) => response.extend(&buffer[..count]),
            // libFuzzer's timer interrupts system calls.
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

fn has_arrived(response: &[u8], wait: Wait) -> bool {
    let Some(end) = response.windows(4).position(|bytes| bytes == b"\r\n\r\n") else {
        return false;
    };
    let (head, body) = (String::from_utf8_lossy(&response[..end]), &response[end + 4..]);
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
    match (wait, length) {
        (Wait::Headers, _) => true,
        (_, Some(length)) => length.parse() == Ok(body.len()),
        _ if String::from_utf8_lossy(body).contains("event: message_start\n") => {
            let text = String::from_utf8_lossy(body);
            let has_ended =
                text.contains("event: message_stop\n") || text.contains("event: error\n");
            has_ended && text.ends_with("}\n\n\r\n0\r\n\r\n")
        }
        _ if String::from_utf8_lossy(body).contains("event: response.created\n") => {
            let text = String::from_utf8_lossy(body);
            let has_come = |name| text.contains(&format!("event: response.{name}\n"));
            ["completed", "incomplete", "failed"].into_iter().any(has_come)
                && text.ends_with("\n\n\r\n0\r\n\r\n")
        }
        _ if head.contains("text/event-stream") => body.ends_with(b"[DONE]\n\n\r\n0\r\n\r\n"),
        _ if head.contains("application/x-ndjson") => {
            let text = String::from_utf8_lossy(body);
            let lines = text.strip_suffix("}\n\r\n0\r\n\r\n");
            let last = lines.and_then(|lines| lines.lines().last()).unwrap_or_default();
            last.contains(r#""done":true"#) || last.starts_with(r#"{"error":"#)
        }
        _ => body.ends_with(b"}\r\n0\r\n\r\n"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIZED: &str = "HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n";
    const CHUNKED: &str = "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n";
    const LINES: &str = "HTTP/1.1 200 OK\r\ncontent-type: application/x-ndjson\r\n\r\n";
    const STREAM: &str = "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n";

    /// The deadline passes after ten reads.
    fn outcome(stream: impl Read, wait: Wait) -> Result<(), ErrorKind> {
        let mut reads = 0..10;
        receive(stream, &mut Vec::new(), wait, || reads.next().is_none()).map_err(|e| e.kind())
    }

    #[test]
    fn a_response_is_accepted_only_when_it_is_whole() {
        for response in [
            format!("{SIZED}{{}}"),
            format!("{CHUNKED}1\r\n \r\n2\r\n{{}}\r\n0\r\n\r\n"),
            format!("{LINES}E\r\n{{\"done\":true}}\n\r\n0\r\n\r\n"),
            format!("{STREAM}E\r\ndata: [DONE]\n\n\r\n0\r\n\r\n"),
        ] {
            let response = response.as_bytes();
            assert_eq!(outcome(response, Wait::WholeResponse), Ok(()));
            for length in 0..response.len() {
                let cut = &response[..length];
                assert_eq!(outcome(cut, Wait::WholeResponse), Err(ErrorKind::UnexpectedEof));
            }
        }
    }

    #[test]
    fn a_body_that_ends_without_a_reply_is_a_failure() {
        for head in [CHUNKED, STREAM] {
            let response = format!("{head}1\r\n \r\n0\r\n\r\n");
            assert!(outcome(response.as_bytes(), Wait::WholeResponse).is_err());
        }
    }

    #[test]
    fn endless_keep_alives_are_a_failure() {
        let endless = || CHUNKED.as_bytes().chain(io::repeat(b' '));
        assert_eq!(outcome(endless(), Wait::WholeResponse), Err(ErrorKind::TimedOut));
        assert_eq!(outcome(endless(), Wait::Headers), Ok(()));
    }

    #[test]
    fn silence_is_a_failure() {
        struct Silent;
        impl Read for Silent {
            fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
                Err(ErrorKind::WouldBlock.into())
            }
        }
        for wait in [Wait::Headers, Wait::WholeResponse] {
            assert_eq!(outcome(Silent, wait), Err(ErrorKind::WouldBlock));
        }
    }
}
