//! Kimi K3's replies: nested elements, whose headers lie between control tokens.

use serde_json::Value;

use super::{Event, Syntax};
use crate::Segment;
use crate::json::{self, Member};
use crate::request::xtml::{closing, opening};

pub(super) struct Xtml {
    /// The ids that open a header, start a closing one, and end either.
    markers: [u32; 3],
    /// The header being collected, and whether it opens an element.
    header: Option<(bool, String)>,
    stack: Vec<Element>,
}

#[derive(Default)]
struct Element {
    name: String,
    attributes: Vec<(String, String)>,
    /// The text of an argument or a `json` element.
    text: String,
    /// What a call has been given.
    arguments: Vec<Member>,
    json: Option<String>,
}

impl Element {
    fn new(header: &str) -> Self {
        let (name, mut rest) = header.trim().split_once(' ').unwrap_or((header.trim(), ""));
        let mut attributes = Vec::new();
        while let Some((key, after)) = rest.split_once('=') {
            let (value, end) = after.strip_prefix('"').map_or((after, ' '), |quoted| (quoted, '"'));
            let (value, tail) = value.split_once(end).unwrap_or((value, ""));
            let key = key.split_whitespace().next_back().unwrap_or_default();
            attributes.push((key.to_owned(), value.replace("&quot;", "\"").replace("&amp;", "&")));
            rest = tail;
        }
        Self { name: name.to_owned(), attributes, ..Self::default() }
    }

    fn attribute(&self, name: &str) -> Option<&str> {
        self.attributes.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    fn holds_value(&self) -> bool {
        self.name == "argument" || self.name == "json"
    }

    /// An argument's value as JSON.
    fn value(&self) -> String {
        let typed = match self.attribute("type") {
            Some("string") => None,
            Some("null") => Some("null".to_owned()),
            Some("boolean") => {
                Some(self.text.trim().to_ascii_lowercase()).filter(|w| w == "true" || w == "false")
            }
            _ => json::respell(&self.text),
        };
        typed.unwrap_or_else(|| Value::from(self.text.as_str()).to_string())
    }
}

impl Xtml {
    pub fn new(markers: [u32; 3], thinking: bool) -> Self {
        let stack = ["message", if thinking { "think" } else { "response" }].map(Element::new);
        Self { markers, header: None, stack: stack.into() }
    }

    /// Closes all but the outer `depth` elements.
    fn close(&mut self, depth: usize, out: &mut Vec<Event>) {
        while self.stack.len() > depth {
            let Some(element) = self.stack.pop() else { return };
            let call = self.stack.iter_mut().rfind(|outer| outer.name == "call");
            match (element.name.as_str(), call, element.attribute("key")) {
                ("argument", Some(call), Some(key)) => {
                    call.arguments.push(Member { key: key.to_owned(), value: element.value() });
                }
                ("json", Some(call), _) => call.json = Some(element.text),
                ("call", ..) => {
                    let name = element.attribute("tool").unwrap_or_default().to_owned();
                    let arguments =
                        element.json.unwrap_or_else(|| json::object(&element.arguments));
                    out.extend((!name.is_empty()).then_some(Event::Call { name, arguments }));
                }
                _ => {}
            }
        }
    }
}

impl Syntax for Xtml {
    fn text(&mut self, text: &str, out: &mut Vec<Event>) {
        if let Some((_, header)) = &mut self.header {
            return header.push_str(text);
        }
        if let Some(element) = self.stack.iter_mut().rfind(|element| element.holds_value()) {
            return element.text.push_str(text);
        }
        match self.stack.last().map(|element| element.name.as_str()) {
            Some("think") => out.push(Event::Reasoning(text.into())),
            Some("tools" | "call") => {}
            _ => out.push(Event::Content(text.into())),
        }
    }

    fn control(&mut self, id: u32, out: &mut Vec<Event>) -> bool {
        let [open, close, separator] = self.markers;
        if id == open || id == close {
            self.header = Some((id == open, String::new()));
        } else if let Some((opens, header)) = self.header.take_if(|_| id == separator) {
            let element = Element::new(&header);
            let is_meant = |other: &Element| element.name.is_empty() || other.name == element.name;
            if opens {
                self.stack.push(element);
            } else if let Some(depth) = self.stack.iter().rposition(is_meant) {
                self.close(depth, out);
            }
        }
        self.markers.contains(&id)
    }

    fn end(&mut self, is_complete: bool, out: &mut Vec<Event>) {
        if is_complete && !self.stack.iter().any(Element::holds_value) {
            self.close(0, out);
        }
    }

    fn closing(&self) -> Vec<Segment> {
        let close = |element: &Element| match element.name.as_str() {
            // Every turn has a response, if only an empty one.
            "think" => [closing("think"), opening("response", &[]), closing("response")].concat(),
            name => closing(name),
        };
        self.stack.iter().rev().flat_map(close).collect()
    }
}
