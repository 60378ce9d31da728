//! Turns in which the model thinks before it answers.

use std::ops::ControlFlow;

use serde_json::{Value, json};
use waste_tokenizer::{Event, Request, Tokenizer};

use crate::{Finish, Generation, Piece, Reply, Result, StopFilter};

type OnPiece<'a> = &'a mut dyn FnMut(Piece) -> ControlFlow<()>;

#[derive(Debug)]
pub(super) struct Thinking {
    effort: Option<String>,
    /// What the last reply lacks of its ending.
    closing: Vec<u32>,
}

impl Thinking {
    pub fn new(tokenizer: &Tokenizer, effort: Option<&str>) -> Result<Self> {
        let thinking = Self { effort: effort.map(str::to_owned), closing: Vec::new() };
        thinking.prompt(tokenizer, None, Vec::new(), "", &[]).map(|_| thinking)
    }

    /// The same, after a reply that is whole.
    pub fn closed(self) -> Self {
        Self { closing: Vec::new(), ..self }
    }

    pub fn to_json(&self) -> Value {
        json!({"effort": self.effort, "closing": self.closing})
    }

    pub fn from_json(json: &Value) -> Option<Self> {
        let closing = serde_json::from_value(json["closing"].clone()).ok()?;
        Some(Self { effort: json["effort"].as_str().map(Into::into), closing })
    }

    /// The tokens that follow `earlier` to add a turn of the user, with the markup of its `images`.
    pub fn prompt(
        &self,
        tokenizer: &Tokenizer,
        system: Option<&str>,
        images: Vec<String>,
        text: &str,
        earlier: &[u32],
    ) -> Result<Vec<u32>> {
        let (system, effort, closing) = match earlier {
            [] => (system, self.effort.as_deref(), &[][..]),
            _ => (None, None, &self.closing[..]),
        };
        let parts = images.iter().map(|_| json!({"type": "image"}));
        let parts: Vec<_> = parts.chain([json!({"type": "text", "text": text})]).collect();
        let system = system.map(|text| json!({"role": "system", "content": text}));
        let user = json!({"role": "user", "content": parts});
        let messages: Vec<_> = system.into_iter().chain([user]).collect();
        let request = json!({"messages": messages, "thinking": true, "thinking_effort": effort});
        Ok([closing, tokenizer.render(&Request::new(&request).images(images))?.ids()].concat())
    }

    /// Runs `generate`, and parts its tokens into thoughts and answer.
    pub fn reply(
        &mut self,
        tokenizer: &Tokenizer,
        mut generation: Generation,
        mut on_piece: impl FnMut(Piece) -> ControlFlow<()>,
        generate: impl FnOnce(&Generation, OnPiece) -> Result<Reply>,
    ) -> Result<Reply> {
        let filter = StopFilter::new(&std::mem::take(&mut generation.stop_texts));
        let mut parts = Parts { filter, text: String::new(), reasoning: String::new() };
        let mut parser = tokenizer.reply_parser(&Request::new(&json!({"thinking": true})));
        let reply = generate(&generation, &mut |piece| {
            let Some(token) = piece.token else { return ControlFlow::Continue(()) };
            on_piece(parts.add(Some(token), parser.push(token)))?;
            let is_over = parser.is_complete() || parts.filter.stopped();
            if is_over { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })?;
        self.closing = parser.closing()?;
        let ending = parser.is_complete().then_some(Finish::StopId);
        let last = parts.add(None, parser.finish());
        if !last.text.is_empty() || !last.reasoning.is_empty() {
            // Nothing is left to stop.
            let _ = on_piece(last);
        }
        let Parts { filter, text, reasoning } = parts;
        let finish =
            filter.stopped().then_some(Finish::StopText).or(ending).unwrap_or(reply.finish);
        Ok(Reply { text, reasoning, finish, ..reply })
    }
}

struct Parts {
    filter: StopFilter,
    text: String,
    reasoning: String,
}

impl Parts {
    /// Without a token, the reply ends.
    fn add(&mut self, token: Option<u32>, events: Vec<Event>) -> Piece<'_> {
        let (text, reasoning) = (self.text.len(), self.reasoning.len());
        for event in events {
            match event {
                Event::Reasoning(more) => self.reasoning += &more,
                Event::Content(more) => self.text += self.filter.push(&more),
                _ => {}
            }
        }
        if token.is_none() {
            self.text += self.filter.finish();
        }
        Piece { token, text: &self.text[text..], reasoning: &self.reasoning[reasoning..] }
    }
}
