//! Parses Harmony's replies, message by message.

use super::{CALL, CHANNEL, CONSTRAIN, END, FUNCTIONS, MESSAGE, RECIPIENT, RETURN, START};
use crate::chat::request::{Continued, Request};
use crate::dialects::marked::json_call;
use crate::dialects::parser::{DialectParser, Event};
use crate::dialects::scanner::{JsonEnd, Scanner, flagged};
use crate::text::Encoder;

pub(super) struct Parser {
    /// The marker that ends a header.
    message: String,
    /// The markers that end a message.
    ends: [String; 3],
    allows_calls: bool,
    /// The names of the tools that may be called.
    tools: Vec<String>,
    /// Whether an answer is JSON, whose strings may spell any marker.
    is_answer_json: bool,
    scanner: Scanner,
    /// The position before which everything has been reported, or dropped as markup.
    reported: usize,
    state: State,
    json_end: JsonEnd,
}

/// The part of the reply that the parser is in.
enum State {
    Header,
    Thought,
    Answer,
    /// The arguments for the tool `name`, which begin at the position `start`.
    Call {
        name: String,
        start: usize,
    },
}

impl Parser {
    pub fn new(encoder: &Encoder, request: &Request) -> Self {
        Self {
            message: flagged(encoder, MESSAGE),
            ends: [END, RETURN, CALL].map(|marker| flagged(encoder, marker)),
            allows_calls: request.allows_calls(),
            tools: request.callable_tools(),
            is_answer_json: request.wants_json(),
            scanner: Scanner::default(),
            reported: 0,
            state: match request.continued() {
                None => State::Header,
                Some(Continued::Thought) => State::Thought,
                Some(Continued::Answer) => State::Answer,
            },
            json_end: JsonEnd::default(),
        }
    }

    /// Reads on in the current part. Returns the next one, or `None` if more text is needed.
    fn step(&mut self, out: &mut Vec<Event>) -> Option<State> {
        let ends = self.ends.each_ref().map(String::as_str);
        let found = match self.state {
            State::Header => {
                let found = self.scanner.seek(&[&self.message])?;
                return Some(self.open(&self.scanner.text(self.reported..found.start)));
            }
            State::Call { .. } => Some(self.json_end.seek(&mut self.scanner, &ends)?),
            State::Answer if self.is_answer_json => self.json_end.seek(&mut self.scanner, &ends),
            State::Answer => self.scanner.seek(&ends),
            State::Thought => self.scanner.seek(&ends[..1]),
        };
        self.release(found.as_ref().map_or(self.scanner.cursor(), |found| found.start), true, out);
        found?;
        self.reported = self.scanner.cursor();
        Some(State::Header)
    }

    /// Returns the state for the message that has this header.
    fn open(&mut self, header: &str) -> State {
        let words = header.replace(CHANNEL, " ").replace(CONSTRAIN, " ");
        let start = self.scanner.cursor();
        // The header of a call stays unreported, so that a malformed call shows its tool.
        if let Some(recipient) = words.split_whitespace().find_map(|w| w.strip_prefix(RECIPIENT)) {
            // The name of a declared tool may have spaces.
            let is_named = |name: &&String| {
                format!("{words} ").contains(&format!("{RECIPIENT}{FUNCTIONS}{name} "))
            };
            let declared = self.tools.iter().filter(is_named).max_by_key(|name| name.len());
            let word = recipient.strip_prefix(FUNCTIONS).unwrap_or(recipient);
            return State::Call { name: declared.map_or(word, String::as_str).into(), start };
        }
        self.reported = start;
        let is_thought = words.split_whitespace().any(|word| word == "analysis");
        if is_thought { State::Thought } else { State::Answer }
    }

    /// Reports the current message up to `end`. `is_whole` says whether a call may end there.
    fn release(&mut self, end: usize, is_whole: bool, out: &mut Vec<Event>) {
        let text = self.scanner.text(self.reported..end);
        self.reported = end;
        let call = match &self.state {
            State::Call { name, start } if is_whole && self.allows_calls && !name.is_empty() => {
                json_call(name, &self.scanner.text(*start..end))
            }
            _ => None,
        };
        let text = match self.state {
            State::Header | State::Call { .. } => without_role(&text),
            State::Thought | State::Answer => &text,
        };
        out.extend(call.or_else(|| match self.state {
            _ if text.is_empty() => None,
            State::Thought => Some(Event::Reasoning(text.into())),
            _ => Some(Event::Content(text.into())),
        }));
    }

    /// Whether the unreported text is only the start of a header that names no tool.
    fn is_in_plain_header(&self) -> bool {
        let text = self.scanner.text(self.reported..self.scanner.end());
        let channels = ["analysis", "commentary", "final"];
        let mut headers = channels.iter().map(|channel| format!("{CHANNEL}{channel}{MESSAGE}"));
        matches!(self.state, State::Header)
            && (format!("{START}assistant").starts_with(&text)
                || headers.any(|header| header.starts_with(without_role(&text))))
    }
}

fn without_role(header: &str) -> &str {
    header.strip_prefix(START).and_then(|rest| rest.strip_prefix("assistant")).unwrap_or(header)
}

impl DialectParser for Parser {
    fn text(&mut self, text: &str, out: &mut Vec<Event>) {
        self.scanner.push(text);
        while let Some(next) = self.step(out) {
            self.state = next;
        }
    }

    fn control(&mut self, _: u32, _: &mut Vec<Event>) -> bool {
        self.scanner.push_flag();
        false
    }

    fn end(&mut self, is_complete: bool, out: &mut Vec<Event>) {
        if !self.is_in_plain_header() {
            self.release(self.scanner.end(), is_complete, out);
        }
    }
}
