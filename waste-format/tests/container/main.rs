//! The format, through its public API and on containers of its own making.

mod atomic;
mod checksums;
mod config;
mod damage;
mod families;
mod records;
mod rope;
mod samples;
mod synth;
mod tables;
mod widths;

use std::fmt::Display;

use tempfile::TempDir;
use waste_format::synth::Shape;
use waste_format::{Container, ExpertFormat, Trellis, Vq};

const VQ3R: ExpertFormat = ExpertFormat::Vq(Vq::VQ3R);
const T3: ExpertFormat = ExpertFormat::Trellis(Trellis::T3);

fn tiny(experts: ExpertFormat) -> (TempDir, Container) {
    let (dir, settings) = (TempDir::new().unwrap(), Shape::Tiny.settings().with_experts(experts));
    let container = waste_format::synth::write(&dir, &Shape::Tiny.config(), &settings, 1).unwrap();
    (dir, container)
}

#[track_caller]
fn assert_refused<T>(result: Result<T, impl Display>, words: &str) {
    let message = result.err().unwrap_or_else(|| panic!("accepted despite {words}")).to_string();
    assert!(message.contains(words), "{message:?} does not say {words:?}");
}

/// Sets the value at a path such as `a/0/b`.
fn set(json: &mut serde_json::Value, path: &str, value: serde_json::Value) {
    *path.split('/').fold(json, |json, key| match key.parse::<usize>() {
        Ok(index) if json.is_array() => &mut json[index],
        _ => &mut json[key],
    }) = value;
}
