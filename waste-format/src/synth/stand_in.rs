//! A few layers of a model, which run as fast as its own.

use serde_json::Value;

use crate::{FieldError, Manifest, Model, Storage, Tensor};

const VOCAB: usize = 1024;

/// The manifest of some layers with experts like those of `manifest`, at their true width and in the
/// same encodings. They have a small vocabulary and twice the experts that a token uses. There are at
/// least two, and more while they stay under `bytes`.
pub fn stand_in(manifest: &Manifest, bytes: u64) -> Result<Manifest, FieldError> {
    let (model, layout) = (manifest.model(), manifest.record_layout());
    let experts = 2 * model.moe().top_k;
    let (last, _) = model.moe_layers().last().expect("a config without experts is refused");
    let trunk: u64 = model.layers[last].tensors().iter().map(|t| manifest.entry(t).bytes()).sum();
    let layers = bytes / (trunk + (experts * layout.record_bytes()) as u64);
    let layers = (layers as usize).max(2).min(model.layers.len());

    let tensors = model.tensors();
    let storage = |tensor: &Tensor| {
        let kin = tensors.iter().filter(|other| other.role == tensor.role);
        let likest = kin.max_by_key(|other| other.shape == tensor.shape);
        likest.map_or(Storage::F32, |other| manifest.entry(other).storage)
    };
    let config = shrink(model.config().clone(), layers, experts);
    Manifest::lay_out(&Model::from_config(&config)?, layout.format(), storage)
}

/// Changes whichever of the families' keys `config` has.
fn shrink(mut config: Value, layers: usize, experts: usize) -> Value {
    let keys = config.as_object_mut().expect("a config is an object");
    keys.retain(|key, _| {
        let is_dropped = ["_outer", "vision_config", "first_k_dense_replace", "moe_layer_freq"];
        !is_dropped.contains(&&**key) && !key.ends_with("_token_id") && !key.ends_with("_group")
    });
    for (key, value) in keys {
        match key.as_str() {
            "num_hidden_layers" => *value = layers.into(),
            "vocab_size" => *value = VOCAB.into(),
            "num_experts" | "n_routed_experts" | "num_local_experts" => *value = experts.into(),
            "linear_attn_config" => {
                let lists = value.as_object_mut().into_iter().flat_map(|keys| keys.values_mut());
                for numbers in lists.filter_map(Value::as_array_mut) {
                    numbers.retain(|number| number.as_u64() <= Some(layers as u64));
                }
            }
            _ => {}
        }
    }
    config
}
