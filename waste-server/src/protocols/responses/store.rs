//! The latest responses, which later requests may build on. They are kept in RAM, up to a limit.

use std::collections::{HashMap, VecDeque};
use std::iter::once;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde_json::Value;

use super::json_parts;
use crate::protocols::protocol::{JsonParts, Listing};

/// What the id of a response starts with.
pub(super) const RESPONSE_ID: &str = "resp_";
/// What the id of each kind of output item starts with.
pub(super) const REASONING_ID: &str = "rs_";
pub(super) const MESSAGE_ID: &str = "msg_";
pub(super) const FUNCTION_CALL_ID: &str = "fc_";
pub(super) const CUSTOM_CALL_ID: &str = "ctc_";

/// The memory that a record or an entry takes besides its text: its id, and its place in the tables.
const OVERHEAD_BYTES: usize = 384;

/// Whether a body may name something that is stored, and so stand for far more text than it has.
pub(crate) fn may_name_stored(body: &[u8]) -> bool {
    let prefixes = [RESPONSE_ID, REASONING_ID, MESSAGE_ID, FUNCTION_CALL_ID, CUSTOM_CALL_ID];
    let is_id = |text: &[u8]| prefixes.iter().any(|prefix| text.starts_with(prefix.as_bytes()));
    body.split(|&byte| byte == b'"').any(is_id)
}

/// JSON text that several records may share, such as an item of their conversation.
#[derive(Hash, PartialEq, Eq)]
pub(super) struct Entry {
    /// The id under which a request can refer to it. Only the server's own output items have one.
    id: Option<String>,
    pub text: Box<str>,
}

impl Entry {
    pub fn new(id: Option<String>, text: String) -> Arc<Self> {
        Arc::new(Self { id, text: text.into() })
    }

    pub fn to_json(&self) -> Value {
        // Each entry has been written from a value that was within the limit on nesting.
        serde_json::from_str(&self.text).expect("stored JSON is valid")
    }

    /// Its text, which is copied only when it is about to be sent.
    fn parts(self: &Arc<Self>) -> JsonParts {
        Box::new(once(self.clone()).map(|entry| entry.text.to_string()))
    }

    pub fn bytes(&self) -> usize {
        OVERHEAD_BYTES + self.text.len()
    }
}

/// A finished response, with the whole conversation that led to it.
pub(super) struct Record {
    pub id: String,
    /// The members of the response that are its own, as JSON text without braces.
    pub head: String,
    /// In the same form, the members that the responses of one conversation tend to repeat.
    pub settings: Arc<Entry>,
    /// The items of the input, and then those of the output.
    pub items: Vec<Arc<Entry>>,
    pub input_len: usize,
}

impl Record {
    /// The response, as its client got it but without log probabilities.
    pub fn listing(&self) -> Listing {
        let output = &self.items[self.input_len..];
        let head = format!("{{{},", self.head);
        let entries = output.iter().chain([&self.settings]);
        let bytes = head.len() + entries.map(|entry| entry.bytes()).sum::<usize>();
        let items = json_parts::list(output.iter().map(Entry::parts));
        let parts = once(head).chain(self.settings.parts()).chain([r#","output":"#.into()]);
        Listing { bytes, parts: Box::new(parts.chain(items).chain(["}".into()])) }
    }

    fn entries(&self) -> impl Iterator<Item = &Arc<Entry>> {
        self.items.iter().chain([&self.settings])
    }

    /// Its memory, without that of its entries.
    fn own_bytes(&self) -> usize {
        OVERHEAD_BYTES + self.head.capacity() + size_of::<Arc<Entry>>() * self.items.capacity()
    }
}

#[derive(Default)]
pub(super) struct Store(Mutex<Contents>);

#[derive(Default)]
struct Contents {
    /// The least recently used record is the first.
    records: VecDeque<Arc<Record>>,
    /// Each distinct entry, with the number of times that the records hold it. So a history takes its
    /// memory once, however many steps have sent it.
    entries: HashMap<Arc<Entry>, usize>,
    items_by_id: HashMap<String, Arc<Entry>>,
    bytes: usize,
}

impl Store {
    /// Adds a record, and evicts others until all take at most `limit` bytes. A record that is over
    /// the limit by itself is not kept, and evicts nothing.
    pub fn insert(&self, mut record: Record, limit: usize) {
        record.items.shrink_to_fit();
        record.head.shrink_to_fit();
        if record.own_bytes() + record.entries().map(|entry| entry.bytes()).sum::<usize>() > limit {
            return;
        }
        let mut contents = self.lock();
        for entry in record.items.iter_mut().chain([&mut record.settings]) {
            contents.hold(entry);
        }
        contents.bytes += record.own_bytes();
        contents.records.push_back(record.into());
        while contents.bytes > limit {
            contents.remove(0);
        }
    }

    /// Finds a record, which then counts as the most recently used.
    pub fn get(&self, id: &str) -> Option<Arc<Record>> {
        let mut contents = self.lock();
        let place = contents.find(id)?;
        let record = contents.records.remove(place)?;
        contents.records.push_back(record.clone());
        Some(record)
    }

    /// Finds an output item. It is there as long as the conversation of any record has it.
    pub fn item(&self, id: &str) -> Option<Arc<Entry>> {
        self.lock().items_by_id.get(id).cloned()
    }

    /// Removes a record, and returns whether there was one.
    pub fn delete(&self, id: &str) -> bool {
        let mut contents = self.lock();
        contents.find(id).map(|place| contents.remove(place)).is_some()
    }

    fn lock(&self) -> MutexGuard<'_, Contents> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Contents {
    fn find(&self, id: &str) -> Option<usize> {
        self.records.iter().rposition(|record| record.id == id)
    }

    /// Counts one more use of an entry. If an equal one is held already, that takes its place.
    fn hold(&mut self, entry: &mut Arc<Entry>) {
        match self.entries.get_key_value(entry) {
            Some((held, _)) => *entry = held.clone(),
            None => {
                self.bytes += entry.bytes();
                self.items_by_id.extend(entry.id.clone().map(|id| (id, entry.clone())));
            }
        }
        *self.entries.entry(entry.clone()).or_default() += 1;
    }

    fn remove(&mut self, place: usize) {
        let record = self.records.remove(place).expect("the place of a record");
        self.bytes -= record.own_bytes();
        for entry in record.entries() {
            let uses = self.entries.get_mut(entry).expect("a record's entries are held");
            *uses -= 1;
            if *uses == 0 {
                self.entries.remove(entry);
                self.bytes -= entry.bytes();
                if let Some(id) = &entry.id {
                    self.items_by_id.remove(id);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A record whose items have 1,000 bytes each, and their names as ids.
    fn record(id: &str, items: &[&str]) -> Record {
        let item = |name: &&str| Entry::new(Some((*name).into()), format!("{name:1000}"));
        let (settings, items) = (Entry::new(None, String::new()), items.iter().map(item).collect());
        Record { id: id.into(), head: String::new(), settings, items, input_len: 0 }
    }

    #[test]
    fn shared_items_count_once_and_outlive_the_record_that_made_them() {
        // It has room for three items and four records, but not for four items and three records.
        const LIMIT: usize = 6500;
        let store = Store::default();
        store.insert(record("first", &["a"]), LIMIT);
        store.insert(record("other", &["x"]), LIMIT);
        store.insert(record("second", &["a", "b"]), LIMIT);
        assert!(store.get("first").is_some());
        store.insert(record("huge", &["h", "i", "j", "k", "l"]), LIMIT);
        assert!(store.get("huge").is_none() && store.item("x").is_some());

        store.insert(record("third", &["a", "b", "c"]), LIMIT);
        assert!(store.lock().bytes <= LIMIT);
        assert!(store.get("other").is_none() && store.item("x").is_none());
        assert!(store.delete("first") && store.delete("second") && store.item("a").is_some());
        assert!(store.delete("third") && !store.delete("third"));
        let contents = store.lock();
        assert_eq!((contents.bytes, contents.entries.len(), contents.items_by_id.len()), (0, 0, 0));
    }
}
