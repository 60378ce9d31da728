//! The `waste version` command.

use std::env::consts::ARCH;

use anyhow::Result;
use serde_json::json;
use waste_model::format::NEWEST_VERSION as CONTAINER;

use crate::args::Version;
use crate::{environment, output};

pub const NUMBER: &str = env!("CARGO_PKG_VERSION");

pub fn line() -> Result<String> {
    Ok(waste_model::build_line(environment::backend()?))
}

pub fn version(args: &Version) -> Result<()> {
    if !args.json {
        return output::line(line()?);
    }
    let kernels = environment::backend()?.name();
    output::line(
        json!({ "engine": NUMBER, "container": CONTAINER, "kernels": kernels, "cpu": ARCH }),
    )
}
