//! What a server's answer means.

use std::io::{self, Read};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use ureq::Body;
use ureq::http::Response;

use super::token::Token;
use crate::Error;

const MAX_RETRY_AFTER: Duration = Duration::from_secs(600);
/// A transfer is dropped if it stays under this many bytes a second for [`SLOW_WINDOWS`] times the
/// stall timeout.
const MIN_RATE: f64 = 1024.0;
const SLOW_WINDOWS: u32 = 4;

/// Why one attempt failed.
pub(super) enum Failure {
    NotFound,
    /// The attempt may be repeated, after the pause that the server asks for, if any.
    Transient(String, Option<Duration>),
    /// Repeating the attempt would not help.
    Permanent(String),
    /// The failure is on this machine, such as a full disk.
    Local(Error),
}

impl From<io::Error> for Failure {
    fn from(cause: io::Error) -> Self {
        Self::Transient(cause.to_string(), None)
    }
}

pub(super) type Attempt<T> = Result<T, Failure>;

pub(super) fn header<'a, B>(response: &'a Response<B>, name: &str) -> Option<&'a str> {
    Some(response.headers().get(name)?.to_str().ok()?.trim())
}

pub(super) fn is_content<B>(response: &Response<B>) -> bool {
    matches!(response.status().as_u16(), 200 | 206)
}

pub(super) fn is_redirect<B>(response: &Response<B>) -> bool {
    matches!(response.status().as_u16(), 301..=303 | 307 | 308)
}

/// Whether the hub lets the sender of the request read the repository, even if it lacks the file.
pub(super) fn grants_access<B>(response: &Response<B>) -> bool {
    let lacks_file =
        response.status() == 404 && header(response, "x-error-code") != Some("RepoNotFound");
    is_content(response) || is_redirect(response) || lacks_file
}

/// Classifies a status that is neither content nor a redirect. A refusal from a file host is
/// transient, because the hub signs its addresses for a limited time.
pub(super) fn refusal<B>(response: &Response<B>, at_hub: bool, token: &Token) -> Failure {
    let status = response.status();
    let token = token.advice(status.as_u16());
    let advice = match (status.as_u16(), header(response, "x-error-code")) {
        (416, _) => "the file is cut short".into(),
        (408 | 429 | ..=399 | 500.., _) => return transient(response),
        // A mirror may have forwarded the request to the real hub, which gives this code.
        (404, Some("EntryNotFound")) => return Failure::NotFound,
        _ if !at_hub => return transient(response),
        (_, Some("GatedRepo")) => {
            format!("the model is gated. Accept its terms on its page, and {token}")
        }
        (_, Some("RevisionNotFound")) => "the model has no such branch, tag or commit".into(),
        (_, Some("RepoNotFound")) => {
            format!("the model does not exist, or is private. Check its name, and {token}")
        }
        (404, _) => return Failure::NotFound,
        (401 | 403, _) => format!(
            "the model does not exist, or is private or gated. Check its name, accept its terms \
             on its page, and {token}"
        ),
        _ => return Failure::Permanent(status.to_string()),
    };
    Failure::Permanent(format!("{status}: {advice}"))
}

fn transient<B>(response: &Response<B>) -> Failure {
    Failure::Transient(response.status().to_string(), pause(response, Timestamp::now()))
}

/// The pause that `Retry-After` asks for, or until the hub's own `RateLimit` is reset.
fn pause<B>(response: &Response<B>, now: Timestamp) -> Option<Duration> {
    let date = |text: &str| DateTimeParser::new().parse_timestamp(text).ok();
    let retry_after = header(response, "retry-after").and_then(|text| {
        // The server's clock, where it gives it, is the one that its date refers to.
        let now = header(response, "date").and_then(date).unwrap_or(now);
        let until = || Some(date(text)?.duration_since(now).as_secs().max(0).unsigned_abs());
        text.parse().ok().or_else(until)
    });
    let reset = || {
        let limit = header(response, "ratelimit").filter(|_| response.status() == 429)?;
        limit.split([';', ',']).find_map(|field| field.trim().strip_prefix("t=")?.parse().ok())
    };
    Some(Duration::from_secs(retry_after.or_else(reset)?).min(MAX_RETRY_AFTER))
}

/// Where in its file a body starts, and the size of that file if the server says.
pub(super) fn position<B>(response: &Response<B>) -> Attempt<(u64, Option<u64>)> {
    if response.status() == 200 {
        return Ok((0, header(response, "content-length").and_then(|size| size.parse().ok())));
    }
    let range = || {
        let (span, size) =
            header(response, "content-range")?.strip_prefix("bytes ")?.split_once('/')?;
        Some((span.split_once('-')?.0.parse().ok()?, size.parse().ok()))
    };
    range().ok_or(Failure::Permanent("the server does not say what it sent".into()))
}

/// A response body that fails if it arrives too slowly. Only the time spent inside reads counts.
pub(super) struct RateCheckedBody<R> {
    body: R,
    window: Duration,
    waited: Duration,
    bytes: usize,
}

pub(super) fn body(
    response: Response<Body>,
    stall_timeout: Duration,
) -> RateCheckedBody<impl Read> {
    let (body, window) =
        (response.into_body().into_reader(), stall_timeout.saturating_mul(SLOW_WINDOWS));
    RateCheckedBody { body, window, waited: Duration::ZERO, bytes: 0 }
}

impl<R: Read> Read for RateCheckedBody<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.waited >= self.window {
            if (self.bytes as f64) < MIN_RATE * self.waited.as_secs_f64() {
                return Err(io::Error::other("the transfer is slower than 1 KB/s"));
            }
            (self.waited, self.bytes) = (Duration::ZERO, 0);
        }
        let start = Instant::now();
        let count = self.body.read(buffer)?;
        self.waited += start.elapsed();
        self.bytes += count;
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_is_asked_for_in_three_ways() {
        let now: Timestamp = "2015-10-21T07:28:00Z".parse().unwrap();
        let (sooner, later) = ("Wed, 21 Oct 2015 07:27:00 GMT", "Wed, 21 Oct 2015 07:28:30 GMT");
        for (headers, seconds) in [
            (&[("retry-after", "7")][..], Some(7)),
            (&[("retry-after", "86400")], Some(600)),
            (&[("retry-after", later)], Some(30)),
            (&[("retry-after", later), ("date", sooner)], Some(90)),
            (&[("retry-after", sooner)], Some(0)),
            (&[("ratelimit", "\"resolvers\";r=0;t=55")], Some(55)),
            (&[("retry-after", "soon")], None),
        ] {
            let start = Response::builder().status(429);
            let response = headers.iter().fold(start, |r, &(name, value)| r.header(name, value));
            let asked = pause(&response.body(()).unwrap(), now);
            assert_eq!(asked, seconds.map(Duration::from_secs), "{headers:?}");
        }
    }
}
