//! A tiny random model with a vision tower, images for it, and faults of a GPU.
//!
//! The tests of several crates need these, and a crate's package cannot include another's test
//! files. This module is not part of the stable API, and its functions panic on failure.

use serde_json::json;
use tempfile::TempDir;
use waste_format::synth::{self, Shape};

/// Writes the model to a temporary folder, with two blocks in its vision tower.
pub fn vision_container() -> TempDir {
    vision_container_with_blocks(2)
}

/// Writes the model to a temporary folder, with `blocks` blocks in its vision tower.
pub fn vision_container_with_blocks(blocks: usize) -> TempDir {
    let (dir, mut config) = (tempfile::tempdir().unwrap(), Shape::Tiny.config());
    config["vision_config"] = json!({
        "vt_hidden_size": 32, "vt_intermediate_size": 48, "vt_num_hidden_layers": blocks,
        "vt_num_attention_heads": 2, "init_pos_emb_width": 3, "init_pos_emb_height": 4,
    });
    config["eos_token_id"] = 312.into();
    synth::write(dir.path(), &config, &Shape::Tiny.settings(), 1).unwrap();
    dir
}

/// Corrects the checksums of a session file or a prefix checkpoint that a test has edited.
pub fn correct_checksums(file: &mut [u8]) {
    crate::persist::session_file::resealing::correct_checksums(file);
}

/// A grey TGA file with a pattern that depends on `salt`.
pub fn bitmap([width, height]: [u16; 2], salt: usize) -> Vec<u8> {
    let head = [&[0, 0, 3][..], &[0; 9], &width.to_le_bytes(), &height.to_le_bytes(), &[8, 0]];
    let pixels = (0..usize::from(width) * usize::from(height)).map(|i| (i * salt / 7 + salt) as u8);
    head.concat().into_iter().chain(pixels).collect()
}

/// The name of the GPU to test, which is the one `given` or else the first. A test is skipped without any,
/// and fails if the one given does not exist.
pub fn gpu_name(given: Option<String>) -> Option<String> {
    given.filter(|_| cfg!(feature = "gpu")).or_else(|| Some(crate::gpus().first()?.name.clone()))
}

/// Makes the GPU that `options` have chosen count as a separate card, and perhaps fail while a model opens.
#[cfg(feature = "gpu")]
pub fn pretend_card(mut options: crate::Options, fails_to_open: bool) -> crate::Options {
    let findings =
        crate::options::gpu::Findings { pretends_card: true, fails_to_open, ..Default::default() };
    options.gpu.findings = std::panic::AssertUnwindSafe(findings).into();
    options
}

/// Destroys the model's GPU device once it has been given so many more submissions.
#[cfg(feature = "gpu")]
pub fn lose_gpu_after(model: &crate::Model, submissions: u64) {
    model.runtime.lock().gpu.as_mut().expect("the model has a GPU").lose_after(submissions);
}
