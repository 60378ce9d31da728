//! Work that release 0.7.0 left in VQ3R, which was its default.
//!
//! It wrote `samples/unfinished` from `samples/checkpoint` with `--layers 0`. Never rewrite them.

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use waste_convert::{Experts, Options};

use crate::release::Release;
use crate::resume::run_until;
use crate::support::{options, run};
use crate::{assert_refused, copy, snapshot};

fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples").join(name)
}

/// Copies of the checkpoint and of its unfinished conversion.
fn unfinished() -> [TempDir; 2] {
    ["checkpoint", "unfinished"].map(|name| {
        let dir = TempDir::new().unwrap();
        copy(sample(name), &dir);
        dir
    })
}

fn format(source: &TempDir, out: &TempDir, options: &Options) -> String {
    run(source, out, options).unwrap().manifest().record_layout().format().name()
}

#[test]
fn it_resumes_in_its_own_format_with_the_same_command() {
    for (replace, lost) in [(false, None), (true, None), (false, Some("conversion.json"))] {
        let [source, out] = unfinished();
        lost.inspect(|name| fs::remove_file(out.path().join(name)).unwrap());
        let last = run_until(&source, out.path(), &options(|o| o.replace = replace), |_| false);
        assert!(last.resumed > last.total / 2, "{last:?}");
        let (before, after) = (snapshot(sample("unfinished")), snapshot(&out));
        assert!(["trunk.bin", "experts-L0.bin"].iter().all(|&name| before[name] == after[name]));
        assert_eq!(format(&source, &out, &Options::default()), "VQ3R");
    }
}

#[test]
fn once_finished_it_is_repaired_as_it_is_and_replaced_only_on_request() {
    let [source, out] = unfinished();
    run(&source, &out, &Options::default()).unwrap();
    let whole = snapshot(&out);
    for lost in ["experts-L1.bin", "manifest.json"] {
        fs::remove_file(out.path().join(lost)).unwrap();
        run(&source, &out, &Options::default()).unwrap();
        assert!(snapshot(&out) == whole, "{lost}");
    }
    assert_eq!(format(&source, &out, &options(|o| o.replace = true)), "T3");
    assert!(!out.path().join("codebooks.bin").exists());
}

#[test]
fn it_gives_way_to_another_format_or_other_weights_only_on_request() {
    let other = Release::granite().write(1);
    for (other, experts) in [(None, Experts::T3), (Some(&other), Experts::Auto)] {
        let ([source, out], mut options) = (unfinished(), options(|o| o.experts = experts));
        let source = other.unwrap_or(&source);
        assert_refused(run(source, &out, &options), "experts VQ3R");
        options.replace = true;
        assert_eq!(format(source, &out, &options), "T3");
    }
}
