//! Rotary position embeddings (RoPE), plain or stretched by YaRN.

use crate::files::fields::{Fields, Result};

/// The keys under which a config may describe its RoPE. The first that is not empty counts.
const PARAMETERS: [&str; 2] = ["rope_scaling", "rope_parameters"];
const PARTIAL: &str = "partial_rotary_factor";
const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";
/// The keys that a plain RoPE may have without naming its kind. The `mrope` keys change nothing for text.
const PLAIN_KEYS: &[&str] = &["rope_theta", PARTIAL, "mrope_section", "mrope_interleaved"];

/// How a span of each head's channels is rotated.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rope {
    /// The number of channels in the span, which is even.
    pub dim: usize,
    /// The base of the frequencies.
    pub theta: f32,
    /// Whether channel `2i` is paired with `2i + 1`. Otherwise `i` is paired with `i + dim / 2`.
    pub interleaved: bool,
    /// The scaling of the frequencies, if there is any.
    pub yarn: Option<Yarn>,
}

/// YaRN, which stretches a model's context by slowing its slow rotations.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Yarn {
    /// How many times longer the context becomes.
    pub factor: f32,
    /// The context before it was stretched.
    pub original_context: usize,
    /// The turns within the original context above which a pair is left alone.
    pub beta_fast: f32,
    /// The turns below which a pair is slowed by the whole factor.
    pub beta_slow: f32,
    /// Whether the pairs at which the slowing starts and ends are rounded outwards.
    pub truncate: bool,
    /// The factor of every rotated channel.
    pub magnitude: f32,
    /// The factor that MLA gives its whole score.
    pub(crate) mla_score_factor: f32,
}

impl Rope {
    /// Reads the RoPE of heads that have `width` channels to rotate, of which the config may choose a
    /// part. The pairs are not interleaved.
    pub(crate) fn from_config(text: &Fields, width: usize) -> Result<Self> {
        let nested = parameters(text)?;
        let holder = |key| nested.as_ref().filter(|rope| rope.get(key).is_some()).unwrap_or(text);
        let theta = holder("rope_theta").positive("rope_theta")?.unwrap_or(10_000.0);
        holder(PARTIAL).positive(PARTIAL)?;
        // The product is cut to an integer, so the share must not be rounded to f32 first.
        let share = holder(PARTIAL).get(PARTIAL).and_then(|share| share.as_f64()).unwrap_or(1.0);
        let dim = (width as f64 * share) as usize;
        if dim > width || !dim.is_multiple_of(2) {
            let reason = format!("selects {dim} of {width} channels, which cannot rotate in pairs");
            return Err(holder(PARTIAL).invalid(PARTIAL, reason));
        }
        let yarn = match &nested {
            Some(rope) if kind(rope)? == Some("yarn") => Some(Yarn::from_config(text, rope)?),
            _ => require_unscaled(text).map(|()| None)?,
        };
        if yarn.is_some() && theta <= 1.0 {
            return Err(holder("rope_theta").invalid("rope_theta", "must be above 1 for YaRN"));
        }
        Ok(Self { dim, theta, interleaved: false, yarn })
    }

    /// An interleaved RoPE, scaled as the object `rope` says. Its YaRN leaves the channels' magnitude alone,
    /// unless that object gives a factor.
    pub(super) fn interleaved(
        text: &Fields,
        rope: Option<&Fields>,
        dim: usize,
        theta: f32,
    ) -> Result<Self> {
        let yarn = match rope.map(|rope| (rope, kind(rope))) {
            None | Some((_, Ok(Some("default")))) => None,
            Some((rope, Ok(None))) if is_plain(rope) => None,
            Some((rope, Ok(Some("yarn")))) if theta > 1.0 => {
                let magnitude = rope.positive("attention_factor")?.unwrap_or(1.0);
                Some(Yarn { magnitude, ..Yarn::from_config(text, rope)? })
            }
            Some((rope, _)) => return Err(rope.unsupported(rope.either("rope_type", "type"))),
        };
        Ok(Self { dim, theta, interleaved: true, yarn })
    }

    /// The context that YaRN has stretched the model to.
    pub(crate) fn stretched_context(&self) -> Option<usize> {
        let context = |yarn: Yarn| f64::from(yarn.factor) * yarn.original_context as f64;
        self.yarn.map(|yarn| context(yarn) as i32 as usize)
    }
}

impl Yarn {
    fn from_config(text: &Fields, rope: &Fields) -> Result<Self> {
        let length = |fields: &Fields, key| fields.int(key, 1..=i32::MAX as usize);
        let context = length(text, "max_position_embeddings")?;
        let original = length(text, ORIGINAL_CONTEXT)?.or(length(rope, ORIGINAL_CONTEXT)?);
        let original_context = rope.required(ORIGINAL_CONTEXT, original.or(context))?;
        let implied = context.map(|context| context as f32 / original_context as f32);
        let factor = rope.required("factor", rope.positive("factor")?.or(implied))?;

        // transformers takes a 0 under these keys as absent.
        let nonzero = |key| match rope.number(key)? {
            None | Some(0.0) => Ok(None),
            Some(_) => rope.positive(key),
        };
        let growth = |weight: f32| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        let (some_channels, all_channels) = (nonzero("mscale")?, nonzero("mscale_all_dim")?);
        let magnitude = match some_channels.zip(all_channels) {
            Some((some, all)) => growth(some) / growth(all),
            None => growth(1.0),
        };
        Ok(Self {
            factor,
            original_context,
            beta_fast: nonzero("beta_fast")?.unwrap_or(32.0),
            beta_slow: nonzero("beta_slow")?.unwrap_or(1.0),
            truncate: rope.flag("truncate", true)?,
            magnitude: rope.positive("attention_factor")?.unwrap_or(magnitude),
            mla_score_factor: all_channels.map_or(1.0, |weight| growth(weight).powi(2)),
        })
    }
}

/// The object in which a config describes its RoPE. As in transformers, `rope_scaling` outranks
/// `rope_parameters`, unless it says nothing.
pub(super) fn parameters<'a>(text: &Fields<'a>) -> Result<Option<Fields<'a>>> {
    let [scaling, parameters] = PARAMETERS.map(|key| text.object(key));
    let (scaling, parameters) = (scaling?, parameters?);
    let Some(scaling) = scaling.filter(|rope| !matches!(kind(rope), Ok(None | Some("default"))))
    else {
        return Ok(parameters);
    };
    // transformers would drop these in silence, and run the model with a base that it never had.
    for key in ["rope_theta", PARTIAL] {
        let is_kept = scaling.get(key).or(text.get(key)).is_some();
        if let Some(hidden) = parameters.as_ref().filter(|p| p.get(key).is_some() && !is_kept) {
            let reason = format!("hides {}; move its keys there", hidden.name(key));
            return Err(text.invalid(PARAMETERS[0], reason));
        }
    }
    Ok(Some(scaling))
}

fn kind<'a>(rope: &Fields<'a>) -> Result<Option<&'a str>> {
    rope.text(rope.either("rope_type", "type"))
}

/// Whether an object that names no kind has only the keys of a plain RoPE.
fn is_plain(rope: &Fields) -> bool {
    rope.map().keys().all(|key| PLAIN_KEYS.contains(&key.as_str()))
}

/// Refuses a config that scales the frequencies in any way.
pub(crate) fn require_unscaled(fields: &Fields) -> Result<()> {
    for key in PARAMETERS {
        let Some(rope) = fields.object(key)? else { continue };
        if !kind(&rope)?.map_or_else(|| is_plain(&rope), |kind| kind == "default") {
            return Err(fields.unsupported(key));
        }
    }
    Ok(())
}

/// Refuses a config that rotates only a part of each head.
pub(crate) fn require_whole_heads(fields: &Fields) -> Result<()> {
    let [scaling, parameters] = PARAMETERS.map(|key| fields.object(key));
    for holder in [scaling?, parameters?].iter().flatten().chain([fields]) {
        if holder.number(PARTIAL)?.is_some_and(|share| share != 1.0) {
            return Err(holder.unsupported(PARTIAL));
        }
    }
    Ok(())
}
