//! Reading a model's reply, token by token. Structure comes from control ids alone, so ordinary
//! tokens that spell a marker are text.

mod granite;
mod kimi;
mod xtml;

use std::fmt;

use crate::request::Dialect;
use crate::{Prompt, Request, Result, Segment, Tokenizer, Utf8Decoder};

/// A piece of a reply.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// More of the model's thoughts.
    Reasoning(String),
    /// More of its answer.
    Content(String),
    /// A whole call of a tool. One that is cut short never appears.
    #[non_exhaustive]
    Call {
        /// The tool.
        name: String,
        /// Meant as a JSON object, though a model may write anything.
        arguments: String,
    },
}

/// One way to write replies.
trait Syntax: Send {
    /// Takes a text that is not empty.
    fn text(&mut self, text: &str, out: &mut Vec<Event>);
    /// Takes a control token, or returns false if it means nothing here.
    fn control(&mut self, id: u32, out: &mut Vec<Event>) -> bool;
    /// `is_complete` says whether the model ended the reply itself.
    fn end(&mut self, is_complete: bool, out: &mut Vec<Event>);
    /// What closes the elements that are open.
    fn closing(&self) -> Vec<Segment> {
        Vec::new()
    }
}

/// A reply that is all text.
struct Plain;

impl Syntax for Plain {
    fn text(&mut self, text: &str, out: &mut Vec<Event>) {
        out.push(Event::Content(text.into()));
    }

    fn control(&mut self, _: u32, _: &mut Vec<Event>) -> bool {
        false
    }

    fn end(&mut self, _: bool, _: &mut Vec<Event>) {}
}

/// Splits a reply into reasoning, content and tool calls, in whole characters. It accepts any
/// sequence of ids. [`Tokenizer::reply_parser`] makes it.
pub struct ReplyParser<'a> {
    tokenizer: &'a Tokenizer,
    syntax: Box<dyn Syntax>,
    decoder: Utf8Decoder,
    stop_ids: Vec<u32>,
    is_complete: bool,
}

impl<'a> ReplyParser<'a> {
    pub(crate) fn new(tokenizer: &'a Tokenizer, request: &Request) -> Self {
        let expected = request.expectation();
        let format_stops = tokenizer.chat().map_or(&[][..], |chat| chat.stop_ids());
        let (syntax, stops): (Box<dyn Syntax>, &[u32]) = match Dialect::of(tokenizer) {
            Dialect::Xtml([open, close, separator, end]) => {
                (Box::new(xtml::Xtml::new([open, close, separator], expected.thinking)), &[end])
            }
            Dialect::Kimi(markers) => (Box::new(kimi::Kimi::new(markers)), format_stops),
            Dialect::Granite(marker) => {
                (Box::new(granite::Granite::new(marker, expected.tools)), format_stops)
            }
            Dialect::Plain => (Box::new(Plain), format_stops),
        };
        let stop_ids = stops.iter().copied().chain(tokenizer.eos_id()).collect();
        Self { tokenizer, syntax, decoder: Utf8Decoder::new(), stop_ids, is_complete: false }
    }

    /// What the next token adds to the reply. Tokens after its end add nothing.
    pub fn push(&mut self, id: u32) -> Vec<Event> {
        let mut out = Vec::new();
        if self.is_complete {
            return out;
        }
        if self.stop_ids.contains(&id) {
            self.flush(&mut out);
            self.syntax.end(true, &mut out);
            self.is_complete = true;
            return out;
        }
        if self.tokenizer.is_control(id) {
            self.flush(&mut out);
            if self.syntax.control(id, &mut out) {
                return out;
            }
        }
        match self.decoder.push(self.tokenizer.token_bytes(id).unwrap_or_default()) {
            "" => {}
            text => self.syntax.text(text, &mut out),
        }
        out
    }

    /// Whether the model has ended its reply.
    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    /// The ids that would end the reply here, with its open elements closed. There are none once it
    /// is complete.
    pub fn closing(&self) -> Result<Vec<u32>> {
        if self.is_complete {
            return Ok(Vec::new());
        }
        let mut ids = Prompt::encode(self.syntax.closing(), self.tokenizer.encoder())?.into_ids();
        ids.extend(self.stop_ids.first());
        Ok(ids)
    }

    /// The text that was held back, if the reply is cut short.
    pub fn finish(mut self) -> Vec<Event> {
        let mut out = Vec::new();
        if !self.is_complete {
            self.flush(&mut out);
            self.syntax.end(false, &mut out);
        }
        out
    }

    fn flush(&mut self, out: &mut Vec<Event>) {
        match self.decoder.finish() {
            "" => {}
            text => self.syntax.text(text, out),
        }
    }
}

impl fmt::Debug for ReplyParser<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReplyParser")
            .field("is_complete", &self.is_complete)
            .finish_non_exhaustive()
    }
}
