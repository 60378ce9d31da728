//! Reading whether and how hard a request wants the model to think, for any protocol.

use serde_json::Value;
use waste_model::tokenizer::Effort;

use super::fields::Fields;
use crate::api::{Result, Thinking, invalid};

const EFFORTS: &str = "none, minimal, low, medium, high, xhigh or max";

/// The fields that hold an effort.
const EFFORT_FIELDS: [&str; 3] = ["reasoning_effort", "thinking_effort", "reasoning.effort"];
/// The fields that hold true or false, or a word that means one of them, or an effort.
const SWITCH_FIELDS: [&str; 6] =
    ["thinking", "thinking.type", "enable_thinking", "think", "reasoning", "reasoning.enabled"];
/// The fields that hold a number of tokens for the thoughts, of which 0 turns thinking off.
const BUDGET_FIELDS: [&str; 4] =
    ["thinking.budget_tokens", "thinking_budget", "reasoning_budget", "reasoning.max_tokens"];

/// Reads the thinking switch and the effort, in any of the forms that clients give them.
///
/// If the fields disagree, one that turns thinking off wins. Otherwise the first effort does. A switch
/// in `chat_template_kwargs` is not read here, since it stays in the conversation and overrides this.
pub(super) fn read(fields: Fields) -> Result<Thinking> {
    let mut wishes = Vec::new();
    for param in EFFORT_FIELDS {
        wishes.extend(get(fields, param, EFFORTS, |value| effort(value.as_str()?, param))?);
    }
    for param in SWITCH_FIELDS {
        let kinds = "true, false, enabled, disabled, adaptive or an effort such as low";
        wishes.extend(get(fields, param, kinds, |value| switch(value, param))?);
    }
    for param in BUDGET_FIELDS {
        wishes.extend(get(fields, param, "a number of tokens", |value| budget(value, param))?);
    }
    if fields.boolean("disable_reasoning")? == Some(true) {
        wishes.push(Thinking::Off);
    }
    if fields.0["thinking"].is_object() && wishes.is_empty() {
        return Err(invalid("thinking.type", "must be enabled, disabled or adaptive"));
    }
    // Anthropic's effort says how hard to think, but does not turn thinking on.
    let level = |value: &Value| value.as_str()?.parse::<Effort>().ok();
    let level = fields.get("output_config.effort", EFFORTS, level)?;
    Ok(match (wishes.into_iter().min_by_key(precedence).unwrap_or(Thinking::Default), level) {
        (Thinking::On { param }, Some(effort)) => Thinking::Effort { effort, param },
        (Thinking::IfAble(None), level) => Thinking::IfAble(level),
        (thinking, _) => thinking,
    })
}

/// The wish with the lowest number wins.
fn precedence(wish: &Thinking) -> u8 {
    match wish {
        Thinking::Off => 0,
        Thinking::Effort { .. } => 1,
        Thinking::On { .. } => 2,
        Thinking::IfAble(_) => 3,
        Thinking::Default => 4,
    }
}

/// Reads a field. `thinking` and `reasoning` are a switch for some clients and an object for others,
/// so each form is passed over where the other is looked for.
fn get(
    fields: Fields,
    path: &str,
    kind: &str,
    read: impl FnOnce(&Value) -> Option<Thinking>,
) -> Result<Option<Thinking>> {
    let is_other_form = match path.split_once('.') {
        Some((outer, _)) => !fields.0[outer].is_object(),
        None => matches!(path, "thinking" | "reasoning") && fields.0[path].is_object(),
    };
    if is_other_form { Ok(None) } else { fields.get(path, kind, read) }
}

fn effort(word: &str, param: &'static str) -> Option<Thinking> {
    match &*word.to_ascii_lowercase() {
        "" | "default" => Some(Thinking::Default),
        "auto" | "adaptive" => Some(Thinking::IfAble(None)),
        word => word.parse().ok().map(|effort| match effort {
            Effort::None => Thinking::Off,
            effort => Thinking::Effort { effort, param },
        }),
    }
}

fn switch(value: &Value, param: &'static str) -> Option<Thinking> {
    let is_on = match value.as_str().map(str::to_ascii_lowercase).as_deref() {
        None => value.as_bool()?,
        Some("enabled" | "on" | "true") => true,
        Some("disabled" | "false") => false,
        Some(word) => return effort(word, param),
    };
    Some(match param {
        _ if !is_on => Thinking::Off,
        // The servers that have these spellings let a model that cannot think simply answer.
        "enable_thinking" | "reasoning" | "reasoning.enabled" => Thinking::IfAble(None),
        _ => Thinking::On { param },
    })
}

/// A budget inside `thinking` or `reasoning` asks for thoughts. One that stands alone only limits them.
fn budget(value: &Value, param: &str) -> Option<Thinking> {
    Some(match value.as_f64()? {
        0.0 => Thinking::Off,
        _ if param.contains('.') => Thinking::IfAble(None),
        _ => Thinking::Default,
    })
}
