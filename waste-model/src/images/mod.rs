//! The vision tower: its settings, its memory and its weights.

mod tower;

use std::sync::Arc;

use parking_lot::Mutex;
use waste_vision::Config;

pub(crate) use self::tower::{
    TowerWeights, config, embedding_bytes, is_present, predicted_config, tower_bytes,
};

/// The vision tower of a model that was opened with room for images.
pub(crate) struct ImageEncoder {
    pub config: Config,
    /// They are loaded for the first image.
    pub weights: Mutex<Option<Arc<TowerWeights>>>,
    /// The plan has room to decode one file at a time.
    pub decoding: Mutex<()>,
    /// It also has room to encode one image at a time.
    pub encoding: Mutex<()>,
}

impl ImageEncoder {
    pub fn new(config: Config) -> Self {
        Self {
            config,
            weights: Mutex::new(None),
            decoding: Mutex::new(()),
            encoding: Mutex::new(()),
        }
    }

    /// The settings that change its embeddings, and that its weights do not settle.
    pub fn settings(&self) -> [u32; 4] {
        let Config { heads, table, epsilon, projector_epsilon, .. } = self.config;
        [heads as u32, table[0] as u32, epsilon.to_bits(), projector_epsilon.to_bits()]
    }
}
