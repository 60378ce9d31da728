//! The page's files, and its views of the model and the engine.

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use waste_model::format::Manifest;
use waste_server::Settings;

use crate::support::{CHAT, Response, TEXT, chat, exact, with};
use crate::{tiny, tiny_with};

const HTML: &str = "Accept: text/html,application/xhtml+xml,*/*;q=0.8\r\n";

#[test]
fn a_browser_gets_the_page_without_a_key_and_other_clients_get_what_they_look_for() {
    let server = tiny(Settings::default().api_key("k"));
    let send = |line: &str, headers: &str| Response::of(server.client.send(line, headers, b""));
    let page = send("GET /", HTML);
    assert_eq!(page.status, 200);
    for part in [
        "content-type: text/html; charset=utf-8",
        "content-security-policy: default-src 'none'; script-src 'self'; style-src 'self'; \
         img-src 'self' data: blob:; connect-src 'self';",
        "frame-ancestors 'none'",
        "x-content-type-options: nosniff",
        "referrer-policy: no-referrer",
        "vary: accept",
    ] {
        assert!(page.head.contains(part), "{part} in {}", page.head);
    }
    assert_eq!(page.text(), include_str!("../../page/index.html"));
    assert_eq!(send("GET /", "Accept: */*\r\nx-api-key: k\r\n").text(), "Ollama is running");

    assert_eq!(send("GET /", "Accept: */*\r\n").status, 401);
    let reply = format!("/ui/replies/{:032}", 0);
    let of_replies = ["GET", "PUT", "DELETE"].map(|method| format!("{method} {reply}"));
    let others = ["GET /ui/info", "GET /ui/engine", "GET /v1/models", "POST /"].map(String::from);
    for line in of_replies.into_iter().chain(others).chain([format!("POST {reply}/stop")]) {
        assert_eq!(send(&line, HTML).status, 401, "{line}");
    }
    for path in ["package.json", "../Cargo.toml", "../info", "src"] {
        assert_eq!(send(&format!("GET /ui/files/{path}"), "").status, 404, "{path}");
    }
}

#[test]
fn a_file_is_checked_anew_each_time_and_sent_again_only_if_it_has_changed() {
    let server = tiny(Settings::default());
    let get = |path: &str, tag: &str| {
        let (line, header) = (format!("GET /ui/files/{path}"), format!("If-None-Match: {tag}\r\n"));
        Response::of(server.client.send(&line, &header, b""))
    };
    let script = get("src/main.js", r#""of an earlier release""#);
    assert!(script.status == 200 && script.head.contains("content-type: text/javascript"));
    assert!(script.head.contains("cache-control: no-cache"));
    let tag = script.head.lines().find_map(|line| line.strip_prefix("etag: ")).unwrap();
    assert_eq!(get("src/main.js", tag).status, 304);
    assert_eq!(get("src/main.js", &format!(r#""other", W/{tag}"#)).status, 304);
    assert_eq!(get("index.html", tag).status, 200);
}

#[test]
fn the_info_has_the_server_s_defaults() {
    let settings = Settings::default().model_id("m").system("Be brief.").max_tokens(77);
    let settings = settings.sampling(|sampling| sampling.temperature(0.7));
    let server = tiny_with(&exact().context(512), settings);
    let info = server.client.get("/ui/info").json();
    let expected = json!({
        "model": "m", "context": 512, "system": "Be brief.", "max_tokens": 77, "images": false,
        "thinking": true, "thinks_by_default": true, "efforts": ["low", "high", "max"],
    });
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&info[key], value, "{key}");
    }
    assert_eq!(info["sampling"]["temperature"], 0.7);
    // The page sends these back as they are.
    server.client.ask(CHAT, &with(chat("Hi", 1), info["sampling"].clone()));

    let server = tiny(Settings::default().thinking(false));
    assert_eq!(server.client.get("/ui/info").json()["thinks_by_default"], false);
}

/// The cells of a snapshot's map, with a row for each layer.
fn rows(snapshot: &Value) -> Vec<Vec<u8>> {
    let map = &snapshot["map"];
    let bytes = BASE64_STANDARD.decode(map["cells"].as_str().unwrap()).unwrap();
    let experts = map["experts"].as_u64().unwrap() as usize;
    let count = map["layers"].as_array().unwrap().len() * experts;
    assert_eq!(bytes.len(), count.div_ceil(4));
    let cells: Vec<_> = (0..count).map(|index| (bytes[index / 4] >> (index % 4 * 2)) & 3).collect();
    cells.chunks(experts).map(Vec::from).collect()
}

#[test]
fn the_map_marks_the_experts_that_the_router_has_chosen_since_a_clock() {
    let server = tiny(Settings::default());
    let snapshot = |since: &Value| server.client.get(&format!("/ui/engine?since={since}")).json();
    let idle = server.client.get("/ui/engine").json();
    assert!(rows(&idle).concat().iter().all(|&cell| cell == 0));

    // This is one pass of one token.
    server.client.ask(TEXT, &json!({"prompt": [97], "max_tokens": 1}));
    let after = snapshot(&idle["clock"]);
    let manifest = Manifest::load(server.dir.path()).unwrap();
    let (layers, top_k) = (manifest.model().moe_layers(), manifest.model().moe().top_k);
    assert_eq!(after["map"]["layers"], json!(layers.map(|(layer, _)| layer).collect::<Vec<_>>()));
    for row in rows(&after) {
        assert_eq!(row.iter().filter(|&&cell| cell == 2).count(), top_k, "{row:?}");
    }
    assert_eq!(after["misses"], rows(&after).len() * top_k);
    assert_eq!([&after["prompt_tokens"], &after["generated_tokens"]], [1, 1]);
    assert!(after["bytes_read"].as_u64() > Some(0) && after["resident_bytes"].as_u64() > Some(0));

    let later = rows(&snapshot(&after["clock"])).concat();
    for (before, now) in rows(&after).concat().into_iter().zip(later) {
        assert!(now < 2 && (before == 0 || now == 1));
    }
    assert_eq!(server.client.get("/ui/engine?since=soon").status, 400);
}
