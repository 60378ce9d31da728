//! Requests for `/v1/chat/completions`.

use serde_json::{Value, json};
use waste_model::Image;
use waste_model::tokenizer::Request;

use super::{
    Checked, Fields, GrammarSource, MOST_ALTERNATIVES, common, images, refuse_if_far_too_long,
};
use crate::api::{ApiError, Result, invalid};
use crate::shared::Shared;

pub(crate) fn chat(shared: &Shared, mut json: Value) -> Result<Checked> {
    let (fields, tokenizer) = (Fields(&json), shared.tokenizer());
    fields.refuse_unsupported(&[("echo", json!(false)), ("images", json!([]))])?;
    let mut checked = common(shared, fields, logprobs(fields)?)?;
    let (thinking, effort) = thinking(shared, fields)?;
    (json["thinking"], json["thinking_effort"]) = (thinking.into(), effort.into());
    let mut texts = Vec::new();
    for key in ["messages", "tools", "documents", "controls"] {
        gather(&json[key], thinking, &mut texts);
    }
    refuse_if_far_too_long(shared, "messages", &texts)?;

    let refusal = |error| ApiError::of_text("messages", error);
    let grammar = tokenizer.reply_grammar(&Request::new(&json)).map_err(refusal)?;
    tell_of_tool_choice(&mut json, tokenizer.can_think());
    let parts = Request::new(&json).image_parts().map_err(refusal)?.into_iter();
    let sources =
        parts.map(|(path, part)| (path, &part[part["type"].as_str().unwrap_or_default()]));
    let pictures = images::pictures(shared, sources)?;
    let request = Request::new(&json).images(pictures.iter().map(|p| Image::markup_for(p.size())));
    let prompt = tokenizer.render(&request).map_err(refusal)?.into_ids();
    checked.order.set_prompt(shared, "messages", &prompt, pictures)?;
    if let Some(text) = grammar {
        let has_format = !json["response_format"].is_null() && json["tool_choice"] != "required";
        let param = if has_format { "response_format" } else { "tools" };
        checked.grammar = Some(GrammarSource { param, text });
    }

    let tools = json["tools"].as_array().into_iter().flatten();
    let names = tools.map(|tool| json!({"name": tool.get("function").unwrap_or(tool)["name"]}));
    checked.order.chat = Some(json!({"thinking": thinking, "tools": names.collect::<Value>()}));
    let turn_end = tokenizer.chat().ok().and_then(|chat| chat.stop_text());
    checked.order.stops.extend(turn_end.map(str::to_owned));
    Ok(checked)
}

fn logprobs(fields: Fields) -> Result<Option<usize>> {
    match (fields.switch("logprobs")?, fields.count("top_logprobs", 0..=MOST_ALTERNATIVES)?) {
        (Some(true), alternatives) => Ok(alternatives.or(Some(0))),
        (_, Some(1..)) => Err(invalid("top_logprobs", "needs `logprobs` to be true")),
        _ => Ok(None),
    }
}

/// Whether the model thinks, and how hard.
fn thinking(shared: &Shared, fields: Fields) -> Result<(bool, Option<&'static str>)> {
    let effort = |value: &Value| match &*value.as_str()?.to_ascii_lowercase() {
        "none" | "minimal" | "off" => Some(None),
        "low" => Some(Some("low")),
        // Kimi K3's encoder has no medium.
        "medium" | "high" => Some(Some("high")),
        "xhigh" | "max" => Some(Some("max")),
        _ => None,
    };
    let (switch, can_think) = (fields.switch("thinking")?, shared.tokenizer().can_think());
    for key in ["reasoning_effort", "thinking_effort", "reasoning.effort"] {
        match fields.get(key, "none, minimal, low, medium, high, xhigh or max", effort)? {
            Some(Some(_)) if switch == Some(false) => {
                return Err(invalid(key, "turns thinking on, and `thinking` is false"));
            }
            Some(Some(_)) if !can_think => {
                let failure = invalid(key, "this model has no think channel");
                return Err(failure.code("unsupported_chat_format"));
            }
            Some(effort) => return Ok((effort.is_some(), effort)),
            None => {}
        }
    }
    Ok((switch.unwrap_or(can_think && shared.settings.thinking), None))
}

/// Adds the strings in `value` that may reach the prompt.
fn gather<'a>(value: &'a Value, thinking: bool, texts: &mut Vec<&'a str>) {
    match value {
        Value::String(text) => texts.push(text),
        Value::Array(items) => items.iter().for_each(|item| gather(item, thinking, texts)),
        _ if value["type"] == "image" || value["type"] == "image_url" => {}
        Value::Object(members) => {
            for (key, member) in members {
                let is_dropped = match key.as_str() {
                    "reasoning" | "reasoning_content" => !thinking,
                    key => ["id", "tool_call_id"].contains(&key),
                };
                if !is_dropped {
                    gather(member, thinking, texts);
                }
            }
        }
        _ => {}
    }
}

/// Only Kimi K3's format has words for a choice of tools, and none for a named one.
fn tell_of_tool_choice(json: &mut Value, has_words: bool) {
    if let Some(name) = json["tool_choice"]["function"]["name"].as_str() {
        let order = format!("You must call the tool `{name}` in your next message, and no other.");
        if let Some(messages) = json["messages"].as_array_mut().filter(|all| !all.is_empty()) {
            messages.push(json!({"role": "system", "content": order}));
        }
        json["tool_choice"] = "required".into();
    } else if json["tool_choice"] == "none" && !has_words && json["tools"].is_array() {
        json["tools"] = Value::Null;
    }
}
