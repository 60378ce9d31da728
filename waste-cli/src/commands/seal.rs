//! The `waste seal` command.

use anyhow::Result;
use serde_json::json;
use waste_model::format::Container;

use crate::args::Seal;
use crate::{models, output};

pub fn seal(args: &Seal) -> Result<()> {
    let container = Container::seal(models::existing(&args.model)?)?;
    let path = container.dir().to_string_lossy();
    if args.json {
        return output::line(json!({ "path": path }));
    }
    output::line(format_args!("{path}: the manifest and the tokenizer are accepted as they are"))
}
