//! Stopping a batch before it has any row, and what the next run makes of its unfinished replies.

use std::fs;
use std::ops::ControlFlow;

use serde_json::json;
use waste_model::format::synth::{self, Shape};
use waste_server::Settings;
use waste_server::batch::{Shard, Status};

use super::{Job, envelope};
use crate::support::*;

/// A job whose two replies are as long as its settings say.
fn job_without_limits() -> Job {
    let drawn = json!({"max_tokens": null, "temperature": 1, "seed": 3});
    let line = |id| envelope(id, CHAT, with(chat(id, 0), drawn.clone()));
    let mut job = Job::new(line("a") + &line("b"));
    job.settings = Settings::default().max_tokens(1_000_000);
    job
}

/// Runs a job until both of its replies have begun.
fn stop(job: &Job) -> Status {
    let watch = |status: &Status| match status.running == 2 && status.reply_tokens > 4 {
        true => ControlFlow::Break(()),
        false => ControlFlow::Continue(()),
    };
    job.open().unwrap().run(watch).unwrap()
}

#[test]
fn unfinished_replies_outlast_another_model_another_shard_and_an_empty_input() {
    let mut job = job_without_limits();
    assert_eq!(stop(&job).remaining(), 2);
    let saved = job.read("out.partial");

    job.shard = Shard::new(2, 2).unwrap();
    job.is_refused("unfinished replies of shard 1/1, and this is shard 2/2");
    job.shard = Shard::default();
    job.write("in", "");
    assert_eq!(job.run().lines, 0);
    job.model = tempfile::tempdir().unwrap();
    synth::write(job.model.path(), &Shape::Tiny.config(), &Shape::Tiny.settings(), 2).unwrap();
    job.is_refused("unfinished replies of another model");
    assert_eq!(job.read("out.partial"), saved);

    job.start_afresh();
    job.run();
    assert!(!job.path("out.partial").exists());
}

#[test]
fn replies_begun_with_a_preference_for_cached_experts_start_anew_without_it() {
    let mut job = job_without_limits();
    job.options = exact().prefer_cached(0.5);
    stop(&job);
    assert_eq!(job.open().unwrap().status().resumed_lines, 2);
    job.options = exact();
    assert_eq!(job.open().unwrap().status().resumed_lines, 0);
}

#[test]
fn a_folder_of_checkpoints_spares_a_stopped_batch_its_prompts() {
    let mut job = job_without_limits();
    job.settings = job.settings.clone().state_dir(job.path("state"));
    let stopped = stop(&job);

    // No reply has reached this limit.
    let limit = stopped.reply_tokens as usize + 1;
    job.settings = job.settings.clone().max_tokens(limit);
    let status = job.run();
    assert_eq!((status.answered, status.resumed_tokens), (2, stopped.reply_tokens));
    assert_eq!(status.cached_tokens, status.prompt_tokens);

    let choices = |job: &Job| {
        Vec::from_iter(job.rows().values().map(|row| row["response"]["body"]["choices"].clone()))
    };
    let resumed = choices(&job);
    job.start_afresh();
    fs::remove_dir_all(job.path("state")).unwrap();
    job.run();
    assert_eq!(resumed, choices(&job));
}
