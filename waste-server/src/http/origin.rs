//! Which web pages may use the server, judged only by what a page cannot forge or leave out.

use std::net::IpAddr;

use axum::extract::Request;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderName, Method, header};

use crate::Settings;
use crate::api::{ApiError, ErrorKind, Result};

/// Browsers send these two to `https` and local addresses only, and no page can set them.
const FETCH_SITE: HeaderName = HeaderName::from_static("sec-fetch-site");
const FETCH_MODE: HeaderName = HeaderName::from_static("sec-fetch-mode");

/// Refuses a request from another site's page. It returns whether the request is from one that
/// `settings` allow, whose browser must then be told so.
///
/// A server on loopback with no key trusts whoever can reach it. A page can reach it by making its
/// own name resolve to this machine (DNS rebinding), and is then of the same origin. Only the name in
/// `Host` gives that away. A server that is open to its network also takes that network's own names,
/// and refuses under any other only what certainly comes from a page.
pub(super) fn check(settings: &Settings, is_on_loopback: bool, request: &Request) -> Result<bool> {
    let refusal = |message: String| Err(ApiError::new(ErrorKind::OriginNotAllowed, message));
    let headers = request.headers();
    let (origin, host) = (text(headers, header::ORIGIN), text(headers, header::HOST));
    if origin.is_some_and(|origin| allows(settings, |known| known.eq_ignore_ascii_case(origin))) {
        return Ok(true);
    }
    if origin.is_some_and(|origin| !is_own_origin(origin, headers)) {
        return refusal(
            "requests from web pages are refused unless they are this server's own; \
             --allow-origin allows an origin"
                .into(),
        );
    }
    let is_suspect = |host| match is_on_loopback {
        true => may_be_from_browser(request),
        false => origin.is_some() && !is_private(host),
    };
    match host.filter(|host| settings.key_digest.is_none() && is_foreign(settings, host)) {
        Some(host) if is_suspect(host) => refusal(format!(
            "a server with no key answers browsers only at localhost or an IP address, and not at \
             {host}. If that is your own proxy, restart the server with --api-key, or with \
             --allow-origin and the page's origin, such as https://{host}"
        )),
        _ => Ok(false),
    }
}

/// The value of a header. One that is not ASCII reads as empty, and so matches nothing.
fn text(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

fn allows(settings: &Settings, matches: impl Fn(&str) -> bool) -> bool {
    settings.origins.iter().any(|known| known == "*" || matches(known))
}

/// Whether a page of this `origin` has come from this server. The browser says so if it can, which
/// holds behind any proxy. Otherwise `Host` has to match, in either scheme, since a proxy may add TLS.
fn is_own_origin(origin: &str, headers: &HeaderMap) -> bool {
    if let Some(site) = text(headers, FETCH_SITE) {
        return site == "same-origin";
    }
    let (default_port, authority) = match origin.split_once("://") {
        Some(("http", authority)) => (":80", authority),
        Some(("https", authority)) => (":443", authority),
        _ => return false,
    };
    text(headers, header::HOST).is_some_and(|host| {
        host.strip_suffix(default_port).unwrap_or(host).eq_ignore_ascii_case(authority)
    })
}

/// Whether a stranger may control the name in `host`. Nobody controls `localhost` or an address, and
/// the user vouches for the names of allowed origins.
fn is_foreign(settings: &Settings, host: &str) -> bool {
    let Some(name) = host_name(host) else { return !allows(settings, |_| false) };
    let is_address = name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    let is_local = is_address || name == "localhost" || name.ends_with(".localhost");
    let has_name = |origin: &str| {
        origin.split_once("://").and_then(|(_, host)| host_name(host)).as_ref() == Some(&name)
    };
    !is_local && !allows(settings, has_name)
}

/// Whether the name in `host` is one that the public DNS never resolves.
fn is_private(host: &str) -> bool {
    const DOMAINS: [&str; 5] = [".local", ".lan", ".home", ".home.arpa", ".internal"];
    host_name(host)
        .is_some_and(|name| !name.contains('.') || DOMAINS.iter().any(|end| name.ends_with(end)))
}

/// A host's name in lower case, without its port or a final dot.
fn host_name(host: &str) -> Option<String> {
    Some(host.parse::<Authority>().ok()?.host().trim_end_matches('.').to_ascii_lowercase())
}

/// Whether a request may be a browser's. Other clients come under any name, through a proxy.
///
/// By the Fetch standard, every request but a `GET` or a `HEAD` has an `Origin`. Those two have neither
/// that nor `Sec-Fetch-*` if a page on plain `http` makes them to its own origin. Such a page can set
/// `X-Forwarded-*` and `User-Agent` too, but it can only change `Accept-Language`, never remove it.
/// Node's `fetch` sends that header as well, and shows itself by a lone `Sec-Fetch-Mode`.
fn may_be_from_browser(request: &Request) -> bool {
    let headers = request.headers();
    if headers.contains_key(header::ORIGIN) || headers.contains_key(FETCH_SITE) {
        return true;
    }
    let agent = text(headers, header::USER_AGENT).unwrap_or_default();
    let has_browser_s_agent = agent.starts_with("Mozilla/") && !agent.contains("PowerShell/");
    [Method::GET, Method::HEAD].contains(request.method())
        && !headers.contains_key(FETCH_MODE)
        && (headers.contains_key(header::ACCEPT_LANGUAGE) || has_browser_s_agent)
}

#[cfg(test)]
mod tests {
    use axum::body::Body;

    use super::*;

    #[test]
    fn a_server_on_a_network_takes_pages_under_its_names_but_not_under_public_ones() {
        let is_served = |settings: &Settings, host: &str, is_page: bool| {
            let mut request = Request::post("/tokenize").header(header::HOST, host);
            if is_page {
                request = request.header(header::ORIGIN, format!("http://{host}"));
            }
            check(settings, false, &request.body(Body::empty()).unwrap()).is_ok()
        };
        let (open, keyed) = (Settings::default(), Settings::default().api_key("k"));
        for host in ["192.0.2.7:8000", "tower:8000", "Tower.local", "tower.home.arpa"] {
            assert!(is_served(&open, host, true), "{host}");
        }
        for host in ["site.test:8000", "tower.local.site.test"] {
            assert!(!is_served(&open, host, true), "{host}");
            assert!(is_served(&open, host, false) && is_served(&keyed, host, true), "{host}");
        }
    }
}
