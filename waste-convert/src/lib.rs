//! Converts Hugging Face checkpoints to WASTE containers.
