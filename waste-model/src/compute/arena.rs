//! Scratch memory that the blocks of a layer share, and its size.

use waste_kernels::{Floats, Sizes};

/// The scratch memory for a batch of `tokens`. Each block raises the figures to what it needs, before
/// anything is allocated.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ScratchSizes {
    pub tokens: usize,
    /// The floats of the [`Arena`].
    pub arena: usize,
    pub engine: Sizes,
}

impl ScratchSizes {
    /// Asks for buffers of these lengths from the [`Arena`].
    pub fn arena<const N: usize>(&mut self, lengths: [usize; N]) {
        self.arena = self.arena.max(lengths.map(padded).iter().sum());
    }

    /// Asks for this much memory for each of the engine's threads.
    pub fn worker(&mut self, floats: usize, operand_bytes: usize) {
        self.engine.worker_floats = self.engine.worker_floats.max(floats);
        self.engine.worker_operand_bytes = self.engine.worker_operand_bytes.max(operand_bytes);
    }
}

fn padded(length: usize) -> usize {
    length.next_multiple_of(16)
}

/// Memory that each step of a layer borrows in turn.
pub(crate) struct Arena(pub Floats);

impl Arena {
    /// Buffers of these lengths, each on a cache line, holding whatever the last step left.
    pub fn take<const N: usize>(&mut self, lengths: [usize; N]) -> [&mut [f32]; N] {
        let mut rest = &mut self.0[..];
        lengths.map(|length| {
            &mut rest.split_off_mut(..padded(length)).expect("in `ScratchSizes`")[..length]
        })
    }
}

/// Whether the system grants `bytes` now. It goes before many small buffers, each of which would
/// abort if it were refused.
pub(crate) fn is_granted(bytes: usize) -> bool {
    const SLACK: usize = 2 << 20;
    // The compiler may otherwise assume that an unused allocation succeeds.
    std::hint::black_box(Floats::try_zeros(bytes.saturating_add(SLACK) / 4)).is_some()
}
