//! Maps ids to bytes and bytes to ids, without an allocation per token.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};

/// A list of byte strings in one buffer. The limit on file sizes keeps offsets within 32 bits.
#[derive(Default)]
pub(crate) struct Strings {
    bytes: Vec<u8>,
    ends: Vec<u32>,
}

impl Strings {
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn push(&mut self, string: impl IntoIterator<Item = u8>) {
        self.bytes.extend(string);
        self.ends.push(self.bytes.len() as u32);
    }

    pub fn get(&self, index: usize) -> &[u8] {
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.bytes[start as usize..self.ends[index] as usize]
    }
}

/// Every token's bytes, and an index of the ordinary ones. An unused id has no bytes.
pub(crate) struct Vocab {
    tokens: Strings,
    ordinary: HashTable<u32>,
    hasher: DefaultHashBuilder,
}

impl Vocab {
    /// Tokens that are found only by name stay out of the index, so no lookup of text can find one.
    pub fn new(tokens: Strings, is_named_only: impl Fn(u32) -> bool) -> Self {
        let hasher = DefaultHashBuilder::default();
        let mut ordinary = HashTable::with_capacity(tokens.len());
        let bytes = |id: u32| tokens.get(id as usize);
        let hash = |&id: &u32| hasher.hash_one(bytes(id));
        for id in (0..tokens.len() as u32).filter(|&id| !is_named_only(id) && !bytes(id).is_empty())
        {
            ordinary.entry(hash(&id), |&other| bytes(other) == bytes(id), hash).insert(id);
        }
        Self { tokens, ordinary, hasher }
    }

    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    pub fn bytes(&self, id: u32) -> &[u8] {
        self.tokens.get(id as usize)
    }

    /// The ordinary token that has exactly these bytes.
    pub fn find(&self, bytes: &[u8]) -> Option<u32> {
        self.ordinary.find(self.hasher.hash_one(bytes), |&id| self.bytes(id) == bytes).copied()
    }
}
