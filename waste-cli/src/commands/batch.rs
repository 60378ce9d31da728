//! The `waste batch` command.

use std::io;
use std::time::Duration;

use anyhow::{Result, bail};
use indicatif::HumanDuration;
use serde_json::json;
use waste_server::Settings;
use waste_server::batch::{Batch, Error, Files, Status};

use super::{conversation, serve};
use crate::failure::{EarlyExit, usage};
use crate::input::is_stdin;
use crate::observer::ProgressObserver;
use crate::output::{self, notice};
use crate::progress::{self, Unit};
use crate::units::rounded;
use crate::{args, interrupt, models};

/// Without a terminal, the first line of progress comes after this time. The pauses then grow.
const FIRST_LINE: Duration = Duration::from_secs(30);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);
/// The steps of the progress bar.
const STEPS: u64 = 1000;

pub fn batch(args: &args::Batch) -> Result<()> {
    let flags = &args.shared;
    let options = flags.engine.options()?.vision(args.vision);
    // The input is opened first, so that a missing one is reported before a long download.
    let files = match flags.file.as_deref().expect("a required option") {
        input if is_stdin(input) => Files::from_reader(io::stdin(), &args.out),
        input => Files::new(input, &args.out).map_err(convert_error)?,
    };
    let files = files.shard(args.shard.unwrap_or_default());
    let dir = models::container(&flags.model, flags)?;
    let mut observer = ProgressObserver::new(flags.quiet)?;
    let open = |observer: &mut ProgressObserver| {
        Ok(Batch::open(&dir, &options, settings(args), files, observer))
    };
    let batch = observer.run(open)?.map_err(convert_error)?;
    if batch.status().lines == 0 && args.shard.is_none() {
        notice("warning: the input has no requests");
    }
    if let Some(model) = batch.model() {
        observer.announce(model);
        if args.vision && !model.takes_images() {
            notice("warning: --vision has no effect, since the model takes no images");
        }
        serve::warn_of_unused_defaults(model, flags)?;
        conversation::announce_budget(model, flags);
        if !flags.quiet {
            announce_resuming(batch.status());
        }
    }

    interrupt::stop_before_termination()?;
    let (mut next_line, mut is_stopped) = (FIRST_LINE, false);
    let watch = |status: &Status| {
        if !flags.quiet {
            show_progress(status, &mut next_line);
        }
        is_stopped = interrupt::check().is_break();
        interrupt::check()
    };
    let status = interrupt::allow(|| batch.run(watch)).map_err(|error| {
        anyhow::anyhow!("{error}; the rows so far are kept, and the same command goes on from them")
    })?;
    if flags.json {
        output::line(summary_json(&status))?;
    } else if !flags.quiet {
        notice(summary(&status));
    }
    conclude(&status, is_stopped, args)
}

/// Says what earlier runs have left for this one, if anything.
fn announce_resuming(status: &Status) {
    let rows = format!("resuming: {} of {} lines have their rows", status.earlier, status.lines);
    match status.resumed_lines {
        0 if status.earlier == 0 => {}
        0 => notice(rows),
        count => notice(format_args!("{rows}, and saved replies go on for {}", lines(count))),
    }
}

/// Turns whatever keeps a batch from being a full success into its exit code.
fn conclude(status: &Status, is_stopped: bool, args: &args::Batch) -> Result<()> {
    let left = lines(status.remaining());
    if status.remaining() > 0 && (is_stopped || interrupt::is_terminated()) {
        notice(format_args!("stopped with {left} left; the same command goes on from here"));
        return Err(EarlyExit::Interrupted.into());
    } else if status.remaining() > 0 {
        bail!("the engine has failed, and left {left} without a row; the same command tries again");
    } else if status.refused > 0 {
        return Err(EarlyExit::BadLines(format!(
            "{} has an error row for {}; mend the input, and the same command answers only those",
            args.out.display(),
            lines(status.refused),
        ))
        .into());
    }
    Ok(())
}

fn lines(count: u64) -> String {
    if count == 1 { "1 line".into() } else { format!("{count} lines") }
}

fn show_progress(status: &Status, next_line: &mut Duration) {
    let Status { lines, running, reply_tokens, elapsed, fraction, time_left, .. } = *status;
    if !*progress::VISIBLE && elapsed < *next_line {
        return;
    }
    let (done, rate) = (lines - status.remaining(), tokens_per_second(status));
    let counts = format!("{done}/{lines} lines, {running} running, {rate:.1} tokens/s");
    if *progress::VISIBLE {
        progress::show(
            &counts,
            Unit::Estimated(time_left),
            (fraction * STEPS as f64) as u64,
            STEPS,
        );
        return;
    }
    *next_line = elapsed + (elapsed / 4).clamp(FIRST_LINE, LONGEST_PAUSE);
    let (left, percent) = (progress::time_left(time_left), (100.0 * fraction) as u32);
    let is_limit = status.assumes_limits && time_left.is_some();
    let proviso = if is_limit { " if all replies reach their limits" } else { "" };
    notice(format_args!("{counts}, {reply_tokens} tokens, {percent}%{left}{proviso}"));
}

fn tokens_per_second(status: &Status) -> f64 {
    status.reply_tokens as f64 / status.elapsed.as_secs_f64().max(1e-3)
}

fn summary(status: &Status) -> String {
    let Status { answered, refused, earlier, prompt_tokens, cached_tokens, reply_tokens, .. } =
        *status;
    let mut text = format!("{}: {answered} answered, {refused} refused", lines(status.lines));
    if status.remaining() > 0 {
        text += &format!(", {} left", status.remaining());
    }
    if earlier > 0 {
        text += &format!(" ({earlier} from earlier runs)");
    }
    if prompt_tokens > 0 {
        let (time, rate) = (HumanDuration(status.elapsed), tokens_per_second(status));
        text += &format!(
            "\n{prompt_tokens} prompt tokens ({cached_tokens} reused) and {reply_tokens} reply \
             tokens in {time}, {rate:.1} tokens/s"
        );
    }
    text
}

fn summary_json(status: &Status) -> serde_json::Value {
    json!({
        "lines": status.lines,
        "answered": status.answered,
        "refused": status.refused,
        "remaining": status.remaining(),
        "failed": status.failed,
        "earlier": status.earlier,
        "prompt_tokens": status.prompt_tokens,
        "cached_tokens": status.cached_tokens,
        "reply_tokens": status.reply_tokens,
        "resumed_tokens": status.resumed_tokens,
        "seconds": rounded(status.elapsed.as_secs_f64(), 3),
    })
}

/// Gives an error of the model the same hint and exit code as in other commands. A mistake in the
/// files is bad usage, since trying again would not help.
fn convert_error(error: Error) -> anyhow::Error {
    match error {
        Error::Model(error) => error.into(),
        Error::Input { .. } | Error::WrongOutput { .. } | Error::InputChanged { .. } => {
            usage(error)
        }
        other => other.into(),
    }
}

fn settings(args: &args::Batch) -> Settings {
    let settings = serve::request_defaults(&args.shared)
        .allow_local_images(args.allow_local_images)
        .parse_special(args.parse_special)
        .state_limit(args.state_limit);
    let settings = args.model_id.iter().fold(settings, Settings::model_id);
    let settings = args.parallel.into_iter().fold(settings, Settings::parallel);
    let settings = args.state_dir.iter().fold(settings, Settings::state_dir);
    args.state_memory.into_iter().fold(settings, Settings::state_memory)
}
