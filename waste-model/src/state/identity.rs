//! The tie between a model and the state that it has computed.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use super::ChoiceBuffer;

/// What a model shares with its sessions and its prefix caches. They compare it by address, to know
/// that they belong together.
#[derive(Debug)]
pub(crate) struct Identity {
    /// The most tokens of a pass that can be paused, and what each of them holds meanwhile.
    pub batch_tokens: usize,
    pub paused_token_bytes: usize,
    /// The last two buffers of such a pass, as each layer leaves them.
    pub choices: Vec<[ChoiceBuffer; 2]>,
    /// The positions of all of its images that are in memory.
    pub image_positions: AtomicUsize,
    has_used_damaged_weights: AtomicBool,
}

impl Identity {
    pub fn new(
        batch_tokens: usize,
        paused_token_bytes: usize,
        choices: Vec<[ChoiceBuffer; 2]>,
    ) -> Self {
        Self {
            batch_tokens,
            paused_token_bytes,
            choices,
            image_positions: 0.into(),
            has_used_damaged_weights: false.into(),
        }
    }

    /// Records that damage has shown in weights which were used without a check.
    pub fn note_damage(&self) {
        self.has_used_damaged_weights.store(true, Ordering::Relaxed);
    }

    /// Whether the state of the model's sessions may be stored. Once unchecked weights have turned
    /// out to be damaged, any state may be wrong, and stored state would outlast their repair.
    pub fn may_store_state(&self) -> bool {
        !self.has_used_damaged_weights.load(Ordering::Relaxed)
    }
}
