//! What an indexer can have chosen, against which the choices in a stored pause are checked.

/// The things that an indexer chooses from: groups of keys, of which the last may be incomplete.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ChoiceUnit {
    /// The positions that a key stands for.
    pub stride: usize,
    /// The keys in a group.
    pub keys: usize,
}

/// A buffer that has for each token a count, and then so many units in ascending order.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ChoiceBuffer {
    /// The numbers of one token.
    pub width: usize,
    /// It is `None` until a layer has filled the buffer, and until then no layer reads it.
    pub unit: Option<ChoiceUnit>,
}

impl ChoiceBuffer {
    /// Whether `row` could be the choice of the token at `position`.
    pub fn allows(self, position: usize, row: &[u32]) -> bool {
        let Some(ChoiceUnit { stride, keys }) = self.unit else { return true };
        let seen = ((position + 1) / stride).div_ceil(keys);
        row[1..].get(..row[0] as usize).is_some_and(|units| {
            units.is_sorted_by(|a, b| a < b)
                && units.last().map_or(seen == 0, |&last| (last as usize) < seen)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_chooses_some_of_what_it_sees_in_order() {
        let buffer = ChoiceBuffer { width: 3, unit: Some(ChoiceUnit { stride: 2, keys: 2 }) };
        assert!(buffer.allows(0, &[0, 9, 9]) && buffer.allows(9, &[2, 0, 2]));
        for row in [[3, 0, 1], [0, 0, 0], [2, 1, 1], [2, 2, 1], [2, 0, 3]] {
            assert!(!buffer.allows(9, &row), "{row:?}");
        }
    }
}
