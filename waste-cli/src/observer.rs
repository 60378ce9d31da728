//! Follows the engine while it loads a model or runs a forward pass.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use waste_model::io::{format_size, format_size_up};
use waste_model::{Model, Observer, Options, Phase, Progress, Route, RouteLog, Stage};

use crate::output::notice;
use crate::progress::{self, Unit};
use crate::{environment, interrupt, units};

/// Shows progress, passes Ctrl-C on to the engine, and writes the route dump.
pub struct ProgressObserver {
    quiet: bool,
    /// The progress total of the largest decode step. Only a larger pass gets a progress bar.
    step_units: u64,
    routes: Option<RouteLog>,
}

impl ProgressObserver {
    pub fn new(quiet: bool) -> Result<Self> {
        let open = |path: PathBuf| {
            RouteLog::open(&path).with_context(|| format!("WASTE_DUMP_ROUTE: {}", path.display()))
        };
        let routes = environment::route_file().map(open).transpose()?;
        Ok(Self { quiet, step_units: 0, routes })
    }

    pub fn open(&mut self, dir: &Path, options: &Options) -> Result<Model> {
        let model = self.run(|observer| Model::open_with(dir, options, observer))?;
        self.step_units =
            (model.manifest().model().layers.len() * model.plan().draft_tokens) as u64;
        self.announce(&model);
        Ok(model)
    }

    /// Tells the user about settings that make the model slower or its answers worse.
    pub fn announce(&self, model: &Model) {
        let (plan, trained) = (model.plan(), model.manifest().model().moe().top_k);
        if plan.experts_per_token < trained {
            notice(format_args!(
                "warning: a token uses {} of the {trained} experts that the model was trained with, \
                 so answers are worse",
                plan.experts_per_token,
            ));
        }
        if plan.streamed_bytes > 0 && !self.quiet {
            notice(format_args!(
                "streaming the trunk: every token reads {} of it, and a budget of {} would hold it all",
                format_size(plan.streamed_bytes),
                format_size_up(plan.floor_bytes),
            ));
        }
    }

    /// Runs `work`, which Ctrl-C can stop.
    pub fn run<T>(&mut self, work: impl FnOnce(&mut Self) -> waste_model::Result<T>) -> Result<T> {
        let result = interrupt::allow(|| work(self));
        progress::clear();
        // A dump that cannot be written is no reason to lose a reply.
        if let Some(Err(error)) = self.routes.as_mut().map(RouteLog::flush) {
            notice(format_args!("warning: WASTE_DUMP_ROUTE: {error}"));
        }
        Ok(result?)
    }
}

impl Observer for ProgressObserver {
    fn progress(&mut self, Progress { stage, done, total, .. }: Progress) -> ControlFlow<()> {
        match stage {
            _ if done == total => {
                progress::clear();
                self.routes.iter_mut().for_each(RouteLog::end_pass);
            }
            _ if self.quiet => {}
            Stage::Trunk => progress::show("loading", Unit::Bytes, done, total),
            Stage::Warming => progress::show("warming the cache", Unit::Steps, done, total),
            Stage::Measuring => progress::show("measuring", Unit::Steps, done, total),
            Stage::Image => progress::show("image", Unit::Steps, done, total),
            _ if total > self.step_units => progress::show("prefill", Unit::Steps, done, total),
            _ => {}
        }
        interrupt::check()
    }

    fn route(&mut self, route: &Route) {
        self.routes.iter_mut().for_each(|routes| routes.add(route));
    }
}

/// Prints the time of each phase, if `WASTE_PROFILE` asks.
pub fn report_profile(model: &Model) {
    if !environment::profile() {
        return;
    }
    let profile = model.profile();
    for &phase in Phase::ALL {
        let (work, total) = (profile.get(phase), profile.time());
        let share = (!total.is_zero()).then(|| work.time.div_duration_f64(total));
        notice(format_args!(
            "{:10} {:10.1} ms {:>7} {:>12}",
            phase.name(),
            work.time.as_secs_f64() * 1e3,
            units::percent(share),
            format_size(work.bytes),
        ));
    }
}
