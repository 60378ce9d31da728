//! `waste convert` and `waste synth`, which write containers.

use anyhow::Result;
use serde_json::json;
use waste_convert::{Error, Experts, TrunkBits};
use waste_model::format::synth::{self, Shape};
use waste_model::format::{self, Container, Manifest};

use crate::args::{Convert, Synth};
use crate::failure::usage;
use crate::progress::{self, Unit};
use crate::units::disk_size;
use crate::{interrupt, models, output};

pub fn convert(args: &Convert) -> Result<()> {
    let ((source, out), options) = (args.paths()?, args.options()?);
    let source = models::source(source)?;
    let result = models::convert(&source, out, &options, args.yes, args.report.quiet);
    let error =
        result.as_ref().err().and_then(|error| error.downcast_ref()).filter(|_| args.report.json);
    if let Some(Error::Unfinished { trunk, layers, absent_shards, .. }) = error {
        output::line(json!({
            "path": out.to_string_lossy(),
            "missing_trunk": trunk,
            "missing_layers": layers.iter().collect::<Vec<_>>(),
            "absent_shards": absent_shards,
        }))?;
    }
    report(&result?, args.report.json)
}

pub fn synth(args: &Synth) -> Result<()> {
    let manifest = synth_manifest(args)?;
    let show = |done, total| {
        if !args.report.quiet {
            progress::show("writing", Unit::Bytes, done, total);
        }
        interrupt::check()
    };
    let container =
        interrupt::allow(|| synth::write_manifest(&args.out, manifest, args.seed, show));
    report(&container?, args.report.json)
}

/// The layout of the random container that `args` ask for.
fn synth_manifest(args: &Synth) -> Result<Manifest> {
    let refuse = |fault| {
        let given = [args.layers.map(|_| "--layers"), args.experts.map(|_| "--experts")];
        usage(format_args!("{}: {fault}", Vec::from_iter(given.into_iter().flatten()).join(", ")))
    };
    let (whole, experts) = match args.config.to_str().and_then(Shape::from_name) {
        Some(shape) => {
            let config = args.experts.map_or(shape.config(), |n| shape.config_with_experts(n));
            let model = format::Model::from_config(&config).map_err(refuse)?;
            // A shape is in the formats that the C engine reads, unless others are asked for.
            let mut options = waste_convert::Options::default();
            if args.formats.fit.is_none() {
                (options.experts, options.trunk_bits) = (Experts::Vq3r, Some(TrunkBits::Four));
            }
            let options = args.formats.apply(options);
            let settings = options.settings(model.released_experts());
            let settings = settings.with_small_tensor(shape.settings().small_tensor);
            (options.predict(&model, &settings, &args.config)?, None)
        }
        None if args.config.exists() || models::hub_id(&args.config).is_some() => {
            (models::describe(&args.config, &args.formats)?.manifest()?, args.experts)
        }
        None => {
            let names: Vec<_> = Shape::ALL.iter().map(|shape| shape.name()).collect();
            let (given, names) = (args.config.display(), names.join(", "));
            let hint = models::suggestion(&args.config.to_string_lossy());
            return Err(usage(format_args!(
                "{given} is no file, folder, model name or hub id, nor one of {names}{hint}"
            )));
        }
    };
    if args.layers.or(experts).is_none() {
        return Ok(whole);
    }
    let layers = args.layers.unwrap_or(whole.model().layers.len());
    synth::slice(&whole, layers, experts.unwrap_or(whole.model().moe().experts)).map_err(refuse)
}

fn report(container: &Container, json: bool) -> Result<()> {
    let (path, manifest) = (container.dir().to_string_lossy(), container.manifest());
    let (arch, quantization) = (&manifest.model().arch, manifest.quantization());
    if json {
        return output::line(json!({
            "path": path,
            "arch": arch,
            "quantization": quantization,
            "disk_bytes": manifest.disk_bytes(),
        }));
    }
    output::line(format_args!(
        "{path}: {arch}, {quantization}, {}",
        disk_size(manifest.disk_bytes())
    ))
}
