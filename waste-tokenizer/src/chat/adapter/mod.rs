//! Renders a request through a Jinja template that writes reasoning and tool calls itself.
//!
//! Templates differ in the messages that they accept, and some silently drop what they do not expect.
//! [`demands`] asks the template itself, so nothing here knows a family, and fine-tunes work too.

mod calls;
mod demands;
mod tools;

pub(super) use self::demands::Demands;
use super::request::{Conversation, Request, Speaker, Turn, unsupported_field};
use super::{Chat, Message, Prompt, Role, without_tools};
use crate::Result;

const NO_CALLS: &str = "this model's chat template does not write tool calls";

impl Chat<'_> {
    /// Renders the prompt for `request`, whose messages have been checked into `conversation`.
    /// `can_think` says whether the model's replies may have thoughts.
    pub(crate) fn render_request(
        self,
        request: &Request,
        conversation: &Conversation,
        can_think: bool,
    ) -> Result<Prompt> {
        let mut options = request.chat_options(conversation, self)?;
        if can_think {
            conversation.refuse_images_and_late_tools(request)?;
            (options.thinking, options.effort) = (request.thinking_switch(), request.effort()?);
        } else {
            conversation.require_text_only(request)?;
        }
        let demands = self.format.demands.get_or_init(|| Demands::probe(self));
        let mut messages = messages(&conversation.turns, demands);
        if let Some(tools) = conversation.tools {
            let tools = tools::declarations(tools, demands);
            if !demands.writes_tools {
                let Some(example) = demands.calls.as_ref().and_then(|calls| calls.example(self))
                else {
                    return unsupported_field("tools", NO_CALLS);
                };
                if *messages[0].role() != Role::System {
                    messages.insert(0, Message::system(""));
                }
                tools::describe(&mut messages[0], &tools, example);
            }
            options = options.variable("tools", tools);
        }
        self.render_repaired(messages, &options)
    }
}

fn messages(turns: &[Turn], demands: &Demands) -> Vec<Message> {
    let (mut messages, mut earlier_calls) = (Vec::<Message>::new(), 0);
    for run in turns.chunk_by(|_, next| next.speaker == Speaker::Tool) {
        let (turn, results) = (&run[0], &run[1..]);
        if let Some(demands) = demands.calls.as_ref().filter(|_| !turn.calls.is_empty()) {
            messages.extend(calls::messages(turn, results, earlier_calls, demands));
            earlier_calls += turn.calls.len();
            continue;
        }
        for turn in run {
            let message = match (turn.speaker, &mut messages[..]) {
                (Speaker::System, [first])
                    if !demands.writes_later_system && *first.role() == Role::System =>
                {
                    first.push_text(format!("\n\n{}", turn.text()));
                    continue;
                }
                // As a user's message it keeps its place, and the prompt keeps its prefix.
                (Speaker::System, [_, ..]) if !demands.writes_later_system => {
                    Message::user(turn.text())
                }
                (Speaker::System, _) => Message::system(turn.text()),
                (Speaker::User, _) => Message::user(turn.text()),
                (Speaker::Assistant, _) => with_reasoning(without_tools(turn), &turn.reasoning),
                (Speaker::Tool, _) if demands.calls.is_some() => calls::result(turn),
                (Speaker::Tool, _) => without_tools(turn),
            };
            messages.push(named(message, turn));
        }
    }
    messages
}

/// Adds the `name` of a turn, if the request gives it one.
fn named(message: Message, turn: &Turn) -> Message {
    match turn.json["name"].as_str().filter(|name| !name.is_empty()) {
        Some(name) => message.field("name", name.into()),
        None => message,
    }
}

/// Adds thoughts under both of the names that templates read, as `transformers` does.
fn with_reasoning(message: Message, reasoning: &str) -> Message {
    let names = ["reasoning_content", "thinking"].into_iter().filter(|_| !reasoning.is_empty());
    names.fold(message, |message, name| message.field(name, reasoning.into()))
}
