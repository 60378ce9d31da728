//! Reading how a request wants its tokens chosen, and how many, for any protocol.

use std::ops::RangeInclusive;

use serde_json::{Value, json};
use waste_model::Sampling;

use super::fields::Fields;
use crate::api::{Result, invalid};
use crate::shared::Shared;

/// Reads every sampling field of an object. Each one overrides its one value of the server's defaults.
pub(super) fn read(fields: Fields, shared: &Shared) -> Result<Sampling> {
    let mut sampling = shared.sampling();
    let number = |name, range, off| number_or_off(fields, name, range, off);
    let penalty = |name| fields.number(name, -2.0..=2.0);
    // A share of 0 means one token alone, which the least positive number keeps.
    let share = |name| Ok(number(name, 0.0..=1.0, 1.0)?.map(|p| p.max(f32::MIN_POSITIVE)));
    set(&mut sampling.temperature, number("temperature", 0.0..=2.0, 0.0)?);
    set(&mut sampling.top_k, count_or_off(fields, "top_k", 0)?);
    set(&mut sampling.top_p, share("top_p")?);
    set(&mut sampling.min_p, number("min_p", 0.0..=1.0, 0.0)?);
    set(&mut sampling.typical_p, share("typical_p")?);
    read_repeat_penalty(fields, &mut sampling)?;
    set(&mut sampling.presence_penalty, penalty("presence_penalty")?);
    set(&mut sampling.frequency_penalty, penalty("frequency_penalty")?);
    set(&mut sampling.seed, seed(fields)?);
    sampling.logit_bias.extend(logit_bias(fields, shared.vocab())?);
    refuse_unsupported(fields, &sampling)?;
    let ignores_eos = fields.boolean("ignore_eos")? == Some(true);
    Ok(if ignores_eos { shared.model.ban_eos(sampling) } else { sampling })
}

/// Reads llama.cpp's `repeat_penalty`, which has a window, and `repetition_penalty`, which in
/// `transformers` and vLLM covers every token. If both are on, the first holds.
fn read_repeat_penalty(fields: Fields, sampling: &mut Sampling) -> Result<()> {
    let read = |name| {
        let penalty = number_or_off(fields, name, 0.0..=100.0, 1.0)?;
        Ok(penalty.map(|penalty| if penalty == 0.0 { 1.0 } else { penalty }))
    };
    match (read("repeat_penalty")?, read("repetition_penalty")?) {
        (None | Some(1.0), Some(penalty)) => {
            (sampling.repeat_penalty, sampling.repeat_last_n) = (penalty, usize::MAX);
        }
        (penalty, _) => set(&mut sampling.repeat_penalty, penalty),
    }
    set(&mut sampling.repeat_last_n, count_or_off(fields, "repeat_last_n", usize::MAX)?);
    Ok(())
}

/// Reads the most tokens in a reply from the first of `names` that is given. The result is at least 1.
///
/// A limit of -1, or of -2 as Ollama and llama.cpp also write it, leaves only the context as a limit.
pub(super) fn max_tokens(fields: Fields, names: &[&str]) -> Result<Option<usize>> {
    let limit = |value: &Value| match value.as_f64()? {
        -1.0 | -2.0 => Some(usize::MAX),
        tokens => (tokens >= 1.0 && tokens.fract() == 0.0).then_some(tokens as usize),
    };
    names.iter().try_fold(None, |first, name| {
        Ok(first.or(fields.get(name, "a whole number from 1, or -1 for no limit", limit)?))
    })
}

/// Reads llama.cpp's `grammar`. An empty one counts as absent.
pub(super) fn gbnf(fields: Fields) -> Result<Option<String>> {
    let text = fields.get("grammar", "a string in GBNF", Value::as_str)?;
    Ok(text.filter(|text| !text.trim().is_empty()).map(str::to_owned))
}

/// Refuses the samplers of other servers that are not implemented, if they could change the reply. Front
/// ends send all that they know with every request, so the others are passed over.
fn refuse_unsupported(fields: Fields, sampling: &Sampling) -> Result<()> {
    let number = |name: &str| fields.0[name].as_f64();
    // A filter that only drops unlikely tokens cannot change a greedy choice.
    let is_greedy = sampling.temperature == 0.0;
    // Each is off at 0 or below, and also if the condition beside it holds.
    let samplers = [
        ("mirostat", false),
        ("min_tokens", false),
        ("no_repeat_ngram_size", false),
        ("dynatemp_range", false),
        ("dry_multiplier", number("dry_penalty_last_n") == Some(0.0)),
        ("xtc_probability", number("xtc_threshold") > Some(0.5)),
        ("tfs_z", is_greedy || number("tfs_z") >= Some(1.0)),
        ("top_a", is_greedy),
        ("top_n_sigma", is_greedy),
        ("epsilon_cutoff", is_greedy),
        ("eta_cutoff", is_greedy),
    ];
    for (name, is_off) in samplers {
        if !is_off && number(name).is_none_or(|value| value > 0.0) {
            fields.refuse_unsupported(&[(name, json!(false))])?;
        }
    }
    fields.refuse_unsupported(&[
        ("use_beam_search", json!(false)),
        ("bad_words", json!([])),
        ("allowed_token_ids", json!([])),
    ])
}

fn set<T>(setting: &mut T, given: Option<T>) {
    if let Some(value) = given {
        *setting = value;
    }
}

fn is_minus_one(fields: Fields, name: &str) -> bool {
    fields.0[name].as_f64() == Some(-1.0)
}

/// A number in `range`, or `off` for -1.
fn number_or_off(
    fields: Fields,
    name: &str,
    range: RangeInclusive<f64>,
    off: f32,
) -> Result<Option<f32>> {
    if is_minus_one(fields, name) { Ok(Some(off)) } else { fields.number(name, range) }
}

/// A whole number from 0, or `off` for -1.
fn count_or_off(fields: Fields, name: &str, off: usize) -> Result<Option<usize>> {
    if is_minus_one(fields, name) { Ok(Some(off)) } else { fields.count(name, 0..=usize::MAX) }
}

/// The seed, if the field is given. For -1 it is `Some(None)`, which asks for a random one.
fn seed(fields: Fields) -> Result<Option<Option<u64>>> {
    fields.get("seed", "a whole number", |seed| {
        // Beyond 64 bits JSON is read as floats, whose low bits are gone.
        let huge = || seed.as_f64().filter(|n| n.fract() == 0.0).map(|n| n as i128);
        let seed = seed.as_number()?.as_i128().or_else(huge)?;
        Some((seed != -1).then_some(seed as u64))
    })
}

/// Reads OpenAI's object of biases, or llama.cpp's list of pairs, in which `false` bans a token.
fn logit_bias(fields: Fields, vocab: usize) -> Result<Vec<(u32, f32)>> {
    let pair = |id: Option<u64>, bias: &Value| {
        let bias = if *bias == false { -100.0 } else { bias.as_f64()? };
        let id = id.filter(|&id| id < vocab as u64 && bias.abs() <= 100.0)?;
        Some((id as u32, bias as f32))
    };
    let biases = match &fields.0["logit_bias"] {
        Value::Null => Some(Vec::new()),
        Value::Object(all) => all.iter().map(|(id, bias)| pair(id.parse().ok(), bias)).collect(),
        Value::Array(all) => all.iter().map(|item| pair(item[0].as_u64(), &item[1])).collect(),
        _ => None,
    };
    biases.ok_or_else(|| {
        let reason = format!("must map token ids below {vocab} to numbers from -100 to 100");
        invalid("logit_bias", reason)
    })
}
