//! The tokens of one sequence.

use std::ops::Deref;

use bytemuck::{cast_slice, cast_slice_mut};
use waste_kernels::PagedBytes;

use super::session::no_memory;
use crate::Result;

const ID_BYTES: usize = size_of::<u32>();

/// A list of tokens that grows in place, without the heap. It takes memory only for its length, however
/// long the context is.
pub(crate) struct TokenList {
    bytes: PagedBytes,
    len: usize,
    /// How far it can grow without moving.
    limit: usize,
}

impl TokenList {
    /// An empty list with addresses for `limit` tokens.
    pub fn new(limit: usize) -> Result<Self> {
        let bytes = PagedBytes::with_limit(ID_BYTES * limit).ok_or_else(|| no_memory(limit))?;
        Ok(Self { bytes, len: 0, limit })
    }

    /// Makes room for `len` tokens in all, unless the system refuses the memory.
    pub fn reserve(&mut self, len: usize) -> Result<()> {
        // A file may hold a conversation that is longer than the context, until turns are dropped.
        if len > self.limit {
            let mut longer = Self::new(len)?;
            longer.extend(self)?;
            *self = longer;
        }
        self.bytes.try_grow(ID_BYTES * len).ok_or_else(|| no_memory(len))
    }

    /// Appends `tokens`. That cannot fail if their room has been reserved.
    pub fn extend(&mut self, tokens: &[u32]) -> Result<()> {
        let end = self.len + tokens.len();
        self.reserve(end)?;
        cast_slice_mut(&mut self.bytes)[self.len..end].copy_from_slice(tokens);
        self.len = end;
        Ok(())
    }

    /// Replaces every token, or fails and changes nothing.
    pub fn replace(&mut self, tokens: &[u32]) -> Result<()> {
        self.reserve(tokens.len())?;
        self.len = 0;
        self.extend(tokens).inspect(|()| self.truncate(tokens.len()))
    }

    /// Keeps at most `len` tokens, and the room for no more.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
        self.bytes.shrink(ID_BYTES * self.len);
    }
}

impl Deref for TokenList {
    type Target = [u32];

    fn deref(&self) -> &[u32] {
        &cast_slice(&self.bytes)[..self.len]
    }
}
