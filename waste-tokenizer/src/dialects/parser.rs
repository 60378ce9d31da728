//! Parses a model's reply token by token. Where a marker is a control token, ordinary tokens that
//! spell it are text.

use std::fmt;

use super::{Dialect, ModelText};
use crate::Result;
use crate::chat::request::Request;
use crate::chat::{Prompt, Segment};
use crate::text::{Encoder, Utf8Decoder};

/// Something that a token adds to a reply.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// More of the model's reasoning.
    Reasoning(String),
    /// More of its answer.
    Content(String),
    /// A complete tool call. A call that is cut short is never reported as one.
    #[non_exhaustive]
    Call {
        /// The tool's name.
        name: String,
        /// The arguments, which should be a JSON object, though a model may write anything.
        arguments: String,
        /// The id that the model gave the call, if its prompts name calls by their ids, as Kimi K2's
        /// do. It has to come back unchanged with the call and with its result.
        id: Option<String>,
    },
}

impl Event {
    pub(super) fn call(name: impl Into<String>, arguments: String) -> Self {
        Self::Call { name: name.into(), arguments, id: None }
    }
}

/// A dialect's part of a [`ReplyParser`]. It is given whole characters and control ids, and appends
/// events to `out`.
pub(crate) trait DialectParser: Send {
    /// Handles text, which is never empty.
    fn text(&mut self, text: &str, out: &mut Vec<Event>);
    /// Handles a control token. If it returns false, the token's name is passed on as text.
    fn control(&mut self, id: u32, out: &mut Vec<Event>) -> bool;
    /// Handles the end of the reply. `is_complete` says whether the model ended it itself.
    fn end(&mut self, is_complete: bool, out: &mut Vec<Event>);
    /// Returns the segments that would close the elements that are still open.
    fn closing(&self) -> Vec<Segment> {
        Vec::new()
    }
}

/// Splits a reply into reasoning, content and tool calls, in whole characters. It accepts any
/// sequence of ids. [`Tokenizer::reply_parser`](crate::Tokenizer::reply_parser) makes it.
pub struct ReplyParser<'a> {
    encoder: &'a Encoder,
    parser: Box<dyn DialectParser>,
    decoder: Utf8Decoder,
    stop_ids: Vec<u32>,
    is_complete: bool,
}

impl<'a> ReplyParser<'a> {
    pub(crate) fn new(
        dialect: &dyn Dialect,
        model: ModelText<'a>,
        eos: Option<u32>,
        request: &Request,
    ) -> Self {
        Self {
            encoder: model.encoder,
            parser: dialect.parser(model, request),
            decoder: Utf8Decoder::new(),
            stop_ids: dialect.stop_ids(model).into_iter().chain(eos).collect(),
            is_complete: false,
        }
    }

    /// Returns what the next token adds to the reply. Tokens after its end add nothing.
    pub fn push(&mut self, id: u32) -> Vec<Event> {
        let mut out = Vec::new();
        if self.is_complete {
            return out;
        }
        if self.stop_ids.contains(&id) {
            self.flush(&mut out);
            self.parser.end(true, &mut out);
            self.is_complete = true;
            return out;
        }
        if self.encoder.controls.contains(id) {
            self.flush(&mut out);
            if self.parser.control(id, &mut out) {
                return out;
            }
        }
        match self.decoder.push(self.encoder.token_bytes(id).unwrap_or_default()) {
            "" => {}
            text => self.parser.text(text, &mut out),
        }
        out
    }

    /// The ids that end a reply.
    pub fn stop_ids(&self) -> &[u32] {
        &self.stop_ids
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
        let mut ids = Prompt::encode(self.parser.closing(), self.encoder)?.into_ids();
        ids.extend(self.stop_ids.first());
        Ok(ids)
    }

    /// Ends a reply that is cut short, and returns the events that were still held back.
    pub fn finish(mut self) -> Vec<Event> {
        let mut out = Vec::new();
        if !self.is_complete {
            self.flush(&mut out);
            self.parser.end(false, &mut out);
        }
        out
    }

    fn flush(&mut self, out: &mut Vec<Event>) {
        match self.decoder.finish() {
            "" => {}
            text => self.parser.text(text, out),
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
