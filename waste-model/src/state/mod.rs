//! The state of one sequence of tokens. It is plain data, apart from the model's weights.

mod bytes;
mod identity;
mod image;
mod layer;
mod segment;
mod session;

pub(crate) use self::identity::Identity;
pub use self::image::Image;
pub(crate) use self::image::{ImageEmbeddings, PLACEHOLDER};
pub(crate) use self::layer::LayerState;
pub use self::segment::{Logits, Segment};
pub use self::session::Session;
pub(crate) use self::session::{Pause, StateSnapshot, token_list};
