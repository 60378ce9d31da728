//! What a config's `quantization_config` says of the release's weights.
//!
//! A converter goes by the types of the tensors themselves. This serves to predict sizes, to refuse
//! an encoding early, and to know the size of the blocks that share a scale.

use serde_json::Value;
use wildmatch::WildMatch;

use crate::files::fields::{Fields, MAX_DIM, Result};
use crate::model::Ngram;
use crate::{ExpertFormat, Model, Part, Role, TableFormat, Tensor};

const KEY: &str = "quantization_config";
/// A block with a side of this length spans any matrix.
const WHOLE: usize = usize::MAX;

/// How a release stores its routed experts, and perhaps its other projections.
#[derive(Clone, Copy, Default, PartialEq)]
enum Scheme {
    #[default]
    Unquantized,
    /// FP8 with an F32 scale for each block of this many rows and columns.
    Fp8([usize; 2]),
    /// Packed int4 with a bfloat16 scale for each group of this many columns.
    Int4(usize),
    /// MXFP4, which releases use for their routed experts only.
    Mxfp4,
}

/// The content of a `quantization_config`.
#[derive(Default)]
struct Quantization {
    scheme: Scheme,
    /// The scheme of the routed experts, which DeepSeek V4 keeps narrower than its other projections.
    experts: Scheme,
    /// The scheme of the n-gram tables, if they are not as in their family's first release.
    tables: Option<Scheme>,
    /// Patterns for the modules that are not quantized, with a dot before and after their names.
    exempt: Vec<WildMatch>,
}

impl Quantization {
    /// `config` is as a manifest stores it.
    fn of(config: &Value) -> Result<Self> {
        let holder = if config[KEY].is_null() { config.get("_outer") } else { Some(config) };
        let holder = holder.map(|holder| Fields::new(holder, "")).transpose()?;
        let Some(fields) = holder.map(|holder| holder.object(KEY)).transpose()?.flatten() else {
            return Ok(Self::default());
        };
        let scheme = match fields.text("quant_method")? {
            Some("fp8") => match fields.text("fmt")? {
                Some(format) if !format.contains("e4m3") => return Err(fields.unsupported("fmt")),
                _ => Scheme::Fp8(block(&fields, "weight_block_size")?.unwrap_or([WHOLE; 2])),
            },
            Some("mxfp4") => Scheme::Mxfp4,
            Some("compressed-tensors") => compressed_tensors(&fields)?,
            Some(_) => return Err(fields.unsupported("quant_method")),
            None if fields.get("format").is_some() => compressed_tensors(&fields)?,
            // NVIDIA's and MLX's tools name no method.
            None => fields.refuse(&["quant_algo", "bits"]).map(|()| Scheme::Unquantized)?,
        };
        let lists = ["modules_to_not_convert", "ignore", "ignored_layers"].into_iter();
        let entries = lists.filter_map(|key| fields.get(key)?.as_array()).flatten();
        let exempt = entries.filter_map(Value::as_str).flat_map(module_patterns);
        let is_fp4 =
            [fields.get("expert_dtype"), config.get("expert_dtype")].contains(&Some(&"fp4".into()));
        let experts = if is_fp4 { Scheme::Mxfp4 } else { scheme };
        Ok(Self {
            scheme,
            experts,
            tables: table_scheme(&fields),
            exempt: exempt.map(|pattern| WildMatch::new(&pattern)).collect(),
        })
    }

    fn applies_to(&self, tensor: &Tensor) -> bool {
        let module = format!(".{}.", tensor.name.trim_end_matches(".weight"));
        matches!(self.scheme, Scheme::Fp8(_) | Scheme::Int4(_))
            && tensor.role == Role::Matrix
            && !self.exempt.iter().any(|pattern| pattern.matches(&module))
    }
}

impl Scheme {
    fn matrix_bytes(self, rows: usize, cols: usize) -> u64 {
        let bytes = match self {
            Self::Unquantized => 2 * rows * cols,
            Self::Fp8([high, wide]) => rows * cols + 4 * rows.div_ceil(high) * cols.div_ceil(wide),
            Self::Int4(group) => rows * cols / 2 + 2 * rows * cols.div_ceil(group),
            Self::Mxfp4 => rows * cols / 2 + rows * cols / 32,
        };
        bytes as u64
    }
}

/// The scheme that a config gives its n-gram tables, if it names one.
fn table_scheme(fields: &Fields) -> Option<Scheme> {
    if fields.get("engram_embed_quant").is_some_and(|name| name == "mxfp4") {
        return Some(Scheme::Mxfp4);
    }
    let mut modules =
        fields.get("modules_to_convert")?.as_array()?.iter().filter_map(Value::as_str);
    modules.any(|name| name.ends_with("ngram_embedding")).then_some(Scheme::Fp8([WHOLE; 2]))
}

/// The scheme of a config that the compressed-tensors library wrote.
fn compressed_tensors(fields: &Fields) -> Result<Scheme> {
    fields.refuse(&["transform_config"]).or_else(|fault| {
        let is_empty = fields.object("transform_config")?.is_some_and(|t| t.map().is_empty());
        if is_empty { Ok(()) } else { Err(fault) }
    })?;
    let format = fields.text("format")?;
    match format {
        Some("mxfp4-pack-quantized") => return Ok(Scheme::Mxfp4),
        Some("dense") => return Ok(Scheme::Unquantized),
        Some("pack-quantized" | "float-quantized" | "naive-quantized") => {}
        _ => return Err(fields.unsupported("format")),
    }
    let groups = fields.required("config_groups", fields.object("config_groups")?)?;
    let mut scheme = Scheme::Unquantized;
    for name in groups.map().keys() {
        let group = groups.object(name)?.map(|group| group.object("weights")).transpose()?;
        let Some(weights) = group.flatten() else { continue };
        let is_packed = format == Some("pack-quantized");
        let (kind, bits) = if is_packed { ("int", 4) } else { ("float", 8) };
        if weights.text("type")?.is_some_and(|found| found != kind) {
            return Err(weights.unsupported("type"));
        } else if weights.required_int("num_bits", 1..=64)? != bits {
            return Err(weights.unsupported("num_bits"));
        } else if !weights.flag("symmetric", true)? {
            return Err(weights.unsupported("symmetric"));
        } else if weights.get("actorder").is_some_and(|order| order == "group" || order == true) {
            return Err(weights.unsupported("actorder"));
        }
        // A size of -1 stands for a whole row.
        let size = weights.int("group_size", 1..=MAX_DIM).ok().flatten().unwrap_or(WHOLE);
        let rows = if weights.text("strategy")? == Some("tensor") { WHOLE } else { 1 };
        scheme = match is_packed {
            true => Scheme::Int4(size),
            false => Scheme::Fp8(block(&weights, "block_structure")?.unwrap_or([rows, size])),
        };
    }
    Ok(scheme)
}

fn block(fields: &Fields, key: &str) -> Result<Option<[usize; 2]>> {
    let pair =
        |sides: Vec<usize>| sides.try_into().map_err(|_| fields.invalid(key, "needs two sides"));
    fields.ints(key, 1..=MAX_DIM)?.map(pair).transpose()
}

/// The patterns for one entry of a list of modules. An entry is a part of a name, or after `re:` a
/// regular expression, of which only `.*`, escapes and one choice in brackets are understood. That
/// is enough for the releases, and a miss only makes a predicted size less exact.
fn module_patterns(entry: &str) -> Vec<String> {
    let Some(expression) = entry.strip_prefix("re:") else { return vec![format!("*.{entry}.*")] };
    let pattern = expression.replace(".*", "*").replace(['\\', '^'], "").replace('$', ".");
    let choice =
        pattern.split_once('(').and_then(|(start, rest)| Some((start, rest.split_once(')')?)));
    let (start, (choices, end)) = choice.unwrap_or((&pattern, ("", "")));
    choices.split('|').map(|choice| format!("*{start}{choice}{end}*")).collect()
}

impl Model {
    /// Refuses a release whose config names an encoding that cannot be converted.
    pub(super) fn check_quantization(&self) -> Result<()> {
        Quantization::of(&self.config).map(drop)
    }

    /// A container's config is not checked, since its weights are converted already.
    fn quantization(&self) -> Quantization {
        Quantization::of(&self.config).unwrap_or_default()
    }

    /// The narrowest format that keeps the release's routed experts exactly, going by its config.
    pub fn released_experts(&self) -> ExpertFormat {
        match self.quantization().experts {
            Scheme::Unquantized => ExpertFormat::Bf16,
            Scheme::Mxfp4 => ExpertFormat::Mxfp4,
            Scheme::Fp8(_) | Scheme::Int4(_) => ExpertFormat::F32,
        }
    }

    /// The narrowest format that keeps the release's table of `ngram` exactly, going by its config.
    pub(crate) fn released_table(&self, ngram: &Ngram) -> TableFormat {
        self.quantization().tables.map_or(TableFormat::usual(ngram), |_| TableFormat::F32)
    }

    /// The rows and the columns of the blocks that share a scale, if the release is in FP8.
    pub fn released_fp8_block(&self) -> Option<[usize; 2]> {
        match self.quantization().scheme {
            Scheme::Fp8(block) => Some(block),
            _ => None,
        }
    }

    /// The trunk tensors that the release has in FP8 or int4, going by its config.
    pub fn released_quantized_tensors(&self) -> Vec<&Tensor> {
        let quantization = self.quantization();
        self.tensors().into_iter().filter(|tensor| quantization.applies_to(tensor)).collect()
    }

    /// The size of the weights that converting the release downloads. It takes every tensor that is
    /// not quantized as bfloat16, so a few F32 vectors and the file headers are not counted.
    pub fn source_bytes(&self) -> u64 {
        let (quantization, moe) = (self.quantization(), self.moe());
        let trunk = self.tensors().into_iter().chain(&self.vision).map(|tensor| {
            let is_quantized = quantization.applies_to(tensor);
            let scheme = if is_quantized { quantization.scheme } else { Scheme::Unquantized };
            scheme.matrix_bytes(tensor.rows(), tensor.cols())
        });
        let matrices = Part::ALL.map(|part| {
            let (rows, cols) = part.shape(moe.width, moe.inner);
            let count = self.moe_layers().count() * moe.experts;
            quantization.experts.matrix_bytes(rows, cols).saturating_mul(count as u64)
        });
        let tables = self.ngram_layers().map(|(_, ngram)| match quantization.tables {
            Some(scheme) => scheme.matrix_bytes(ngram.rows as usize, ngram.width),
            None => ngram.rows * TableFormat::usual(ngram).row_bytes(ngram.width) as u64,
        });
        trunk.chain(matrices).chain(tables).fold(0, u64::saturating_add)
    }
}
