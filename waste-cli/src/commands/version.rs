//! The `waste version` command.

use std::env::consts::ARCH;

use anyhow::Result;
use serde_json::json;
use waste_model::format::NEWEST_VERSION as CONTAINER;

use super::gpu::device_json;
use crate::args::Version;
use crate::{environment, output};

pub const NUMBER: &str = env!("CARGO_PKG_VERSION");

pub fn line() -> Result<String> {
    Ok(waste_model::build_line(environment::backend()?))
}

pub fn version(args: &Version) -> Result<()> {
    let gpus = waste_model::gpus();
    if !args.json {
        output::line(line()?)?;
        return gpus.iter().try_for_each(|gpu| output::line(format_args!("GPU: {gpu}")));
    }
    let (kernels, gpus) =
        (environment::backend()?.name(), Vec::from_iter(gpus.iter().map(device_json)));
    output::line(
        json!({ "engine": NUMBER, "container": CONTAINER, "kernels": kernels, "cpu": ARCH, "gpus": gpus }),
    )
}
