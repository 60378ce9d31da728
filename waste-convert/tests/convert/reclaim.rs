//! Conversions that delete their source.

use std::fs;
use std::path::Path;

use safetensors::Dtype;
use tempfile::TempDir;
use waste_convert::{
    Error, Experts, Options, Progress, Reclaim, Source, Stage, TrunkBits, estimate,
};
use waste_format::synth::{self, Shape};

use crate::release::{Release, layer_of};
use crate::resume::run_until;
use crate::support::run;
use crate::{Lossy, assert_refused, native, snapshot, utf16_lines};

fn reclaiming(mut options: Options) -> Options {
    options.reclaim = Reclaim::On;
    options
}

fn in_layer(wanted: usize) -> impl Fn(&Progress) -> bool {
    move |now| matches!(now.stage, Stage::Experts { layer, .. } if layer == wanted)
}

/// The numbers of the shards that are left.
fn shards(dir: impl AsRef<Path>) -> Vec<usize> {
    (0..9).filter(|n| dir.as_ref().join(format!("part-{n}.safetensors")).exists()).collect()
}

#[test]
fn each_shard_goes_when_it_is_spent_and_the_conversion_resumes_without_it() {
    let source = Release::granite().write_by_layer();
    let (whole, out, mut dry) = (TempDir::new().unwrap(), TempDir::new().unwrap(), native());
    let before = snapshot(&source);
    dry.reclaim = Reclaim::Dry;
    run(&source, &whole, &dry).unwrap();
    assert!(snapshot(&source) == before);

    let options = reclaiming(native());
    run_until(&source, out.path(), &options, |now| now.done > 0);
    assert_eq!(shards(&source), [0, 1, 2, 3]);
    run_until(&source, out.path(), &options, in_layer(1));
    assert_eq!(shards(&source), [1, 2]);
    let ledger = source.path().join(".reclaimed");
    assert_eq!(fs::read_to_string(&ledger).unwrap(), "part-3.safetensors\npart-0.safetensors\n");

    // Shard 1 is as a kill leaves it between being listed and being deleted.
    let listed = ["PART-3.safetensors", "part-0.safetensors ", "part-1.safetensors"];
    fs::write(&ledger, utf16_lines(&listed)).unwrap();
    for _ in 0..2 {
        run(&source, &out, &options).unwrap();
        assert!(shards(&source).is_empty() && snapshot(&out) == snapshot(&whole));
    }
}

in_both_formats!(a_lossy_conversion_resumes_without_its_spent_shards);
fn a_lossy_conversion_resumes_without_its_spent_shards(lossy: Lossy) {
    let source = Release::granite().write_by_layer();
    let (whole, out) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    run(&source, &whole, &lossy()).unwrap();
    run_until(&source, out.path(), &reclaiming(lossy()), in_layer(1));
    assert_eq!(shards(&source), [1, 2]);
    run(&source, &out, &reclaiming(lossy())).unwrap();
    assert!(shards(&source).is_empty() && snapshot(&out) == snapshot(&whole));
}

#[test]
fn the_only_copy_of_the_weights_is_never_discarded() {
    let (release, out) = (Release::granite(), TempDir::new().unwrap());
    let source = release.write_by_layer();
    run(&source, &out, &reclaiming(native())).unwrap();
    let whole = snapshot(&out);
    let mut other = native();
    (other.experts, other.replace) = (Experts::Vq2r, true);
    assert_refused(run(&source, &out, &other), "has reclaimed it");
    assert_refused(run(&source, TempDir::new().unwrap(), &native()), "has reclaimed it");
    assert!(snapshot(&out) == whole);

    let bank = out.path().join("experts-L1.bin");
    fs::write(&bank, &whole["experts-L1.bin"][..5000]).unwrap();
    assert_refused(run(&source, &out, &native()), "experts-L1.bin: damaged");
    fs::remove_file(bank).unwrap();
    assert_refused(run(&source, &out, &native()), "part-1.safetensors: is needed");
    let name = "part-1.safetensors";
    fs::copy(release.write_by_layer().path().join(name), source.path().join(name)).unwrap();
    run(&source, &out, &native()).unwrap();
    assert!(snapshot(&out) == whole);
}

#[test]
fn nothing_is_deleted_for_a_damaged_bank_or_from_an_unfinished_download() {
    let (source, out) = (Release::granite().write_by_layer(), TempDir::new().unwrap());
    run_until(&source, out.path(), &native(), in_layer(1));
    let bank = out.path().join("experts-L0.bin");
    let mut bytes = fs::read(&bank).unwrap();
    bytes[1000] ^= 4;
    fs::write(&bank, bytes).unwrap();
    assert_refused(run(&source, &out, &reclaiming(native())), "experts-L0.bin: expert 0");
    fs::remove_file(bank).unwrap();

    fs::write(source.path().join(".download-state"), "").unwrap();
    fs::write(source.path().join("part-2.safetensors"), "").unwrap();
    assert_refused(run(&source, &out, &reclaiming(native())), "part-2.safetensors: cut short");
    assert_refused(
        run(&source, source.path().join("out"), &reclaiming(native())),
        "holds the other",
    );
    assert_eq!(shards(&source), [0, 1, 2, 3]);
}

in_both_formats!(shards_that_are_spent_count_as_free_space);
fn shards_that_are_spent_count_as_free_space(lossy: Lossy) {
    let (source, out) = (Release::granite().write_by_layer(), TempDir::new().unwrap());
    let needed = |mut options: Options| {
        options.min_free = 1 << 62;
        let Err(Error::NoSpace { needed, .. }) = run(&source, &out, &options) else { panic!() };
        needed
    };
    let saved = needed(lossy()) - needed(reclaiming(lossy()));
    let manifest = estimate(&Source::resolve(&source).unwrap(), &lossy()).unwrap().manifest;
    assert_eq!(saved, manifest.banks().iter().map(|bank| bank.bytes).sum::<u64>());
}

#[test]
fn calibration_keeps_a_shard_until_the_layer_that_reads_its_trunk_tensors_is_done() {
    let mut config = Shape::TinyGranite.config();
    (config["num_hidden_layers"], config["hidden_size"]) = (2.into(), 264.into());
    (config["num_local_experts"], config["num_experts_per_tok"]) = (2.into(), 1.into());
    config["intermediate_size"] = 8.into();
    let source = Release::new(config, Dtype::BF16, Dtype::BF16)
        .deal(3, |_, name| layer_of(name).filter(|_| name.contains("self_attn")).unwrap_or(2));
    let [random, whole, out] = [(); 3].map(|()| TempDir::new().unwrap());
    synth::write(random.path(), &Shape::TinyGranite.config(), &Shape::Tiny.settings(), 0).unwrap();
    fs::copy(random.path().join("tokenizer.model"), source.path().join("tiktoken.model")).unwrap();
    let mut options = native();
    options.trunk_bits = Some(TrunkBits::Four);
    options.calibration = Some("The tide comes in twice a day. ".repeat(34));
    run(&source, &whole, &options).unwrap();

    let options = reclaiming(options);
    run_until(&source, out.path(), &options, in_layer(0));
    assert_eq!(shards(&source), [0, 1, 2]);
    run_until(&source, out.path(), &options, in_layer(1));
    assert_eq!(shards(&source), [1, 2]);
    run(&source, &out, &options).unwrap();
    assert!(shards(&source).is_empty() && snapshot(&out) == snapshot(&whole));
}

#[test]
#[cfg(unix)]
fn a_linked_shard_goes_only_if_it_is_this_snapshots_own_blob() {
    let (source, root) = (Release::granite().write_by_layer(), TempDir::new().unwrap());
    let at = |path: &str| root.path().join(path);
    crate::copy(&source, at("model/blobs"));
    for dir in ["model/snapshots/new", "model/snapshots/old/deep"] {
        fs::create_dir_all(at(dir)).unwrap();
    }
    let link = |to: &str, from: &str| std::os::unix::fs::symlink(to, at(from)).unwrap();
    for name in snapshot(&source).keys().filter(|name| !name.starts_with("part-2")) {
        link(&format!("../../blobs/{name}"), &format!("model/snapshots/new/{name}"));
    }
    link("../../../blobs/part-1.safetensors", "model/snapshots/old/deep/shared");
    fs::rename(at("model/blobs/part-2.safetensors"), at("elsewhere")).unwrap();
    link("../../../elsewhere", "model/snapshots/new/part-2.safetensors");

    for _ in 0..2 {
        run(at("model/snapshots/new"), at("out"), &reclaiming(native())).unwrap();
        assert_eq!(shards(at("model/snapshots/new")), [1, 2]);
        assert_eq!(shards(at("model/blobs")), [1]);
    }
    assert!(!at("model/snapshots/new/part-0.safetensors").is_symlink());
    waste_format::Container::open(at("out")).unwrap();
}

/// A Hugging Face cache whose shards are in the store that all its models share.
#[cfg(unix)]
mod shared_store {
    use std::os::unix::fs::symlink;
    use std::path::PathBuf;

    use super::*;

    struct Cache(TempDir);

    impl Cache {
        fn new() -> Self {
            let cache = Self(TempDir::new().unwrap());
            let source = Release::granite().write_by_layer();
            crate::copy(&source, cache.snapshot());
            for shard in 0..4 {
                let path = cache.snapshot().join(format!("part-{shard}.safetensors"));
                fs::create_dir_all(cache.blob(shard).parent().unwrap()).unwrap();
                fs::rename(&path, cache.blob(shard)).unwrap();
                cache.link("models--a--b", shard);
                symlink(format!("../../blobs/etag-{shard}"), path).unwrap();
            }
            fs::write(cache.at("blobs/.huggingface-shared-blobs"), "1\n").unwrap();
            cache
        }

        fn at(&self, path: &str) -> PathBuf {
            self.0.path().join(path)
        }

        fn snapshot(&self) -> PathBuf {
            self.at("models--a--b/snapshots/commit")
        }

        fn blob(&self, shard: usize) -> PathBuf {
            self.at(&format!("blobs/{shard}{shard}/{}", shard.to_string().repeat(64)))
        }

        /// Makes `model` a user of a shard's blob, and returns its link.
        fn link(&self, model: &str, shard: usize) -> PathBuf {
            let (link, blob) = (format!("{model}/blobs/etag-{shard}"), self.blob(shard));
            fs::create_dir_all(self.at(model).join("blobs")).unwrap();
            symlink(Path::new("../..").join(blob.strip_prefix(&self.0).unwrap()), self.at(&link))
                .unwrap();
            let listed = fs::read_to_string(blob.with_extension("refs")).unwrap_or_default();
            fs::write(blob.with_extension("refs"), format!("{listed}{link}\n")).unwrap();
            self.at(&link)
        }

        /// Converts the snapshot, and returns the numbers of the shards whose bytes are left.
        fn reclaim(&self) -> Vec<usize> {
            run(self.snapshot(), self.at("out"), &reclaiming(native())).unwrap();
            let left: Vec<_> = (0..4).filter(|&shard| self.blob(shard).exists()).collect();
            assert_eq!(shards(self.snapshot()), left);
            for shard in 0..4 {
                let link = self.at(&format!("models--a--b/blobs/etag-{shard}"));
                assert_eq!(link.is_symlink(), left.contains(&shard), "{link:?}");
            }
            left
        }
    }

    #[test]
    fn a_blob_is_freed_unless_another_model_or_snapshot_uses_it() {
        let cache = Cache::new();
        let other_model = cache.link("models--other--model", 1);
        fs::remove_file(cache.link("models--deleted--model", 2)).unwrap();
        fs::create_dir(cache.at("models--a--b/snapshots/old")).unwrap();
        symlink("../../blobs/etag-3", cache.at("models--a--b/snapshots/old/shard")).unwrap();
        assert_eq!(cache.reclaim(), [1, 3]);
        assert!(other_model.exists() && !cache.blob(0).with_extension("refs").exists());

        fs::remove_file(other_model).unwrap();
        assert_eq!(cache.reclaim(), [3]);
    }

    #[test]
    fn a_blob_stays_if_its_users_cannot_be_known() {
        let cache = Cache::new();
        fs::write(cache.at("blobs/.huggingface-shared-blobs"), "2\n").unwrap();
        assert_eq!(cache.reclaim(), [0, 1, 2, 3]);

        fs::write(cache.at("blobs/.huggingface-shared-blobs"), "1\n").unwrap();
        fs::remove_file(cache.blob(0).with_extension("refs")).unwrap();
        fs::write(cache.blob(1).with_extension("refs"), "").unwrap();
        assert_eq!(cache.reclaim(), [0, 1]);
    }

    #[test]
    fn the_links_that_a_kill_left_behind_are_removed() {
        let cache = Cache::new();
        cache.reclaim();
        cache.link("models--a--b", 2);
        let shard = cache.snapshot().join("part-2.safetensors");
        symlink("../../blobs/etag-2", &shard).unwrap();
        assert!(cache.reclaim().is_empty() && !shard.is_symlink());
    }
}
