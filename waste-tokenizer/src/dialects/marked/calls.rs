//! Reads one call, from just after its opening marker.

use std::ops::Range;

use serde_json::Value;

use super::values::ToolSchemas;
use super::{Body, Calls, ValueOpen};
use crate::dialects::parser::Event;
use crate::dialects::scanner::{JsonEnd, Progress, Scanner, flagged};
use crate::json::{self, Member};
use crate::text::Encoder;

/// The markers of [`Calls`], as a scanner finds them in one vocabulary. Absent ones are empty.
#[derive(Default)]
pub(super) struct CallMarkers {
    pub lead: usize,
    pub section_open: String,
    pub section_close: String,
    pub open: String,
    close: String,
    /// The function that reads a JSON body. If there is none, the other fields describe the tags.
    read_json: Option<fn(&str) -> Option<Event>>,
    name: [String; 2],
    key: [String; 2],
    /// The marker before any value, or those before a string and before JSON.
    value_open: [String; 2],
    value_close: String,
    pads_values: bool,
    end: String,
}

impl CallMarkers {
    pub fn new(calls: &Calls, encoder: &Encoder) -> Self {
        let flag = |marker| flagged(encoder, marker);
        let [section_open, section_close] = calls.section.unwrap_or_default().map(flag);
        let (lead, open, close) = (calls.lead, flag(calls.open), flag(calls.close));
        let outer = Self { lead, section_open, section_close, open, close, ..Self::default() };
        match calls.body {
            Body::Json(body) => Self { read_json: Some(body.read), ..outer },
            Body::Tagged(tags) => Self {
                name: tags.name.map(flag),
                key: tags.key.map(flag),
                value_open: match tags.value_open {
                    ValueOpen::Nothing | ValueOpen::LineFeed => ["", ""],
                    ValueOpen::Marker(marker) => [marker, ""],
                    ValueOpen::Typed { string, json } => [string, json],
                }
                .map(flag),
                value_close: flag(tags.value_close),
                pads_values: matches!(tags.value_open, ValueOpen::LineFeed),
                end: flag(tags.end),
                ..outer
            },
        }
    }
}

/// A call that is being read.
pub(super) struct CallReader {
    part: Part,
    /// The position at which the current body, name or key starts.
    start: usize,
    name: String,
    arguments: Vec<Argument>,
    json_end: JsonEnd,
}

/// The part of a call that comes next.
#[derive(Clone, Copy)]
enum Part {
    JsonBody,
    BeforeName,
    Name,
    BetweenArguments,
    Key,
    BeforeValue,
    Value,
    Close,
}

struct Argument {
    key: String,
    value: Range<usize>,
    /// Whether the value is a string, if the syntax says.
    is_string: Option<bool>,
    /// Whether the value has to be JSON, by the syntax or by the schema.
    is_json: bool,
}

/// Evaluates to what a step has found, or else returns its progress.
macro_rules! done {
    ($progress:expr) => {
        match $progress {
            Progress::Done(found) => found,
            Progress::Pending => return Progress::Pending,
            Progress::Mismatch => return Progress::Mismatch,
        }
    };
}

fn or_pending<T>(found: Option<T>) -> Progress<T> {
    found.map_or(Progress::Pending, Progress::Done)
}

impl CallReader {
    pub fn new(scanner: &Scanner, markers: &CallMarkers) -> Self {
        let part = match markers.read_json {
            Some(_) => Part::JsonBody,
            None if markers.name[0].is_empty() => Part::Name,
            None => Part::BeforeName,
        };
        let (start, json_end) = (scanner.cursor(), JsonEnd::default());
        Self { part, start, name: String::new(), arguments: Vec::new(), json_end }
    }

    /// Reads as far as the reply goes.
    pub fn read(
        &mut self,
        scanner: &mut Scanner,
        markers: &CallMarkers,
        schemas: &ToolSchemas,
    ) -> Progress<Event> {
        loop {
            if let Some(end) = done!(self.step(scanner, markers, schemas)) {
                let call = self.call(end, scanner, markers, schemas);
                return call.map_or(Progress::Mismatch, Progress::Done);
            }
        }
    }

    /// Returns the call if the model has ended its reply, and left out only the closing marker.
    pub fn finish(
        &self,
        scanner: &Scanner,
        markers: &CallMarkers,
        schemas: &ToolSchemas,
    ) -> Option<Event> {
        matches!(self.part, Part::JsonBody | Part::Close)
            .then(|| self.call(scanner.end(), scanner, markers, schemas))?
    }

    /// Reads one part. If that was the last, it gives the position at which the body ends.
    fn step(
        &mut self,
        scanner: &mut Scanner,
        markers: &CallMarkers,
        schemas: &ToolSchemas,
    ) -> Progress<Option<usize>> {
        let CallMarkers { open, close, name, key, value_open, value_close, end, .. } = markers;
        self.part = match self.part {
            Part::JsonBody => {
                let found = done!(or_pending(self.json_end.seek(scanner, &[close, open])));
                if found.which == 0 {
                    return Progress::Done(Some(found.start));
                }
                scanner.put_back(&found);
                return Progress::Mismatch;
            }
            Part::BeforeName => {
                done!(scanner.expect(&[&name[0]]));
                Part::Name
            }
            Part::Name => {
                let found = done!(or_pending(scanner.seek(&[&name[1], &key[0], close, open])));
                if found.which > 0 {
                    scanner.put_back(&found);
                }
                self.name = scanner.text(self.start..found.start).trim().into();
                Part::BetweenArguments
            }
            Part::BetweenArguments => match scanner.expect(&[&key[0], end, close]) {
                // Raw text has no escapes, so a closing marker that other text follows is part of it.
                Progress::Mismatch if self.arguments.last().is_some_and(|last| !last.is_json) => {
                    Part::Value
                }
                progress => match done!(progress) {
                    found if found.which == 0 => Part::Key,
                    found if found.which == 1 => Part::Close,
                    found => return Progress::Done(Some(found.start)),
                },
            },
            Part::Key => {
                let found = done!(or_pending(scanner.seek(&[&key[1]])));
                let key = scanner.text(self.start..found.start);
                let is_json = !schemas.may_be_string(&self.name, &key);
                let value = scanner.cursor()..scanner.cursor();
                self.arguments.push(Argument { key, value, is_string: None, is_json });
                if value_open[0].is_empty() { Part::Value } else { Part::BeforeValue }
            }
            Part::BeforeValue => {
                let found = done!(scanner.expect(&[&value_open[0], &value_open[1]]));
                let argument = self.arguments.last_mut().expect("a key precedes a value");
                argument.value.start = scanner.cursor();
                if !value_open[1].is_empty() {
                    argument.is_string = Some(found.which == 0);
                    argument.is_json = found.which == 1;
                }
                Part::Value
            }
            Part::Value => {
                let argument = self.arguments.last_mut().expect("a key precedes a value");
                let found = match argument.is_json {
                    true => self.json_end.seek(scanner, &[value_close]),
                    false => scanner.seek(&[value_close]),
                };
                argument.value.end = done!(or_pending(found)).start;
                Part::BetweenArguments
            }
            Part::Close => return Progress::Done(Some(done!(scanner.expect(&[close])).start)),
        };
        self.start = scanner.cursor();
        Progress::Done(None)
    }

    /// Returns the call whose body ends at `end`, unless it is malformed.
    fn call(
        &self,
        end: usize,
        scanner: &Scanner,
        markers: &CallMarkers,
        schemas: &ToolSchemas,
    ) -> Option<Event> {
        let member = |Argument { key, value, is_string, .. }: &Argument| {
            let text = scanner.text(value.clone());
            let mut text = text.as_str();
            if markers.pads_values {
                text = text.strip_prefix('\n').unwrap_or(text);
                text = text.strip_suffix('\n').unwrap_or(text);
            }
            let json = match is_string {
                Some(true) => None,
                Some(false) => json::respell(text),
                None => schemas.json_value(&self.name, key, text),
            };
            Member {
                key: key.clone(),
                value: json.unwrap_or_else(|| Value::from(text).to_string()),
            }
        };
        let call = match markers.read_json {
            Some(read) => read(&scanner.text(self.start..end))?,
            None => {
                let members: Vec<_> = self.arguments.iter().map(member).collect();
                Event::call(&self.name, json::object(&members))
            }
        };
        matches!(&call, Event::Call { name, .. } if schemas.may_name_tool(name)).then_some(call)
    }
}
