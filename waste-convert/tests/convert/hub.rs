use std::fs;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use safetensors::Dtype;
use tempfile::TempDir;
use waste_convert::{Error, HubId, Options, Source, Stage, Store, convert, estimate};
use waste_format::{Container, Manifest};

use crate::mock::{Behaviour, COMMIT, Hub, Request};
use crate::release::Release;
use crate::support::run;
use crate::{Lossy, assert_refused, copy, native, snapshot};

pub fn id() -> HubId {
    "owner/model".parse().unwrap()
}

pub fn through(hub: &Hub) -> Options {
    let mut options = native();
    options.hub.endpoint = format!("{}/", hub.endpoint);
    options.hub.token = Some("mock-token\n".into());
    options.hub.retry_pause = Duration::from_micros(10);
    options.hub.retries = 30;
    options
}

pub fn fetch(out: &Path, options: &Options) -> Result<Container, Error> {
    convert(&Source::Hub(id()), out, options, |_| ControlFlow::Continue(()))
}

fn assert_same_as_local(source: &TempDir, out: &Path) {
    assert_same_as_local_with(source, out, &native());
}

fn assert_same_as_local_with(source: &TempDir, out: &Path, options: &Options) {
    let local = TempDir::new().unwrap();
    run(source, &local, options).unwrap();
    let [mut local, mut fetched] = [local.path(), out].map(snapshot);
    // These differ in naming the source.
    for name in ["manifest.json", "conversion.json"] {
        assert!(local.remove(name).is_some() && fetched.remove(name).is_some());
    }
    assert!(local == fetched);
}

#[test]
fn a_model_is_read_once_at_one_commit_and_found_in_the_store() {
    let (source, root) = (Release::granite().write(3), TempDir::new().unwrap());
    let (hub, store) =
        (Hub::start(source.path(), |_, _| Behaviour::Serve), Store::new(root.path()));
    let download = estimate(&Source::Hub(id()), &through(&hub)).unwrap().download_bytes as usize;
    assert_eq!(hub.take_log().len(), 1);
    assert_eq!(store.find(&id()), None);

    fetch(&store.path(&id()), &through(&hub)).unwrap();
    assert_same_as_local(&source, &store.find(&id()).unwrap());
    let record = Manifest::load(store.path(&id())).unwrap().extra("conversion").unwrap().clone();
    assert_eq!([&record["hub_id"], &record["commit"]], ["owner/model", COMMIT]);
    assert_eq!(record["settings"], "experts BF16, trunk F32");
    let log = hub.take_log();
    assert_eq!(log[0].path, "/owner/model/resolve/main/config.json");
    assert!(log[1..].iter().all(|request| !request.at_hub || request.path.contains(COMMIT)));
    let token = |at_hub: bool| at_hub.then_some("Bearer mock-token");
    assert!(log.iter().all(|request| request.authorization.as_deref() == token(request.at_hub)));
    assert!(log.iter().filter(|request| request.at_hub).count() < 15, "redirects are remembered");
    let ranges = log.iter().filter(|request| !request.at_hub).filter_map(|request| request.range);
    let sent: usize = ranges.map(|(first, last)| last + 1 - first).sum();
    assert!((download..download + 3 * 70_000).contains(&sent));
}

in_both_formats!(a_cancelled_lossy_conversion_resumes_to_the_bytes_of_a_local_one);
fn a_cancelled_lossy_conversion_resumes_to_the_bytes_of_a_local_one(lossy: Lossy) {
    let (source, out) = (Release::granite().write(3), TempDir::new().unwrap());
    let (hub, mut options) = (Hub::start(source.path(), |_, _| Behaviour::Serve), lossy());
    options.hub = through(&hub).hub;
    let result = convert(&Source::Hub(id()), &out, &options, |progress| match progress.stage {
        Stage::Experts { layer: 1, .. } => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    });
    assert!(matches!(result, Err(Error::Cancelled)));
    fetch(out.path(), &options).unwrap();
    assert_same_as_local_with(&source, out.path(), &lossy());
}

/// The requests for shards that came to the hub itself.
fn shard_requests(hub: &Hub) -> Vec<Request> {
    let log = hub.take_log().into_iter();
    log.filter(|request| request.at_hub && request.path.ends_with(".safetensors")).collect()
}

#[test]
fn each_shard_is_resolved_once_without_a_range_and_again_when_its_address_expires() {
    let source = Release::granite().write(3);
    for expires in [false, true] {
        let is_expired = AtomicBool::new(expires);
        let hub = Hub::start(source.path(), move |_, request| match request.range {
            Some((8.., _)) if is_expired.swap(false, SeqCst) => Behaviour::Status(403),
            _ => Behaviour::Serve,
        });
        let (out, mut options) = (TempDir::new().unwrap(), through(&hub));
        options.hub.retries = 0;
        fetch(out.path(), &options).unwrap();
        assert_same_as_local(&source, out.path());
        let ranges: Vec<_> = shard_requests(&hub).iter().map(|request| request.range).collect();
        assert_eq!(ranges, vec![None; 3 + usize::from(expires)]);
    }
}

#[test]
fn a_mirror_that_forwards_to_the_hub_leads_to_an_address_for_every_range() {
    let (source, out) = (Release::granite().write(3), TempDir::new().unwrap());
    let hub = Hub::start(source.path(), |_, _| Behaviour::Serve);
    let port = hub.endpoint.rsplit(':').next().unwrap().parse().unwrap();
    let mirror = Hub::start(source.path(), move |_, _| Behaviour::Forward(port));
    fetch(out.path(), &through(&mirror)).unwrap();
    assert_same_as_local(&source, out.path());
    assert_eq!(shard_requests(&mirror).len(), 3);
    assert!(hub.take_log().iter().all(|request| request.authorization.is_none()));
}

#[test]
fn a_mirror_that_sends_shards_itself_is_asked_for_ranges_after_its_first_answer() {
    let (source, out) = (Release::granite().write(3), TempDir::new().unwrap());
    let mirror = Hub::start(source.path(), |_, _| Behaviour::Direct);
    fetch(out.path(), &through(&mirror)).unwrap();
    assert_same_as_local(&source, out.path());
    assert_eq!(shard_requests(&mirror).iter().filter(|request| request.range.is_none()).count(), 3);
}

#[test]
fn a_token_that_is_stale_or_expires_on_the_way_does_not_stop_a_public_model() {
    let source = Release::granite().write(1);
    for expiry in [0, 1, 2] {
        let hub = Hub::start(source.path(), move |number, request| match request.authorization {
            Some(_) if number >= expiry => Behaviour::Status(401),
            _ => Behaviour::Serve,
        });
        let out = TempDir::new().unwrap();
        fetch(out.path(), &through(&hub)).unwrap();
        assert_same_as_local(&source, out.path());
        let log = hub.take_log();
        assert_eq!(
            log.iter().filter(|request| request.authorization.is_some()).count(),
            expiry + 1
        );
    }
}

#[test]
fn a_stale_token_is_named_when_only_part_of_a_model_is_public() {
    let (source, out) = (Release::granite().write(1), TempDir::new().unwrap());
    let hub = Hub::start(source.path(), |_, request| match request.authorization {
        Some(_) => Behaviour::Status(401),
        None if request.path.ends_with(".safetensors") => Behaviour::Refuse(403, "GatedRepo"),
        None => Behaviour::Serve,
    });
    let mut options = through(&hub);
    options.hub.token_source = Some("the keychain".into());
    assert_refused(fetch(out.path(), &options), "token from the keychain, which the hub rejects");
}

#[test]
fn an_unreliable_hub_gives_the_same_bytes() {
    let (source, out) = (Release::granite().write(2), TempDir::new().unwrap());
    let hub = Hub::start(source.path(), |number, request| match number % 23 {
        _ if number == 40 || number == 41 => Behaviour::Stall,
        1 => Behaviour::Status(429),
        4 => Behaviour::HangUp,
        7 | 8 => Behaviour::Truncate,
        12 => Behaviour::Status(503),
        15 | 16 if !request.at_hub => Behaviour::Status(403),
        19 => Behaviour::IgnoreRange,
        _ => Behaviour::Serve,
    });
    let mut options = through(&hub);
    options.hub.stall_timeout = Duration::from_millis(500);
    fetch(out.path(), &options).unwrap();
    assert_same_as_local(&source, out.path());
}

#[test]
fn an_outage_is_reported_and_the_next_run_keeps_the_commit() {
    let (release, out) = (Release::granite(), TempDir::new().unwrap());
    let source = release.write(1);
    // Requests overtake each other, so the outage is tied to an expert's bytes and not to a count.
    let file = fs::read(source.path().join("model.safetensors")).unwrap();
    let (_, _, expert) = &release.tensors["model.layers.0.block_sparse_moe.output_linear.weight"];
    let start = file.windows(64).position(|bytes| bytes == &expert[..64]).unwrap();
    let sampled = file.len() / 2;
    let hub = Hub::start(source.path(), move |_, request| match request.range {
        Some((first, last)) if first != sampled && (first..=last).contains(&start) => {
            Behaviour::Status(502)
        }
        _ => Behaviour::Serve,
    });
    assert_refused(
        fetch(out.path(), &through(&hub)),
        "model.safetensors: 502 Bad Gateway (tried 31 times)",
    );
    assert!(Container::open(&out).is_err() && out.path().join("trunk.bin").exists());

    let hub = Hub::start(source.path(), |_, _| Behaviour::Serve);
    fetch(out.path(), &through(&hub)).unwrap();
    assert!(hub.take_log()[0].path.contains(COMMIT));
    assert_same_as_local(&source, out.path());
}

#[test]
fn a_refusal_says_what_to_do_and_is_not_retried() {
    let (empty, out) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    for (behaviour, words, requests) in [
        // A request that gets a 401 is sent once more, without the token.
        (Behaviour::Status(401), "HF_TOKEN", 2),
        (Behaviour::Refuse(403, "GatedRepo"), "gated. Accept its terms", 1),
        (Behaviour::Refuse(401, "RepoNotFound"), "does not exist, or is private. Check", 2),
        (Behaviour::Refuse(404, "RevisionNotFound"), "no such branch, tag or commit", 1),
        (Behaviour::Serve, "check the model's name", 1),
        (Behaviour::HangUp, "tried 3 times", 3),
    ] {
        let hub = Hub::start(empty.path(), move |_, _| behaviour);
        let options = through(&hub);
        assert_refused(fetch(out.path(), &options), words);
        assert_eq!(hub.take_log().len(), requests);
        assert!(!format!("{options:?}").contains("mock-token"));
    }
}

#[test]
fn a_silent_connection_does_not_delay_cancelling() {
    let (source, out) = (Release::granite().write(1), TempDir::new().unwrap());
    let stalled = Arc::new(AtomicBool::new(false));
    let flag = stalled.clone();
    let hub = Hub::start(source.path(), move |_, _| {
        flag.store(true, SeqCst);
        Behaviour::Stall
    });
    let mut options = through(&hub);
    options.hub.stall_timeout = Duration::from_secs(86_400);
    let result = convert(&Source::Hub(id()), &out, &options, |progress| {
        assert_eq!(progress.stage, Stage::Inspecting);
        if stalled.load(SeqCst) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    assert!(matches!(result, Err(Error::Cancelled)));
}

#[test]
fn a_transfer_that_only_trickles_is_dropped() {
    let (source, out) = (Release::granite().write(1), TempDir::new().unwrap());
    // At the mock's pace, this takes hours.
    fs::write(source.path().join("tiktoken.model"), crate::ranks() + &"\n".repeat(420_000))
        .unwrap();
    let is_first = AtomicBool::new(true);
    let hub = Hub::start(source.path(), move |_, request| match request.path.as_str() {
        "/tiktoken.model" if is_first.swap(false, SeqCst) => Behaviour::Trickle,
        _ => Behaviour::Serve,
    });
    let mut options = through(&hub);
    options.hub.stall_timeout = Duration::from_millis(300);
    fetch(out.path(), &options).unwrap();
    assert_same_as_local(&source, out.path());
}

#[test]
fn a_whole_file_must_have_its_hash_and_a_shard_must_keep_its_size() {
    let (source, out) = (Release::granite().write(1), TempDir::new().unwrap());
    fs::write(source.path().join("tiktoken.model"), crate::ranks()).unwrap();
    let hub = Hub::start(source.path(), |_, request| match request.path.as_str() {
        "/tiktoken.model" => Behaviour::Corrupt,
        _ => Behaviour::Serve,
    });
    assert_refused(fetch(out.path(), &through(&hub)), "tiktoken.model: its SHA-256 is not");

    let hub = Hub::start(source.path(), |_, request| match request.range {
        Some((0, 7)) => Behaviour::Send("\x10\0\0\0\0\0\0\0 and some more"),
        _ => Behaviour::Serve,
    });
    assert_refused(fetch(out.path(), &through(&hub)), "it had 22 bytes, and now has");
}

#[test]
fn a_server_that_ignores_ranges_serves_small_shards_and_is_named_for_large_ones() {
    let (mut release, out) = (Release::granite(), TempDir::new().unwrap());
    let source = release.write(2);
    let hub = Hub::start(source.path(), |_, _| Behaviour::IgnoreRange);
    fetch(&out.path().join("small"), &through(&hub)).unwrap();
    assert_same_as_local(&source, &out.path().join("small"));

    release.tensors.insert("ballast".into(), (Dtype::U8, vec![33 << 20], vec![0; 33 << 20]));
    let source = release.write(1);
    let hub = Hub::start(source.path(), |_, _| Behaviour::IgnoreRange);
    assert_refused(fetch(&out.path().join("large"), &through(&hub)), "waste download");
}

#[test]
fn the_hugging_face_cache_is_used_as_far_as_it_goes() {
    let (source, root) = (Release::granite().write(2), TempDir::new().unwrap());
    fs::write(source.path().join("tiktoken.model"), crate::ranks()).unwrap();
    let model = root.path().join("cache").join("models--Owner--Model");
    let snapshot = model.join("snapshots").join(COMMIT);
    copy(&source, &snapshot);
    fs::create_dir(model.join("refs")).unwrap();
    fs::write(model.join("refs").join("main"), format!("{COMMIT}\r\n")).unwrap();
    let with_cache = |hub: &Hub, out: &str| {
        let mut options = through(hub);
        options.hub.cache = Some(root.path().join("cache"));
        fetch(&root.path().join(out), &options).unwrap();
        assert_same_as_local(&source, &root.path().join(out));
        estimate(&Source::Hub(id()), &options).unwrap().download_bytes
    };
    assert_eq!(with_cache(&Hub::start(source.path(), |_, _| Behaviour::HangUp), "offline"), 0);

    for name in ["part-1.safetensors", "tiktoken.model"] {
        fs::remove_file(snapshot.join(name)).unwrap();
    }
    let hub = Hub::start(source.path(), |_, _| Behaviour::Serve);
    assert!(with_cache(&hub, "partly") > 0);
    let log = hub.take_log();
    assert!(log.iter().all(|request| !request.at_hub || request.path.contains(COMMIT)));
    assert!(!log.iter().any(|request| request.path.contains("part-0")));
}
