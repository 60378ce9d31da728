//! Copies of a hub model's files.

use std::collections::HashSet;
use std::fs;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use tempfile::TempDir;
use waste_convert::{Download, DownloadOptions, Error, Reclaim};

use crate::hub::{fetch, id, through};
use crate::mock::{Behaviour, COMMIT, Hub, Request};
use crate::release::Release;
use crate::support::run;
use crate::{assert_refused, copy, native, snapshot, utf16_lines};

fn options(hub: &Hub) -> DownloadOptions {
    let mut options = DownloadOptions::default();
    options.hub = through(hub).hub;
    options
}

fn download(dir: impl AsRef<Path>, options: &DownloadOptions) -> Result<(), Error> {
    Download::plan(&id(), dir, options)?.run(|_| ControlFlow::Continue(()))
}

fn release() -> TempDir {
    let source = Release::granite().write_by_layer();
    fs::write(source.path().join("tiktoken.model"), crate::ranks()).unwrap();
    fs::write(source.path().join("EMPTY"), "").unwrap();
    source
}

#[track_caller]
fn assert_copied(source: &TempDir, dest: impl AsRef<Path>) {
    let mut files = snapshot(dest);
    let state = String::from_utf8(files[".download-state"].clone()).unwrap().to_lowercase();
    let mut listed: Vec<_> = state.lines().collect();
    listed.sort_unstable();
    assert!(listed.into_iter().eq((0..4).map(|n| format!("part-{n}.safetensors"))), "{state}");
    files.retain(|name, _| !name.starts_with('.') && name != "download.log");
    assert!(files == snapshot(source), "{:?}", files.keys());
}

/// The name and the first byte of every transfer from the file host.
fn transfers(hub: &Hub) -> Vec<(String, usize)> {
    let log = hub.take_log().into_iter().filter(|request| !request.at_hub);
    let mut all: Vec<_> = log.filter_map(|r| Some((r.path[1..].to_owned(), r.range?.0))).collect();
    all.sort();
    all
}

#[test]
fn a_download_converts_like_its_hub_and_is_not_repeated_after_reclaiming() {
    let (source, root) = (release(), TempDir::new().unwrap());
    let [dest, direct, staged] = ["dest", "direct", "staged"].map(|name| root.path().join(name));
    let hub = Hub::start(source.path(), |_, _| Behaviour::Serve);
    let plan = Download::plan(&id(), &dest, &options(&hub)).unwrap();
    let sizes = snapshot(&source).into_values();
    assert_eq!(plan.remaining_bytes(), sizes.map(|bytes| bytes.len() as u64).sum::<u64>());
    assert!(!dest.exists());
    download(&dest, &options(&hub)).unwrap();
    assert_copied(&source, &dest);

    let mut reclaiming = native();
    reclaiming.reclaim = Reclaim::On;
    run(&dest, &staged, &reclaiming).unwrap();
    assert_refused(
        fetch(&direct, &{
            let mut options = through(&hub);
            options.reclaim = Reclaim::On;
            options
        }),
        "nothing to reclaim",
    );
    fetch(&direct, &through(&hub)).unwrap();
    assert!(snapshot(staged) == snapshot(direct));

    hub.take_log();
    download(&dest, &options(&hub)).unwrap();
    assert!(hub.take_log().iter().all(|r| r.path.contains(COMMIT) && !r.path.contains("part-")));
    let other = Download::plan(&"owner/other".parse().unwrap(), &dest, &options(&hub));
    assert_refused(other, "holds a download of owner/model");
}

#[test]
fn a_half_done_folder_is_continued_and_what_is_wrong_in_it_replaced() {
    let (source, dest) = (release(), TempDir::new().unwrap());
    let (files, at) = (snapshot(&source), |name: &str| dest.path().join(name));
    copy(&source, &dest);
    let listed = ["Part-0.safetensors", "part-1.safetensors"];
    fs::write(at(".download-state"), utf16_lines(&listed)).unwrap();
    fs::write(at("part-1.safetensors"), &files["part-1.safetensors"][..7000]).unwrap();
    fs::write(at("part-2.safetensors"), [9; 500]).unwrap();
    fs::remove_file(at("tiktoken.model")).unwrap();
    fs::write(at("tiktoken.model.part"), "AA=").unwrap();
    fs::remove_file(at("config.json")).unwrap();
    fs::write(at("config.json.part"), "junk").unwrap();
    fs::write(at("model.safetensors.index.json"), "{\"wei").unwrap();

    let hub = Hub::start(source.path(), |_, _| Behaviour::Serve);
    download(&dest, &options(&hub)).unwrap();
    assert_copied(&source, &dest);
    let expected = [
        ("part-1.safetensors", 7000),
        ("part-2.safetensors", 0),
        ("part-2.safetensors", 500),
        ("tiktoken.model", 3),
    ];
    assert_eq!(transfers(&hub), expected.map(|(name, first)| (name.to_owned(), first)));
}

#[test]
fn an_unreliable_hub_gives_the_same_files() {
    let (source, dest) = (release(), TempDir::new().unwrap());
    let seen = Mutex::new(Vec::new());
    let hub = Hub::start(source.path(), move |_, request| {
        let mut seen = seen.lock().unwrap();
        seen.push(request.path.clone());
        match (request.at_hub, seen.iter().filter(|path| **path == request.path).count()) {
            (true, 1) => Behaviour::Status(429),
            (true, 2) => Behaviour::HangUp,
            (false, 1) => Behaviour::Truncate,
            (false, 2) => Behaviour::Status(403),
            (false, 3) => Behaviour::Stall,
            _ => Behaviour::IgnoreRange,
        }
    });
    let mut options = options(&hub);
    (options.hub.stall_timeout, options.jobs) = (Duration::from_millis(300), 4);
    download(&dest, &options).unwrap();
    assert_copied(&source, &dest);
}

#[test]
fn a_shard_with_the_wrong_hash_is_never_whole_and_the_others_arrive() {
    let (source, dest) = (release(), TempDir::new().unwrap());
    // Without a listing, the hash comes with the redirect.
    for is_listed in [true, false] {
        let hub = Hub::start(source.path(), move |_, request| match request.path.as_str() {
            "/part-1.safetensors" => Behaviour::Corrupt,
            path if path.starts_with("/api/") && !is_listed => Behaviour::Status(404),
            _ => Behaviour::Serve,
        });
        let dest = dest.path().join(is_listed.to_string());
        assert_refused(download(&dest, &options(&hub)), "part-1.safetensors: what arrives");
        let state = fs::read_to_string(dest.join(".download-state")).unwrap();
        assert!(state.lines().count() == 3 && !state.contains("part-1"), "{state}");
        assert!(!dest.join("part-1.safetensors").exists() && dest.join("tiktoken.model").exists());
    }
}

#[test]
fn names_from_a_server_stay_in_the_folder() {
    let (source, root) = (release(), TempDir::new().unwrap());
    let dest = root.path().join("dest");
    let hub = Hub::start(source.path(), |_, request| match request.path.starts_with("/api/") {
        true => Behaviour::Send(
            r#"{"siblings": [{"rfilename": "../config.json"}, {"rfilename": "..\\config.json"},
            {"rfilename": ".."}, {"rfilename": "C:x"}, {"rfilename": "a\nb"}, {"rfilename": ""},
            {"rfilename": ".Reclaimed"}, {"rfilename": "config.json"}]}"#,
        ),
        false => Behaviour::Serve,
    });
    let plan = Download::plan(&id(), &dest, &options(&hub)).unwrap();
    let small = plan.files().iter().filter(|file| !file.name.contains(".safetensors"));
    assert_eq!(small.map(|file| &*file.name).collect::<HashSet<_>>(), ["config.json"].into());

    for (shard, words) in [("../escaped", "not a bare file name"), (".lock", "a shard's name")] {
        let index = serde_json::json!({ "weight_map": { "a": shard } }).to_string();
        fs::write(source.path().join("model.safetensors.index.json"), index).unwrap();
        assert_refused(download(&dest, &options(&hub)), words);
    }
    assert_eq!(fs::read_dir(&root).unwrap().count(), 0);
}

#[test]
fn a_download_needs_room_and_the_folder_to_itself_and_stops_when_asked() {
    let (source, dest) = (release(), TempDir::new().unwrap());
    static STALLED: AtomicBool = AtomicBool::new(false);
    let hub = Hub::start(source.path(), |_, request: &Request| match request.path.as_str() {
        "/part-2.safetensors" if !STALLED.swap(true, SeqCst) => Behaviour::Stall,
        _ => Behaviour::Serve,
    });
    let mut options = options(&hub);
    options.min_free = 1 << 62;
    assert!(matches!(download(&dest, &options), Err(Error::NoSpace { .. })));
    assert!(snapshot(&dest).is_empty());

    (options.min_free, options.hub.stall_timeout) = (0, Duration::from_secs(86_400));
    let result = Download::plan(&id(), &dest, &options).unwrap().run(|_| {
        if !STALLED.load(SeqCst) {
            return ControlFlow::Continue(());
        }
        assert!(matches!(download(&dest, &options), Err(Error::Busy(_))));
        ControlFlow::Break(())
    });
    assert!(matches!(result, Err(Error::Cancelled)));
    download(&dest, &options).unwrap();
    assert_copied(&source, &dest);
}

#[test]
fn a_partial_shard_is_continued_from_a_mirror_that_sends_it_itself() {
    let (source, dest) = (release(), TempDir::new().unwrap());
    let name = "part-1.safetensors";
    fs::write(dest.path().join(name), &snapshot(&source)[name][..7000]).unwrap();
    let mirror = Hub::start(source.path(), |_, _| Behaviour::Direct);
    download(&dest, &options(&mirror)).unwrap();
    assert_copied(&source, &dest);
    let requests = mirror.take_log().into_iter().filter(|request| request.path.ends_with(name));
    let starts: Vec<_> = requests.map(|request| request.range.map(|(first, _)| first)).collect();
    assert_eq!(starts, [None, Some(7000)]);
}
