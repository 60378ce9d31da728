//! Which pages and clients are served. Each sends the headers that the real one does.

use std::io::Write;
use std::net::TcpStream;

use waste_server::Settings;

use crate::support::{Client, Response};
use crate::tiny;

const FIREFOX: &str = "User-Agent: Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 \
                       Firefox/140.0\r\nAccept-Language: en-US,en;q=0.5\r\n";
/// What a browser adds to a page's `fetch` from its own origin, if that is `https` or local.
const SAME_ORIGIN: &str = "Sec-Fetch-Site: same-origin\r\nSec-Fetch-Mode: cors\r\n";
const NODE: &str = "User-Agent: node\r\nAccept-Language: *\r\nSec-Fetch-Mode: cors\r\n";
const CURL: &str = "User-Agent: curl/8.5.0\r\n";
const POST: &str = "POST /tokenize";

fn send(client: Client, line: &str, host: &str, headers: &str) -> Response {
    let body = if line.starts_with("GET") { "" } else { r#"{"prompt": "Hi"}"# };
    let mut stream = TcpStream::connect(client.0).unwrap();
    let length = format!("Content-Length: {}", body.len());
    let request = format!("{line} HTTP/1.1\r\nHost: {host}\r\n{headers}{length}\r\n\r\n{body}");
    stream.write_all(request.as_bytes()).unwrap();
    Response::of(stream)
}

fn from_page(origin: &str) -> String {
    format!("{FIREFOX}Origin: {origin}\r\n")
}

#[test]
fn the_page_s_own_origin_needs_no_option() {
    let server = tiny(Settings::default());
    let status = |line, host: &str, headers: &str| send(server.client, line, host, headers).status;
    let hosts = ["localhost:8000", "LOCALHOST", "chat.localhost:1", "127.0.0.1:80", "[::1]:8000"];
    for host in hosts.into_iter().chain(["192.0.2.7:8000"]) {
        let page = from_page(&format!("http://{}", host.trim_end_matches(":80").to_lowercase()));
        assert_eq!([status(POST, host, &page), status("GET /ui/info", host, FIREFOX)], [200; 2]);
    }
    // Another port or scheme of this machine is another site.
    for origin in ["http://localhost:3000", "http://localhost", "null", "ftp://localhost:8000"] {
        assert_eq!(status(POST, "localhost:8000", &from_page(origin)), 403, "{origin}");
    }
    let other_scheme = from_page("https://localhost") + "Sec-Fetch-Site: cross-site\r\n";
    assert_eq!(status(POST, "localhost", &other_scheme), 403);
    // This proxy puts the server's own address into `Host`.
    let behind_proxy = from_page("https://chat.test") + SAME_ORIGIN;
    assert_eq!(status(POST, "127.0.0.1:8000", &behind_proxy), 200);
}

#[test]
fn a_browser_under_a_foreign_host_is_refused_on_every_route_and_other_clients_are_not() {
    let server = tiny(Settings::default());
    let send = |line: &str, host: &str, headers: &str| send(server.client, line, host, headers);
    let reply = format!("/ui/replies/{:032}", 0);
    let reads = ["/", "/health", "/metrics", "/v1/models", "/api/tags", "/nowhere", "/ui/info"];
    let reads = reads.into_iter().chain(["/ui/engine", "/ui/files/index.html", &reply]);
    let disguised = "User-Agent: curl/8.5.0\r\nAccept-Language:\r\nX-Forwarded-For: 127.0.0.1\r\n\
                     X-Forwarded-Host: localhost\r\nForwarded: host=localhost\r\n";
    for path in reads {
        for headers in [FIREFOX, disguised, SAME_ORIGIN, "User-Agent: Mozilla/5.0\r\n"] {
            assert_eq!(
                send(&format!("GET {path}"), "site.test:8000", headers).status,
                403,
                "{path}"
            );
        }
    }
    for host in ["site.test", "localhost.site.test", "127.0.0.1.site.test", "notlocalhost"] {
        for line in [POST, "POST /v1/messages", "POST /api/chat", &format!("PUT {reply}")] {
            let response = send(line, host, &from_page(&format!("http://{host}")));
            assert!(response.status == 403 && !response.head.contains("access-control"));
            let text = response.text();
            assert!(text.contains("--api-key") && text.contains("--allow-origin"), "{text}");
        }
    }

    let powershell = "User-Agent: Mozilla/5.0 (Windows NT 10.0; en-US) PowerShell/7.4.6\r\n";
    for headers in ["", CURL, NODE, powershell] {
        for line in ["GET /v1/models", POST] {
            assert_eq!(send(line, "proxy.test", headers).status, 200, "{line} {headers}");
        }
    }
    // An app's HTTP library may name a language, but no browser posts without an origin.
    assert_eq!(send(POST, "proxy.test", "Accept-Language: en\r\n").status, 200);
}

#[test]
fn a_key_or_an_allowed_origin_admits_a_proxy_s_name() {
    let page = from_page("https://chat.test");
    let server = tiny(Settings::default().api_key("k"));
    let keyed = format!("{page}Authorization: Bearer k\r\n");
    for (host, headers, status) in [
        ("chat.test", &keyed, 200),
        ("chat.test:443", &keyed, 200),
        ("chat.test", &page, 401),
        ("other.test", &keyed, 403),
    ] {
        assert_eq!(send(server.client, POST, host, headers).status, status, "{host} {headers}");
    }

    let server = tiny(Settings::default().allow_origin("https://chat.test"));
    let status = |line, host, headers: &str| send(server.client, line, host, headers).status;
    assert_eq!(status("GET /ui/info", "Chat.test", FIREFOX), 200);
    assert_eq!([status(POST, "chat.test", &page), status(POST, "api.test", &page)], [200; 2]);
    assert_eq!(status("GET /ui/info", "other.test", FIREFOX), 403);
}
