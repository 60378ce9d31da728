//! Opens the model of a conversation, and says what budget it has been given.

use std::path::Path;

use anyhow::Result;
use waste_model::format::Manifest;
use waste_model::io::format_size_up;
use waste_model::{Error, Grammars, Model, Options};

use crate::args::Shared;
use crate::commands::plan::cached_share;
use crate::observer::ProgressObserver;
use crate::output::notice;
use crate::{images, models};

/// The memory that is reserved for compiling and following a grammar.
pub(super) const CONSTRAINT_BYTES: u64 = 16 << 20;

/// Opens the model. `adjust` may change the options or refuse, once the container's folder is known.
pub fn open(
    flags: &Shared,
    adjust: impl FnOnce(&Path, Options) -> Result<Options>,
) -> Result<(Model, ProgressObserver)> {
    let mut options = flags.engine.options()?;
    let mut observer = ProgressObserver::new(flags.quiet)?;
    let dir = models::container(&flags.model, flags)?;
    if flags.reply.grammar.text().is_some() {
        let vocab = Manifest::load(&dir).map_err(Error::from)?.model().vocab;
        options = options.reserve(Grammars::memory_estimate(vocab) + CONSTRAINT_BYTES);
    }
    let model = observer.open(&dir, &adjust(&dir, images::options(&dir, options, flags)?)?)?;
    announce_budget(&model, flags);
    Ok((model, observer))
}

pub fn announce_budget(model: &Model, flags: &Shared) {
    if flags.engine.budget == 0 && !flags.quiet {
        let plan = model.plan();
        notice(format_args!(
            "RAM budget: at most {}, taken only as needed, with room for {} of the experts; \
             --budget sets another",
            format_size_up(plan.budget_bytes),
            cached_share(plan, model.manifest()),
        ));
    }
}
