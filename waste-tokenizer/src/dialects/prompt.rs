//! Renders the prompt of a request, which may end inside the model's last turn.
//!
//! Such a turn is rendered whole, with a random text where the reply is to start, and the prompt is
//! cut there. So it has exactly the markup that the chat format gives a finished turn.

use super::marked::{END_THINK, THINK};
use super::{Dialect, ModelText};
use crate::Result;
use crate::chat::request::{Continued, Conversation, Part, Request, unsupported_field};
use crate::chat::{Prompt, Segment, random_digits};
use crate::text::Mode;

/// Renders the prompt for `request` in a model's dialect.
pub(crate) fn render(dialect: &dyn Dialect, model: ModelText, request: &Request) -> Result<Prompt> {
    let mut conversation = Conversation::read(request.json)?;
    if !conversation.continues {
        return dialect.render(model, request, &conversation);
    }
    let part = request.continued().filter(|&part| part == Continued::Answer || dialect.can_think());
    let end = random_digits();
    if let Some(part) = part {
        mark_end(&mut conversation, part, &end);
        let whole = dialect.render(model, request, &conversation)?;
        if let Some(segments) = before(whole.segments(), &end) {
            return Prompt::encode(segments, model.encoder);
        } else if part == Continued::Answer {
            let reason = "this model's chat template drops the last message";
            return unsupported_field("continue_final_message", reason);
        }
    }

    // The turn is empty, or is a thought that the template leaves out of finished turns.
    let turn = conversation.turns.pop().expect("a conversation has a turn");
    (conversation.continues, conversation.generation_prompt) = (false, true);
    if conversation.turns.is_empty() {
        return unsupported_field("messages", "needs a message before the one to go on with");
    }
    let prompt = dialect.render(model, request, &conversation)?;
    match turn.reasoning.strip_suffix(&end) {
        Some(thought) => Prompt::encode(with_open_thought(&prompt, thought), model.encoder),
        None => Ok(prompt),
    }
}

/// Appends `end` to a part of the last turn, and makes that turn the end of the prompt.
fn mark_end(conversation: &mut Conversation, part: Continued, end: &str) {
    conversation.generation_prompt = false;
    let turn = conversation.turns.last_mut().expect("a conversation has a turn");
    let answer = turn.parts.iter_mut().rev().find_map(|part| match part {
        Part::Text(text) if !text.is_empty() => Some(text),
        _ => None,
    });
    answer
        .filter(|_| part == Continued::Answer)
        .unwrap_or(&mut turn.reasoning)
        .to_mut()
        .push_str(end);
}

/// Returns the segments up to the text `end`, if they have it.
fn before(segments: &[Segment], end: &str) -> Option<Vec<Segment>> {
    let mut places = segments.iter().enumerate().rev();
    let (at, (text, _)) =
        places.find_map(|(at, segment)| Some((at, segment.text.split_once(end)?)))?;
    Some([&segments[..at], &[Segment::new(text, Mode::Text)]].concat())
}

/// Returns a prompt that opens the model's turn, followed by the start of a thought.
fn with_open_thought(prompt: &Prompt, thought: &str) -> Vec<Segment> {
    let mut segments = prompt.segments().to_vec();
    if let Some(Segment { text, .. }) = segments.last_mut() {
        text.truncate(text.strip_suffix(END_THINK).unwrap_or(text).len());
    }
    let last =
        segments.iter().map(|segment| segment.text.trim_end()).rfind(|text| !text.is_empty());
    if !last.is_some_and(|text| text.ends_with(THINK)) {
        segments.push(Segment::new(format!("{THINK}\n"), Mode::Markup));
    }
    segments.push(Segment::new(thought, Mode::Text));
    segments
}
