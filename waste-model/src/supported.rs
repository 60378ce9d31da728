//! The kinds of layer and storage that this engine runs. A newer `waste-format` may describe more.

use std::fmt::Debug;

use waste_format::model::{Activation, Attention, FeedForward, RouterKind};
use waste_format::{ExpertFormat, Manifest, Storage};

use crate::{Error, Result};

/// Refuses every other kind by name. Making a plan calls it, before anything is sized or bound.
pub(crate) fn check(manifest: &Manifest) -> Result<()> {
    let (model, experts) = (manifest.model(), manifest.record_layout().format());
    let known = matches!(experts, ExpertFormat::Vq(_) | ExpertFormat::Bf16 | ExpertFormat::Mxfp4);
    require(known, "expert format", &experts)?;
    let known = matches!(model.activation, Activation::Silu | Activation::Situ { .. });
    require(known, "activation", &model.activation)?;
    for layer in &model.layers {
        use Attention::{Gqa, Kda, Mla};
        let known = matches!(layer.attention, Kda(_) | Mla(_) | Gqa(_));
        require(known, "attention", &layer.attention)?;
        let known = matches!(layer.feed_forward, FeedForward::Dense(_) | FeedForward::Moe(_));
        require(known, "feed-forward block", &layer.feed_forward)?;
    }
    for kind in model.moe_layers().map(|(_, moe)| moe.router.kind) {
        use RouterKind::{Sigmoid, Softmax, TopKSoftmax};
        require(matches!(kind, Sigmoid | Softmax | TopKSoftmax), "router", &kind)?;
    }
    for storage in model.tensors().into_iter().map(|tensor| manifest.entry(tensor).storage) {
        use Storage::{Bf16, F32, Q3G, Q4G, Q8G};
        require(matches!(storage, Q3G | Q4G | Q8G | Bf16 | F32), "trunk storage", &storage)?;
    }
    Ok(())
}

/// The wildcard arm of a match on a kind that has passed [`check`].
#[cold]
pub(crate) fn refused(kind: &dyn Debug) -> ! {
    unreachable!("a model with {} has no plan", variant(kind))
}

fn require(known: bool, part: &'static str, kind: &dyn Debug) -> Result<()> {
    if known { Ok(()) } else { Err(Error::Unsupported { part, kind: variant(kind) }) }
}

fn variant(kind: &dyn Debug) -> String {
    format!("{kind:?}").chars().take_while(char::is_ascii_alphanumeric).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_names_the_variant_without_its_fields() {
        let kind = Activation::Situ { beta: 1.0, linear_beta: None };
        let message = require(false, "activation", &kind).unwrap_err().to_string();
        assert_eq!(message, "this version cannot run the model's activation, Situ");
    }
}
