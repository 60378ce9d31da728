//! Kimi-Linear's replies: text, then a section of calls.

use super::{Event, Syntax};

pub(super) struct Kimi {
    /// As in [`Dialect::Kimi`](crate::request::Dialect::Kimi).
    markers: [u32; 5],
    place: Place,
}

enum Place {
    Content,
    BetweenCalls,
    Id(String),
    Arguments { id: String, text: String },
}

impl Kimi {
    pub fn new(markers: [u32; 5]) -> Self {
        Self { markers, place: Place::Content }
    }
}

/// The name in `functions.NAME:n`.
fn name(id: &str) -> &str {
    let id = id.trim().strip_prefix("functions.").unwrap_or(id.trim());
    id.rsplit_once(':').filter(|(_, n)| n.parse::<u64>().is_ok()).map_or(id, |(name, _)| name)
}

impl Syntax for Kimi {
    fn text(&mut self, text: &str, out: &mut Vec<Event>) {
        match &mut self.place {
            Place::Content => out.push(Event::Content(text.into())),
            Place::BetweenCalls => {}
            Place::Id(held) | Place::Arguments { text: held, .. } => held.push_str(text),
        }
    }

    fn control(&mut self, marker: u32, out: &mut Vec<Event>) -> bool {
        let [_, call_begin, arguments_begin, call_end, calls_end] = self.markers;
        if !self.markers.contains(&marker) {
            return false;
        }
        self.place = match std::mem::replace(&mut self.place, Place::BetweenCalls) {
            _ if marker == call_begin => Place::Id(String::new()),
            _ if marker == calls_end => Place::Content,
            Place::Id(id) if marker == arguments_begin => {
                Place::Arguments { id, text: String::new() }
            }
            Place::Arguments { id, text } if marker == call_end && !name(&id).is_empty() => {
                let arguments = if text.trim().is_empty() { "{}".into() } else { text };
                out.push(Event::Call { name: name(&id).into(), arguments });
                Place::BetweenCalls
            }
            _ => Place::BetweenCalls,
        };
        true
    }

    fn end(&mut self, _: bool, _: &mut Vec<Event>) {}
}
