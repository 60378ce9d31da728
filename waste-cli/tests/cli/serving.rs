//! `serve`: its flags, and how it starts and ends. `waste-server` tests the protocol.

use std::net::TcpListener;

use crate::support::{CommandExt, Sandbox};

#[test]
fn the_plan_s_floor_is_the_least_budget() {
    let sandbox = Sandbox::new();
    let plan = |budget: u64| {
        sandbox.waste(&["serve", "m", "--plan", "--json", "--ctx=0", &format!("--budget={budget}")])
    };
    let floor = plan(0).json()["floor_bytes"].as_u64().unwrap();
    for budget in [floor, floor + 100_000, floor + (9 << 20), 1 << 32] {
        assert_eq!(plan(budget).json()["floor_bytes"], floor);
    }
    plan(floor - 1).fails(1, "floor");
}

#[test]
fn a_taken_port_or_an_unusable_folder_is_named() {
    let (sandbox, taken) = (Sandbox::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let port = taken.local_addr().unwrap().port().to_string();
    sandbox.waste(&["serve", "m", "--port", &port]).fails(1, &port);
    sandbox.waste(&["serve", "m", "--port", &port]).fails(1, "; --port sets another");
    sandbox.waste(&["serve", "m", "--port=0", "--state-dir=m/trunk.bin"]).fails(1, "m/trunk.bin");
}

#[cfg(unix)]
#[test]
fn it_takes_its_key_from_the_environment_and_ends_well_on_either_signal() {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpStream;
    use std::process::{Command, Stdio};

    let sandbox = Sandbox::new();
    for signal in ["INT", "TERM"] {
        let mut command = sandbox.waste(&["serve", "m", "--port=0", "-q", "--no-direct-io"]);
        let mut server = command.env("WASTE_API_KEY", "k").stderr(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(server.stderr.take().unwrap()).lines().next().unwrap().unwrap();
        let address = line.strip_prefix("serving m at http://").unwrap().trim_end_matches("/v1");
        for (key, status) in [("k", "200"), ("x", "401")] {
            let mut stream = TcpStream::connect(address).unwrap();
            write!(stream, "GET /v1/models HTTP/1.1\r\nAuthorization: Bearer {key}\r\n\r\n")
                .unwrap();
            assert!(BufReader::new(stream).lines().next().unwrap().unwrap().contains(status));
        }
        Command::new("sh").args(["-c", &format!("kill -{signal} {}", server.id())]).succeeds();
        assert_eq!(server.wait().unwrap().code(), Some(0));
    }
}

#[test]
fn a_prompt_whose_server_is_killed_five_times_gets_the_same_reply() {
    use std::io::{BufRead, BufReader, Read, Write};
    use std::net::TcpStream;
    use std::process::Stdio;

    const BATCH: u64 = 32;
    let sandbox = Sandbox::new();
    let serve = |folder: &str| {
        let flags = ["--port=0", "-q", "--no-direct-io", "--precision=exact"];
        let mut command = sandbox.waste(&["serve", "m", "--state-dir", folder]);
        command.args(flags).arg(format!("--chunk={BATCH}")).stderr(Stdio::piped());
        let mut server = command.spawn().unwrap();
        let line = BufReader::new(server.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
        let address = line.strip_prefix("serving m at http://").unwrap().trim_end_matches("/v1");
        (server, address.to_owned())
    };
    // A response of HTTP 1.0 is not chunked.
    let send = |address: &str, line: &str, body: &str| {
        let mut stream = TcpStream::connect(address).unwrap();
        write!(stream, "{line} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        stream
    };
    let receive = |mut stream: TcpStream| {
        let mut text = String::new();
        stream.read_to_string(&mut text).unwrap();
        text.split_once("\r\n\r\n").unwrap().1.to_owned()
    };
    let prompt: Vec<u64> = (0..24 * BATCH).map(|i| (i * i * 7 + i * 13) % 256).collect();
    let request = serde_json::json!({"prompt": prompt, "max_tokens": 4, "logprobs": 3}).to_string();
    let ask = |address: &str| send(address, "POST /v1/completions", &request);

    let mut computed = 0;
    for _ in 0..5 {
        let (mut server, address) = serve("killed");
        let _client = ask(&address);
        let (cached, done) = loop {
            let text = receive(send(&address, "GET /metrics", ""));
            let metric = |name| text.lines().find_map(|line| line.strip_prefix(name)).unwrap();
            let [cached, passed] = ["waste_cached_tokens_total ", "waste_pass_tokens_total "]
                .map(|name| metric(name).parse::<u64>().unwrap());
            let done = (cached + passed).min(prompt.len() as u64);
            if passed >= 4 * BATCH || done == prompt.len() as u64 {
                break (cached, done);
            }
            std::thread::sleep(std::time::Duration::from_millis(1));
        };
        server.kill().unwrap();
        server.wait().unwrap();
        // The disk may still be writing one batch when the next ends.
        assert!(cached + 2 * BATCH >= computed, "{cached} of {computed} tokens were kept");
        computed = done;
    }
    let [resumed, whole] = ["killed", "whole"].map(|folder| {
        let (mut server, address) = serve(folder);
        let reply: serde_json::Value = serde_json::from_str(&receive(ask(&address))).unwrap();
        server.kill().unwrap();
        server.wait().unwrap();
        reply
    });
    assert!(resumed["choices"][0]["text"].is_string() && resumed["choices"] == whole["choices"]);
    let cached = resumed["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap();
    assert!(cached + 2 * BATCH >= computed);
}
