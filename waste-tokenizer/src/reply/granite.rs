//! Granite's replies: text, or a marker and a JSON list of calls.
//!
//! With a system turn of the caller's own, the model is not told of the marker and often leaves it
//! out. So a reply that is nothing but a list of calls of declared tools counts too.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::{Event, Syntax};
use crate::json;

pub(super) struct Granite {
    marker: u32,
    tools: Vec<String>,
    place: Place,
    held: String,
}

#[derive(PartialEq)]
enum Place {
    /// At the start of a reply, for as long as it may be a list of calls.
    Unmarked,
    Marked,
    Content,
}

#[derive(Deserialize)]
struct Call {
    name: String,
    arguments: Option<Box<RawValue>>,
}

impl Granite {
    pub fn new(marker: u32, tools: Vec<String>) -> Self {
        let place = if tools.is_empty() { Place::Content } else { Place::Unmarked };
        Self { marker, tools, place, held: String::new() }
    }

    fn calls(&self) -> Option<Vec<Event>> {
        let event = |Call { name, arguments }| {
            let text = arguments.as_ref().map_or("{}", |raw| raw.get());
            // The object is sometimes inside a string.
            let arguments = serde_json::from_str(text).ok().or_else(|| json::respell(text))?;
            let is_known = self.place == Place::Marked || self.tools.contains(&name);
            (is_known && !name.is_empty()).then_some(Event::Call { name, arguments })
        };
        let calls: Vec<Call> = serde_json::from_str(&self.held).ok()?;
        calls.into_iter().map(event).collect::<Option<Vec<_>>>().filter(|calls| !calls.is_empty())
    }

    fn release(&mut self, out: &mut Vec<Event>) {
        if !self.held.is_empty() {
            out.push(Event::Content(std::mem::take(&mut self.held)));
        }
    }
}

impl Syntax for Granite {
    fn text(&mut self, text: &str, out: &mut Vec<Event>) {
        self.held.push_str(text);
        let start = self.held.chars().filter(|c| !c.is_whitespace());
        if self.place == Place::Unmarked && start.zip(['[', '{']).any(|(found, due)| found != due) {
            self.place = Place::Content;
        }
        if self.place == Place::Content {
            self.release(out);
        }
    }

    fn control(&mut self, id: u32, out: &mut Vec<Event>) -> bool {
        if id == self.marker {
            self.end(true, out);
            self.place = Place::Marked;
        }
        id == self.marker
    }

    fn end(&mut self, is_complete: bool, out: &mut Vec<Event>) {
        match self.calls() {
            Some(calls) => out.extend(calls),
            // Half a call is neither a call nor an answer.
            None if self.place == Place::Marked && !is_complete => {}
            None => self.release(out),
        }
        self.held.clear();
    }
}
