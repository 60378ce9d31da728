//! Conversions that are done in parts.

use std::fs;
use std::path::Path;

use safetensors::Dtype;
use tempfile::TempDir;
use waste_convert::{Effort, Error, Layers, Options};
use waste_format::Container;
use waste_format::synth::Shape;

use crate::release::Release;
use crate::support::run;
use crate::{Lossy, assert_refused, copy, fast, snapshot, utf16_lines};

fn part(lossy: Lossy, layers: &str, skip_trunk: bool) -> Options {
    let mut options = lossy();
    (options.layers, options.skip_trunk) = (Some(layers.parse().unwrap()), skip_trunk);
    options
}

fn assert_whole(source: &TempDir, out: impl AsRef<Path>, options: &Options) {
    let whole = TempDir::new().unwrap();
    run(source, &whole, options).unwrap();
    assert!(snapshot(&whole) == snapshot(out));
}

#[test]
fn lists_of_layers_are_read_and_written() {
    let shown = |text: &str| text.parse::<Layers>().map(|layers| layers.to_string());
    assert_eq!(shown(" 9, 3 - 5,0,4,6,").unwrap(), "0,3-6,9");
    for text in ["", ",", "1,,2", "5-3", "-1", "1-", "1-2-3", "x", "1.5", "0-99999999999"] {
        assert_refused(shown(text), "not a list of layers");
    }
}

in_both_formats!(runs_accumulate_to_the_bytes_of_one);
fn runs_accumulate_to_the_bytes_of_one(lossy: Lossy) {
    let (source, out) = (Release::granite().write(2), TempDir::new().unwrap());
    assert_refused(
        run(&source, &out, &part(lossy, "1,3", true)),
        "no layer 3: the model has 0 to 2",
    );
    assert_refused(run(&source, &out, &part(lossy, "2", true)), "lacks the trunk and layers 0-1");
    assert_refused(run(&source, &out, &part(lossy, "0,2", false)), "it lacks layer 1");
    assert!(Container::open(&out).is_err());
    run(&source, &out, &part(lossy, "1", true)).unwrap();
    assert_whole(&source, &out, &lossy());

    let mut calibrated = part(lossy, "1", false);
    calibrated.calibration = Some("text".into());
    assert!(matches!(run(&source, &out, &calibrated), Err(Error::Usage(_))));
}

in_both_formats!(machines_with_only_their_own_shards_are_joined_by_copying);
fn machines_with_only_their_own_shards_are_joined_by_copying(lossy: Lossy) {
    let (source, joined) = (Release::granite().write_by_layer(), TempDir::new().unwrap());
    for layer in 0..3 {
        let (own, out) = (TempDir::new().unwrap(), TempDir::new().unwrap());
        copy(&source, &own);
        for other in (0..4).filter(|&other| other != layer) {
            fs::remove_file(own.path().join(format!("part-{other}.safetensors"))).unwrap();
        }
        let result = run(&own, &out, &part(lossy, &layer.to_string(), false));
        assert!(matches!(result, Err(Error::Unfinished { trunk: true, absent_shards: 3, .. })));
        fs::write(out.path().join("experts-L1.bin.tmp"), "left by a killed run").unwrap();
        copy(&out, &joined);
    }
    let last = crate::resume::run_until(&source, joined.path(), &lossy(), |_| false);
    assert_eq!(100 * last.resumed / last.total, 80, "only the trunk was left");
    assert_whole(&source, &joined, &lossy());
}

#[test]
fn parts_from_other_weights_or_settings_are_never_joined() {
    let mut release = Release::granite();
    let source = release.write_by_layer();
    release.tensors.values_mut().for_each(|(_, _, bytes)| bytes[2..].rotate_left(2));
    let mut slow = part(fast, "0", true);
    slow.effort = Effort::Normal;
    let trellis = part(Options::default, "0", true);
    for (other, options) in
        [(&release.write_by_layer(), part(fast, "0", true)), (&source, slow), (&source, trellis)]
    {
        let (joined, ours) = (TempDir::new().unwrap(), TempDir::new().unwrap());
        assert_refused(run(other, &joined, &options), "not a container yet");
        assert_refused(run(&source, &ours, &part(fast, "1", true)), "not a container yet");
        copy(&ours, &joined);
        let before = snapshot(&joined);
        assert_refused(run(&source, &joined, &fast()), "other weights or settings (share-");
        assert!(snapshot(&joined) == before);
    }
}

#[test]
fn a_conversion_follows_a_download() {
    let release = Release::new(Shape::Tiny.config(), Dtype::BF16, Dtype::U8);
    // The scales of layer 1 lie apart from its values.
    let source = release.deal(3, |_, name| match crate::release::layer_of(name) {
        Some(1) if name.ends_with("_scale") => 1,
        Some(2) if name.contains(".experts.") => 0,
        Some(1) => 0,
        _ => 2,
    });
    let (staging, out, mut native) =
        (TempDir::new().unwrap(), TempDir::new().unwrap(), crate::native());
    copy(&source, &staging);
    let shard = |number: usize| staging.path().join(format!("part-{number}.safetensors"));
    fs::write(shard(1), &snapshot(&source)["part-1.safetensors"][..999]).unwrap();
    fs::remove_file(shard(2)).unwrap();
    assert_refused(run(&staging, &out, &native), "part-1.safetensors: cut short");

    let state = staging.path().join(".download-state");
    fs::write(&state, utf16_lines(&["part-0.safetensors", "PART-1.safetensors"])).unwrap();
    assert_refused(run(&staging, &out, &native), "part-1.safetensors: cut short");
    fs::write(&state, "part-0.safetensors\r\n").unwrap();
    assert_refused(
        run(&staging, &out, &native),
        "the trunk and layers 1,3, and the source lacks 2",
    );
    assert!(out.path().join("experts-L2.bin").exists() && Container::open(&out).is_err());

    copy(&source, &staging);
    run(&staging, &out, &native).unwrap();
    assert_whole(&source, &out, &native);

    // Half a source cannot tell whether this container is its own, so it must not replace it.
    fs::remove_file(shard(2)).unwrap();
    native.replace = true;
    assert_refused(run(&staging, &out, &native), "part-2.safetensors: missing");
    Container::open(&out).unwrap();
}
