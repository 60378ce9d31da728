//! The memory that names take. It counts this whole process, which therefore runs only one test.

use std::fmt::Write;
use std::fs::{self, File};
use std::ops::ControlFlow;
use std::path::Path;
use std::time::Duration;

use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use waste_convert::{Error, Experts, Options, Source, Stage, convert};
use waste_format::synth::Shape;
use waste_format::{Model, Part};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<std::alloc::System> = &INSTRUMENTED_SYSTEM;

/// As in Kimi K3's release.
const TENSORS: usize = 497_220;
const SHARDS: usize = 96;

/// Kimi K3's layers, experts and names around tiny matrices, which are holes in the files.
fn write_release(dir: &Path) {
    let mut text = Shape::Tiny.config();
    (text["num_hidden_layers"], text["num_experts"]) = (93.into(), 896.into());
    (text["routed_expert_hidden_size"], text["moe_intermediate_size"]) = (32.into(), 32.into());
    text["linear_attn_config"]["kda_layers"] = [1].into();
    text["linear_attn_config"]["full_attn_layers"] = (2..=93).collect();
    let config = serde_json::json!({ "text_config": text });
    fs::write(dir.join("config.json"), config.to_string()).unwrap();

    let model = Model::from_config(&config).unwrap();
    let trunk = model.tensors().into_iter();
    let mut tensors: Vec<_> = trunk.map(|t| (t.name.clone(), "BF16", t.shape.clone())).collect();
    for (_, moe) in model.moe_layers() {
        for source in (0..moe.experts).flat_map(|e| Part::ALL.map(|part| moe.source(e, part))) {
            tensors.push((format!("{}_packed", source.name), "U8", vec![32, 16]));
            tensors.push((format!("{}_scale", source.name), "U8", vec![32, 1]));
        }
    }
    tensors.extend((tensors.len()..TENSORS).map(|n| (format!("extra.n{n}"), "U8", vec![1])));
    assert_eq!(tensors.len(), TENSORS);

    let mut index = String::new();
    for (number, shard) in tensors.chunks(TENSORS.div_ceil(SHARDS)).enumerate() {
        let file = format!("model-{number:05}-of-{SHARDS:06}.safetensors");
        let (mut header, mut end) = (String::new(), 0);
        for (name, dtype, shape) in shard {
            let start = end;
            end += shape.iter().product::<usize>() * if *dtype == "U8" { 1 } else { 2 };
            let place = format_args!(r#""shape":{shape:?},"data_offsets":[{start},{end}]"#);
            write!(header, r#","{name}":{{"dtype":"{dtype}",{place}}}"#).unwrap();
            write!(index, ",\r\n    \"{name}\": \"{file}\"").unwrap();
        }
        let (path, header) = (dir.join(file), format!("{{{}}}", &header[1..]));
        fs::write(&path, [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat())
            .unwrap();
        let file = File::options().write(true).open(path).unwrap();
        file.set_len((8 + header.len() + end) as u64).unwrap();
    }
    let index = format!("\u{FEFF}{{\"weight_map\": {{{}}}}}", &index[1..]);
    fs::write(dir.join("model.safetensors.index.json"), index).unwrap();
}

#[test]
fn an_index_as_large_as_kimi_k3s_takes_no_gigabytes() {
    let dir = tempfile::tempdir().unwrap();
    write_release(dir.path());
    let mut options = Options::default();
    options.experts = Experts::Native;
    options.ignore_tensors = vec!["extra.*".into()];
    let (source, out) = (Source::Folder(dir.path().into()), dir.path().join("out"));

    let (region, mut peak) = (Region::new(ALLOCATOR), 0);
    std::thread::scope(|scope| {
        // Once a weight is written, every name has been read and bound.
        let job = scope.spawn(|| {
            convert(&source, &out, &options, |progress| match progress.stage {
                Stage::Inspecting => ControlFlow::Continue(()),
                _ => ControlFlow::Break(()),
            })
        });
        // The allocator keeps totals and no peak, so the peak is sampled.
        while !job.is_finished() {
            let change = region.change();
            peak = peak.max(change.bytes_allocated.saturating_sub(change.bytes_deallocated));
            std::thread::sleep(Duration::from_millis(1));
        }
        let error = job.join().unwrap().unwrap_err();
        assert!(matches!(error, Error::Cancelled), "{error}");
    });
    println!("{} MiB at the peak", peak >> 20);
    assert!((32 << 20..384 << 20).contains(&peak), "{peak} bytes");
}
