//! The models that are known by a short name, with their sizes and no network.
//!
//! [`entries`] lists them, each with a [`shape`] from which the planner computes every figure.
//! [`names`] finds the model that a user means, and [`survey`] holds them all against this machine.

mod entries;
mod names;
mod shape;
mod survey;

use waste_format::Model;

pub use self::names::resolve_name;
use self::shape::Shape;
pub use self::survey::{Candidate, Survey};
use crate::HubId;

/// A supported model that has a short name.
///
/// ```
/// use waste_convert::CatalogueEntry;
///
/// let entry = CatalogueEntry::named("GPT-OSS").unwrap();
/// assert_eq!((entry.name(), entry.id().name()), ("gpt-oss:20b", "gpt-oss-20b"));
/// assert_eq!(entry.model().layers.len(), 24);
/// ```
#[derive(Clone, Copy, Debug)]
pub struct CatalogueEntry {
    name: &'static str,
    id: &'static str,
    shape: fn() -> Shape,
}

impl CatalogueEntry {
    /// The whole catalogue, from the fewest parameters to the most.
    pub fn all() -> &'static [Self] {
        entries::ENTRIES
    }

    /// The entry of a hub id without a revision, in any letter case.
    pub fn of(id: &HubId) -> Option<&'static Self> {
        Self::all().iter().find(|entry| id.is(Some(entry.id)))
    }

    /// Its short name, such as `qwen3-next:80b` or `kimi-k3`.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The release that the name stands for.
    pub fn id(&self) -> HubId {
        self.id.parse().expect("the catalogue's ids are valid")
    }

    /// A model with the release's sizes, to plan with. **It cannot run the release's weights**, since it
    /// lacks the settings that change no size.
    pub fn model(&self) -> Model {
        (self.shape)().model().expect("the catalogue's shapes are valid")
    }
}
