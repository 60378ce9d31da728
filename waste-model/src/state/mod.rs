//! The state of one sequence of tokens. It is plain data, apart from the model's weights.

mod bytes;
mod choices;
mod digest;
mod footprint;
mod identity;
mod image;
mod layer;
mod part;
mod pause;
mod room;
mod segment;
mod session;
mod shape;
mod stash;
pub(crate) mod texts;
mod tokens;

pub(crate) use self::choices::{ChoiceBuffer, ChoiceUnit};
pub(crate) use self::digest::{Digest, FileVersion, ImagePlace, RunDigests, digest_of};
pub(crate) use self::footprint::{Footprint, SessionLoan};
pub(crate) use self::identity::Identity;
pub use self::image::Image;
pub(crate) use self::image::{ImageEmbeddings, PLACEHOLDER};
pub(crate) use self::layer::{LayerState, SpanState};
pub(crate) use self::part::PartState;
pub use self::segment::{Logits, Segment};
pub use self::session::Session;
pub(crate) use self::session::{Pause, StateSnapshot};
pub(crate) use self::shape::{LayerShape, Part, PartShape};
pub(crate) use self::stash::Stash;
pub(crate) use self::tokens::TokenList;
