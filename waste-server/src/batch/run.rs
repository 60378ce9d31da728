//! Starting and ending the threads of a batch: the feeder, the scheduler, and the caller's own.

use std::ops::ControlFlow;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::thread;

use tokio::sync::mpsc;
use waste_model::tokenizer::spawn_with_large_stack;

use super::collector::Collector;
use super::feeder::Feeder;
use super::output::Output;
use super::partial::PartialReplies;
use super::spool::Spool;
use super::stamp::Stamper;
use super::{Error, Status};
use crate::{Server, scheduler};

/// The lines that may be on their way from the feeder.
const CHANNEL_LINES: usize = 64;

/// Runs the lines of the `spool` until each has been tried, or until `watch` breaks.
pub(super) fn run(
    server: Server,
    spool: Spool,
    output: &mut Output,
    partial: &PartialReplies,
    stamper: &Stamper,
    status: Status,
    watch: &mut dyn FnMut(&Status) -> ControlFlow<()>,
) -> Result<Status, Error> {
    let Server { shared, prefixes, budget } = server;
    let shared = &shared;
    let mut feeding = Ok(());
    let fed_all = &mut feeding;
    let status = thread::scope(|scope| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build();
        let runtime = runtime.map_err(Error::System)?;
        let scheduler = scheduler::spawn(scope, shared, prefixes, budget.state);
        let scheduler = scheduler.map_err(Error::System)?;
        // The queue has to stay open after the feeder's last line, or the scheduler could not sleep.
        let queue = Arc::new(scheduler.queue);
        let (fed, inbox) = mpsc::channel(CHANNEL_LINES);
        let (shares, returned) = crossbeam_channel::unbounded();
        let (taken, gathered) = Default::default();
        let feeder = Feeder {
            shared,
            queue: queue.clone(),
            partial,
            stamper,
            fed,
            returned,
            taken,
            gathered,
        };
        spawn_with_large_stack(scope, "feeder", move || *fed_all = feeder.run(spool))
            .map_err(Error::System)?;

        let mut collector = Collector::new(shared, output, partial, stamper, shares, status);
        // Only a panic ends the scheduler by itself, and the feeder would then wait for room for ever.
        let mut watch = |status: &Status| match scheduler.thread.is_finished() {
            true => ControlFlow::Break(()),
            false => watch(status),
        };
        let collected = runtime.block_on(collector.collect(inbox, &mut watch));
        drop(scheduler.stop_guard);
        // The scheduler may need a while for its layer and its checkpoints, and a kill may follow.
        collector.save();
        let collected = collected.and_then(|()| runtime.block_on(collector.drain()));
        collector.save();
        scheduler.thread.join().unwrap_or_else(|panic| resume_unwind(panic));
        collected.map(|()| collector.into_status())
    })?;
    feeding.map(|()| status)
}
