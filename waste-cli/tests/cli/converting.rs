//! `convert`, `download`, `list` and `remove`.

use std::fs;
use std::io::Write;
use std::process::Command;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::checkpoint::{self, count_shards, snapshot};
use crate::support::{Desk, Hub, Outcome};

/// A desk with the checkpoint `src`, and a hub that serves it.
fn setting() -> (Desk, Hub) {
    let desk = Desk::new();
    checkpoint::write(&desk.path("src"));
    let hub = Hub::serve(desk.path("src"));
    (desk, hub)
}

fn waste(desk: &Desk, hub: &Hub, line: &str) -> Command {
    let mut command = desk.waste(&line.split(' ').collect::<Vec<_>>());
    command.env("HF_ENDPOINT", &hub.endpoint).env("HF_HOME", desk.path("hf"));
    command
}

#[test]
fn a_share_of_a_conversion_exits_3_and_says_what_is_missing() {
    let (desk, hub) = setting();
    let convert = |more: &str| waste(&desk, &hub, &format!("convert src out --lossless {more}"));
    convert("--layers 1 --skip-trunk").fails(3, "lacks the trunk and layers 0,2");
    desk.waste(&["info", "out"]).fails(1, "unfinished");
    let report: Value =
        serde_json::from_slice(&convert("--layers=0-1 --json").exits(3).stdout).unwrap();
    assert_eq!((&report["missing_layers"], &report["missing_trunk"]), (&json!([2]), &json!(false)));
    convert("--min-free 8000000T").fails(1, "of free space");
    convert("--layers 2 --experts 0 --device CPU").succeeds();
    desk.waste(&["verify", "out", "--source", "src"]).succeeds();

    convert("--reclaim dry").fails(0, "\nwould delete src");
    assert_eq!(count_shards(&desk.path("src")), 6);
    convert("--reclaim ON").fails(0, "s5.safetensors");
    assert_eq!(count_shards(&desk.path("src")), 0);
}

#[test]
fn a_download_is_sized_fetched_and_checked() {
    let (desk, hub) = setting();
    let download = |more: &str| waste(&desk, &hub, &format!("download {more}"));
    let plan = download("a/b dest --dry-run --json").json();
    assert!(plan["remaining_bytes"] == plan["bytes"] && plan["free_bytes"].is_u64());
    download("a/b dest --dry-run").env("MIN_FREE_GB", "8000000000").fails(1, "of free space");
    download("a/b dest").env("MIN_FREE_GB", "lots").fails(2, "MIN_FREE_GB");
    download("a/b dest --check").fails(1, "8 of 8 files are not whole");
    assert!(!desk.path("dest").exists());

    assert_eq!(download("--repo a/b --dest dest --jobs 2 --json").json()["remaining_bytes"], 0);
    download("--check").env("REPO", "a/b").env("DEST", "dest").succeeds();
    let shard = desk.path("dest/s3.safetensors");
    fs::File::options().write(true).open(&shard).unwrap().set_len(100).unwrap();
    let report = download("a/b dest --check").exits(1).stdout;
    assert!(report.starts_with(b"s3.safetensors: has 100 of "));
    download("a/b dest").succeeds();
    let copy = snapshot(&desk.path("dest"));
    assert!(snapshot(&desk.path("src")).iter().all(|(name, bytes)| copy[name] == *bytes));
}

#[test]
fn the_store_is_listed_and_emptied() {
    let (desk, hub) = setting();
    let waste = |line: &str| waste(&desk, &hub, line);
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
    let (desk, _) = setting();
    let heads = Arc::new(Mutex::new(Vec::new()));
    let log = heads.clone();
    let hub = Hub::relay(desk.path("src"), move |head, response, mut stream| {
        log.lock().unwrap().push(head.join("\n"));
        stream.write_all(response)
    });
    let (folder, commit) = (desk.path("home/.cache/huggingface"), "a".repeat(40));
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
            waste(&desk, &hub, &format!("convert a/b@{commit} {variable} --lossless"));
        convert.env_remove("HF_HOME").env(variable, desk.path(value)).succeeds();
        let heads = std::mem::take(&mut *heads.lock().unwrap()).join("\n");
        assert_eq!(heads.contains("Bearer saved-token"), has_token, "{variable}");
        assert_eq!(heads.contains(".safetensors"), !has_cache, "{variable}");
    }
}

#[test]
fn requests_go_through_the_proxy() {
    let (desk, proxy) = setting();
    let hub = Hub::serve(desk.path("nothing"));
    let mut convert = waste(&desk, &hub, "convert a/b out --lossless");
    convert.env("HTTP_PROXY", &proxy.endpoint).succeeds();
    assert_eq!(hub.requests(), 0);
    convert.env("NO_PROXY", "127.0.0.1").fails(1, "check the model's name");
}
