//! The whole catalogue, held against this machine.

use rayon::prelude::*;
use waste_format::Manifest;
use waste_model::{Estimate, Fit, Plan};

use super::CatalogueEntry;
use crate::{Options, Result, State, Store, job};

/// A reply of this many tokens a second comes about as fast as it is read.
const READING_SPEED: f64 = 5.0;

/// What each model of the catalogue would take on this machine. It needs no network, and times nothing.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Survey {
    /// Every model, in the catalogue's order.
    pub models: Vec<Candidate>,
    /// The free space on the store's disk, if that is known.
    pub free_bytes: Option<u64>,
}

/// One model of a [`Survey`]. If the store has it, the figures are for the widths that it has there,
/// and otherwise for the default conversion.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Candidate {
    /// Which model it is.
    pub entry: &'static CatalogueEntry,
    /// Its parameters, apart from n-gram tables.
    pub params_total: u64,
    /// The parameters that one token uses.
    pub params_active: u64,
    /// What a conversion reads from the hub.
    pub download_bytes: u64,
    /// The size of its container.
    pub disk_bytes: u64,
    /// Whether the store's disk has room for what it still lacks of that.
    pub fits_disk: bool,
    /// How its memory would be spent.
    pub plan: Plan,
    /// Whether it fits the RAM, and its rough speed.
    pub estimate: Estimate,
    /// How far its conversion is, if the store has it.
    pub state: Option<State>,
}

impl Survey {
    /// Plans every model with `options`, and looks for it in `store`.
    pub fn new(options: &waste_model::Options, store: Option<&Store>) -> Result<Self> {
        let free_bytes = store.and_then(|store| waste_io::free_bytes(store.root()));
        let entries = CatalogueEntry::all().par_iter();
        let models = entries.map(|entry| Candidate::new(entry, options, store, free_bytes));
        Ok(Self { models: models.collect::<Result<_>>()?, free_bytes })
    }

    /// The model that gives a reply soonest: the smallest that fits and is in the store, or else the one
    /// with the smallest download.
    pub fn first_to_try(&self) -> Option<&Candidate> {
        let fitting = self.models.iter().filter(|model| model.fits());
        fitting.min_by_key(|model| (model.state != Some(State::Ready), model.download_bytes))
    }

    /// The model with the most parameters that fits and should reach 5 tokens a second.
    pub fn largest_at_reading_speed(&self) -> Option<&Candidate> {
        let is_fast = |model: &&Candidate| model.estimate.decode >= Some(READING_SPEED);
        let fitting = self.models.iter().filter(|model| model.fits());
        fitting.filter(is_fast).max_by_key(|model| model.params_total)
    }
}

impl Candidate {
    /// Whether both the RAM and the disk are enough.
    pub fn fits(&self) -> bool {
        self.fits_disk && self.estimate.fit != Fit::No
    }

    fn new(
        entry: &'static CatalogueEntry,
        options: &waste_model::Options,
        store: Option<&Store>,
        free_bytes: Option<u64>,
    ) -> Result<Self> {
        let model = entry.model();
        let stored = store.map(|store| store.inspect(&entry.id())).transpose()?.flatten();
        let dir = stored.as_ref().map(|stored| stored.dir.as_path());
        let predict = |conversion: Options| {
            conversion.predict(&model, &conversion.settings(model.released_experts()), entry.name)
        };
        // A stored model that cannot be read keeps the catalogue's figures. Running it names the fault.
        let found = dir.and_then(|dir| {
            Some((Manifest::load(dir).ok()?, Plan::for_container(dir, options).ok()?))
        });
        let (manifest, plan) = match found {
            Some(found) => found,
            None => {
                let begun = dir.and_then(|dir| job::resuming_options(dir, &Options::default()));
                let begun = begun.and_then(|conversion| predict(conversion).ok());
                let manifest = begun.map_or_else(|| predict(Options::default()), Ok)?;
                let plan = Plan::for_manifest(&manifest, options)?;
                (manifest, plan)
            }
        };
        let lacking = manifest.disk_bytes().saturating_sub(stored.as_ref().map_or(0, |s| s.bytes));
        Ok(Self {
            entry,
            params_total: manifest.params_total(),
            params_active: manifest.params_active(),
            download_bytes: model.source_bytes(),
            disk_bytes: manifest.disk_bytes(),
            fits_disk: free_bytes.is_none_or(|free| lacking <= free),
            estimate: Estimate::new(&manifest, &plan, options),
            plan,
            state: stored.map(|stored| stored.state),
        })
    }
}
