//! Translating `system` and `messages` into the messages of the library's JSON.

use serde_json::{Value, json};

use super::content::{Block, Content, Unreadable};
use super::{call_ids, take};
use crate::api::{FieldNames, Result, invalid};

/// The translated messages, and what they say about the reply.
pub(super) struct History {
    pub messages: Vec<Value>,
    /// Whether the reply continues the last message.
    pub is_prefill: bool,
    /// The effort that the last system message with one asks for, or null.
    pub effort: Value,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    System,
    User,
    Assistant,
}

/// The blocks of consecutive messages with the same role.
struct Turn {
    role: Role,
    /// The place of the first of those messages in the request.
    path: String,
    blocks: Vec<Block>,
    /// Whether the next message may join it. A user's message with an attachment stays apart, since
    /// it may have been refused, and must not have the next one refused too.
    is_open: bool,
}

pub(super) fn read(system: Value, messages: Value, names: &mut FieldNames) -> Result<History> {
    let (turns, effort) = turns(system, messages)?;
    // A last turn of the assistant is not an answer yet, since the reply continues it.
    let earlier = &turns[..turns.len().saturating_sub(1)];
    let last_answer = earlier.iter().rposition(|turn| turn.role == Role::Assistant);
    let last_question = turns.iter().rposition(|turn| turn.role == Role::User);
    let mut writer = Writer { messages: Vec::new(), names };
    for (number, turn) in turns.into_iter().enumerate() {
        let is_old = Some(number) < last_answer.max(last_question);
        match turn.role {
            Role::System => writer.system(turn)?,
            Role::User if is_old => writer.user(turn, Unreadable::Note)?,
            Role::User => writer.user(turn, Unreadable::Refuse)?,
            Role::Assistant => writer.assistant(turn)?,
        }
    }
    let mut messages = writer.messages;
    messages.pop_if(|last| *last == json!({"role": "assistant", "content": ""}));
    let is_prefill = messages
        .last()
        .is_some_and(|last| last["role"] == "assistant" && last["tool_calls"].is_null());
    Ok(History { messages, is_prefill, effort })
}

/// Groups the messages that the model is to see into turns. Also returns [`History::effort`].
fn turns(system: Value, messages: Value) -> Result<(Vec<Turn>, Value)> {
    let messages = match messages {
        Value::Array(messages) if !messages.is_empty() => messages,
        _ => return Err(invalid("messages", "must be a list of at least one message")),
    };
    let last_user = messages.iter().rposition(|message| message["role"] == "user");
    let blocks = Block::list(system, "system");
    let mut turns = vec![Turn { role: Role::System, path: "system".into(), blocks, is_open: true }];
    let mut effort = Value::Null;
    for (number, mut message) in messages.into_iter().enumerate() {
        let path = format!("messages[{number}]");
        let role = match message["role"].as_str() {
            Some("system") => Role::System,
            Some("user") => Role::User,
            Some("assistant") => Role::Assistant,
            _ => return Err(invalid(path + ".role", "must be user, assistant or system")),
        };
        let blocks = Block::list(take(&mut message, "content"), &format!("{path}.content"));
        if role == Role::System {
            if !message["output_config"]["effort"].is_null() {
                effort = message["output_config"]["effort"].take();
            }
            let is_cleared = message["clear_at"] == "next_user_message" && Some(number) < last_user;
            if is_cleared || blocks.is_empty() {
                continue;
            }
        }
        let is_plain = |block: &Block| matches!(block.kind(), Some("text" | "tool_result"));
        let is_open = role != Role::User || blocks.iter().all(is_plain);
        match turns.last_mut() {
            Some(turn) if turn.role == role && turn.is_open => {
                turn.blocks.extend(blocks);
                turn.is_open = is_open;
            }
            _ => turns.push(Turn { role, path, blocks, is_open }),
        }
    }
    Ok((turns, effort))
}

/// Writes each turn as one or more messages.
struct Writer<'a> {
    messages: Vec<Value>,
    names: &'a mut FieldNames,
}

impl Writer<'_> {
    /// The path that the next message will have.
    fn next_path(&self) -> String {
        format!("messages[{}]", self.messages.len())
    }

    /// Adds `message`, which comes from the place `source` in the request, with this `content`.
    fn push(&mut self, mut message: Value, content: Content, source: &str) {
        let path = self.next_path();
        message["content"] = content.into_json(&path, self.names);
        self.names.add(path, source);
        self.messages.push(message);
    }

    fn system(&mut self, turn: Turn) -> Result<()> {
        let mut content = Content::new(Unreadable::Refuse);
        for mut block in turn.blocks {
            match block.kind() {
                Some("text") => content.push_text(without_billing_header(block.take_text("text")?)),
                _ => content.push(block)?,
            }
        }
        if !content.is_empty() {
            self.push(json!({"role": "system"}), content, &turn.path);
        }
        Ok(())
    }

    /// The results of tools become messages of their own, before whatever else the user says.
    fn user(&mut self, turn: Turn, unreadable: Unreadable) -> Result<()> {
        let (mut content, mut has_results) = (Content::new(unreadable), false);
        for block in turn.blocks {
            if block.kind() == Some("tool_result") {
                self.tool_result(block)?;
                has_results = true;
            } else {
                content.push(block)?;
            }
        }
        if !(has_results && content.is_empty()) {
            self.push(json!({"role": "user"}), content, &turn.path);
        }
        Ok(())
    }

    fn tool_result(&mut self, mut block: Block) -> Result<()> {
        let mut content = Content::new(Unreadable::Note);
        // Chat formats have no flag for a failure.
        if block.json["is_error"] == true || block.json["status"] == "failed" {
            content.push_text("The tool failed.".into());
        }
        block.take_content().into_iter().try_for_each(|block| content.push(block))?;
        let id = call_ids::for_model(take(&mut block.json, "tool_use_id"));
        self.push(json!({"role": "tool", "tool_call_id": id}), content, &block.path);
        Ok(())
    }

    /// Texts are joined with nothing between them, which restores what the model wrote.
    fn assistant(&mut self, turn: Turn) -> Result<()> {
        let (mut text, mut thoughts, mut calls) = (String::new(), String::new(), Vec::new());
        for mut block in turn.blocks {
            match block.kind() {
                Some("text") => text += &block.take_any_as_text("text"),
                Some("thinking") => thoughts += &block.take_any_as_text("thinking"),
                Some("tool_use") => calls.push(block),
                Some("compaction") if block.json["content"].is_string() => {
                    self.restart_from_summary(block)?;
                    (text, thoughts, calls) = Default::default();
                }
                // Redacted thoughts, and the work of tools that another server has run, mean
                // nothing to this model.
                Some(_) => {}
                None => {
                    return Err(invalid(block.path, "must be a string, or a block with a `type`"));
                }
            }
        }
        let mut message = json!({"role": "assistant"});
        if !thoughts.is_empty() {
            message["reasoning_content"] = thoughts.into();
        }
        if !calls.is_empty() {
            let calls = calls.into_iter().enumerate();
            message["tool_calls"] = calls.map(|(number, call)| self.call(number, call)).collect();
        }
        let mut content = Content::new(Unreadable::Note);
        content.push_text(text);
        self.push(message, content, &turn.path);
        Ok(())
    }

    /// Translates the call with this `number` in the next message.
    fn call(&mut self, number: usize, Block { mut json, path }: Block) -> Value {
        let translated = format!("{}.tool_calls[{number}].function", self.next_path());
        self.names.add(translated, path);
        let function = [("name", take(&mut json, "name")), ("arguments", take(&mut json, "input"))];
        Value::from_iter([
            ("id", call_ids::for_model(take(&mut json, "id"))),
            ("type", "function".into()),
            ("function", Value::from_iter(function)),
        ])
    }

    /// The summary in a `compaction` block stands for all that came before it, but the system text.
    fn restart_from_summary(&mut self, mut block: Block) -> Result<()> {
        let has_system = self.messages.first().is_some_and(|first| first["role"] == "system");
        self.messages.truncate(has_system.into());
        let mut content = Content::new(Unreadable::Note);
        content.push_text(block.take_text("content")?);
        self.push(json!({"role": "user"}), content, &block.path);
        Ok(())
    }
}

/// Claude Code begins its system text with `x-anthropic-billing-header: KEY=VALUE; KEY=VALUE;`, which
/// is not meant for the model. One value changes with each request, so no prompt could be reused.
fn without_billing_header(mut text: String) -> String {
    let Some(mut rest) = text.strip_prefix("x-anthropic-billing-header:").map(str::trim_start)
    else {
        return text;
    };
    loop {
        let (pair, after) = rest.split_once([';', '\n']).unwrap_or((rest, ""));
        if !pair.contains('=') || pair.contains(' ') {
            break;
        }
        rest = after.trim_start();
    }
    let header = text.len() - rest.len();
    text.replace_range(..header, "");
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    fn translate(system: Value, messages: Value) -> History {
        read(system, messages, &mut FieldNames::default()).unwrap()
    }

    fn text(text: &str) -> Value {
        json!({"type": "text", "text": text, "cache_control": {"type": "ephemeral"}})
    }

    fn message(role: &str, content: impl Into<Value>) -> Value {
        json!({"role": role, "content": content.into()})
    }

    #[test]
    fn the_billing_header_is_removed_however_it_is_joined() {
        let header = "x-anthropic-billing-header: cc_version=2.1.37.0d9; cch=fa690";
        for system in [
            json!([text(&format!("{header};")), text("Be brief; x=1.")]),
            json!([text(header), text("Be brief; x=1.")]),
            json!(format!("{header};\n\nBe brief; x=1.")),
            json!(format!("{header};Be brief; x=1.")),
        ] {
            let history = translate(system, json!([message("user", "Hi")]));
            assert_eq!(history.messages[0], message("system", "Be brief; x=1."));
        }
    }

    #[test]
    fn documents_and_search_results_become_text() {
        let document = |source| json!({"type": "document", "source": source});
        let blocks = json!([
            {"type": "document", "title": "T", "context": "C", "source": {"type": "text", "data": "a"}},
            document(json!({"type": "content", "content": [text("b"), text("c")]})),
            document(json!({"type": "base64", "media_type": "text/plain", "data": "ZA=="})),
            {"type": "search_result", "source": "S", "title": "T", "content": [text("e")]},
        ]);
        let expected = "<document>\n<title>T</title>\n<context>C</context>\na\n</document>\n\
                        <document>\nb\nc\n</document>\n<document>\nd\n</document>\n\
                        <search_result>\n<title>T</title>\n<source>S</source>\ne\n</search_result>";
        let history = translate(Value::Null, json!([message("user", blocks)]));
        assert_eq!(history.messages, [message("user", expected)]);
    }

    #[test]
    fn what_cannot_be_read_is_refused_only_when_the_user_has_just_sent_it() {
        let pdf = json!({"type": "base64", "media_type": "application/pdf", "data": "JVBERg=="});
        for block in [
            json!({"type": "document", "source": pdf}),
            json!({"type": "image", "source": {"type": "file", "file_id": "1"}}),
            json!({"type": "container_upload", "file_id": "1"}),
        ] {
            let sent = message("user", json!([block]));
            let error = read(Value::Null, json!([sent]), &mut FieldNames::default()).err();
            assert!(error.unwrap().message.starts_with("messages[0].content[0]"));

            let answered = json!([sent, message("assistant", "Yes."), message("user", "Why?")]);
            let result =
                json!([message("user", json!([{"type": "tool_result", "content": [block]}]))]);
            for messages in [answered, result, json!([sent, message("user", "Never mind.")])] {
                let first = &translate(Value::Null, messages).messages[0];
                assert!(first["content"].as_str().unwrap().contains("is left out"), "{first}");
            }
        }
    }

    #[test]
    fn a_system_message_may_expire_or_set_the_effort() {
        let reminder =
            |text| json!({"role": "system", "content": text, "clear_at": "next_user_message"});
        let (question, answer) = (message("user", "Hi"), message("assistant", "Hello"));
        let effort = json!({"role": "system", "output_config": {"effort": "low"}});
        let messages =
            json!([question, reminder("old"), answer, effort, question, reminder("new")]);
        let history = translate(Value::Null, messages);
        assert_eq!(
            history.messages,
            [question.clone(), answer, question, message("system", "new")]
        );
        assert_eq!(history.effort, "low");
    }

    #[test]
    fn a_summary_replaces_the_history_before_it() {
        let blocks = json!([{"type": "compaction", "content": "So far"}, text("Yes.")]);
        let messages =
            json!([message("user", "Hi"), message("assistant", blocks), message("user", "So?")]);
        let expected =
            [("system", "S"), ("user", "So far"), ("assistant", "Yes."), ("user", "So?")];
        let history = translate("S".into(), messages);
        assert_eq!(history.messages, expected.map(|(role, text)| message(role, text)));
    }

    #[test]
    fn only_a_last_turn_of_the_assistant_that_has_begun_is_a_prefill() {
        let call = json!([{"type": "tool_use", "id": "1", "name": "f", "input": {}}]);
        for (last, is_prefill, count) in
            [(json!("It"), true, 2), (json!(""), false, 1), (call, false, 2)]
        {
            let history =
                translate(Value::Null, json!([message("user", "Hi"), message("assistant", last)]));
            assert_eq!((history.is_prefill, history.messages.len()), (is_prefill, count));
        }
    }
}
