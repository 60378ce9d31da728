//! Conversions that fit a size on disk.

use std::ops::ControlFlow;

use safetensors::Dtype;
use tempfile::TempDir;
use waste_convert::{Error, Experts, Options, Reclaim, Source, Stage, estimate, verify};
use waste_format::Manifest;
use waste_format::synth::Shape;

use crate::release::Release;
use crate::resume::run_until;
use crate::support::{options, run};
use crate::{assert_refused, copy, snapshot};

/// Its matrices are large enough that each bit adds a page to a record.
fn release() -> Release {
    let mut config = Shape::TinyGranite.config();
    (config["intermediate_size"], config["num_local_experts"]) = (352.into(), 4.into());
    Release::new(config, Dtype::BF16, Dtype::BF16)
}

fn fit(size: u64) -> Options {
    options(|options| options.fit = Some(size))
}

fn predict(source: &TempDir, options: &Options) -> Result<Manifest, Error> {
    Ok(estimate(&Source::resolve(source).unwrap(), options)?.manifest)
}

/// The options for a size between those of 2 and 3 bits, at which the layers differ.
pub fn between(source: &TempDir) -> Options {
    let size = |experts| predict(source, &options(|o| o.experts = experts)).unwrap().folder_bytes();
    let options = fit((size(Experts::T2) + size(Experts::T3)) / 2);
    assert!(predict(source, &options).unwrap().has_mixed_widths());
    options
}

#[test]
fn the_folder_fits_and_its_weights_are_the_sources() {
    let (source, out) = (release().write(2), TempDir::new().unwrap());
    let options = between(&source);
    let container = run(&source, &out, &options).unwrap();
    let predicted = predict(&source, &options).unwrap();
    assert_eq!(container.manifest().quantization(), predicted.quantization());
    let blocks = snapshot(&out).into_values().map(|file| file.len().next_multiple_of(4096) as u64);
    assert!(blocks.sum::<u64>() <= options.fit.unwrap());

    let verdict = verify(&out, Some(source.path()), |_, _| ControlFlow::Continue(())).unwrap();
    assert_eq!(verdict.damage, []);
    // The errors of 3 and 2 bits are 15% and 30%.
    assert!((0.17..0.28).contains(&verdict.comparison.unwrap().experts.mean));
}

#[test]
fn interruptions_shares_and_reclaiming_give_the_same_bytes() {
    let source = release().write_by_layer();
    let [whole, out, first, second] = [(); 4].map(|()| TempDir::new().unwrap());
    let options = between(&source);
    run(&source, &whole, &options).unwrap();

    run_until(&source, out.path(), &options, |p| {
        matches!(p.stage, Stage::Experts { layer: 2, .. })
    });
    // The refusal of another size names one that resumes.
    let size = predict(&source, &options).unwrap().folder_bytes();
    assert_refused(run(&source, &out, &fit(2 * size)), &format!("fit {size})"));
    let last = run_until(&source, out.path(), &fit(size), |_| false);
    assert!(last.resumed > last.total / 2 && snapshot(&out) == snapshot(&whole));

    for (dir, layers) in [(&first, "0,2"), (&second, "1")] {
        let mut share = options.clone();
        share.layers = Some(layers.parse().unwrap());
        assert!(matches!(run(&source, dir, &share), Err(Error::Unfinished { .. })));
    }
    copy(&second, &first);
    let mut last = options;
    last.reclaim = Reclaim::On;
    run(&source, &first, &last).unwrap();
    assert!(snapshot(&first) == snapshot(&whole));
}

#[test]
fn too_small_a_size_is_refused_with_the_least_that_fits() {
    let (source, out) = (release().write(1), TempDir::new().unwrap());
    let Err(Error::DoesNotFit { least, .. }) = run(&source, &out, &fit(1000)) else { panic!() };
    assert!(snapshot(&out).is_empty());
    assert_refused(predict(&source, &fit(least - 1)), &format!("({least} bytes)"));
    assert!(predict(&source, &fit(least)).unwrap().quantization().starts_with("experts T2,"));
}

#[test]
fn a_size_goes_with_no_chosen_format() {
    let (source, out) = (release().write(1), TempDir::new().unwrap());
    let (mut chosen, mut lossless) = (fit(1 << 30), fit(1 << 30));
    (chosen.experts, lossless.lossless) = (Experts::T3, true);
    for options in [chosen, lossless] {
        assert_refused(run(&source, &out, &options), "a size to fit");
    }
}
