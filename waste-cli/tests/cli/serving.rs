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
