//! Preparing a conversation, by rendering it in the model's chat format.

use serde_json::{Value, json};
use waste_model::tokenizer::{Effort, Mode, Request};

use super::attachments;
use super::grammar::GrammarSource;
use super::history::History;
use super::overflow::refuse_if_far_too_long;
use super::prepared::PreparedRequest;
use super::rules::{ReplyRules, continued_message, thinking_variables};
use super::thinking::resolve_thinking;
use super::tokens::{set_prompt, tokenizer_error};
use crate::api::{Chat, Result};
use crate::shared::Shared;

/// Fills in the prompt and the images of `prepared`, and what the parser of its replies needs.
/// Returns the grammar that those must follow, if there is one.
pub(super) fn prepare(
    shared: &Shared,
    chat: Chat,
    prepared: &mut PreparedRequest,
) -> Result<Option<GrammarSource>> {
    let (mut json, tokenizer) = (chat.conversation, shared.tokenizer());
    let (thinking, effort) = resolve_thinking(shared, &chat.thinking)?;
    (json["thinking"], json["thinking_effort"]) = (thinking.into(), Value::Null);
    json["reasoning_effort"] = effort.map(Effort::as_str).into();
    // The built-in format that thinks is Kimi K3's, which alone can announce `tool_choice`.
    let is_built_in =
        tokenizer.can_think() && !tokenizer.chat().is_ok_and(|chat| chat.is_template());
    // Templates drop most earlier thoughts, so only a built-in format is known to keep them.
    let keeps_thoughts = is_built_in
        && thinking != Some(false)
        && effort != Some(Effort::None)
        && json["chat_template_kwargs"].as_object().is_none_or(|variables| variables.is_empty());
    attachments::inline_text_files(&mut json);
    let mut texts = Vec::new();
    for key in ["messages", "tools", "documents", "controls", "chat_template_kwargs"] {
        collect_texts(&json[key], keeps_thoughts, &mut texts);
    }
    refuse_if_far_too_long(shared, "messages", &texts, Mode::Text)?;

    let refusal = |error| tokenizer_error("messages", error);
    let rules = ReplyRules::read(shared, &json)?;
    let messages = json["messages"].as_array().map_or(0, Vec::len);
    describe_tool_choice(&mut json, is_built_in);
    let pictures = attachments::decode_images(shared, &mut json)?;
    let for_parser = for_parser(&json);
    let history = History::new(shared, prepared, &pictures, &for_parser);
    let prompt = history.prompt(&mut json).map_err(refusal)?;
    set_prompt(shared, prepared, "messages", &prompt, pictures)?;
    let grammar = rules.map(|rules| GrammarSource::Rules(rules.after(&prompt)));

    (prepared.chat, prepared.origin) = (Some(for_parser), Some(history.origin(&prompt)));
    if shared.model.plan().recurrent_bytes > 0 {
        let lasting = history.lasting(json, messages, &prompt);
        prepared.lasting = lasting.map(|tokens| prepared.prompts[0].position_of(tokens));
    }
    let turn_end = tokenizer.chat().ok().and_then(|chat| chat.stop_text());
    prepared.stops.extend(turn_end.map(str::to_owned));
    Ok(grammar)
}

/// Returns as much of a request as the parser of its replies needs.
fn for_parser(json: &Value) -> Value {
    let tools = json["tools"].as_array().into_iter().flatten().map(|tool| {
        let function = tool.get("function").unwrap_or(tool);
        json!({"name": function["name"], "parameters": function["parameters"]})
    });
    let format = &json["response_format"];
    let continued = continued_message(&Request::new(json));
    json!({
        "continue_final_message": continued.is_some(),
        "messages": continued.map(|message| [message]),
        "thinking": json["thinking"],
        "reasoning_effort": json["reasoning_effort"],
        "chat_template_kwargs": thinking_variables(json),
        "tools": tools.collect::<Value>(),
        "tool_choice": json["tool_choice"],
        "response_format": format.get("type").unwrap_or(format),
        "response_schema": (!json["response_schema"].is_null()).then_some(true),
    })
}

/// Adds the strings in `value` that may reach the prompt to `texts`.
fn collect_texts<'a>(value: &'a Value, thinking: bool, texts: &mut Vec<&'a str>) {
    match value {
        Value::String(text) => texts.push(text),
        Value::Array(items) => items.iter().for_each(|item| collect_texts(item, thinking, texts)),
        _ if attachments::is_attachment(value) => {}
        Value::Object(members) => {
            for (key, member) in members {
                let is_dropped = match key.as_str() {
                    "reasoning" | "reasoning_content" | "thinking" => !thinking,
                    key => ["id", "tool_call_id"].contains(&key),
                };
                if !is_dropped {
                    collect_texts(member, thinking, texts);
                }
            }
        }
        _ => {}
    }
}

/// Rewrites `tool_choice` in terms that the model can be shown.
///
/// No chat format can name the tools to call, so a system message does. If the format cannot say that
/// no tool may be called either, the tools are left out.
fn describe_tool_choice(json: &mut Value, format_has_tool_choice: bool) {
    let allowed = json["tool_choice"]["allowed_tools"]["tools"].as_array().filter(|allowed| {
        (1..json["tools"].as_array().map_or(0, Vec::len)).contains(&allowed.len())
    });
    if let Some(name) = json["tool_choice"]["function"]["name"].as_str() {
        let note = format!("You must call the tool `{name}` in your next message, and no other.");
        add_instruction(json, note);
        json["tool_choice"] = "required".into();
    } else if let Some(allowed) = allowed {
        let names = allowed.iter().filter_map(|t| t.get("function").unwrap_or(t)["name"].as_str());
        let names = Vec::from_iter(names).join("`, `");
        add_instruction(json, format!("In your next message, call no tools but these: `{names}`."));
    } else if json["tool_choice"] == "none" && !format_has_tool_choice && json["tools"].is_array() {
        json["tools"] = Value::Null;
    }
}

/// Adds a system message just before the reply, or before the message that it goes on with.
fn add_instruction(json: &mut Value, text: String) {
    let continued = usize::from(json["continue_final_message"] == true);
    if let Some(messages) = json["messages"].as_array_mut().filter(|all| !all.is_empty()) {
        messages.insert(messages.len() - continued, json!({"role": "system", "content": text}));
    }
}
