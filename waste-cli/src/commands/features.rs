//! What `waste info` says of a model's abilities and its origin.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use waste_model::Plan;
use waste_model::format::Manifest;
use waste_model::tokenizer::{Capabilities, Error, Tokenizer};

use crate::models::{self, Description};
use crate::output::notice;

/// What is shown in place of a fact that a config alone does not give.
pub const NOT_KNOWN: &str = "not known until the model is converted";

pub struct Features {
    /// The positions that the model was trained for, if its config says.
    context_length: Option<usize>,
    /// What the chat format offers, or the words to show if that is not known.
    capabilities: Result<Capabilities, &'static str>,
    images: bool,
    hub_id: Option<String>,
    commit: Option<String>,
    /// The container, the checkpoint or the config, unless the model is only on the hub.
    path: Option<PathBuf>,
    is_converted: bool,
}

impl Features {
    pub fn read(name: &Path, description: &Description, manifest: &Manifest, plan: &Plan) -> Self {
        let recorded = |key| Some(manifest.extra("conversion")?.get(key)?.as_str()?.to_owned());
        let hub_id = models::hub_id(name).map(|id| id.to_string());
        let (path, capabilities) = match description {
            Description::Container(dir) => {
                (Some(dir.clone()), capabilities(dir).ok_or("not known without a tokenizer"))
            }
            Description::Predicted(_) => {
                // Some checkpoints get their chat format only from the conversion.
                let found = name.is_dir().then(|| capabilities(name)).flatten();
                let found = found.filter(|found| found.chat).ok_or(NOT_KNOWN);
                (hub_id.is_none().then(|| name.to_owned()), found)
            }
        };
        Self {
            context_length: manifest.model().max_context,
            capabilities,
            images: plan.vision_bytes > 0,
            hub_id: recorded("hub_id").or(hub_id),
            commit: recorded("commit"),
            path,
            is_converted: matches!(description, Description::Container(_)),
        }
    }

    pub fn add_json(&self, object: &mut Value) {
        let known = self.capabilities.as_ref().ok();
        object["context_length"] = self.context_length.into();
        object["chat"] = known.map(|known| known.chat).into();
        object["tools"] = known.map(|known| known.tools).into();
        object["thinking"] = known.map(|known| known.thinking).into();
        object["thinking_switch"] = known.map(|known| known.thinking_switch).into();
        object["efforts"] = known.map(efforts).into();
        object["images"] = self.images.into();
        let path = self.path.as_ref().map(|path| path.to_string_lossy());
        object["source"] = json!({ "hub_id": self.hub_id, "commit": self.commit, "path": path });
    }

    pub fn context_length(&self) -> String {
        let trained = |positions| format!("{positions} positions, as trained");
        self.context_length.map_or("not in the config".to_owned(), trained)
    }

    pub fn rows(&self) -> Vec<(&'static str, String)> {
        let answer = |is_so| if is_so { "yes" } else { "no" }.to_owned();
        let mut rows = match &self.capabilities {
            Ok(known) => vec![
                ("chat", answer(known.chat)),
                ("tools", answer(known.tools)),
                ("thinking", thinking_text(known)),
            ],
            Err(reason) => ["tools", "thinking"].map(|name| (name, (*reason).to_owned())).into(),
        };
        rows.push(("images", answer(self.images)));
        rows
    }

    pub fn source_rows(&self) -> Vec<(&'static str, String)> {
        let path = self.path.as_ref().map(|path| path.display().to_string());
        let source = match (&self.hub_id, &self.commit) {
            (Some(id), Some(commit)) => format!("{id} on the hub, at commit {commit}"),
            (Some(id), None) => format!("{id} on the hub"),
            (None, _) if self.is_converted => "not recorded".to_owned(),
            (None, _) => path.clone().unwrap_or_default(),
        };
        let container = path.filter(|_| self.is_converted).map(|path| ("container", path));
        [("source", source)].into_iter().chain(container).collect()
    }
}

/// The rest of the report needs no tokenizer, so one that cannot be read is only a warning.
fn capabilities(dir: &Path) -> Option<Capabilities> {
    match Tokenizer::open(dir) {
        Ok(tokenizer) => Some(tokenizer.capabilities()),
        Err(Error::NoTokenizer { .. }) => None,
        Err(error) => {
            notice(format_args!("warning: {error}"));
            None
        }
    }
}

fn efforts(known: &Capabilities) -> Vec<&'static str> {
    known.efforts.iter().map(|effort| effort.as_str()).collect()
}

fn thinking_text(known: &Capabilities) -> String {
    let answer = match (known.thinking, known.thinking_switch) {
        (false, _) => "no",
        (true, true) => "yes, and it can be turned off",
        (true, false) => "as the model was trained to, with no switch",
    };
    match &efforts(known)[..] {
        [] => answer.to_owned(),
        efforts => format!("{answer}; efforts {}", efforts.join(", ")),
    }
}
