//! gpt-oss: its defaults, and a small release against a plain reading of its equations.

use std::collections::BTreeMap;
use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use crate::support::{Record, distance, record};
use half::bf16;
use serde_json::{Value, json};
use tempfile::TempDir;
use waste_convert::{Experts, Source};
use waste_model::format::model::{Activation, Attention};
use waste_model::format::{
    self, ExpertFormat, FieldError, Manifest, Role, Settings, Storage, synth,
};
use waste_model::{Backend, Model, Options, Precision};

/// Like the releases' 2,880, neither width is a multiple of 128.
const WIDTH: usize = 160;
const INNER: usize = 288;
const EXPERTS: usize = 4;
const LIMIT: f64 = 1.5;

/// A small config with `changes`.
fn config(changes: Value) -> Value {
    let mut config = json!({
        "model_type": "gpt_oss", "num_hidden_layers": 1, "vocab_size": 270, "hidden_size": WIDTH,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "sliding_window": 5,
        "num_local_experts": EXPERTS, "num_experts_per_tok": 2, "intermediate_size": INNER,
        "swiglu_limit": LIMIT, "quantization_config": { "quant_method": "mxfp4" },
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

fn describe(changes: Value) -> Result<format::Model, FieldError> {
    format::Model::from_config(&config(changes))
}

fn windows(model: &format::Model) -> Vec<Option<usize>> {
    let window = |attention: &Attention| match attention {
        Attention::Gqa(gqa) => gqa.window,
        _ => panic!("gpt-oss has GQA"),
    };
    model.layers.iter().map(|layer| window(&layer.attention)).collect()
}

fn ids() -> Vec<u32> {
    b"Sphinx of black quartz, judge my vow: 1234567890.".map(u32::from).into()
}

fn run(dir: impl AsRef<Path>, options: Options) -> Record {
    let model = Model::open(dir, &options.context(64)).unwrap();
    record(&model, &mut model.session().unwrap(), &ids())
}

fn exact() -> Options {
    Options::default().precision(Precision::Exact)
}

fn relative_error(exact: &[f32], rounded: &[f32]) -> f32 {
    let wrong: f32 = exact.iter().zip(rounded).map(|(a, b)| (a - b).powi(2)).sum();
    (wrong / exact.iter().map(|a| a * a).sum::<f32>()).sqrt()
}

/// A random release of one layer. Its attention adds nothing, so that each token's logits follow
/// from its embedding and the experts alone.
struct Release {
    dir: TempDir,
    /// The weights of each tensor, by its name within the layer or else by its full name.
    weights: BTreeMap<String, Vec<f64>>,
}

impl Release {
    fn new() -> Self {
        const LAYER: &str = "model.layers.0.";
        let (config, mut state) = (config(json!({})), 1u64);
        let mut byte = || {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 56) as u8
        };
        let (mut header, mut data, mut weights) = (json!({}), Vec::new(), BTreeMap::new());
        let mut store = |name: String, dtype: &str, shape: &[usize], bytes: Vec<u8>| {
            let offsets = [data.len(), data.len() + bytes.len()];
            header[name] = json!({ "dtype": dtype, "shape": shape, "data_offsets": offsets });
            data.extend(bytes);
        };
        for tensor in format::Model::from_config(&config).unwrap().tensors() {
            let (mean, spread) = match tensor.role {
                _ if tensor.name.contains("o_proj") => (0.0, 0.0),
                Role::Norm => (1.0, 0.1),
                Role::Head | Role::Matrix | Role::Router => (0.0, 0.1),
                Role::ExpertBias if tensor.cols() == 2 * INNER => (0.0, 4.0),
                _ => (0.0, 1.0),
            };
            let value = |_| bf16::from_f64(mean + spread * f64::from(byte() as i8) / 128.0);
            let values: Vec<_> = (0..tensor.elements()).map(value).collect();
            let bytes = values.iter().flat_map(|value| value.to_le_bytes()).collect();
            store(tensor.name.clone(), "BF16", &tensor.shape, bytes);
            let values = values.into_iter().map(bf16::to_f64).collect();
            weights.insert(tensor.name.replace(LAYER, ""), values);
        }
        for (name, rows, cols) in [("gate_up_proj", 2 * INNER, WIDTH), ("down_proj", WIDTH, INNER)]
        {
            let (name, count) = (format!("mlp.experts.{name}"), EXPERTS * rows * cols);
            let codes: Vec<u8> = (0..count / 2).map(|_| byte()).collect();
            let scales: Vec<u8> = (0..count / 32).map(|_| 121 + byte() % 2).collect();
            let weight = |i: usize| {
                let code = usize::from(codes[i / 2] >> (i % 2 * 4) & 15);
                let size = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][code % 8];
                [size, -size][code / 8] * 2f64.powi(i32::from(scales[i / 32]) - 127)
            };
            weights.insert(name.clone(), (0..count).map(weight).collect());
            store(format!("{LAYER}{name}_blocks"), "U8", &[EXPERTS, rows, cols / 32, 16], codes);
            store(format!("{LAYER}{name}_scales"), "U8", &[EXPERTS, rows, cols / 32], scales);
        }

        let ([dir, random], header) =
            ([(); 2].map(|()| TempDir::new().unwrap()), header.to_string());
        let file = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat();
        fs::write(dir.path().join("model.safetensors"), file).unwrap();
        fs::write(dir.path().join("config.json"), config.to_string()).unwrap();
        // A random container has a tokenizer with a token for each byte.
        synth::write(&random, &config, &Settings::default(), 1).unwrap();
        fs::copy(random.path().join("tokenizer.model"), dir.path().join("tiktoken.model")).unwrap();
        Self { dir, weights }
    }

    fn convert(&self, change: impl FnOnce(&mut waste_convert::Options)) -> TempDir {
        let (out, mut options) = (TempDir::new().unwrap(), waste_convert::Options::default());
        options.effort = waste_convert::Effort::Fast;
        change(&mut options);
        let source = Source::Folder(self.dir.path().into());
        waste_convert::convert(&source, &out, &options, |_| ControlFlow::Continue(())).unwrap();
        out
    }

    /// The logits of [`ids`], step by step as the model is defined.
    fn logits(&self) -> Vec<f32> {
        let logits = ids().into_iter().flat_map(|id| self.logits_of(id as usize));
        logits.map(|logit| logit as f32).collect()
    }

    fn logits_of(&self, id: usize) -> Vec<f64> {
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        let norm = |x: &[f64], name: &str| -> Vec<f64> {
            let rms = (dot(x, x) / WIDTH as f64 + 1e-5).sqrt();
            x.iter().zip(&self.weights[name]).map(|(x, weight)| x * weight / rms).collect()
        };
        let affine = |weight: &[f64], bias: &[f64], x: &[f64]| -> Vec<f64> {
            weight.chunks(x.len()).zip(bias).map(|(row, bias)| dot(row, x) + bias).collect()
        };
        let project = |expert: usize, name: &str, x: &[f64]| {
            let [weight, bias] = ["", "_bias"].map(|end| {
                let all = &self.weights[&format!("mlp.experts.{name}{end}")];
                all.chunks(all.len() / EXPERTS).nth(expert).unwrap()
            });
            affine(weight, bias, x)
        };
        let mut x = self.weights["model.embed_tokens.weight"][id * WIDTH..][..WIDTH].to_vec();
        let u = norm(&x, "post_attention_layernorm.weight");
        let scores =
            affine(&self.weights["mlp.router.weight"], &self.weights["mlp.router.bias"], &u);
        let mut chosen: Vec<usize> = (0..EXPERTS).collect();
        chosen.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let total = scores[chosen[0]].exp() + scores[chosen[1]].exp();
        for &expert in &chosen[..2] {
            let neuron = |pair: &[f64]| {
                let (gate, up) = (pair[0].min(LIMIT), pair[1].clamp(-LIMIT, LIMIT));
                gate / (1.0 + (-1.702 * gate).exp()) * (up + 1.0)
            };
            let neurons: Vec<_> =
                project(expert, "gate_up_proj", &u).chunks(2).map(neuron).collect();
            for (x, y) in x.iter_mut().zip(project(expert, "down_proj", &neurons)) {
                *x += scores[expert].exp() / total * y;
            }
        }
        let x = norm(&x, "model.norm.weight");
        self.weights["lm_head.weight"].chunks(WIDTH).map(|row| dot(row, &x)).collect()
    }
}

#[test]
fn a_lossless_conversion_gives_the_logits_of_the_equations() {
    let release = Release::new();
    let (dir, expected) = (release.convert(|options| options.lossless = true), release.logits());
    for (backend, chunk) in Backend::available().into_iter().flat_map(|b| [(b, 1), (b, 49)]) {
        // With three threads, an expert's outputs are cut into several tasks.
        let [exact, fast] = [exact(), Options::default()]
            .map(|options| run(&dir, options.backend(backend).chunk(chunk).threads(3)).logits);
        let case = format!("{} in chunks of {chunk}", backend.name());
        assert!(distance(&exact, &expected) < 1e-4, "{case}");
        assert!(fast != exact && relative_error(&expected, &fast) < 0.03, "{case}");
    }
}

#[test]
fn single_tokens_stay_close_on_the_fast_path() {
    let release = Release::new();
    let dir = release.convert(|options| options.experts = Experts::Native);
    for backend in Backend::available() {
        let model = Model::open(&dir, &Options::default().backend(backend).context(64)).unwrap();
        let mut session = model.session().unwrap();
        let steps = ids().into_iter().flat_map(|id| record(&model, &mut session, &[id]).logits);
        let error = relative_error(&release.logits(), &steps.collect::<Vec<_>>());
        assert!(error < 0.03, "{}: {error}", backend.name());
    }
}

#[test]
fn calibration_brings_the_default_conversion_closer() {
    assert_calibration_helps(Experts::Auto);
}

#[test]
fn calibration_brings_vq3r_closer() {
    assert_calibration_helps(Experts::Vq3r);
}

fn assert_calibration_helps(experts: Experts) {
    let release = Release::new();
    let text: String = (0..1200u32).map(|n| char::from((32 + n * 37 % 95) as u8)).collect();
    let [plain, fitted] = [None, Some(text)].map(|text| {
        let dir =
            release.convert(|options| (options.experts, options.calibration) = (experts, text));
        let verdict =
            waste_convert::verify(&dir, Some(release.dir.path()), |_, _| ControlFlow::Continue(()));
        assert_eq!(verdict.unwrap().damage, []);
        relative_error(&release.logits(), &run(&dir, exact()).logits)
    });
    println!("{fitted} against {plain}");
    assert!(plain < 0.3 && fitted < 0.8 * plain, "{fitted} against {plain}");
}

#[test]
fn a_model_with_windows_runs_in_any_chunks_and_so_does_its_slice() {
    let kinds = ["full_attention", "sliding_attention", "sliding_attention"];
    let config = config(json!({ "num_hidden_layers": 3, "num_experts": 6, "layer_types": kinds }));
    let [dir, slice_dir] = [(); 2].map(|()| TempDir::new().unwrap());
    let container =
        synth::write(&dir, &config, &Settings::default().with_small_tensor(0), 1).unwrap();
    assert_eq!(windows(container.model()), [None, Some(5), Some(5)]);
    assert_eq!(container.model().moe().experts, 6);
    let [whole, stepped] = [49, 1].map(|chunk| run(&dir, exact().chunk(chunk)));
    assert!(whole.routes == stepped.routes && distance(&whole.logits, &stepped.logits) < 1e-4);

    let slice = synth::stand_in(container.manifest(), 0).unwrap();
    assert_eq!((windows(slice.model()), slice.model().moe().experts), (vec![None, Some(5)], 4));
    synth::write_manifest(&slice_dir, slice, 1, |_, _| ControlFlow::Continue(())).unwrap();
    assert_eq!(run(&slice_dir, Options::default()).routes.len(), 2 * ids().len());
}

#[test]
fn absent_keys_have_the_defaults_of_transformers() {
    let model = format::Model::from_config(&json!({ "model_type": "gpt_oss" })).unwrap();
    let (Attention::Gqa(gqa), moe) = (&model.layers[0].attention, model.moe()) else { panic!() };
    assert_eq!((gqa.heads, gqa.kv_heads, gqa.head_dim, gqa.rope.theta), (64, 8, 64, 150_000.0));
    let yarn = gqa.rope.yarn.unwrap();
    assert_eq!((yarn.factor, yarn.original_context, yarn.truncate), (32.0, 4096, false));
    assert!(gqa.qkv_bias.is_some() && gqa.out_bias.is_some() && gqa.sinks.is_some());
    assert_eq!(windows(&model), [Some(128), None].repeat(18));
    assert_eq!((moe.experts, moe.top_k, moe.width, moe.inner), (128, 4, 2880, 2880));
    assert_eq!(model.activation, Activation::ClampedSwiglu { alpha: 1.702, limit: 7.0 });
    assert_eq!((model.eps, model.released_experts()), (1e-5, ExpertFormat::Bf16));
    let manifest = Manifest::predict(&model, &Settings::default()).unwrap().to_json();
    assert_eq!(*Manifest::from_json(&manifest).unwrap().model(), model);
}

#[test]
fn no_large_tensor_is_widened_and_the_biases_are_not_rounded() {
    let model = format::Model::from_config(&json!({ "model_type": "gpt_oss" })).unwrap();
    for bulk in [Storage::Q3G, Storage::Q4G, Storage::Q8G, Storage::Bf16] {
        let manifest = Manifest::predict(&model, &Settings::default().with_trunk(bulk)).unwrap();
        for tensor in model.tensors() {
            let storage = manifest.entry(tensor).storage;
            match tensor.role {
                Role::ExpertBias => assert_eq!(storage, Storage::Bf16),
                Role::Matrix => assert_eq!(storage, bulk),
                Role::Router => {}
                _ => assert!(storage != Storage::F32 || tensor.elements() <= 4096),
            }
        }
        // The model card gives 116.83 and 5.13 billion.
        let counts = [manifest.params_total(), manifest.params_active()];
        assert_eq!(counts.map(|count| (count as f64 / 1e7).round()), [11_683.0, 513.0]);
    }
}

#[test]
fn options_are_read_and_what_is_not_implemented_is_refused_by_name() {
    let changes = json!({ "swiglu_alpha": 1.0, "attention_bias": false, "hidden_act": "gelu" });
    let model = describe(changes).unwrap();
    assert_eq!(model.activation, Activation::ClampedSwiglu { alpha: 1.0, limit: 1.5 });
    assert!(model.tensors().iter().all(|tensor| !tensor.name.ends_with("_proj.bias")));
    assert_eq!(model.released_experts(), ExpertFormat::Mxfp4);
    for (key, value) in [
        ("layer_types", json!(["chunked_attention"])),
        ("layer_types", json!([])),
        ("sliding_window", json!(null)),
        ("swiglu_limit", json!(-7.0)),
        ("rope_scaling", json!({ "rope_type": "longrope" })),
    ] {
        let message = describe(json!({ key: value })).unwrap_err().to_string();
        assert!(message.contains(&format!("`{key}`")), "{key}: {message}");
    }
}
