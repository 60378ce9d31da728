//! `convert`, `download`, `list` and `remove`.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::{fs, thread};

use serde_json::{Value, json};
use waste_model::format::synth::Shape;

use crate::checkpoint::{self, count_shards, snapshot};
use crate::support::{CommandExt, Hub, Sandbox};

/// A sandbox with the checkpoint `src`, and a hub that serves it.
fn setting() -> (Sandbox, Hub) {
    let sandbox = Sandbox::new();
    checkpoint::write(&sandbox.path("src"));
    let hub = Hub::serve(sandbox.path("src"));
    (sandbox, hub)
}

fn waste(sandbox: &Sandbox, hub: &Hub, line: &str) -> Command {
    let mut command = sandbox.waste(&line.split(' ').collect::<Vec<_>>());
    command.env("HF_ENDPOINT", &hub.endpoint).env("HF_HOME", sandbox.path("hf"));
    command
}

#[test]
fn a_share_of_a_conversion_exits_3_and_says_what_is_missing() {
    let (sandbox, hub) = setting();
    let convert = |more: &str| waste(&sandbox, &hub, &format!("convert src out --lossless {more}"));
    convert("--layers 1 --skip-trunk").fails(3, "lacks the trunk and layers 0,2");
    sandbox.waste(&["info", "out"]).fails(1, "unfinished");
    let report: Value =
        serde_json::from_slice(&convert("--layers=0-1 --json").exits(3).stdout).unwrap();
    assert_eq!((&report["missing_layers"], &report["missing_trunk"]), (&json!([2]), &json!(false)));
    convert("--min-free 8000000T").fails(1, "of free space");
    convert("--layers 2 --experts 0 --device CPU").succeeds();
    sandbox.waste(&["verify", "out", "--source", "src"]).succeeds();

    convert("--reclaim dry").fails(0, "\nwould delete src");
    assert_eq!(count_shards(&sandbox.path("src")), 6);
    convert("--reclaim ON").fails(0, "s5.safetensors");
    assert_eq!(count_shards(&sandbox.path("src")), 0);
}

#[test]
fn plan_and_synth_take_the_formats_of_convert() {
    let (sandbox, hub) = setting();
    let json = |line: String| waste(&sandbox, &hub, &format!("{line} --json")).json();
    // This makes the projections large enough to be quantized.
    let mut config = Shape::TinyGranite.config();
    config["hidden_size"] = 264.into();
    fs::write(sandbox.path("wide.json"), config.to_string()).unwrap();
    for (number, (formats, summary)) in [
        ("-q", "experts T3, trunk Q8G/F32"),
        ("--trunk-bits 4", "experts T3, trunk T4/Q8G/F32"),
        ("--expert-format T2 --trunk-bits 16", "experts T2, trunk BF16/F32"),
        ("--expert-format vq3r --trunk-bits 4", "experts VQ3R, trunk Q4G/Q8G/F32"),
    ]
    .into_iter()
    .enumerate()
    {
        assert_eq!(json(format!("synth wide.json w{number} {formats}"))["quantization"], summary);
        let [predicted, found] =
            [format!("plan wide.json {formats}"), format!("plan w{number}")].map(json);
        for key in ["trunk_bytes", "record_bytes"] {
            assert!(found[key].is_u64() && predicted[key] == found[key], "{formats}: {key}");
        }
    }
    let record_bytes = |line: &str| json(format!("plan {line}"))["record_bytes"].clone();
    assert_eq!(record_bytes("w0 --expert-format t2"), record_bytes("w2"));
    let shape = json("synth tiny shape --expert-format t4".into());
    assert_eq!(shape["quantization"], "experts T4, trunk T4/Q4G/Q8G/F32");
    waste(&sandbox, &hub, "plan wide.json --expert-format t5").fails(2, "t2, t3, t4");
    waste(&sandbox, &hub, "convert src out --effort fast").fails(0, "no effect on trellis codes");
}

#[test]
fn a_download_is_sized_fetched_and_checked() {
    let (sandbox, hub) = setting();
    let download = |more: &str| waste(&sandbox, &hub, &format!("download {more}"));
    let plan = download("a/b dest --dry-run --json").json();
    assert!(plan["remaining_bytes"] == plan["bytes"] && plan["free_bytes"].is_u64());
    download("a/b dest --dry-run").env("MIN_FREE_GB", "8000000000").fails(1, "of free space");
    download("a/b dest").env("MIN_FREE_GB", "lots").fails(2, "MIN_FREE_GB");
    download("a/b dest --check").fails(1, "8 of 8 files are not whole");
    assert!(!sandbox.path("dest").exists());

    assert_eq!(download("--repo a/b --dest dest --jobs 2 --json").json()["remaining_bytes"], 0);
    download("--check").env("REPO", "a/b").env("DEST", "dest").succeeds();
    let shard = sandbox.path("dest/s3.safetensors");
    fs::File::options().write(true).open(&shard).unwrap().set_len(100).unwrap();
    let report = download("a/b dest --check").exits(1).stdout;
    assert!(report.starts_with(b"s3.safetensors: has 100 of "));
    download("a/b dest").succeeds();
    let copy = snapshot(&sandbox.path("dest"));
    assert!(snapshot(&sandbox.path("src")).iter().all(|(name, bytes)| copy[name] == *bytes));
}

#[test]
fn the_store_is_listed_and_emptied() {
    let (sandbox, hub) = setting();
    let waste = |line: &str| waste(&sandbox, &hub, line);
    assert_eq!(waste("list").succeeds(), "");
    waste("convert src store/a/whole --lossless").succeeds();
    waste("convert src store/a/part@v2 --lossless --layers 0").exits(3);
    let listing = waste("list").succeeds();
    let rows: Vec<Vec<_>> = listing.lines().map(|row| row.split_whitespace().collect()).collect();
    let rows: Vec<_> = rows.iter().map(|row| (row[0], row[3])).collect();
    assert_eq!(rows, [("a/part@v2", "unfinished"), ("a/whole", "ready")]);
    waste("remove a/part").fails(1, "waste list");
    assert_eq!(waste("remove a/part@v2 --json").json()["state"], "unfinished");
    waste("remove A/Whole").succeeds();
    assert_eq!((&waste("list --json").json()["models"], hub.requests()), (&json!([]), 0));
}

#[test]
fn the_token_file_and_the_cache_are_found_as_hugging_faces_tools_find_them() {
    let (sandbox, _) = setting();
    let heads = Arc::new(Mutex::new(Vec::new()));
    let log = heads.clone();
    let hub = Hub::relay(sandbox.path("src"), move |head, response, mut stream| {
        log.lock().unwrap().push(head.join("\n"));
        stream.write_all(response)
    });
    let (folder, commit) = (sandbox.path("home/.cache/huggingface"), "a".repeat(40));
    checkpoint::write(&folder.join("hub/models--a--b/snapshots").join(&commit));
    fs::write(folder.join("token"), "\u{FEFF}saved-token\r\n").unwrap();

    let home = if cfg!(windows) { "USERPROFILE" } else { "HOME" };
    for (variable, value, has_token, has_cache) in [
        (home, "home", true, true),
        ("XDG_CACHE_HOME", "home/.cache", true, true),
        ("HF_HOME", "home/.cache/huggingface", true, true),
        ("HF_HUB_CACHE", "home/.cache/huggingface/hub", false, true),
        ("HF_TOKEN_PATH", "home/.cache/huggingface/token", true, false),
    ] {
        let mut convert =
            waste(&sandbox, &hub, &format!("convert a/b@{commit} {variable} --lossless"));
        convert.env_remove("HF_HOME").env(variable, sandbox.path(value)).succeeds();
        let heads = std::mem::take(&mut *heads.lock().unwrap()).join("\n");
        assert_eq!(heads.contains("Bearer saved-token"), has_token, "{variable}");
        assert_eq!(heads.contains(".safetensors"), !has_cache, "{variable}");
    }
}

#[test]
fn requests_go_through_the_proxy() {
    let (sandbox, proxy) = setting();
    let hub = Hub::serve(sandbox.path("nothing"));
    let mut convert = waste(&sandbox, &hub, "convert a/b out --lossless");
    convert.env("HTTP_PROXY", &proxy.endpoint).succeeds();
    assert_eq!(hub.requests(), 0);
    convert.env("NO_PROXY", "127.0.0.1").fails(1, "check the model's name");
}

/// Speaks SOCKS5 to `client`, and connects it to `hub` whatever address it names.
fn relay_socks(mut client: &TcpStream, hub: &str) -> io::Result<()> {
    let (mut greeting, mut request) = ([0; 3], [0; 10]);
    client.read_exact(&mut greeting)?;
    assert_eq!(greeting, [5, 1, 0], "version 5, with no password");
    client.write_all(&[5, 0])?;
    client.read_exact(&mut request)?;
    assert_eq!(request[..8], [5, 1, 0, 1, 127, 0, 0, 1], "a connection to an IPv4 address");
    let server = TcpStream::connect(hub)?;
    client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])?;
    thread::scope(|scope| {
        scope.spawn(|| io::copy(&mut { client }, &mut &server));
        io::copy(&mut &server, &mut { client })?;
        client.shutdown(Shutdown::Write)
    })
}

#[test]
fn requests_go_through_a_socks_proxy() {
    let (sandbox, behind_proxy) = setting();
    let hub = Hub::serve(sandbox.path("nothing"));
    let proxy = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let address = proxy.local_addr().unwrap();
    thread::spawn(move || {
        for client in proxy.incoming().flatten() {
            let target = behind_proxy.endpoint.replace("http://", "");
            thread::spawn(move || relay_socks(&client, &target));
        }
    });
    for scheme in ["socks5", "socks5h"] {
        let mut convert = waste(&sandbox, &hub, &format!("convert a/b {scheme} --lossless"));
        convert.env("ALL_PROXY", format!("{scheme}://{address}")).succeeds();
    }
    assert_eq!(hub.requests(), 0);
}

#[test]
fn in_offline_mode_only_the_cache_is_read() {
    let (sandbox, hub) = setting();
    let offline = |line: &str| {
        let mut command = waste(&sandbox, &hub, line);
        command.env("HF_HUB_OFFLINE", "True");
        command
    };
    for line in ["plan a/b", "run a/b Hi", "convert a/b out --lossless", "download a/b dest"] {
        offline(line).fails(1, "HF_HUB_OFFLINE");
    }
    waste(&sandbox, &hub, "plan a/b").env("TRANSFORMERS_OFFLINE", "1").fails(1, "offline mode");

    let (model, commit) = (sandbox.path("hf/hub/models--a--b"), "a".repeat(40));
    let cached = model.join("snapshots").join(&commit);
    fs::create_dir_all(&cached).unwrap();
    fs::create_dir(model.join("refs")).unwrap();
    fs::write(model.join("refs/main"), &commit).unwrap();
    fs::copy(sandbox.path("src/config.json"), cached.join("config.json")).unwrap();
    offline("plan a/b").succeeds();
    offline("convert a/b out --lossless").fails(1, "HF_HUB_OFFLINE");
    checkpoint::write(&cached);
    offline("convert a/b out --lossless").succeeds();
    assert_eq!(hub.requests(), 0);

    waste(&sandbox, &hub, "plan c/d").env("HF_HUB_OFFLINE", "false").succeeds();
}

#[test]
fn a_rejected_token_is_named_by_where_it_came_from() {
    let (sandbox, _) = setting();
    let hub = Hub::relay(sandbox.path("src"), |head, response, mut stream| {
        let is_refused =
            head.iter().any(|line| line.contains("Bearer") || line.contains("private"));
        let refusal =
            b"HTTP/1.1 401 Unauthorized\r\nContent-Length: 0\r\nConnection: close\r\n\r\n";
        stream.write_all(if is_refused { refusal } else { response })
    });
    let file = sandbox.path("hf").join("token");
    fs::create_dir(sandbox.path("hf")).unwrap();
    fs::write(&file, "stale").unwrap();
    let named = format!("the access token from {}", file.display());
    waste(&sandbox, &hub, "download a/public dest").fails(0, &named);
    waste(&sandbox, &hub, "plan a/private").fails(1, &named);
    waste(&sandbox, &hub, "plan a/private")
        .env("HF_TOKEN", "stale")
        .fails(1, "token from HF_TOKEN");
    let mut anonymous = waste(&sandbox, &hub, "plan a/private");
    anonymous.env("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1").fails(1, "give an access token");
}

#[test]
#[cfg(unix)]
fn shards_that_cannot_be_reclaimed_are_named_before_the_work() {
    let (sandbox, hub) = setting();
    fs::create_dir(sandbox.path("links")).unwrap();
    for name in snapshot(&sandbox.path("src")).keys() {
        std::os::unix::fs::symlink(
            sandbox.path("src").join(name),
            sandbox.path("links").join(name),
        )
        .unwrap();
    }
    // The lack of space stops the run before it converts anything.
    let line = "convert links out --lossless --reclaim on --min-free 8000000T";
    waste(&sandbox, &hub, line).fails(1, "keeping 6 shards");
}
