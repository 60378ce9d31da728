//! The valid containers that the targets start from.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use serde_json::{Value, json};
use tempfile::TempDir;
use waste_model::Options;
use waste_model::format::synth::{self, Shape};
use waste_model::format::{ExpertFormat, Storage, Trellis};

/// The contents of a folder, by file name.
pub(crate) type Files = BTreeMap<String, Vec<u8>>;

pub(crate) fn options() -> Options {
    Options::default()
        .threads(1)
        .io_threads(0)
        .direct_io(false)
        .context(256)
        .budget(512 << 20)
        .vision(true)
}

/// Tiny configs of Kimi K3, Kimi Linear and Granite. The first has a vision tower.
pub(crate) fn configs() -> [Value; 3] {
    let mut all = [Shape::Tiny, Shape::TinyLinear, Shape::TinyGranite].map(Shape::config);
    all[0]["eos_token_id"] = 312.into();
    all[0]["vision_config"] = json!({
        "vt_hidden_size": 8, "vt_intermediate_size": 8, "vt_num_hidden_layers": 1, "patch_size": 2,
        "vt_num_attention_heads": 2, "init_pos_emb_width": 3, "init_pos_emb_height": 2, "max_patches": 16,
    });
    all
}

/// Two containers for each of [`configs`], each in another weight format.
///
/// Like the C engine's containers they have no checksums, so damage reaches the code behind them.
pub(crate) static CONTAINERS: LazyLock<[Files; 6]> = LazyLock::new(|| {
    let usual = Shape::Tiny.settings();
    let trellis = |code| usual.with_experts(ExpertFormat::Trellis(code)).with_trunk(Storage::T4);
    let settings = [
        usual,
        usual.with_experts(ExpertFormat::Bf16).with_trunk(Storage::Q3G),
        usual.with_experts(ExpertFormat::Mxfp4).with_trunk(Storage::Q8G),
        trellis(Trellis::T3),
        trellis(Trellis::T2),
        trellis(Trellis::T4),
    ];
    std::array::from_fn(|number| {
        let dir = tempfile::tempdir().unwrap();
        let container = synth::write(&dir, &configs()[number % 3], &settings[number], 1).unwrap();
        let mut manifest = container.manifest().to_json();
        drop_checksums(&mut manifest);
        fs::write(dir.path().join("manifest.json"), manifest.to_string()).unwrap();
        read(dir.path())
    })
});

fn drop_checksums(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(drop_checksums),
        Value::Object(members) => members.retain(|key, member| {
            drop_checksums(member);
            key != "checksums" && !key.contains("crc")
        }),
        _ => {}
    }
}

/// Reads every file in a folder.
pub(crate) fn read(dir: &Path) -> Files {
    let items = fs::read_dir(dir).unwrap().map(Result::unwrap);
    items
        .map(|item| (item.file_name().into_string().unwrap(), fs::read(item.path()).unwrap()))
        .collect()
}

/// Writes files, given as names and contents, to a new temporary folder.
pub(crate) fn folder<N: AsRef<Path>, B: AsRef<[u8]>>(
    files: impl IntoIterator<Item = (N, B)>,
) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    files.into_iter().for_each(|(name, bytes)| fs::write(dir.path().join(name), bytes).unwrap());
    dir
}

/// Writes a container without its tokenizer, which would take most of the time to open.
pub(crate) fn weights(files: &Files) -> TempDir {
    folder(files.iter().filter(|(name, _)| *name != "tokenizer.model"))
}

/// A grey TGA file of 5 × 3 pixels.
pub(crate) const IMAGE: &[u8] = b"\0\0\x03\0\0\0\0\0\0\0\0\0\x05\0\x03\0\x08\0any fifteen greys";
