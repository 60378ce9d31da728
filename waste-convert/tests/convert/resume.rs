use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use safetensors::Dtype;
use tempfile::TempDir;
use waste_convert::{Error, Experts, Options, Progress, Source, Stage, convert};
use waste_format::Container;
use waste_format::synth::Shape;

use crate::release::Release;
use crate::support::{options, run};
use crate::{Lossy, assert_refused, fast, snapshot};

/// Converts until `stop` says so, and returns the last report.
pub fn run_until(
    source: &TempDir,
    out: &Path,
    options: &Options,
    stop: impl Fn(&Progress) -> bool,
) -> Progress {
    let mut last = None;
    let result = convert(&Source::resolve(source).unwrap(), out, options, |progress| {
        last = Some(*progress);
        if stop(progress) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    let last = last.unwrap();
    assert_eq!(matches!(result, Err(Error::Cancelled)), last.stage != Stage::Done);
    assert_eq!(Container::open(out).is_ok(), last.stage == Stage::Done);
    last
}

in_both_formats!(any_interruptions_and_thread_counts_give_the_same_bytes);
fn any_interruptions_and_thread_counts_give_the_same_bytes(lossy: Lossy) {
    let (source, whole, out) =
        (Release::granite().write(2), TempDir::new().unwrap(), TempDir::new().unwrap());
    run(&source, &whole, &lossy()).unwrap();
    let mut resumed = Vec::new();
    for (percent, threads) in [(5, 1), (30, 3), (60, 5), (90, 1), (100, 2), (101, 4), (101, 1)] {
        let mut options = lossy();
        options.threads = threads;
        let stop = |p: &Progress| p.total > 0 && 100 * p.done >= percent * p.total;
        let last = run_until(&source, out.path(), &options, stop);
        resumed.push(100 * last.resumed / last.total);
    }
    assert!(snapshot(&whole) == snapshot(&out));
    // The trunk is a sixth of this model and each layer 27%. Only the one in progress is redone.
    assert_eq!(resumed, [0, 0, 19, 46, 73, 73, 100]);
    assert!(!snapshot(&out).keys().any(|name| name.contains("tmp") || name.contains("codebooks-")));
}

in_both_formats!(a_large_trunk_resumes_in_the_middle);
fn a_large_trunk_resumes_in_the_middle(lossy: Lossy) {
    let mut config = Shape::TinyGranite.config();
    config["num_hidden_layers"] = 1.into();
    let mut release = Release::new(config, Dtype::BF16, Dtype::BF16);
    release.config["vocab_size"] = 175_000.into();
    let table = (Dtype::F32, vec![175_000, 96], 0.5f32.to_le_bytes().repeat(175_000 * 96));
    release.tensors.insert("model.embed_tokens.weight".into(), table);
    let (source, whole, out) = (release.write(1), TempDir::new().unwrap(), TempDir::new().unwrap());
    run(&source, &whole, &lossy()).unwrap();
    run_until(&source, out.path(), &lossy(), |progress| progress.done > 67_200_000);
    assert_eq!(run_until(&source, out.path(), &lossy(), |_| false).resumed, 67_200_000);
    assert!(snapshot(&whole) == snapshot(&out));
}

in_both_formats!(a_failed_write_or_a_lost_file_costs_only_that_file);
fn a_failed_write_or_a_lost_file_costs_only_that_file(lossy: Lossy) {
    let (source, out) = (Release::granite().write(1), TempDir::new().unwrap());
    run_until(&source, out.path(), &lossy(), |progress| progress.done > 0);
    let obstacle = out.path().join("experts-L2.bin.tmp");
    fs::create_dir(&obstacle).unwrap();
    assert_refused(run(&source, &out, &lossy()), "experts-L2.bin");
    fs::remove_dir(obstacle).unwrap();
    let last = run_until(&source, out.path(), &lossy(), |_| false);
    let whole = snapshot(&out);

    fs::write(out.path().join("experts-L0.bin"), "cut").unwrap();
    assert_eq!(run_until(&source, out.path(), &lossy(), |_| false).resumed, last.resumed);
    assert!(last.resumed > last.total / 2 && snapshot(&out) == whole);
}

in_both_formats!(converting_again_redoes_a_damaged_file_and_never_vouches_for_it);
fn converting_again_redoes_a_damaged_file_and_never_vouches_for_it(lossy: Lossy) {
    let (source, out) = (Release::granite().write(1), TempDir::new().unwrap());
    fs::write(source.path().join("tokenizer.json"), crate::TOKENIZER_JSON).unwrap();
    run(&source, &out, &lossy()).unwrap();
    let whole = snapshot(&out);
    for names in [&["trunk.bin", "experts-L1.bin"][..], &["codebooks.bin"], &["tokenizer.json"]] {
        if names == ["codebooks.bin"] && lossy().experts != Experts::Vq3r {
            continue;
        }
        for &name in names {
            let mut bytes = whole[name].clone();
            bytes[whole[name].len() * 3 / 4..].fill(0);
            fs::write(out.path().join(name), bytes).unwrap();
        }
        run(&source, &out, &lossy()).unwrap();
        assert!(snapshot(&out) == whole, "{names:?}");
    }
}

#[test]
fn other_work_in_the_folder_is_never_mixed_in_or_lost() {
    let (mut release, out) = (Release::granite(), TempDir::new().unwrap());
    let source = release.write(1);
    run_until(&source, out.path(), &fast(), |p| matches!(p.stage, Stage::Experts { layer: 1, .. }));
    let before = snapshot(&out);
    for other in [Options::default(), options(|o| o.experts = Experts::T3)] {
        assert_refused(run(&source, &out, &other), "unfinished conversion of other");
    }
    release.tensors.values_mut().for_each(|(_, _, bytes)| bytes[2..].rotate_left(2));
    assert_refused(run(release.write(1), &out, &fast()), "unfinished conversion of other");
    assert!(snapshot(&out) == before);

    run(&source, &out, &fast()).unwrap();
    let mut native = options(|o| o.experts = Experts::Native);
    assert_refused(run(&source, &out, &native), "another container (experts VQ3R");
    native.replace = true;
    run(&source, &out, &native).unwrap();
    assert!(!out.path().join("codebooks.bin").exists());

    let before = snapshot(&out);
    let mut greedy = fast();
    (greedy.replace, greedy.min_free) = (true, u64::MAX);
    assert_refused(run(&source, &out, &greedy), "free space");
    assert!(snapshot(&out) == before);

    fs::remove_file(out.path().join("manifest.json")).unwrap();
    fs::remove_file(out.path().join("conversion.json")).unwrap();
    assert_refused(run(&source, &out, &fast()), "experts-L0.bin of an unknown conversion");
    let other = TempDir::new().unwrap();
    fs::write(other.path().join("tokenizer.json"), "mine").unwrap();
    assert_refused(run(&source, &other, &fast()), "tokenizer.json of another model");
}

in_both_formats!(a_lost_or_damaged_manifest_costs_no_weights);
fn a_lost_or_damaged_manifest_costs_no_weights(lossy: Lossy) {
    let (source, out) = (Release::granite().write(1), TempDir::new().unwrap());
    run(&source, &out, &lossy()).unwrap();
    let (whole, manifest) = (snapshot(&out), out.path().join("manifest.json"));
    for is_lost in [true, false] {
        if is_lost { fs::remove_file(&manifest) } else { fs::write(&manifest, "{") }.unwrap();
        let last = run_until(&source, out.path(), &lossy(), |_| false);
        assert!(last.resumed == last.total && snapshot(&out) == whole);
    }
}

in_both_formats!(damage_to_an_unfinished_part_is_redone_and_not_vouched_for);
fn damage_to_an_unfinished_part_is_redone_and_not_vouched_for(lossy: Lossy) {
    let (source, whole) = (Release::granite().write(1), TempDir::new().unwrap());
    run(&source, &whole, &lossy()).unwrap();
    let parts = if lossy().experts == Experts::Vq3r { 2 } else { 1 };
    for name in &["trunk.bin", "codebooks-L0.bin"][..parts] {
        let out = TempDir::new().unwrap();
        run_until(&source, out.path(), &lossy(), |p| {
            matches!(p.stage, Stage::Experts { layer: 1, .. })
        });
        let mut bytes = fs::read(out.path().join(name)).unwrap();
        bytes[1000] ^= 1;
        fs::write(out.path().join(name), bytes).unwrap();
        run(&source, &out, &lossy()).unwrap();
        assert!(snapshot(&out) == snapshot(&whole), "{name}");
    }
}

#[test]
fn a_redone_bank_is_published_with_its_own_codebooks() {
    let (mut release, out, fresh) =
        (Release::granite(), TempDir::new().unwrap(), TempDir::new().unwrap());
    run(release.write(1), &out, &fast()).unwrap();
    // As a corrected shard, or another version's encoder, would give other codebooks.
    let name = "model.layers.2.block_sparse_moe.output_linear.weight";
    release.tensors.get_mut(name).unwrap().2[..4000].fill(0);
    let source = release.write(1);
    fs::remove_file(out.path().join("experts-L2.bin")).unwrap();
    run(&source, &out, &fast()).unwrap();
    run(&source, &fresh, &fast()).unwrap();
    assert!(snapshot(&out) == snapshot(&fresh));
}

in_both_formats!(a_second_conversion_into_the_folder_is_turned_away);
fn a_second_conversion_into_the_folder_is_turned_away(lossy: Lossy) {
    let (source, out) = (Release::granite().write(1), TempDir::new().unwrap());
    let last = run_until(&source, out.path(), &lossy(), |progress| {
        progress.done > 0 && matches!(run(&source, &out, &lossy()), Err(Error::Busy(_)))
    });
    assert_eq!(last.stage, Stage::Trunk);
}

in_both_formats!(a_conversion_that_does_not_fit_writes_no_weights_and_counts_only_what_is_left);
fn a_conversion_that_does_not_fit_writes_no_weights_and_counts_only_what_is_left(lossy: Lossy) {
    let (source, out) = (Release::granite().write(1), TempDir::new().unwrap());
    let mut greedy = lossy();
    greedy.min_free = 1 << 62;
    let needed = || match run(&source, &out, &greedy) {
        Err(Error::NoSpace { needed, .. }) => needed - greedy.min_free,
        other => panic!("{:?}", other.err()),
    };
    let at_first = needed();
    assert!(!snapshot(&out).keys().any(|name| name.contains(".bin")));
    assert_refused(run(&source, &out, &greedy), "EiB of free space");
    run_until(&source, out.path(), &lossy(), |p| {
        matches!(p.stage, Stage::Experts { layer: 2, .. })
    });
    let at_last = needed();
    let manifest = run(&source, &out, &lossy()).unwrap().manifest().clone();
    assert!(at_first.abs_diff(manifest.disk_bytes() + manifest.codebook_bytes()) < 4096);
    assert_eq!(at_last, manifest.banks()[2].bytes + 2 * manifest.codebook_bytes());
}
