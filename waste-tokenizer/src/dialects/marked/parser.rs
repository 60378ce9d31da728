//! Splits a reply into its thought, its answer and its calls.

use super::calls::{CallMarkers, CallReader};
use super::values::ToolSchemas;
use super::{ANY_LEAD, END_THINK, MAX_GAP, Start, Syntax, THINK};
use crate::chat::Segment;
use crate::chat::request::Request;
use crate::dialects::parser::{DialectParser, Event};
use crate::dialects::scanner::{Progress, Scanner, flagged};
use crate::text::{Encoder, Mode};

pub(super) struct Parser {
    /// The marker that opens a thought, after each number of line feeds that may precede it.
    think: [String; MAX_GAP + 1],
    end_think: String,
    pads_thoughts: bool,
    /// It is `None` if no call can come.
    calls: Option<CallMarkers>,
    schemas: ToolSchemas,
    /// Whether an answer is JSON. Its strings may then spell any marker, and no call follows it.
    is_answer_json: bool,
    reply: Reply,
    state: State,
    is_in_section: bool,
}

/// The part of the reply that the parser is in.
enum State {
    /// It is not yet known whether the reply starts with a thought.
    Start,
    Thought,
    Answer,
    Call(CallReader),
    BetweenCalls {
        /// Whether a call has just been read, as opposed to the start of the section.
        follows_call: bool,
    },
}

/// The reply, and how much of it has been reported.
#[derive(Default)]
struct Reply {
    scanner: Scanner,
    /// The position before which everything has been reported, or dropped as markup.
    reported: usize,
    /// Whether the line feeds that come next belong to the syntax.
    drops_line_feeds: bool,
}

impl Reply {
    /// Returns the new text before `end`, if there is any, without up to `kept` last line feeds.
    fn release(&mut self, end: usize, kept: usize) -> Option<String> {
        if self.drops_line_feeds {
            self.reported += self.scanner.leading_line_feeds(self.reported..end);
            self.drops_line_feeds = self.reported == end;
        }
        let start = self.reported;
        self.reported = end - self.scanner.trailing_line_feeds(start..end, kept);
        Some(self.scanner.text(start..self.reported)).filter(|text| !text.is_empty())
    }

    /// Drops what has been read since the last report.
    fn drop_markup(&mut self, drops_line_feeds: bool) {
        (self.reported, self.drops_line_feeds) = (self.scanner.cursor(), drops_line_feeds);
    }
}

impl Parser {
    pub fn new(syntax: &Syntax, start: Start, encoder: &Encoder, request: &Request) -> Self {
        let schemas = ToolSchemas::new(request);
        // Without tools, text that looks like a call is more likely an answer about calls.
        let calls = syntax.calls.filter(|calls| {
            let opening = calls.section.map_or(calls.open, |[open, _]| open);
            let has_control = flagged(encoder, opening) != opening;
            request.allows_calls() && (has_control || !schemas.is_empty())
        });
        let drops_line_feeds =
            syntax.pads_thoughts && start != Start::NeverThinks && request.continued().is_none();
        Self {
            think: std::array::from_fn(|gap| "\n".repeat(gap) + &flagged(encoder, THINK)),
            end_think: flagged(encoder, END_THINK),
            pads_thoughts: syntax.pads_thoughts,
            calls: calls.map(|calls| CallMarkers::new(&calls, encoder)),
            schemas,
            is_answer_json: request.wants_json(),
            reply: Reply { drops_line_feeds, ..Reply::default() },
            state: match start {
                Start::InThought => State::Thought,
                Start::MayThink => State::Start,
                Start::AfterThought | Start::NeverThinks => State::Answer,
            },
            is_in_section: false,
        }
    }

    /// Reads on in the current part. Returns the next one, or `None` if more text is needed.
    fn step(&mut self, out: &mut Vec<Event>) -> Option<State> {
        match &mut self.state {
            State::Start => match self.reply.scanner.take(&self.think.each_ref().map(|m| &**m)) {
                Progress::Done(_) => {
                    self.reply.drop_markup(self.pads_thoughts);
                    Some(State::Thought)
                }
                Progress::Pending => None,
                Progress::Mismatch => Some(State::Answer),
            },
            State::Thought => self.read_thought(out),
            State::Answer => self.read_answer(out),
            State::Call(reader) => {
                match reader.read(&mut self.reply.scanner, self.calls.as_ref()?, &self.schemas) {
                    Progress::Done(call) => {
                        out.push(call);
                        self.reply.drop_markup(true);
                        let between = State::BetweenCalls { follows_call: true };
                        Some(if self.is_in_section { between } else { State::Answer })
                    }
                    Progress::Pending => None,
                    // The call's text has not been reported, so it becomes part of the answer.
                    Progress::Mismatch => Some(State::Answer),
                }
            }
            &mut State::BetweenCalls { follows_call } => self.read_between_calls(follows_call),
        }
    }

    fn read_thought(&mut self, out: &mut Vec<Event>) -> Option<State> {
        let found = self.reply.scanner.seek(&[&self.end_think]);
        let end = found.as_ref().map_or(self.reply.scanner.cursor(), |found| found.start);
        let padding = if self.pads_thoughts { ANY_LEAD } else { 0 };
        out.extend(self.reply.release(end, padding).map(Event::Reasoning));
        found?;
        self.reply.drop_markup(self.pads_thoughts);
        Some(State::Answer)
    }

    fn read_answer(&mut self, out: &mut Vec<Event>) -> Option<State> {
        let (markers, lead) = match &self.calls {
            None => (["", ""], 0),
            Some(calls) => {
                let may_open_call = self.is_in_section || calls.section_open.is_empty();
                ([&*calls.section_open, if may_open_call { &calls.open } else { "" }], calls.lead)
            }
        };
        let found = self.reply.scanner.seek(&markers);
        let end = found.as_ref().map_or(self.reply.scanner.cursor(), |found| found.start);
        if let Some(text) = self.reply.release(end, lead) {
            let is_json = self.is_answer_json && !text.trim().is_empty();
            out.push(Event::Content(text));
            if is_json {
                self.calls = None;
                return Some(State::Answer);
            }
        }
        if found?.which == 0 {
            self.is_in_section = true;
            return Some(State::BetweenCalls { follows_call: false });
        }
        Some(State::Call(CallReader::new(&self.reply.scanner, self.calls.as_ref()?)))
    }

    fn read_between_calls(&mut self, follows_call: bool) -> Option<State> {
        let calls = self.calls.as_ref()?;
        match self.reply.scanner.expect(&[&calls.open, &calls.section_close]) {
            Progress::Done(found) if found.which == 0 => {
                Some(State::Call(CallReader::new(&self.reply.scanner, calls)))
            }
            Progress::Done(_) => {
                self.is_in_section = false;
                if follows_call {
                    self.reply.drop_markup(true);
                }
                Some(State::Answer)
            }
            Progress::Pending => None,
            Progress::Mismatch => Some(State::Answer),
        }
    }
}

impl DialectParser for Parser {
    fn text(&mut self, text: &str, out: &mut Vec<Event>) {
        self.reply.scanner.push(text);
        while let Some(next) = self.step(out) {
            self.state = next;
        }
    }

    fn control(&mut self, _: u32, _: &mut Vec<Event>) -> bool {
        self.reply.scanner.push_flag();
        false
    }

    fn end(&mut self, is_complete: bool, out: &mut Vec<Event>) {
        let end = self.reply.scanner.end();
        let call = match (&mut self.state, &self.calls) {
            (State::Thought, _) => {
                return out.extend(self.reply.release(end, 0).map(Event::Reasoning));
            }
            // A whole call followed by a part of the section's closing marker is no text.
            (State::BetweenCalls { follows_call: true }, _) => return,
            (State::Call(reader), Some(calls)) if is_complete => {
                reader.finish(&self.reply.scanner, calls, &self.schemas)
            }
            _ => None,
        };
        out.extend(call.or_else(|| self.reply.release(end, 0).map(Event::Content)));
    }

    fn closing(&self) -> Vec<Segment> {
        let is_open = matches!(self.state, State::Thought);
        is_open.then(|| Segment::new(END_THINK, Mode::Markup)).into_iter().collect()
    }
}
