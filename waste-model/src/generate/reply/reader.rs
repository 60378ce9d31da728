//! Turning the tokens of a reply into text, thoughts and tool calls.

use waste_tokenizer::{Event, ReplyParser, Tokenizer, Utf8Decoder};

use super::logprobs::LogprobQueue;
use super::stop_filter::StopFilter;
use super::vocabulary::Vocabulary;
use crate::Result;
use crate::generate::output::{ReplyDelta, ScoredToken, ToolCall};

/// Whether a token ends the reply.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum TokenKind {
    Ordinary,
    /// One of the model's own end-of-text tokens.
    EndOfText,
    /// One of the stop ids that the caller has added.
    StopId,
}

/// Reads a reply token by token, and keeps the delta of the latest token.
pub(super) struct Reader<'m> {
    vocabulary: &'m dyn Vocabulary,
    /// Without a parser every token is text, and goes through `decoder`.
    parser: Option<ReplyParser<'m>>,
    decoder: Utf8Decoder,
    /// The tokens that would close the markup which the reply has left open, once it has ended.
    closing_tokens: Option<waste_tokenizer::Result<Vec<u32>>>,
    output: Output,
}

/// The buffers behind a [`ReplyDelta`], and what is held back from them.
struct Output {
    filter: StopFilter,
    queue: LogprobQueue,
    text: String,
    reasoning: String,
    calls: Vec<ToolCall>,
    logprobs: Vec<ScoredToken>,
}

impl<'m> Reader<'m> {
    pub fn new(vocabulary: &'m dyn Vocabulary, stop_texts: &[String]) -> Self {
        let filter = StopFilter::new(stop_texts);
        let output = Output {
            text: String::with_capacity(filter.capacity()),
            filter,
            queue: LogprobQueue::default(),
            reasoning: String::new(),
            calls: Vec::new(),
            logprobs: Vec::new(),
        };
        Self { vocabulary, parser: None, decoder: Utf8Decoder::new(), closing_tokens: None, output }
    }

    pub fn set_parser(&mut self, parser: ReplyParser<'m>) {
        self.parser = Some(parser);
    }

    pub fn has_parser(&self) -> bool {
        self.parser.is_some()
    }

    /// Starts the text with the first bytes of a character, unless a parser decodes the text.
    pub fn start_inside_character(&mut self, partial: &[u8]) {
        if self.parser.is_none() {
            self.decoder.push(partial);
        }
    }

    /// Forgets an incomplete character, which [`end`](Self::end) would write as U+FFFD.
    pub fn drop_partial_character(&mut self) {
        self.decoder.finish();
    }

    /// Reads the next token, and returns whether it completes the reply.
    pub fn push(&mut self, token: u32, kind: TokenKind, score: Option<ScoredToken>) -> bool {
        self.output.clear();
        let (bytes, tokenizer) = (self.vocabulary.token_bytes(token), self.vocabulary.tokenizer());
        let mut is_complete = kind != TokenKind::Ordinary;
        let (mut text, mut events) = ("", Vec::new());
        match &mut self.parser {
            None if is_complete => {}
            None => text = self.decoder.push(bytes),
            // A model may have end-of-text tokens that the parser does not know, so the parser is given
            // the tokenizer's own. Such a token does not close the turn in the chat format.
            Some(parser) if kind == TokenKind::EndOfText => {
                let known_eos = tokenizer.and_then(Tokenizer::eos_id);
                self.closing_tokens = Some(parser.closing().map(|closing| {
                    let closes_turn = known_eos == Some(token) || closing.last() == Some(&token);
                    if closes_turn { Vec::new() } else { closing }
                }));
                events = known_eos.map(|id| parser.push(id)).unwrap_or_default();
            }
            Some(parser) => {
                events = parser.push(token);
                is_complete |= parser.is_complete();
            }
        }
        if let Some(score) = score.filter(|_| !is_complete) {
            self.output.queue.push(score, bytes.len());
            let is_control = tokenizer.is_some_and(|tokenizer| tokenizer.is_control(token));
            if is_control && text.is_empty() && events.is_empty() {
                self.output.queue.drop_unplaced();
            }
        }
        self.output.add_text(text);
        self.output.add_events(events);
        is_complete
    }

    /// Releases everything that was held back.
    pub fn end(&mut self) {
        self.output.clear();
        match self.parser.take() {
            Some(parser) => {
                self.closing_tokens.get_or_insert_with(|| parser.closing());
                self.output.add_events(parser.finish());
            }
            None => self.output.add_text(self.decoder.finish()),
        }
        self.output.text += self.output.filter.finish();
        self.output.release_logprobs();
    }

    pub fn stop_text(&self) -> Option<&str> {
        self.output.filter.found()
    }

    /// What the latest call of [`push`](Self::push) or [`end`](Self::end) has released.
    pub fn delta(&self, token: Option<u32>) -> ReplyDelta<'_> {
        let Output { text, reasoning, calls, logprobs, .. } = &self.output;
        ReplyDelta { token, text, reasoning, calls, logprobs }
    }

    pub fn into_closing_tokens(self) -> Result<Vec<u32>> {
        Ok(self.closing_tokens.transpose()?.unwrap_or_default())
    }
}

impl Output {
    fn clear(&mut self) {
        self.text.clear();
        self.reasoning.clear();
        self.calls.clear();
        self.logprobs.clear();
    }

    fn add_text(&mut self, text: &str) {
        if !text.is_empty() {
            self.queue.place_in_text(text.len());
            self.text += self.filter.push(text);
            self.release_logprobs();
        }
    }

    fn add_events(&mut self, events: Vec<Event>) {
        for event in events {
            match event {
                // Nothing after a stop text belongs to the reply.
                _ if self.filter.stopped() => {}
                Event::Content(text) => self.add_text(&text),
                Event::Reasoning(text) => self.reasoning += &text,
                Event::Call { name, arguments, id, .. } => {
                    self.calls.push(ToolCall { name, arguments, id })
                }
                _ => {}
            }
            self.queue.drop_unplaced();
        }
    }

    fn release_logprobs(&mut self) {
        self.logprobs.extend(self.queue.release(self.filter.released()));
    }
}
