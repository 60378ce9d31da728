//! Parses Kimi K3's replies, which are nested elements whose headers lie between control tokens.

use serde_json::Value;

use super::{KimiK3, closing, opening};
use crate::chat::Segment;
use crate::dialects::parser::{DialectParser, Event};
use crate::json::{self, Member};

pub(super) struct Parser {
    markers: KimiK3,
    /// The header that is being read, if the parser is inside one.
    header: Option<Header>,
    /// The elements that are open, outermost first.
    stack: Vec<Element>,
}

/// The text between an opening or closing marker and the separator.
struct Header {
    opens: bool,
    text: String,
}

#[derive(Default)]
struct Element {
    name: String,
    attributes: Vec<(String, String)>,
    /// The text of an argument or a `json` element.
    text: String,
    /// The `argument` elements of a call that have been read so far.
    arguments: Vec<Member>,
    /// The text of a call's `json` element, which takes the place of its arguments.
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

    /// Returns an argument's value as JSON. Text that does not fit its type becomes a string.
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

impl Parser {
    pub fn new(markers: KimiK3, thinking: bool) -> Self {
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
                    out.extend((!name.is_empty()).then_some(Event::call(name, arguments)));
                }
                _ => {}
            }
        }
    }
}

impl DialectParser for Parser {
    fn text(&mut self, text: &str, out: &mut Vec<Event>) {
        if let Some(header) = &mut self.header {
            return header.text.push_str(text);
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
        let KimiK3 { open, close, separator, .. } = self.markers;
        if id == open || id == close {
            self.header = Some(Header { opens: id == open, text: String::new() });
        } else if let Some(Header { opens, text }) = self.header.take_if(|_| id == separator) {
            let element = Element::new(&text);
            let is_meant = |other: &Element| element.name.is_empty() || other.name == element.name;
            if opens {
                self.stack.push(element);
            } else if let Some(depth) = self.stack.iter().rposition(is_meant) {
                self.close(depth, out);
            }
        }
        [open, close, separator].contains(&id)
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
