//! One part of a layer's state, whatever its kind.

use waste_attn::{KdaState, KvCache, RowCache, RowWindow, WindowCache};
use waste_kernels::KvBits;

use super::PartShape;

/// Something that a layer remembers of a sequence. New tokens change it tentatively, until it is
/// committed or rolled back.
pub(crate) enum PartState {
    /// A state of fixed size, which cannot be rewound.
    Recurrent(KdaState),
    /// A KV cache, which grows by a row for each position.
    KvCache(KvCache),
    /// The keys and values of the last few positions, which cannot be rewound.
    Window(WindowCache),
    /// A history that grows by a row for every few positions.
    RowCache(RowCache),
    /// The rows of the last few positions, which cannot be rewound.
    RowWindow(RowWindow),
}

impl PartState {
    /// An empty part for `context` positions with rows of `bits`, unless the system refuses the memory.
    pub fn new(shape: PartShape, context: usize, bits: KvBits) -> Option<Self> {
        Some(match shape {
            PartShape::Recurrent { floats } => Self::Recurrent(KdaState::zeros(floats)?),
            PartShape::KvCache(kv) => Self::KvCache(KvCache::new(kv.bits(bits), context)?),
            PartShape::Window { kv, window } => {
                Self::Window(WindowCache::new(kv.bits(bits), window, context)?)
            }
            PartShape::RowCache { width, stride } => {
                Self::RowCache(RowCache::new(width, stride, context, bits)?)
            }
            PartShape::RowWindow { width, window } => {
                Self::RowWindow(RowWindow::new(width, window, context, bits)?)
            }
        })
    }

    pub fn can_rewind(&self) -> bool {
        matches!(self, Self::KvCache(_) | Self::RowCache(_))
    }

    pub fn try_clone(&self) -> Option<Self> {
        match self {
            Self::Recurrent(state) => state.try_clone().map(Self::Recurrent),
            Self::KvCache(history) => history.try_clone().map(Self::KvCache),
            Self::Window(window) => window.try_clone().map(Self::Window),
            Self::RowCache(history) => history.try_clone().map(Self::RowCache),
            Self::RowWindow(window) => window.try_clone().map(Self::RowWindow),
        }
    }

    /// Makes room for this many positions in all, unless the system refuses the memory.
    pub fn try_reserve(&mut self, positions: usize) -> Option<()> {
        match self {
            Self::KvCache(history) => history.try_reserve(positions),
            Self::RowCache(history) => history.try_reserve(positions),
            Self::Recurrent(_) | Self::Window(_) | Self::RowWindow(_) => Some(()),
        }
    }

    /// Gives back the memory that lies past the last position, tentative or not.
    pub fn shrink_to_fit(&mut self) {
        match self {
            Self::KvCache(history) => history.shrink_to_fit(),
            Self::RowCache(history) => history.shrink_to_fit(),
            Self::Recurrent(_) | Self::Window(_) | Self::RowWindow(_) => {}
        }
    }

    pub fn commit(&mut self) {
        match self {
            Self::Recurrent(state) => state.commit(),
            Self::KvCache(history) => history.commit(),
            Self::Window(window) => window.commit(),
            Self::RowCache(history) => history.commit(),
            Self::RowWindow(window) => window.commit(),
        }
    }

    pub fn roll_back(&mut self) {
        match self {
            Self::Recurrent(state) => state.roll_back(),
            Self::KvCache(history) => history.roll_back(),
            Self::Window(window) => window.roll_back(),
            Self::RowCache(history) => history.roll_back(),
            Self::RowWindow(window) => window.roll_back(),
        }
    }

    pub fn clear(&mut self) {
        match self {
            Self::Recurrent(state) => state.clear(),
            Self::Window(window) => window.clear(),
            Self::RowWindow(window) => window.clear(),
            Self::KvCache(_) | Self::RowCache(_) => self.truncate(0),
        }
    }

    /// Keeps at most the first `positions` that are committed. The part must be able to rewind.
    pub fn truncate(&mut self, positions: usize) {
        match self {
            Self::KvCache(history) => history.truncate(positions),
            Self::RowCache(history) => history.truncate(positions),
            Self::Recurrent(_) | Self::Window(_) | Self::RowWindow(_) => {
                unreachable!("this part cannot rewind")
            }
        }
    }

    /// Commits a draft without its last `rejected` tokens, which leaves `len` positions. A recurrent
    /// state cannot do that, and is returned for its layer to replay the other tokens into it.
    pub fn reject(&mut self, rejected: usize, len: usize) -> Option<&mut KdaState> {
        match self {
            Self::Recurrent(state) => return Some(state),
            Self::Window(window) => window.commit_all_but(rejected),
            Self::RowWindow(window) => window.commit_all_but(rejected),
            Self::KvCache(_) | Self::RowCache(_) => {
                self.commit();
                self.truncate(len);
            }
        }
        None
    }
}
