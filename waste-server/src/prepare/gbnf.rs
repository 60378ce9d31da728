//! Holding a reply to a grammar that the client has written in GBNF.

use serde_json::{Value, json};
use waste_model::tokenizer::Request;

use super::grammar::GrammarSource;
use super::prepared::PreparedRequest;
use super::tokens::tokenizer_error;
use crate::api::{Input, Result, invalid};
use crate::shared::Shared;

pub(super) const PARAM: &str = "grammar";

/// Refuses a conversation that has other rules for its reply.
pub(super) fn refuse_conflicts(input: &Input) -> Result<()> {
    let Input::Chat(chat) = input else { return Ok(()) };
    let json = &chat.conversation;
    let has_tools = json["tools"].as_array().is_some_and(|tools| !tools.is_empty());
    let format = json["response_format"].get("type").unwrap_or(&json["response_format"]);
    let other = if has_tools && json["tool_choice"] != "none" {
        "tools"
    } else if !format.is_null() && format != "text" {
        "response_format"
    } else if !json["response_schema"].is_null() {
        "response_schema"
    } else if json["continue_final_message"] == true {
        "continue_final_message"
    } else {
        return Ok(());
    };
    Err(invalid(PARAM, format_args!("cannot go with `{other}`")))
}

/// The grammar of the replies to `prepared`. In a chat, `gbnf` holds the answer and not the thoughts.
pub(super) fn source(
    shared: &Shared,
    prepared: &PreparedRequest,
    gbnf: String,
) -> Result<GrammarSource> {
    let mut frame = None;
    if let Some(mut json) = prepared.chat.clone() {
        (json["tools"], json["tool_choice"]) = (Value::Null, Value::Null);
        json["response_format"] = json!({"type": "json_object"});
        let request = Request::new(&json).prompt(&prepared.prompts[0].tokens);
        frame =
            shared.tokenizer().reply_grammar(&request).map_err(|e| tokenizer_error(PARAM, e))?;
    }
    Ok(GrammarSource::Gbnf { grammar: gbnf, frame })
}
