//! The `waste pull` command.

use std::path::Path;

use anyhow::{Result, anyhow};
use serde_json::json;
use waste_convert::Error;

use crate::args::Pull;
use crate::output::{self, notice};
use crate::units::disk_size;
use crate::{environment, models};

pub fn pull(args: &Pull) -> Result<()> {
    let id = models::resolve(&args.name).map_err(|error| match Path::new(&args.name).exists() {
        true => error.context("`pull` takes a model on the hub; `waste convert` takes a folder"),
        false => error,
    })?;
    let mut options = args.formats.apply(models::default_conversion()?);
    options.threads = environment::threads(args.threads)?;
    options.replace = args.replace;
    let pulled = models::pull(&id, &options, args.yes, args.report.quiet);
    let (container, was_stored) = pulled.map_err(|error| match error.downcast_ref() {
        Some(Error::Occupied { what, .. }) if args.formats.is_any_given() => anyhow!(
            "the store holds {id} as {what}; pull it with no options to keep that, or add --replace \
             to discard it"
        ),
        _ => error,
    })?;

    let (path, manifest) = (container.dir().to_string_lossy(), container.manifest());
    if args.report.json {
        return output::line(json!({
            "id": id.to_string(),
            "path": path,
            "arch": manifest.model().arch,
            "quantization": manifest.quantization(),
            "disk_bytes": manifest.disk_bytes(),
            "was_stored": was_stored,
        }));
    }
    output::line(format_args!(
        "{id} is {}in the store: {}, {}",
        if was_stored { "already " } else { "" },
        manifest.quantization(),
        disk_size(manifest.disk_bytes())
    ))?;
    if !args.report.quiet {
        notice(format_args!("to talk to it: waste chat {}", models::to_type(&id)));
    }
    Ok(())
}
