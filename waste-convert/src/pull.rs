//! Bringing a hub model into a store.

use std::io::ErrorKind;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use waste_format::{Container, Manifest, Model};

use crate::source::CONFIG_FILE;
use crate::{Error, Estimate, Experts, HubId, Options, Progress, Result, Source, Store, job};

/// The conversion of a hub model into a [`Store`], planned and not yet run.
///
/// Unlike [`convert`](crate::convert), it need not be told again how the work was begun: if the options
/// name no widths, it goes on with those that the store has.
///
/// ```no_run
/// use std::ops::ControlFlow;
/// use waste_convert::{Options, Pull, Store, resolve_name};
///
/// let id = resolve_name("granite:1b", None)?;
/// let pull = Pull::plan(&Store::new("models"), &id, &Options::default())?;
/// let container = pull.run(|_| ControlFlow::Continue(()))?;
/// # Ok::<(), waste_convert::Error>(())
/// ```
#[derive(Debug)]
pub struct Pull {
    id: HubId,
    dir: PathBuf,
    work: Work,
}

#[derive(Debug)]
enum Work {
    Finished(Box<Container>),
    Remaining { options: Box<Options>, estimate: Box<Estimate>, resumes: bool },
}

impl Pull {
    /// Finds what is left to do, and writes nothing. It fetches the model's config, unless the store has
    /// the finished model.
    ///
    /// # Errors
    ///
    /// [`Error::Occupied`] if the store has weights in other widths than the options name, unless they
    /// [replace](Options::replace) those.
    pub fn plan(store: &Store, id: &HubId, options: &Options) -> Result<Self> {
        let (id, dir) = (id.clone(), store.path(id));
        let keeps_widths = !options.replace && !names_widths(options);
        let begun = job::resuming_options(&dir, options);
        let occupied = |state: &str, found: &Manifest| {
            let (widths, size) = (found.quantization(), waste_io::format_size(found.disk_bytes()));
            let what = format!("{state} in other widths ({widths}; {size})");
            Err(Error::Occupied { dir: dir.clone(), what })
        };

        if let Some(container) = finished(store, &id, options)? {
            let found = container.manifest();
            if keeps_widths || same_widths(found, &predict(options, found.model(), &dir)?) {
                return Ok(Self { id, dir, work: Work::Finished(container.into()) });
            } else if !options.replace {
                return occupied("a finished conversion", found);
            }
        }
        let options = begun.as_ref().filter(|_| keeps_widths).unwrap_or(options);
        let estimate = job::estimate(&Source::Hub(id.clone()), options)?;
        let found = begun.as_ref().map(|begun| predict(begun, estimate.manifest.model(), &dir));
        let resumes = match found {
            Some(Ok(found)) if same_widths(&found, &estimate.manifest) => true,
            Some(Ok(found)) if !options.replace => {
                return occupied("an unfinished conversion", &found);
            }
            _ => false,
        };
        // The same widths may have been begun with another effort.
        let options = begun.as_ref().filter(|_| resumes).unwrap_or(options);
        let (options, estimate) = (options.clone().into(), estimate.into());
        Ok(Self { id, dir, work: Work::Remaining { options, estimate, resumes } })
    }

    /// The model's folder in the store.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// The sizes of the whole conversion, or `None` if it is finished already.
    pub fn estimate(&self) -> Option<&Estimate> {
        match &self.work {
            Work::Finished(_) => None,
            Work::Remaining { estimate, .. } => Some(estimate),
        }
    }

    /// Whether it goes on with weights that an earlier run has written.
    pub fn resumes(&self) -> bool {
        matches!(self.work, Work::Remaining { resumes: true, .. })
    }

    /// Does what is left, with `progress` as in [`convert`](crate::convert).
    pub fn run(self, mut progress: impl FnMut(&Progress) -> ControlFlow<()>) -> Result<Container> {
        let (options, resumes) = match self.work {
            Work::Finished(container) => return Ok(*container),
            Work::Remaining { options, resumes, .. } => (*options, resumes),
        };
        let source = Source::Hub(self.id);
        let mut convert = |replace| {
            job::convert(&source, &self.dir, &Options { replace, ..options.clone() }, &mut progress)
        };
        // A run that may replace reads the newest commit, and would give up the work on an earlier one.
        match convert(options.replace && !resumes) {
            Err(Error::Occupied { .. }) if options.replace && resumes => convert(true),
            outcome => outcome,
        }
    }
}

fn names_widths(options: &Options) -> bool {
    options.experts != Experts::Auto
        || options.trunk_bits.is_some()
        || options.fit.is_some()
        || options.lossless
}

/// The stored container, unless it is unfinished or has lost a file, which a conversion writes again. Any
/// other fault is an error, because it may come from edits that a conversion would undo.
fn finished(store: &Store, id: &HubId, options: &Options) -> Result<Option<Container>> {
    match store.find(id).map(Container::open).transpose() {
        Err(waste_format::Error::Io { cause, .. }) if cause.kind() == ErrorKind::NotFound => {
            Ok(None)
        }
        Err(_) if options.replace => Ok(None),
        other => Ok(other?),
    }
}

fn predict(options: &Options, model: &Model, dir: &Path) -> Result<Manifest> {
    options.predict(model, &options.settings(model.released_experts()), dir.join(CONFIG_FILE))
}

fn same_widths(a: &Manifest, b: &Manifest) -> bool {
    let banks = |manifest: &Manifest| {
        Vec::from_iter(manifest.banks().iter().map(|bank| manifest.layout_of(bank.layer).format()))
    };
    let trunk =
        |manifest: &Manifest| Vec::from_iter(manifest.trunk().iter().map(|entry| entry.storage));
    banks(a) == banks(b) && trunk(a) == trunk(b)
}
