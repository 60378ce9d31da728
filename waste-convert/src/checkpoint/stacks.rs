//! Telling a config that leaves out part of the model from a checkpoint with harmless extras.

use std::collections::HashMap;
use std::ops::Range;

use waste_format::Model;

/// The numbered lists of a model's modules, by what their names start with.
pub(super) struct Stacks<'a> {
    layers: &'a str,
    /// The layers after the last that predict further tokens. The model runs without them.
    predictors: Range<u64>,
    /// The highest number in each list of the vision tower.
    vision: HashMap<&'a str, u64>,
}

impl<'a> Stacks<'a> {
    pub fn of(model: &'a Model) -> Self {
        let (layers, _) = split(&model.layers[0].attention_norm.name).expect("layers are numbered");
        let count = model.layers.len() as u64;
        let declared = model.config()["num_nextn_predict_layers"].as_u64().unwrap_or(0);
        let mut vision = HashMap::new();
        for (list, number) in model.vision.iter().filter_map(|tensor| split(&tensor.name)) {
            let last = vision.entry(list).or_insert(number);
            *last = number.max(*last);
        }
        Self { layers, predictors: count..count.saturating_add(declared), vision }
    }

    /// Whether the model would be another one without the tensor `name`.
    pub fn needs(&self, name: &str) -> bool {
        match split(name) {
            // Rotary frequencies are no weights: they follow from the config.
            _ if name.ends_with(".rotary_emb.inv_freq") => false,
            Some((list, number)) if list == self.layers => !self.predictors.contains(&number),
            Some((list, number)) => self.vision.get(list).is_some_and(|&last| number > last),
            None => false,
        }
    }
}

/// The first number among the parts of a name, and the parts before it.
fn split(name: &str) -> Option<(&str, u64)> {
    name.match_indices('.')
        .find_map(|(dot, _)| Some((&name[..dot], name[dot + 1..].split('.').next()?.parse().ok()?)))
}
