//! Puts the model's own tokens back into the histories that clients send.
//!
//! A reply comes back as text and JSON, which seldom render to the very tokens that the model wrote.
//! The client may have respelled a call or dropped the thoughts, and the model may have spelled either
//! in its own way. One token that differs would cost the rest of the reply, or all of it where state
//! cannot rewind. So the server keeps its recent replies ([`store`], [`journal`]), and a turn of a later
//! prompt that says the same as one of them ([`meaning`]) gets that reply's tokens ([`splice`]).
//!
//! A reply is found only by a digest of everything that the model had seen when it wrote it. So it can
//! enter only the prompt of a client that has sent all of that itself.

mod journal;
mod meaning;
mod splice;
mod store;

use sha2::{Digest as _, Sha256};
use waste_model::Sampling;
use waste_model::tokenizer::Tokenizer;
use waste_model::vision::Picture;

pub(crate) use self::meaning::DROPPED_THOUGHT;
pub(crate) use self::splice::Splicer;
pub(crate) use self::store::ReplyStore;

type Digest = [u8; 32];

/// The prompt that a reply follows.
#[derive(Clone, PartialEq)]
pub(crate) struct Origin {
    /// The digest of its tokens, up to its last control token.
    prompt: Digest,
    /// The tokens after that. A later prompt may merge them with the start of the reply.
    opening: Vec<u32>,
    /// The number of its images.
    images: usize,
    /// The digest of its [`Context`].
    context: Digest,
}

/// A reply that the model has written.
#[derive(PartialEq)]
struct Reply {
    origin: Origin,
    /// Its tokens, including the one that ended it, if any did.
    tokens: Vec<u32>,
}

/// What puts words into a reply besides the tokens of its prompt: the bias of tokens, and the images.
/// It holds a digest for each number of images.
pub(crate) struct Context(Vec<Digest>);

impl Context {
    pub fn new(sampling: &Sampling, pictures: &[Picture]) -> Self {
        let mut hasher = Sha256::new();
        hasher.update(format!("{:?}", sampling.logit_bias));
        let mut digests = vec![hasher.clone().finalize().into()];
        for picture in pictures {
            hasher.update(format!("{:?}", picture.grid()));
            hasher.update(picture.samples());
            digests.push(hasher.clone().finalize().into());
        }
        Self(digests)
    }

    /// Whether a reply was written in this context, or in the part of it before some image.
    fn admits(&self, origin: &Origin) -> bool {
        self.0.get(origin.images) == Some(&origin.context)
    }
}

impl Origin {
    /// Describes a `prompt` in which each image still has one placeholder.
    pub fn new(
        store: &ReplyStore,
        tokenizer: &Tokenizer,
        prompt: &[u32],
        context: &Context,
    ) -> Self {
        let last_control = prompt.iter().rposition(|&id| tokenizer.is_control(id));
        let (before, opening) = prompt.split_at(last_control.map_or(0, |at| at + 1));
        let images = context.0.len() - 1;
        let prompt = store.hasher().with(before).digest();
        Self { prompt, opening: opening.into(), images, context: context.0[images] }
    }

    /// The memory that it holds.
    pub fn bytes(&self) -> usize {
        4 * self.opening.len()
    }
}

/// Computes the digest of a prompt piece by piece.
#[derive(Clone)]
struct PromptHasher(Sha256);

impl PromptHasher {
    fn with(mut self, tokens: &[u32]) -> Self {
        tokens.iter().for_each(|token| self.0.update(token.to_le_bytes()));
        self
    }

    fn digest(&self) -> Digest {
        self.0.clone().finalize().into()
    }
}
