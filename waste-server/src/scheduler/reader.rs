//! The tokens of one reply, as the steps that its client sees.

use std::collections::VecDeque;

use waste_model::StopFilter;
use waste_model::tokenizer::{Event, ReplyParser, Request, Tokenizer, Utf8Decoder};

use crate::api::{FinishReason, ReplyEvent, TokenLogprobs};
use crate::prepare::PreparedRequest;

pub(super) struct Reader<'a> {
    tokenizer: &'a Tokenizer,
    /// For a chat. Without it every token is content.
    parser: Option<ReplyParser<'a>>,
    decoder: Utf8Decoder,
    filter: StopFilter,
    /// Scored tokens that have given no text yet, so that it is not known what they are part of.
    undecided: Vec<TokenLogprobs>,
    /// Those of the content that is held back, each with where in the content it starts.
    held: VecDeque<(usize, TokenLogprobs)>,
    content_bytes: usize,
    has_calls: bool,
    steps: Vec<ReplyEvent>,
}

impl<'a> Reader<'a> {
    pub fn new(tokenizer: &'a Tokenizer, request: &PreparedRequest) -> Self {
        Self {
            tokenizer,
            parser: request.chat.as_ref().map(|json| tokenizer.reply_parser(&Request::new(json))),
            decoder: Utf8Decoder::new(),
            filter: StopFilter::new(&request.stops),
            undecided: Vec::new(),
            held: VecDeque::new(),
            content_bytes: 0,
            has_calls: false,
            steps: Vec::new(),
        }
    }

    pub fn take_steps(&mut self) -> Vec<ReplyEvent> {
        std::mem::take(&mut self.steps)
    }

    /// Takes the next token. If the reply ends there, it gives the reason. `is_eos` says that the
    /// token ends any text, and `is_last` that there is no room for another.
    pub fn push(
        &mut self,
        token: u32,
        score: Option<TokenLogprobs>,
        is_eos: bool,
        is_last: bool,
    ) -> Option<FinishReason> {
        let events = match &mut self.parser {
            // The parser knows only the tokenizer's own end of a text.
            Some(parser) if is_eos => {
                self.tokenizer.eos_id().map_or(Vec::new(), |id| parser.push(id))
            }
            Some(parser) => parser.push(token),
            None if is_eos => Vec::new(),
            None => {
                content(self.decoder.push(self.tokenizer.token_bytes(token).unwrap_or_default()))
            }
        };
        let is_complete = is_eos || self.parser.as_ref().is_some_and(ReplyParser::is_complete);
        let is_markup = self.tokenizer.is_control(token) && events.is_empty();
        self.undecided.extend(score.filter(|_| !is_complete));
        self.route(events);
        if is_markup && !is_complete {
            self.undecided.clear();
        }
        (is_complete || is_last || self.filter.stopped()).then(|| self.finish(is_complete))
    }

    fn finish(&mut self, is_complete: bool) -> FinishReason {
        let events = self.parser.take().map(ReplyParser::finish);
        let events = events.unwrap_or_else(|| content(self.decoder.finish()));
        self.route(events);
        let text = self.filter.finish().to_owned();
        self.release(text);
        match (self.filter.stopped(), is_complete) {
            (false, false) => FinishReason::Length,
            _ if self.has_calls => FinishReason::ToolCalls,
            _ => FinishReason::Stop,
        }
    }

    fn route(&mut self, events: Vec<Event>) {
        for event in events {
            let (tokens, start) = (std::mem::take(&mut self.undecided), self.content_bytes);
            match event {
                _ if self.filter.stopped() => {}
                Event::Content(text) => {
                    self.content_bytes += text.len();
                    let mut offset = start;
                    for token in tokens {
                        let len = self.tokenizer.token_bytes(token.chosen.id).map_or(0, <[_]>::len);
                        self.held.push_back((offset.min(self.content_bytes - 1), token));
                        offset += len;
                    }
                    let text = self.filter.push(&text).to_owned();
                    self.release(text);
                }
                Event::Reasoning(text) => self.steps.push(ReplyEvent::Reasoning(text)),
                Event::Call { name, arguments, .. } => {
                    self.has_calls = true;
                    self.steps.push(ReplyEvent::ToolCall { name, arguments });
                }
                _ => {}
            }
        }
    }

    fn release(&mut self, text: String) {
        if !text.is_empty() {
            let count = self.held.partition_point(|(start, _)| *start < self.filter.released());
            let scores = self.held.drain(..count).map(|(_, score)| score).collect();
            self.steps.push(ReplyEvent::Content { text, logprobs: scores });
        }
    }
}

fn content(text: &str) -> Vec<Event> {
    Vec::from_iter((!text.is_empty()).then(|| Event::Content(text.into())))
}
