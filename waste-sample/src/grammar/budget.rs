//! The memory that one grammar may take.

use std::fmt;

use llguidance::api::ParserLimits;

/// About the memory of one state of the lexer. A string of bounded length needs a few for each
/// character.
const STATE_BYTES: u64 = 1600;
/// About the memory that the lexer allocates for one unit of its fuel.
const FUEL_BYTES: u64 = 32;
/// llguidance numbers a grammar's symbols with 16 bits, and panics if they do not fit.
pub(super) const MAX_SYMBOLS: usize = 60_000;
/// The most items in one row of the parser. Each optional property that may come next has about four.
pub(super) const MAX_ROW_ITEMS: usize = 8192;

/// The error is the reason for refusing a grammar.
pub(super) type Result<T> = std::result::Result<T, String>;

/// Adds up the estimated cost of compiling a grammar.
///
/// Nothing is ever given back, and steps that are slow but allocate little pay too. So the limit on
/// memory also bounds the time.
pub(super) struct Budget {
    limit: u64,
    spent: u64,
}

impl Budget {
    pub fn new(limit: u64) -> Self {
        Self { limit, spent: 0 }
    }

    pub fn limit(&self) -> u64 {
        self.limit
    }

    pub fn spent(&self) -> u64 {
        self.spent
    }

    pub fn spend(&mut self, bytes: u64) -> Result<()> {
        self.spent = self.spent.saturating_add(bytes);
        match self.spent <= self.limit {
            true => Ok(()),
            false => Err(format!("it is too large to compile within {}", MemoryLimit(self.limit))),
        }
    }
}

/// Names the limit on memory in an error.
pub(super) struct MemoryLimit(pub u64);

impl fmt::Display for MemoryLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the limit of {:.1} MiB of memory for a grammar", self.0 as f64 / 1048576.0)
    }
}

/// llguidance's own limits, which cover the work that cannot be estimated from a grammar's text.
pub(super) fn parser_limits(bytes: u64) -> ParserLimits {
    let defaults = ParserLimits::default();
    ParserLimits {
        max_items_in_row: MAX_ROW_ITEMS,
        max_grammar_size: MAX_SYMBOLS,
        max_lexer_states: (bytes / STATE_BYTES) as usize,
        initial_lexer_fuel: defaults.initial_lexer_fuel.min(bytes / FUEL_BYTES),
        verbose_errors: false,
        ..defaults
    }
}
