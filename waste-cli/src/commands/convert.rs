//! `waste convert` and `waste synth`, which write containers.

use anyhow::Result;
use serde_json::json;
use waste_convert::{Error, Source};
use waste_model::format::{self, Container, Manifest, synth};
use waste_model::io::format_size;

use crate::args::{Convert, Synth};
use crate::failure::usage;
use crate::progress::{self, Unit};
use crate::{interrupt, models, output};

pub fn convert(args: &Convert) -> Result<()> {
    let ((source, out), options) = (args.paths()?, args.options()?);
    let source = models::hub_id(source).map_or_else(|| Source::Folder(source.into()), Source::Hub);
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
    let config = args
        .experts
        .map_or_else(|| args.shape.config(), |count| args.shape.config_with_experts(count));
    let model = format::Model::from_config(&config)
        .map_err(|fault| usage(format_args!("--experts: {fault}")))?;
    let manifest = Manifest::predict(&model, &args.shape.settings())?;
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
        format_size(manifest.disk_bytes())
    ))
}
