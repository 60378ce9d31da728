//! Reading the fields that `/api/chat` and `/api/generate` share.

use serde_json::{Value, json};
use waste_model::Sampling;

use super::error::inside;
use crate::api::{FieldNames, Input, Request, Result, invalid, unsupported};
use crate::memory::MAX_ALTERNATIVES;
use crate::protocols::fields::Fields;
use crate::protocols::sampling;
use crate::shared::Shared;

/// The request for one reply to `input`, with the body's `options` and `logprobs`.
pub(super) fn request(
    shared: &Shared,
    fields: Fields,
    input: Input,
    field_names: FieldNames,
) -> Result<Request> {
    fields.refuse_unsupported(&[("_debug_render_only", json!(false))])?;
    fields.get("options", "an object", Value::as_object)?;
    let request = with_options(shared, Fields(&fields.0["options"]), input);
    let request = request.map_err(|error| inside("options", error))?;
    Ok(Request { logprobs: logprobs(fields)?, field_names, ..request })
}

/// The options that are not read here tune only Ollama's runner, as `num_gpu` does, or say how it
/// cuts a prompt that is too long, as `num_ctx` and `num_keep` do. This server cuts none.
fn with_options(shared: &Shared, options: Fields, input: Input) -> Result<Request> {
    let sampling = sampling::read(options, shared)?;
    refuse_exempt_newlines(options, &sampling)?;
    let max_tokens = match options.0["num_predict"].as_f64() {
        // Ollama takes 0 for a limit that is not set.
        Some(0.0) => None,
        _ => sampling::max_tokens(options, &["num_predict"])?,
    };
    let (stops, gbnf) = (options.strings("stop")?, sampling::gbnf(options)?);
    Ok(Request { max_tokens, stops, gbnf, ..Request::new(input, sampling) })
}

fn refuse_exempt_newlines(options: Fields, sampling: &Sampling) -> Result<()> {
    let has_penalty = sampling.repeat_penalty != 1.0 && sampling.repeat_last_n > 0;
    if options.boolean("penalize_newline")? == Some(false) && has_penalty {
        return Err(unsupported("penalize_newline", "repeat_penalty cannot leave line feeds out"));
    }
    Ok(())
}

fn logprobs(fields: Fields) -> Result<Option<usize>> {
    let alternatives = fields.count("top_logprobs", 0..=MAX_ALTERNATIVES)?.unwrap_or(0);
    Ok((fields.boolean("logprobs")? == Some(true) || alternatives > 0).then_some(alternatives))
}

/// Turns `format` into the library's `response_format`, which is null for free text.
pub(super) fn response_format(format: Value) -> Result<Value> {
    match format {
        Value::Null => Ok(Value::Null),
        Value::String(name) if name.is_empty() => Ok(Value::Null),
        Value::String(name) if name.eq_ignore_ascii_case("json") => {
            Ok(json!({"type": "json_object"}))
        }
        Value::Object(_) => {
            // Ollama, too, passes over the keywords that it cannot enforce.
            let mut wrapped = json!({"type": "json_schema", "json_schema": {"strict": false}});
            wrapped["json_schema"]["schema"] = format;
            Ok(wrapped)
        }
        _ => Err(invalid("format", r#"must be "json" or a JSON schema"#)),
    }
}
