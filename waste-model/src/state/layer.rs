//! The state that a session holds for one layer.

use waste_attn::{KdaState, KvCache, WindowCache};

/// What one layer's attention remembers of a sequence. New tokens change it tentatively, until it is
/// committed or rolled back.
pub(crate) enum LayerState {
    /// A state of fixed size, which cannot be rewound.
    Recurrent(KdaState),
    /// A KV cache, which grows by a row for each position.
    KvCache(KvCache),
    /// The rows of the last few positions, which cannot be rewound either.
    Window(WindowCache),
}

impl LayerState {
    pub fn can_rewind(&self) -> bool {
        matches!(self, Self::KvCache(_))
    }

    /// The floats that a checkpoint after `len` positions has to copy, since they cannot be rewound.
    pub fn checkpoint_floats(&self, len: usize) -> usize {
        match self {
            Self::Recurrent(state) => state.committed().len(),
            Self::KvCache(_) => 0,
            Self::Window(window) => window.held(len).len() * window.position_floats(),
        }
    }

    pub fn try_clone(&self) -> Option<Self> {
        match self {
            Self::Recurrent(state) => state.try_clone().map(Self::Recurrent),
            Self::KvCache(history) => history.try_clone().map(Self::KvCache),
            Self::Window(window) => window.try_clone().map(Self::Window),
        }
    }

    pub fn commit(&mut self) {
        match self {
            Self::Recurrent(state) => state.commit(),
            Self::KvCache(history) => history.commit(),
            Self::Window(window) => window.commit(),
        }
    }

    pub fn roll_back(&mut self) {
        match self {
            Self::Recurrent(state) => state.roll_back(),
            Self::KvCache(history) => history.roll_back(),
            Self::Window(window) => window.roll_back(),
        }
    }

    pub fn clear(&mut self) {
        match self {
            Self::Recurrent(state) => state.clear(),
            Self::KvCache(history) => history.clear(),
            Self::Window(window) => window.clear(),
        }
    }
}
