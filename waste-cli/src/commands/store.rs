//! `waste list` and `waste remove`.

use anyhow::{Result, bail};
use serde_json::{Value, json};
use waste_convert::Stored;
use waste_model::io::format_size;

use crate::args::{List, Remove};
use crate::environment;
use crate::output::{self, notice};

pub fn list(args: &List) -> Result<()> {
    let store = environment::store()?;
    let models = store.list()?;
    if args.json {
        let models: Vec<_> = models.iter().map(to_json).collect();
        return output::line(json!({ "store": store.root().to_string_lossy(), "models": models }));
    } else if models.is_empty() {
        notice(format_args!("no models in {}", store.root().display()));
    }
    let ids: Vec<_> = models.iter().map(|model| model.id.to_string()).collect();
    let row = |model: &Stored| format!("{:>10}  {}", format_size(model.bytes), model.state.name());
    output::table(&ids.iter().map(String::as_str).zip(models.iter().map(row)).collect::<Vec<_>>())
}

pub fn remove(args: &Remove) -> Result<()> {
    let store = environment::store()?;
    match store.remove(&args.id)? {
        None => bail!("{} is not in {}; see `waste list`", args.id, store.root().display()),
        Some(model) if args.json => output::line(to_json(&model)),
        Some(model) => {
            output::line(format_args!("removed {}, {}", model.id, format_size(model.bytes)))
        }
    }
}

fn to_json(model: &Stored) -> Value {
    json!({
        "id": model.id.to_string(),
        "path": model.dir.to_string_lossy(),
        "bytes": model.bytes,
        "state": model.state.name(),
    })
}
