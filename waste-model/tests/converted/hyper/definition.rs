//! A random checkpoint whose attention adds nothing, and a plain reading of its equations. A token's
//! logits then follow from its id alone.

use std::collections::BTreeMap;
use std::fs;
use std::ops::ControlFlow;

use half::bf16;
use serde_json::{Value, json};
use tempfile::TempDir;
use waste_model::format::model::{
    Activation, FeedForward, GatedMix, HyperConnection, Mlp, Moe, RouterKind, StreamMerge,
    StreamWeights,
};
use waste_model::format::{self, Part, Role, Settings, Tensor, synth};

type Vector = Vec<f64>;

pub struct Checkpoint {
    dir: TempDir,
    pub model: format::Model,
    weights: BTreeMap<String, Vector>,
}

/// The name and the shape of one matrix of a routed expert.
fn expert_matrix(moe: &Moe, expert: usize, part: Part) -> (String, Vec<usize>) {
    let source = moe.sources(expert, part).find(|source| source.shape.len() == 2).unwrap();
    (source.name, source.shape)
}

impl Checkpoint {
    pub fn new(config: &Value) -> Self {
        let (model, mut state) = (format::Model::from_config(config).unwrap(), 1u64);
        let mut byte = || {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 56) as u8
        };
        let mut tensors = Vec::from_iter(
            model.tensors().iter().map(|t| (t.name.clone(), t.shape.clone(), t.role)),
        );
        for layer in &model.layers {
            let FeedForward::Moe(moe) = &layer.feed_forward else { continue };
            for (expert, part) in (0..moe.experts).flat_map(|e| Part::ALL.map(|part| (e, part))) {
                let (name, shape) = expert_matrix(moe, expert, part);
                tensors.push((name, shape, Role::Matrix));
            }
        }

        let (mut header, mut data, mut weights) = (json!({}), Vec::new(), BTreeMap::new());
        for (name, shape, role) in tensors {
            let is_silenced = ["o_proj", "out_proj", "wo_b"].iter().any(|end| name.contains(end));
            let (mean, spread) = match role {
                _ if is_silenced => (0.0, 0.0),
                Role::Norm => (1.0 - f64::from(model.norm_offset), 0.5),
                Role::Scale => (1.0, 0.5),
                Role::RouterBias => (0.0, 0.1),
                Role::Embedding | Role::Bias => (0.0, 1.0),
                _ => (0.0, 2.0 / (shape[shape.len() - 1] as f64).sqrt()),
            };
            let (start, mut values) = (data.len(), Vec::new());
            for _ in 0..shape.iter().product() {
                if role == Role::ExpertIds {
                    // Many rows name an expert twice, and some name only one.
                    let expert = i64::from(byte()) % model.moe().experts as i64;
                    data.extend(expert.to_le_bytes());
                    values.push(expert as f64);
                } else {
                    let value = bf16::from_f64(mean + spread * f64::from(byte() as i8) / 128.0);
                    data.extend(value.to_le_bytes());
                    values.push(value.to_f64());
                }
            }
            let dtype = if role == Role::ExpertIds { "I64" } else { "BF16" };
            header[&name] =
                json!({ "dtype": dtype, "shape": shape, "data_offsets": [start, data.len()] });
            weights.insert(name, values);
        }

        let ([dir, random], header) =
            ([(); 2].map(|()| TempDir::new().unwrap()), header.to_string());
        let file = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat();
        fs::write(dir.path().join("model.safetensors"), file).unwrap();
        fs::write(dir.path().join("config.json"), config.to_string()).unwrap();
        // A random container has a tokenizer with a token for each byte.
        synth::write(&random, config, &Settings::default(), 1).unwrap();
        fs::copy(random.path().join("tokenizer.model"), dir.path().join("tiktoken.model")).unwrap();
        Self { dir, model, weights }
    }

    pub fn convert_without_loss(&self) -> TempDir {
        let (out, mut options) = (TempDir::new().unwrap(), waste_convert::Options::default());
        options.lossless = true;
        let source = waste_convert::Source::Folder(self.dir.path().into());
        waste_convert::convert(&source, &out, &options, |_| ControlFlow::Continue(())).unwrap();
        out
    }

    pub fn logits(&self, id: u32) -> Vector {
        let (model, id) = (&self.model, id as usize);
        let n = model.streams;
        let mut x = vec![self.row(&model.embedding, id).to_vec(); n];
        let mut last_pre = Vector::from_iter((0..n).map(|i| f64::from(i == 0)));
        for layer in &model.layers {
            for (connection, norm, block) in [
                (&layer.attention_hyper, &layer.attention_norm, None),
                (&layer.feed_forward_hyper, &layer.feed_forward_norm, Some(&layer.feed_forward)),
            ] {
                let run = |u: &[f64]| block.map_or(vec![0.0; u.len()], |b| self.block(b, id, u));
                x = match connection.as_ref().unwrap() {
                    HyperConnection::Sinkhorn(site) => {
                        let eps = f64::from(site.weights.eps);
                        let logits = self.stream_logits(&site.weights, &x);
                        let pre = Vector::from_iter(logits[..n].iter().map(|&a| sigmoid(a) + eps));
                        let used = if site.has_late_pre { &last_pre } else { &pre };
                        let y = run(&self.norm(&sum(used, &x), self.get(norm)));
                        let c = sinkhorn(&logits[2 * n..], n, site.iterations, eps);
                        last_pre = pre;
                        let stream = |j: usize| {
                            let column = Vector::from_iter(c.iter().map(|row| row[j]));
                            sum(
                                &[2.0 * sigmoid(logits[n + j]), 1.0],
                                &[y.clone(), sum(&column, &x)],
                            )
                        };
                        (0..n).map(stream).collect()
                    }
                    HyperConnection::Gated(site) => {
                        let (normed, mix) = self.gated_mix(&site.mix, norm, &x);
                        let (y, inject) = (run(&mix), self.times(&site.inject.name, &normed));
                        let post = |i: usize| 2.0 * sigmoid(inject[i] / n as f64);
                        (0..n).map(|i| sum(&[1.0, post(i)], &[x[i].clone(), y.clone()])).collect()
                    }
                    other => panic!("{other:?}"),
                };
            }
        }
        let merged = |pre: &[f64]| self.norm(&sum(pre, &x), self.get(&model.final_norm));
        let input = match model.stream_merge.as_ref().unwrap() {
            StreamMerge::Mean => merged(&vec![1.0 / n as f64; n]),
            StreamMerge::LatePre => merged(&last_pre),
            StreamMerge::Weighted(weights) => {
                let logits = self.stream_logits(weights, &x).into_iter();
                merged(&Vector::from_iter(logits.map(|a| sigmoid(a) + f64::from(weights.eps))))
            }
            StreamMerge::Gated(mix) => self.gated_mix(mix, &model.final_norm, &x).1,
            other => panic!("{other:?}"),
        };
        self.times(&model.head.as_ref().unwrap().name, &input)
    }

    fn stream_logits(&self, weights: &StreamWeights, x: &[Vector]) -> Vector {
        let products = self.times(&weights.proj.name, &self.plain_norm(&x.concat()));
        let (scale, base, n) = (self.get(&weights.scale), self.get(&weights.base), x.len());
        let part = |i: usize| usize::from(i >= n) + usize::from(i >= 2 * n);
        (0..base.len()).map(|i| products[i] * scale[part(i)] + base[i]).collect()
    }

    /// The normalised streams, and their mix.
    fn gated_mix(&self, mix: &GatedMix, norm: &Tensor, x: &[Vector]) -> (Vector, Vector) {
        let (n, hidden) = (x.len() as f64, self.model.hidden);
        let parts = x.iter().zip(self.get(norm).chunks(hidden));
        let normed = Vector::from_iter(parts.flat_map(|(x, weight)| self.norm(x, weight)));
        let low = self.times(&mix.down.name, &normed).into_iter().map(|v| v / n * sigmoid(v / n));
        let (gates, mut out) = (self.times(&mix.up.name, &Vec::from_iter(low)), vec![0.0; hidden]);
        (0..normed.len()).for_each(|i| out[i % hidden] += sigmoid(gates[i]) * normed[i] / n);
        (normed, out)
    }

    fn block(&self, block: &FeedForward, id: usize, u: &[f64]) -> Vector {
        let named =
            |mlp: &Mlp| self.mlp([&mlp.gate, &mlp.up, &mlp.down].map(|t| t.name.clone()), u);
        let moe = match block {
            FeedForward::Dense(mlp) => return named(mlp),
            FeedForward::Moe(moe) => moe,
            other => panic!("{other:?}"),
        };
        let router = &moe.router;
        let score = |logit: f64| match router.kind {
            RouterKind::SqrtSoftplus => logit.exp().ln_1p().sqrt(),
            RouterKind::Sigmoid => sigmoid(logit),
            // The softmax's sum cancels when the weights are renormalised.
            _ => logit.exp(),
        };
        let scores = Vector::from_iter(self.times(&router.weight.name, u).into_iter().map(score));
        let rating = |e: usize| scores[e] + router.bias.as_ref().map_or(0.0, |b| self.get(b)[e]);
        let mut chosen = Vec::from_iter(0..moe.experts);
        chosen.sort_by(|&a, &b| rating(b).total_cmp(&rating(a)));
        chosen.truncate(moe.top_k);
        if let Some(table) = &router.expert_ids {
            chosen = self.row(table, id).iter().map(|&expert| expert as usize).collect();
        }
        let total = chosen.iter().map(|&e| scores[e]).sum::<f64>() / f64::from(router.scale);
        let mut weights = Vector::from_iter(chosen.iter().map(|&e| scores[e] / total));
        let expert = |&e: &usize| self.mlp(Part::ALL.map(|part| expert_matrix(moe, e, part).0), u);
        let mut outputs = Vec::from_iter(chosen.iter().map(expert));
        weights.push(moe.shared_gate.as_ref().map_or(1.0, |g| sigmoid(self.times(&g.name, u)[0])));
        outputs.push(named(moe.shared.as_ref().unwrap()));
        sum(&weights, &outputs)
    }

    fn mlp(&self, [gate, up, down]: [String; 3], u: &[f64]) -> Vector {
        let limit = match self.model.activation {
            Activation::ClampedSilu { limit } => f64::from(limit),
            _ => f64::INFINITY,
        };
        let neuron =
            |(g, p): (f64, f64)| g.min(limit) * sigmoid(g.min(limit)) * p.clamp(-limit, limit);
        let inner = self.times(&gate, u).into_iter().zip(self.times(&up, u)).map(neuron);
        self.times(&down, &Vec::from_iter(inner))
    }

    fn get(&self, tensor: &Tensor) -> &[f64] {
        &self.weights[&tensor.name]
    }

    fn row(&self, tensor: &Tensor, row: usize) -> &[f64] {
        &self.get(tensor)[row * tensor.cols()..][..tensor.cols()]
    }

    fn times(&self, matrix: &str, x: &[f64]) -> Vector {
        self.weights[matrix].chunks(x.len()).map(|row| dot(row, x)).collect()
    }

    fn plain_norm(&self, x: &[f64]) -> Vector {
        let rms = (dot(x, x) / x.len() as f64 + f64::from(self.model.eps)).sqrt();
        x.iter().map(|x| x / rms).collect()
    }

    fn norm(&self, x: &[f64], weight: &[f64]) -> Vector {
        let offset = f64::from(self.model.norm_offset);
        self.plain_norm(x).iter().zip(weight).map(|(x, weight)| x * (weight + offset)).collect()
    }
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    (0..a.len()).map(|i| a[i] * b[i]).sum()
}

/// `Σᵢ weightsᵢ · vectorsᵢ`
fn sum(weights: &[f64], vectors: &[Vector]) -> Vector {
    let channel = |c: usize| weights.iter().zip(vectors).map(|(weight, v)| weight * v[c]).sum();
    (0..vectors[0].len()).map(channel).collect()
}

fn sinkhorn(logits: &[f64], n: usize, iterations: usize, eps: f64) -> Vec<Vector> {
    let softmax = |row: &[f64]| {
        let total: f64 = row.iter().map(|logit| logit.exp()).sum();
        row.iter().map(|logit| logit.exp() / total + eps).collect()
    };
    let mut c: Vec<Vector> = logits.chunks(n).map(softmax).collect();
    for iteration in 0..iterations {
        for row in c.iter_mut().filter(|_| iteration > 0) {
            let total = row.iter().sum::<f64>() + eps;
            row.iter_mut().for_each(|value| *value /= total);
        }
        for j in 0..n {
            let total = c.iter().map(|row| row[j]).sum::<f64>() + eps;
            c.iter_mut().for_each(|row| row[j] /= total);
        }
    }
    c
}
