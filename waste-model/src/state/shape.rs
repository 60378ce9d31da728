//! The parts of a layer's state, as data. The plan's sizes and every session follow from these.

use waste_attn::{KvCache, KvShape, RowWindow, WindowCache};
use waste_kernels::KvBits;

/// Names one part of a layer's state. Stored files have a layer's parts in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    /// What the attention keeps of the tokens themselves: a recurrent state, a KV cache or a window.
    Attention,
    /// The entries of compressed attention.
    Entries,
    /// The projections of the last tokens, from which the next entry will be made.
    UnfinishedEntry,
    /// The keys that an indexer scores.
    IndexKeys,
    /// The projections of the last tokens, from which the next of those keys will be made.
    UnfinishedKey,
    /// The earlier inputs of the convolution that follows an n-gram table.
    NgramInputs,
}

impl Part {
    pub const ALL: [Self; 6] = [
        Self::Attention,
        Self::Entries,
        Self::UnfinishedEntry,
        Self::IndexKeys,
        Self::UnfinishedKey,
        Self::NgramInputs,
    ];
    pub const COUNT: usize = Self::ALL.len();

    /// The width of its rows in a session of `bits`. Only what attention or an indexer reads as it is
    /// stored is rounded, and a recurrent state has no rows.
    pub fn bits(self, bits: KvBits) -> KvBits {
        match self {
            Self::Attention | Self::Entries | Self::IndexKeys => bits,
            Self::UnfinishedEntry | Self::UnfinishedKey | Self::NgramInputs => KvBits::F32,
        }
    }
}

/// The kind and the size of one part.
#[derive(Clone, Copy, Debug)]
pub(crate) enum PartShape {
    /// A [`KdaState`](waste_attn::KdaState), each of whose two copies has this many floats.
    Recurrent { floats: usize },
    /// A [`KvCache`].
    KvCache(KvShape),
    /// A [`WindowCache`] of this many positions.
    Window { kv: KvShape, window: usize },
    /// A [`RowCache`](waste_attn::RowCache), with a row of `width` numbers for every `stride` positions.
    RowCache { width: usize, stride: usize },
    /// A [`RowWindow`], with a row of `width` numbers for each of the last `window` positions.
    RowWindow { width: usize, window: usize },
}

/// The size of one part, in bytes.
pub(crate) struct StateSize {
    /// All of it, in a session with a full context.
    pub session: u64,
    /// What each position adds to it, on average and rounded up.
    pub position: u64,
    /// The most that cannot be rewound, so that a checkpoint has to copy it.
    pub recurrent: u64,
}

impl PartShape {
    /// Its size in a session of `context` positions, if its rows have the [width](Part::bits) `bits`.
    pub fn size(self, context: usize, bits: KvBits) -> StateSize {
        // Every history is counted in the same steps, so that one figure scales them all.
        let history = |position: usize| StateSize {
            session: (position * KvCache::floats(1, context)) as u64,
            position: position as u64,
            recurrent: 0,
        };
        let fixed = |session: usize, recurrent: usize| StateSize {
            session: session as u64,
            position: 0,
            recurrent: recurrent as u64,
        };
        match self {
            Self::Recurrent { floats } => fixed(2 * 4 * floats, 4 * floats),
            Self::KvCache(kv) => history(kv.bits(bits).position_bytes()),
            Self::RowCache { width, stride } => history(bits.row_bytes(width).div_ceil(stride)),
            Self::Window { kv, window } => {
                let kv = kv.bits(bits);
                fixed(
                    WindowCache::bytes(kv, window, context),
                    kv.position_bytes() * window.min(context),
                )
            }
            Self::RowWindow { width, window } => {
                let held = bits.row_bytes(width) * window.min(context);
                fixed(RowWindow::bytes(width, window, context, bits), held)
            }
        }
    }
}

/// The state of one layer. Each of the layer's blocks adds what it needs.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LayerShape {
    parts: [Option<PartShape>; Part::COUNT],
    borrowed: [bool; Part::COUNT],
}

impl LayerShape {
    /// Gives the layer a part of its own. A window of no positions is left out, so that a session
    /// can rewind whenever the plan counts nothing that a checkpoint has to copy.
    pub fn own(&mut self, part: Part, shape: PartShape) {
        if matches!(shape, PartShape::RowWindow { window: 0, .. }) {
            return;
        }
        let earlier = self.parts[part as usize].replace(shape);
        assert!(earlier.is_none(), "only one block has a layer's {part:?}");
    }

    /// Says that the layer reads this [`PartShape::RowCache`] of the last earlier layer that owns one.
    pub fn borrow(&mut self, part: Part) {
        self.borrowed[part as usize] = true;
    }

    pub fn get(&self, part: Part) -> Option<PartShape> {
        self.parts[part as usize]
    }

    pub fn borrows(&self, part: Part) -> bool {
        self.borrowed[part as usize]
    }

    /// The size of each part that it owns, in a session of `context` positions and the width `bits`.
    pub fn sizes(&self, context: usize, bits: KvBits) -> impl Iterator<Item = StateSize> {
        Part::ALL
            .into_iter()
            .filter_map(move |part| Some(self.get(part)?.size(context, part.bits(bits))))
    }
}
