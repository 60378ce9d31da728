//! Requests for `/v1/completions`.

use serde_json::{Value, json};
use waste_model::Image;
use waste_model::tokenizer::Mode;
use waste_model::vision::Picture;

use super::{Checked, Fields, MOST_ALTERNATIVES, common, images, refuse_if_far_too_long};
use crate::api::{ApiError, Result, invalid};
use crate::shared::Shared;

pub(crate) fn completion(shared: &Shared, json: Value) -> Result<Checked> {
    let fields = Fields(&json);
    fields.refuse_unsupported(&[
        ("tools", json!([])),
        ("response_format", json!({"type": "text"})),
        ("top_logprobs", Value::Null),
    ])?;
    let logprobs = fields.count("logprobs", 0..=MOST_ALTERNATIVES)?;
    let echo = fields.switch("echo")? == Some(true);
    if echo && logprobs.is_some() {
        return Err(invalid("echo", "cannot go with logprobs, since prompts are not scored"));
    }
    let mut checked = common(shared, fields, logprobs)?;
    let sources =
        fields.get("images", "a list", Value::as_array)?.into_iter().flatten().enumerate();
    let pictures = images::pictures(shared, sources.map(|(i, url)| (format!("images[{i}]"), url)))?;
    let prompt = prompt(shared, &json["prompt"], &pictures)?;
    checked.order.set_prompt(shared, "prompt", &prompt, pictures)?;
    if echo {
        checked.style.echo = shared.tokenizer().decode(&checked.order.prompt);
    }
    Ok(checked)
}

/// Images go before a text. Ids have a placeholder for each.
fn prompt(shared: &Shared, given: &Value, pictures: &[Picture]) -> Result<Vec<u32>> {
    let one = match given.as_array().map(Vec::as_slice) {
        Some([one @ (Value::String(_) | Value::Array(_))]) => one,
        _ => given,
    };
    if let Some(text) = one.as_str() {
        refuse_if_far_too_long(shared, "prompt", &[text])?;
        let blocks: String =
            pictures.iter().map(|picture| Image::markup_for(picture.size())).collect();
        let encode = |text, mode| {
            shared.tokenizer().encode(text, mode).map_err(|e| ApiError::of_text("prompt", e))
        };
        return Ok([encode(&blocks, Mode::Markup)?, encode(text, Mode::Text)?].concat());
    }
    let ids = |list: &Vec<Value>| list.iter().map(|id| id.as_u64()?.try_into().ok()).collect();
    let wrong = || invalid("prompt", "must be one string or one list of token ids");
    one.as_array().and_then(ids).ok_or_else(wrong)
}
