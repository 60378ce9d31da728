//! `waste list` and `waste remove`.

use std::path::Path;

use anyhow::{Result, bail};
use serde_json::{Value, json};
use waste_convert::{CatalogueEntry, HubId, Stored};

use crate::args::{List, Remove};
use crate::failure::usage;
use crate::output::{self, notice};
use crate::units::disk_size;
use crate::{environment, models};

pub fn list(args: &List) -> Result<()> {
    let store = environment::store()?;
    let models = store.list()?;
    if args.json {
        let models: Vec<_> = models.iter().map(to_json).collect();
        return output::line(json!({ "store": store.root().to_string_lossy(), "models": models }));
    } else if models.is_empty() {
        notice(format_args!("no models in {}; `waste models` lists some", store.root().display()));
    }
    let ids: Vec<_> = models.iter().map(|model| model.id.to_string()).collect();
    let row = |model: &Stored| {
        let (size, state) = (disk_size(model.bytes), model.state.name());
        let row = format!("{size:>10}  {state:10}  {}", short_name(model).unwrap_or_default());
        row.trim_end().to_owned()
    };
    output::table(&ids.iter().map(String::as_str).zip(models.iter().map(row)).collect::<Vec<_>>())
}

pub fn remove(args: &Remove) -> Result<()> {
    let (id, store) = (models::resolve(&args.id)?, environment::store()?);
    refuse_if_ambiguous(&args.id, &id)?;
    match store.remove(&id)? {
        None => bail!("{id} is not in {}; see `waste list`", store.root().display()),
        Some(model) if args.json => output::line(to_json(&model)),
        Some(model) => {
            output::line(format_args!("removed {}, {}", model.id, disk_size(model.bytes)))
        }
    }
}

/// Refuses a short name that may have been meant for another model than `id`.
fn refuse_if_ambiguous(typed: &str, id: &HubId) -> Result<()> {
    let name = typed.split_once('@').map_or(typed, |(name, _)| name);
    let sizes = Vec::from_iter(CatalogueEntry::sizes(name).map(CatalogueEntry::name));
    if sizes.len() > 1 {
        return Err(usage(format_args!("say which size to remove: {}", sizes.join(", "))));
    }
    // To the commands that run a model, this name means the path.
    if CatalogueEntry::named(name).is_some() && Path::new(typed).symlink_metadata().is_ok() {
        return Err(usage(format_args!(
            "{typed} is also a path here, which this command never deletes; `waste remove {id}` \
             deletes the model in the store"
        )));
    }
    Ok(())
}

fn short_name(model: &Stored) -> Option<&'static str> {
    CatalogueEntry::of(&model.id).map(CatalogueEntry::name)
}

fn to_json(model: &Stored) -> Value {
    json!({
        "id": model.id.to_string(),
        "name": short_name(model),
        "path": model.dir.to_string_lossy(),
        "bytes": model.bytes,
        "state": model.state.name(),
    })
}
