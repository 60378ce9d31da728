//! The settings of `vision.json`.

use serde_json::{Value, json};

use crate::{Error, Result};

/// How an image becomes patches. The default is Kimi K3's.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Preparation {
    /// The pixels on a side of a patch.
    pub patch: usize,
    /// An image with more whole patches than this is shrunk to it. Padding may add some.
    pub max_patches: usize,
    /// The most patches on one side.
    pub max_side: usize,
    /// The mean that is subtracted from each channel, whose values run from 0 to 1.
    pub mean: [f32; 3],
    /// The standard deviation by which each channel is then divided.
    pub deviation: [f32; 3],
}

impl Default for Preparation {
    fn default() -> Self {
        Self { patch: 14, max_patches: 1024, max_side: 512, mean: [0.5; 3], deviation: [0.5; 3] }
    }
}

impl Preparation {
    /// The width and height that an image is shrunk to.
    pub(crate) fn fit(&self, size: [usize; 2]) -> [usize; 2] {
        let [across, down] = size.map(|side| (side / self.patch).max(1) as f64);
        let longest = self.max_side * self.patch;
        let sides = size.map(|side| longest as f64 / side as f64);
        let scale =
            sides.into_iter().fold((self.max_patches as f64 / (across * down)).sqrt(), f64::min);
        size.map(|side| ((side as f64 * scale.min(1.0)) as usize).clamp(1, longest))
    }

    /// The number of patches across and down for an image of this width and height.
    pub fn grid(&self, size: [usize; 2]) -> [usize; 2] {
        self.fit(size).map(|side| 2 * side.div_ceil(2 * self.patch))
    }

    /// The most patches that any image gets. A thin one gains the most from padding.
    pub fn most_patches(&self) -> usize {
        let padding = 3 * self.max_side + 8 * self.max_patches / self.max_side + 16;
        (self.max_patches + padding).min(self.max_side.next_multiple_of(2).pow(2))
    }
}

/// A tower's shape, and how its images are prepared.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// How images are prepared.
    pub preparation: Preparation,
    /// The width of a patch's vector.
    pub width: usize,
    /// The width inside an MLP.
    pub inner: usize,
    /// The number of blocks.
    pub layers: usize,
    /// The number of attention heads.
    pub heads: usize,
    /// The width of one attention head.
    pub head_dim: usize,
    /// The columns and rows of the table of learned position embeddings.
    pub table: [usize; 2],
    /// The epsilon of the tower's norms.
    pub epsilon: f32,
    /// The epsilon of the projector's norm.
    pub projector_epsilon: f32,
    /// The placeholder token, whose positions in a prompt are filled by an image's embeddings.
    pub placeholder: Option<u32>,
}

fn refuse<T>(field: &str, reason: impl Into<String>) -> Result<T> {
    Err(Error::Config { field: field.into(), reason: reason.into() })
}

fn read<T>(
    json: &Value,
    key: &str,
    kind: &str,
    read: impl Fn(&Value) -> Option<T>,
) -> Result<Option<T>> {
    match (&json[key], read(&json[key])) {
        (Value::Null, _) => Ok(None),
        (_, None) => refuse(key, format!("must be {kind}")),
        (_, found) => Ok(found),
    }
}

fn refuse_other_towers(json: &Value) -> Result<()> {
    let only = json!({
        "norm_type": "rmsnorm", "mlp_type": "mlp2", "mm_projector_type": "patchmergerv2",
        "merge_type": "sd2_tpool", "pos_emb_type": "divided_fixed",
        "pos_emb_interpolation_mode": "bilinear", "activation_func": "gelu_pytorch_tanh",
        "projector_hidden_act": "gelu", "attn_bias": false, "linear_bias": false,
        "patch_embed_proj_bias": false, "merge_kernel_size": [2, 2], "fixed_output_tokens": null,
    });
    for (key, known) in only.as_object().into_iter().flatten() {
        let is_square = key == "merge_kernel_size" && json[key] == 2;
        if !json[key].is_null() && json[key] != *known && !is_square {
            return refuse(key, format!("only {known} is implemented"));
        }
    }
    Ok(())
}

impl Config {
    /// Reads a container's `vision.json`, or a checkpoint's `vision_config`. `max_patches`
    /// overrides the setting of that name. Either is lowered to the model's `in_patch_limit`.
    pub fn from_json(json: &Value, max_patches: Option<usize>) -> Result<Self> {
        refuse_other_towers(json)?;
        let up_to = |key, most: u64| {
            let whole = |value: &Value| value.as_u64().filter(|n| (1..=most).contains(n));
            Ok(read(json, key, &format!("a whole number from 1 to {most}"), whole)?
                .map(|n| n as usize))
        };
        let size = |key| up_to(key, 1 << 20)?.map_or_else(|| refuse(key, "is missing"), Ok);
        let float = |value: &Value| Some(value.as_f64()? as f32).filter(|x| x.is_finite());
        let positive = |value: &Value| float(value).filter(|x| x.is_normal() && *x > 0.0);
        let epsilon = |key| read(json, key, "a positive number", positive);
        let channels = |key, kind, one: &dyn Fn(&Value) -> Option<f32>| {
            let all = |list: &Value| {
                list.as_array()?.iter().map(one).collect::<Option<Vec<_>>>()?.try_into().ok()
            };
            Ok(read(json, key, kind, all)?.unwrap_or([0.5; 3]))
        };

        let usual = Preparation::default();
        let own = up_to("max_patches", 1 << 30)?.unwrap_or(usual.max_patches);
        let trained = up_to("in_patch_limit", 1 << 30)?.unwrap_or(1 << 16);
        let preparation = Preparation {
            patch: up_to("patch_size", 1024)?.unwrap_or(usual.patch),
            max_patches: max_patches.unwrap_or(own).clamp(1, trained),
            max_side: up_to("patch_limit_on_one_side", 1 << 14)?.unwrap_or(usual.max_side),
            mean: channels("image_mean", "three numbers", &float)?,
            deviation: channels("image_std", "three positive numbers", &positive)?,
        };
        let (width, heads) = (size("vt_hidden_size")?, size("vt_num_attention_heads")?);
        let all_heads = up_to("qkv_hidden_size", 1 << 20)?.unwrap_or(width);
        if !all_heads.is_multiple_of(4 * heads) {
            return refuse(
                "vt_num_attention_heads",
                "must give heads whose width is a multiple of 4",
            );
        }
        let id = |value: &Value| value.as_u64()?.try_into().ok();
        Ok(Self {
            preparation,
            width,
            inner: size("vt_intermediate_size")?,
            layers: size("vt_num_hidden_layers")?,
            heads,
            head_dim: all_heads / heads,
            table: [size("init_pos_emb_width")?, size("init_pos_emb_height")?],
            epsilon: epsilon("vt_rms_eps")?.unwrap_or(f32::EPSILON),
            projector_epsilon: epsilon("projector_ln_eps")?.unwrap_or(1e-5),
            placeholder: read(json, "media_placeholder_token_id", "a token id", id)?,
        })
    }
}
