//! The state that a session holds for one layer.

use waste_attn::{KdaState, KvCache};

/// What one layer's attention remembers of a sequence. New tokens change it tentatively, until it is
/// committed or rolled back.
pub(crate) enum LayerState {
    /// A state of fixed size, which cannot be rewound.
    Recurrent(KdaState),
    /// A KV cache, which grows by a row for each position.
    KvCache(KvCache),
}

impl LayerState {
    pub fn try_clone(&self) -> Option<Self> {
        match self {
            Self::Recurrent(state) => state.try_clone().map(Self::Recurrent),
            Self::KvCache(history) => history.try_clone().map(Self::KvCache),
        }
    }

    pub fn commit(&mut self) {
        match self {
            Self::Recurrent(state) => state.commit(),
            Self::KvCache(history) => history.commit(),
        }
    }

    pub fn roll_back(&mut self) {
        match self {
            Self::Recurrent(state) => state.roll_back(),
            Self::KvCache(history) => history.roll_back(),
        }
    }

    pub fn clear(&mut self) {
        match self {
            Self::Recurrent(state) => state.clear(),
            Self::KvCache(history) => history.clear(),
        }
    }
}
