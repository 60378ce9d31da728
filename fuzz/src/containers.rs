//! The targets for the files of containers and of Hugging Face checkpoints.

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::LazyLock;

use serde_json::{Value, json};
use waste_model::format::synth::Shape;
use waste_model::format::{self, Codebooks, ExpertRecord, Manifest, Part, Settings, parse_json};
use waste_model::{Model, Plan, Precision};

use crate::edits::Input;
use crate::models::{CONTAINERS, IMAGE, configs, folder, options, weights};

static MANIFESTS: LazyLock<[Value; 6]> = LazyLock::new(|| {
    CONTAINERS.each_ref().map(|files| serde_json::from_slice(&files["manifest.json"]).unwrap())
});

/// Edits one of the valid documents. Returns `None` if the result is no longer JSON.
pub(crate) fn edited(mut input: Input, valid: &[Value]) -> Option<Value> {
    let valid = input.pick(valid);
    parse_json(&input.edit(valid), Path::new("input")).ok()
}

/// Computes every size that follows from a manifest, where an overflow would panic.
pub(crate) fn plan(manifest: &Manifest) {
    manifest.disk_bytes();
    manifest.params_active();
    if let Ok(plan) = Plan::for_manifest(manifest, &options()) {
        assert!(plan.expert_cache_bytes.is_none_or(|cache| cache <= plan.budget_bytes));
    }
}

/// A manifest that is accepted gives a memory plan or an error, and survives a round trip.
pub fn manifest(data: &[u8]) {
    if let Some(Ok(manifest)) =
        edited(Input(data), &*MANIFESTS).map(|json| Manifest::from_json(&json))
    {
        assert_eq!(Manifest::from_json(&manifest.to_json()).unwrap().to_json(), manifest.to_json());
        plan(&manifest);
    }
}

/// A model's name or address is refused, or gives an id whose folder is inside the store.
fn model_name(data: &[u8]) {
    let mut input = Input(data);
    let valid =
        input.pick(&["https://hf.co/a/b/blob/refs%2Fpr%2F1/c?d#e", "qwen3:30b@v2", "a/b@c"]);
    let text = String::from_utf8_lossy(&input.patch(valid.as_bytes())).into_owned();
    if let Ok(id) = waste_convert::resolve_name(&text, Some("http://mirror/hub")) {
        let path = waste_convert::Store::new("store").path(&id);
        assert!(path.starts_with("store") && path.iter().count() == 3);
        assert!(path.iter().all(|part| part != ".."));
    }
}

/// A config that is accepted gives a manifest and a memory plan, or an error.
pub fn config(data: &[u8]) {
    model_name(data);
    let Some(Ok(model)) =
        edited(Input(data), &configs()).map(|json| format::Model::from_config(&json))
    else {
        return;
    };
    model.source_bytes();
    Manifest::predict(&model, &Settings::default()).iter().for_each(plan);
}

/// An expert record that is accepted has three matrices of the shapes that the manifest gives.
pub fn record(data: &[u8]) {
    static LAYOUTS: LazyLock<[Manifest; 6]> =
        LazyLock::new(|| MANIFESTS.each_ref().map(|json| Manifest::from_json(json).unwrap()));
    let mut input = Input(data);
    let number = *input.pick(&[0, 1, 2, 3, 4, 5]);
    let layout = LAYOUTS[number].record_layout();
    let bytes = input.patch(&CONTAINERS[number]["experts-L1.bin"][..layout.record_bytes()]);
    if let Ok(record) = ExpertRecord::parse(&bytes, 1, 0, layout) {
        let _ = (record.verify_crc(), record.verify_padding());
        assert!(Part::ALL.iter().all(|&part| record.matrix(part).rows == layout.shape(part).0));
    }
}

/// Codebooks that are accepted have all their entries, and hold no infinity or NaN.
pub fn codebooks(data: &[u8]) {
    static VQ: LazyLock<format::Vq> = LazyLock::new(|| {
        Manifest::from_json(&MANIFESTS[0]).unwrap().record_layout().format().vq().unwrap()
    });
    let valid = &CONTAINERS[0]["codebooks.bin"];
    if let Ok(entries) =
        Codebooks::decode(*VQ, 0, &Input(data).patch(&valid[..valid.len() / 9]), Path::new("input"))
    {
        assert!(entries.len().is_multiple_of(VQ.entries));
        assert!(entries.as_flattened().iter().all(|half| half & 0x7c00 != 0x7c00));
    }
}

/// A container with one file edited is refused, or gives finite logits.
pub fn container(data: &[u8]) {
    let mut input = Input(data);
    let (files, precision) =
        (input.pick(&*CONTAINERS), *input.pick(&[Precision::Fast, Precision::Exact]));
    // The manifest is listed twice so that it is edited most often.
    let names = [
        "manifest.json",
        "vision.json",
        "trunk.bin",
        "codebooks.bin",
        "experts-L1.bin",
        "manifest.json",
    ];
    let (name, dir) = (*input.pick(&names), weights(files));
    let Some(valid) = files.get(name) else { return };
    let bytes = match serde_json::from_slice(valid) {
        Ok(json) => input.edit(&json),
        Err(_) => input.patch(valid),
    };
    fs::write(dir.path().join(name), bytes).unwrap();
    let Ok(model) = Model::open(&dir, &options().precision(precision)) else { return };
    let Ok(mut session) = model.session() else { return };
    for tokens in [&[1, 2, 3][..], &[4]] {
        if let Ok(logits) = model.eval(&mut session, tokens, &mut ()) {
            assert!(logits.iter().all(|logit| logit.is_finite()));
        }
    }
    if let Ok(image) =
        model.decode_image(IMAGE).and_then(|picture| model.encode_image(&picture, &mut ()))
    {
        assert!(image.embeddings().iter().all(|value| value.is_finite()));
    }
}

/// A checkpoint with an edited header is refused, or converts to a container that opens.
pub fn safetensors(data: &[u8]) {
    struct Checkpoint {
        config: Value,
        header: Value,
        data_bytes: usize,
    }
    static VALID: LazyLock<Checkpoint> = LazyLock::new(|| {
        let mut config = Shape::TinyGranite.config();
        for (key, value) in [
            ("num_hidden_layers", 1),
            ("num_local_experts", 3),
            ("intermediate_size", 8),
            ("vocab_size", 8),
            ("bos_token_id", 0),
            ("eos_token_id", 1),
        ] {
            config[key] = value.into();
        }
        let model = format::Model::from_config(&config).unwrap();
        let trunk =
            model.tensors().into_iter().map(|tensor| (tensor.name.clone(), tensor.shape.clone()));
        let experts = [Part::Gate, Part::Down].map(|part| model.moe().source(0, part));
        let (mut header, mut end) = (json!({}), 0);
        for (name, shape) in trunk.chain(experts.map(|source| (source.name, source.shape.to_vec())))
        {
            let start = end;
            end += 2 * shape.iter().product::<usize>();
            header[name] = json!({"dtype": "BF16", "shape": shape, "data_offsets": [start, end]});
        }
        Checkpoint { config, header, data_bytes: end }
    });
    let Checkpoint { config, header, data_bytes } = &*VALID;
    let header = Input(data).edit(header);
    let shard =
        [&(header.len() as u64).to_le_bytes()[..], &header, &vec![0x3c; *data_bytes]].concat();
    let dir =
        folder([("config.json", config.to_string().into_bytes()), ("model.safetensors", shard)]);
    let (source, out) =
        (waste_convert::Source::resolve(dir.path()).unwrap(), tempfile::tempdir().unwrap());
    let mut lossless = waste_convert::Options::default();
    (lossless.lossless, lossless.threads) = (true, 1);
    match waste_convert::convert(&source, out.path(), &lossless, |_| ControlFlow::Continue(())) {
        Ok(_) => drop(Model::open(&out, &options()).unwrap()),
        Err(error) => assert!(!data.is_empty(), "{error}"),
    }
}
