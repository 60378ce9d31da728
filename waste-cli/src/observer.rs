//! Follows the engine while it loads a model or runs a forward pass.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use waste_model::io::{format_size, format_size_up};
use waste_model::{
    DroppedTurns, Model, Observer, Options, Phase, Prefill, PrefillCost, Progress, Route, RouteLog,
    Stage, TimeLeft,
};

use crate::output::notice;
use crate::progress::{self, Unit};
use crate::{environment, interrupt, units};

/// Without a terminal, a prefill prints a line of progress at most this often.
const LINE_INTERVAL: Duration = Duration::from_secs(30);

/// Shows progress, passes Ctrl-C on to the engine, and writes the route dump.
pub struct ProgressObserver {
    quiet: bool,
    /// The progress total of the largest decode step. Only a larger pass gets a progress bar.
    step_units: u64,
    routes: Option<RouteLog>,
    shape: Option<PrefillCost>,
    /// The prompt that the next pass is for, if that has been announced.
    prompt: Option<Prefill>,
    pass: Option<Pass>,
}

/// A long forward pass, as of its last report.
struct Pass {
    left: TimeLeft,
    done: u64,
    reported: Instant,
    /// When its last line was printed, or when it started.
    printed: Instant,
}

impl ProgressObserver {
    pub fn new(quiet: bool) -> Result<Self> {
        let open = |path: PathBuf| {
            RouteLog::open(&path).with_context(|| format!("WASTE_DUMP_ROUTE: {}", path.display()))
        };
        let routes = environment::route_file().map(open).transpose()?;
        Ok(Self { quiet, step_units: 0, routes, shape: None, prompt: None, pass: None })
    }

    pub fn open(&mut self, dir: &Path, options: &Options) -> Result<Model> {
        let model = self.run(|observer| Model::open_with(dir, options, observer))?;
        self.step_units =
            (model.manifest().model().layers.len() * model.plan().draft_tokens) as u64;
        self.shape = Some(PrefillCost::of(&model));
        self.announce(&model);
        Ok(model)
    }

    /// Tells the user about the GPU, and about settings that make the model slower or its answers worse.
    pub fn announce(&self, model: &Model) {
        let (plan, trained) = (model.plan(), model.manifest().model().moe().top_k);
        if plan.experts_per_token < trained {
            notice(format_args!(
                "warning: a token uses {} of the {trained} experts that the model was trained with, \
                 so answers are worse",
                plan.experts_per_token,
            ));
        }
        if plan.prefer_cached() > 0.0 {
            notice(format_args!(
                "warning: --prefer-cached {} is lossy: answers are worse, and depend on which \
                 experts are cached, so they vary from run to run",
                plan.prefer_cached(),
            ));
        }
        if let Some(gpu) = plan.gpu.as_ref().filter(|_| !self.quiet) {
            let caveat =
                if gpu.device.is_software { ", which is far slower than the CPU" } else { "" };
            notice(format_args!("using {}{caveat}", gpu.device.name));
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
        (self.prompt, self.pass) = (None, None);
        // A dump that cannot be written is no reason to lose a reply.
        if let Some(Err(error)) = self.routes.as_mut().map(RouteLog::flush) {
            notice(format_args!("warning: WASTE_DUMP_ROUTE: {error}"));
        }
        Ok(result?)
    }

    fn show_prefill(&mut self, shape: PrefillCost, done: u64, total: u64) {
        let now = Instant::now();
        // A pass that has failed on one drive starts again on another.
        self.pass.take_if(|pass| done < pass.done);
        let pass = self.pass.get_or_insert_with(|| {
            let left = match self.prompt.take() {
                Some(Prefill { position, tokens, resumed, resumed_layers, .. }) => {
                    TimeLeft::new(shape, position + resumed..position + tokens, resumed_layers)
                }
                None => TimeLeft::new(shape, 0..total as usize / shape.layers(), 0),
            };
            Pass { left, done, reported: now, printed: now }
        });
        if done > pass.done {
            pass.left.add_layer(done - pass.done, now - pass.reported);
            (pass.done, pass.reported) = (done, now);
        }
        if *progress::VISIBLE {
            progress::show("prefill", Unit::Estimated(pass.left.estimate()), done, total);
        } else if now - pass.printed >= LINE_INTERVAL {
            let left = progress::time_left(pass.left.estimate());
            notice(format_args!("prefill {}%{left}", 100 * done / total));
            pass.printed = now;
        }
    }
}

impl Observer for ProgressObserver {
    fn progress(&mut self, Progress { stage, done, total, .. }: Progress) -> ControlFlow<()> {
        match stage {
            _ if done == total => {
                progress::clear();
                (self.prompt, self.pass) = (None, None);
                self.routes.iter_mut().for_each(RouteLog::end_pass);
            }
            _ if self.quiet => {}
            Stage::Trunk => progress::show("loading", Unit::Bytes, done, total),
            Stage::Warming => progress::show("warming the cache", Unit::Steps, done, total),
            Stage::Measuring => progress::show("measuring", Unit::Steps, done, total),
            Stage::Image => progress::show("image", Unit::Steps, done, total),
            Stage::Forward if total > self.step_units => match self.shape {
                Some(shape) => self.show_prefill(shape, done, total),
                None => progress::show("prefill", Unit::Steps, done, total),
            },
            _ => {}
        }
        interrupt::check()
    }

    fn prefill(&mut self, prompt: Prefill) {
        let Prefill { tokens, resumed, resumed_layers, is_from_other_prompt, .. } = prompt;
        if !self.quiet && is_from_other_prompt {
            notice(format_args!(
                "reusing the first {resumed} tokens, which an earlier prompt shares"
            ));
        } else if !self.quiet && resumed + resumed_layers > 0 {
            let more = match resumed_layers {
                0 => String::new(),
                layers => format!(", and the next batch as far as layer {layers}"),
            };
            notice(format_args!(
                "resuming the prompt: {resumed} of {tokens} tokens are done{more}"
            ));
        }
        (self.prompt, self.pass) = (Some(prompt), None);
    }

    fn dropping(&mut self, DroppedTurns { turns, positions, context, in_reply, .. }: DroppedTurns) {
        // A reply has left its line open.
        let start = if in_reply { "\n" } else { "" };
        let which = if turns == 1 { "turn".into() } else { format!("{turns} turns") };
        notice(format_args!(
            "{start}the context of {context} is full: dropping the oldest {which}, {positions} \
             positions; /transcript keeps the text"
        ));
    }

    fn route(&mut self, route: &Route) {
        self.routes.iter_mut().for_each(|routes| routes.add(route));
    }
}

/// The phases to report. The GPU is among them only if it has worked.
pub fn phases_of(profile: &waste_model::Profile) -> impl Iterator<Item = Phase> {
    Phase::ALL
        .iter()
        .copied()
        .filter(|&phase| phase != Phase::Gpu || !profile.get(phase).time.is_zero())
}

/// Prints the time of each phase, if `WASTE_PROFILE` asks.
pub fn report_profile(model: &Model) {
    if !environment::profile() {
        return;
    }
    let profile = model.profile();
    for phase in phases_of(&profile) {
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
