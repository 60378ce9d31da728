//! Granite's replies: text, or a marker and a JSON list of calls.
//!
//! The model often leaves the marker out, or writes a tag of an earlier Granite in its place. So a
//! reply that is nothing but calls of declared tools counts too.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::{Event, Syntax};
use crate::json;
use crate::request::GRANITE_TAGS;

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

    /// What follows a tag at the start.
    fn tagged(&self) -> Option<&str> {
        GRANITE_TAGS.iter().find_map(|tag| self.held.trim_start().strip_prefix(tag))
    }

    fn calls(&self) -> Option<Vec<Event>> {
        let event = |Call { name, arguments }| {
            let text = arguments.as_ref().map_or("{}", |raw| raw.get());
            // The object is sometimes inside a string.
            let arguments = serde_json::from_str(text).ok().or_else(|| json::respell(text))?;
            let is_known = self.place == Place::Marked || self.tools.contains(&name);
            (is_known && !name.is_empty()).then_some(Event::Call { name, arguments })
        };
        let text = self.tagged().unwrap_or(&self.held);
        let one = |_| serde_json::from_str(text).map(|call| vec![call]);
        let calls: Vec<Call> = serde_json::from_str(text).or_else(one).ok()?;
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
        let start = self.held.trim_start();
        let may_be_list =
            start.chars().filter(|c| !c.is_whitespace()).zip(['[', '{']).all(|(a, b)| a == b);
        let may_be_tag =
            GRANITE_TAGS.iter().any(|tag| tag.starts_with(start) || start.starts_with(tag));
        if self.place == Place::Unmarked && !may_be_list && !may_be_tag {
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
            None if !is_complete && (self.place == Place::Marked || self.tagged().is_some()) => {}
            None => self.release(out),
        }
        self.held.clear();
    }
}
