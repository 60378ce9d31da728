//! Filling in the middle of a text, with the tokens that a model has for that.

use waste_model::tokenizer::{Mode, Tokenizer};

/// How some vocabularies spell the tokens that go before the prefix, the suffix and the middle.
struct Spelling {
    markers: [&'static str; 3],
    /// Whether the models were trained with a BOS token before the first marker.
    needs_bos: bool,
}

const SPELLINGS: [Spelling; 4] = [
    // Granite 3 and MiniMax
    Spelling { markers: ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"], needs_bos: false },
    // Qwen
    Spelling { markers: ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"], needs_bos: false },
    // GLM
    Spelling {
        markers: ["<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"],
        needs_bos: false,
    },
    // DeepSeek
    Spelling {
        markers: ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"], needs_bos: true
    },
];

/// Padding and the starts of other files, which a model may write where the middle ends.
const SEPARATORS: [&str; 6] =
    ["<fim_pad>", "<filename>", "<reponame>", "<|fim_pad|>", "<|file_sep|>", "<|repo_name|>"];

/// A model's tokens for filling in the middle.
pub(super) struct Infill {
    bos: Option<u32>,
    markers: [u32; 3],
    /// The tokens that end the middle, besides those that end any text.
    pub stop_ids: Vec<u32>,
}

impl Infill {
    /// Finds the tokens, if the vocabulary has them.
    pub fn of(tokenizer: &Tokenizer) -> Option<Self> {
        // Some vocabularies have these as added words, and not as control tokens.
        let id = |name: &str| match tokenizer.encode(name, Mode::Markup).ok()?[..] {
            [id] => Some(id),
            _ => None,
        };
        SPELLINGS.iter().find_map(|spelling| {
            let [prefix, suffix, middle] = spelling.markers.map(id);
            let markers = [prefix?, suffix?, middle?];
            Some(Self {
                bos: tokenizer.bos_id().filter(|_| spelling.needs_bos),
                markers,
                stop_ids: SEPARATORS.into_iter().filter_map(id).chain(markers).collect(),
            })
        })
    }

    /// The prompt that asks for the text between `prefix` and `suffix`.
    pub fn prompt(&self, prefix: &[u32], suffix: &[u32]) -> Vec<u32> {
        let [before, between, after] = self.markers;
        [self.bos.as_slice(), &[before], prefix, &[between], suffix, &[after]].concat()
    }
}
