//! What a reply needs to know about a model's tokens.

use waste_tokenizer::Tokenizer;

use crate::{Model, Sampling};

/// The tokens of a model. Tests implement this for a list of words.
pub(crate) trait Vocabulary: Sync {
    /// The number of logits.
    fn size(&self) -> usize;
    /// Whether the model ends a text with this token.
    fn is_eos(&self, id: u32) -> bool;
    fn tokenizer(&self) -> Option<&Tokenizer>;

    /// How tokens are chosen unless the caller says otherwise.
    fn sampling(&self) -> Sampling {
        Sampling::new()
    }

    /// The bytes of a token. There are none if the model has no tokenizer.
    fn token_bytes(&self, id: u32) -> &[u8] {
        self.tokenizer().and_then(|tokenizer| tokenizer.token_bytes(id)).unwrap_or_default()
    }
}

impl Vocabulary for Model {
    fn size(&self) -> usize {
        self.manifest().model().vocab
    }

    fn is_eos(&self, id: u32) -> bool {
        Model::is_eos(self, id)
    }

    fn sampling(&self) -> Sampling {
        Model::sampling(self)
    }

    fn tokenizer(&self) -> Option<&Tokenizer> {
        self.tokenizer.as_deref()
    }
}
