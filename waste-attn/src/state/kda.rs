//! The recurrent state of Kimi Delta Attention and of Gated DeltaNet.

use bytemuck::{cast_slice, cast_slice_mut};
use waste_kernels::PagedBytes;

/// All that a KDA or Gated DeltaNet layer remembers. Its size does not depend on the number of tokens.
///
/// The recurrence cannot be undone, so tentative tokens write to a second copy.
#[derive(Debug)]
pub struct KdaState {
    committed: PagedBytes,
    tentative: PagedBytes,
    changed: bool,
}

/// The two copies of a [`KdaState`], while tokens are added to it.
pub(crate) struct Update<'a> {
    pub committed: &'a [f32],
    pub tentative: &'a mut [f32],
    /// Whether `tentative` already holds the latest state. Otherwise `committed` does.
    pub in_place: bool,
}

impl KdaState {
    /// A state of `len` zeros, unless the system refuses the memory.
    pub fn zeros(len: usize) -> Option<Self> {
        let zeros = || PagedBytes::zeros(len.checked_mul(4)?);
        Some(Self { committed: zeros()?, tentative: zeros()?, changed: false })
    }

    /// Marks the state as changed. The caller must then write the whole tentative copy.
    pub(crate) fn start_update(&mut self) -> Update<'_> {
        let in_place = std::mem::replace(&mut self.changed, true);
        Update {
            committed: cast_slice(&self.committed),
            tentative: cast_slice_mut(&mut self.tentative),
            in_place,
        }
    }

    /// Keeps the tokens added so far.
    pub fn commit(&mut self) {
        if std::mem::take(&mut self.changed) {
            std::mem::swap(&mut self.committed, &mut self.tentative);
        }
    }

    /// Forgets the tokens added since the last commit.
    pub fn roll_back(&mut self) {
        self.changed = false;
    }

    /// Forgets every token.
    pub fn clear(&mut self) {
        self.committed.fill(0);
        self.changed = false;
    }

    /// Copies the state, or returns `None` if the system refuses the memory. A tentative copy that
    /// is not in use does not become resident.
    pub fn try_clone(&self) -> Option<Self> {
        let zeros = || PagedBytes::zeros(self.committed.len());
        let mut copy = Self { committed: zeros()?, tentative: zeros()?, changed: self.changed };
        copy.committed.copy_from_slice(&self.committed);
        if self.changed {
            copy.tentative.copy_from_slice(&self.tentative);
        }
        Some(copy)
    }

    /// The state as of the last commit. For each head of KDA it has the matrix, then the earlier
    /// inputs of the convolutions of queries, keys and values, each oldest first.
    /// [`DeltaNet::state`](crate::DeltaNet::state) gives the other layout.
    pub fn committed(&self) -> &[f32] {
        cast_slice(&self.committed)
    }

    /// Forgets the tentative tokens, and gives the [committed](Self::committed) state to overwrite.
    pub fn committed_mut(&mut self) -> &mut [f32] {
        self.roll_back();
        cast_slice_mut(&mut self.committed)
    }

    /// Gives the state after some tentative tokens, which the caller must write whole.
    pub fn tentative_mut(&mut self) -> &mut [f32] {
        self.start_update().tentative
    }

    /// The state after every token so far, laid out as the [committed](Self::committed) one.
    pub fn latest(&self) -> &[f32] {
        cast_slice(if self.changed { &self.tentative } else { &self.committed })
    }
}
