//! `waste bench --profile`: compares each phase with the hardware limit that bounds it.

use std::time::Duration;

use anyhow::Result;
use serde_json::{Map, Value, json};
use waste_model::{Limit, Limits, Phase, Profile};

use crate::observer::phases_of;
use crate::output;
use crate::units::{percent, rounded};

/// The measurements of prefill, or those of decode.
pub struct Part<'a> {
    pub name: &'static str,
    pub tokens: usize,
    pub profile: &'a Profile,
    pub bytes_read: u64,
    /// The time on the clock, which includes what happens between passes.
    pub time: Duration,
}

/// How long one phase took.
struct PhaseTime {
    phase: Phase,
    /// Milliseconds for each token.
    time: f64,
    /// The bytes of weights and state that it took from memory for each token.
    bytes: u64,
    /// The limit that bounds the phase, and the share of that limit which it reached.
    share: Option<(Limit, f64)>,
}

impl Part<'_> {
    fn phases(&self, limits: &Limits) -> impl Iterator<Item = PhaseTime> {
        phases_of(self.profile).map(|phase| {
            let work = self.profile.get(phase);
            let time = work.time.as_secs_f64() * 1e3 / self.tokens as f64;
            let bytes = work.bytes / self.tokens as u64;
            PhaseTime { phase, time, bytes, share: limits.share(phase, work) }
        })
    }

    /// Reads overlap every phase, so the share of the disk limit is taken over the whole time.
    fn disk_share(&self, limits: &Limits) -> f64 {
        self.bytes_read as f64 / self.profile.time().as_secs_f64() / limits.disk
    }
}

/// Adds `limits`, and the phases of each part that ran, to a report.
pub fn add_json(report: &mut Value, limits: &Limits, parts: &[Part]) {
    report["limits"] = json!({
        "disk_gb_per_s": rounded(limits.disk / 1e9, 2),
        "memory_gb_per_s": rounded(limits.memory / 1e9, 1),
        "int8_gop_per_s": rounded(2.0 * limits.int8 / 1e9, 0),
        "f32_gflop_per_s": rounded(2.0 * limits.float / 1e9, 0),
        "int16_gop_per_s": limits.int16.map(|rate| rounded(2.0 * rate / 1e9, 0)),
    });
    for part in parts.iter().filter(|part| part.tokens > 0) {
        let phase = |PhaseTime { phase, time, bytes, share }| {
            let (limit, share) =
                share.map(|(limit, share)| (limit.name(), rounded(share, 3))).unzip();
            let fields = json!({
                "ms_per_token": rounded(time, 4),
                "bytes_per_token": bytes,
                "limit": limit,
                "share": share,
            });
            (phase.name().to_owned(), fields)
        };
        let phases: Map<_, _> = part.phases(limits).map(phase).collect();
        report[part.name] = json!({
            "phases": phases,
            "disk_share": rounded(part.disk_share(limits), 3),
            "one_thread_share": rounded(part.profile.one_thread_share(part.time), 4),
        });
    }
}

pub fn print(limits: &Limits, parts: &[Part]) -> Result<()> {
    let int16 = limits.int16.map(|rate| format!(", int16 {:.0} GOP/s", 2.0 * rate / 1e9));
    output::line(format_args!(
        "\nlimits: disk {:.2} GB/s, memory {:.1} GB/s, int8 {:.0} GOP/s{}, f32 {:.0} GFLOP/s",
        limits.disk / 1e9,
        limits.memory / 1e9,
        2.0 * limits.int8 / 1e9,
        int16.unwrap_or_default(),
        2.0 * limits.float / 1e9,
    ))?;
    for part in parts.iter().filter(|part| part.tokens > 0) {
        output::line(format_args!("\n{:10}   ms/token   MB/token  share of the limit", part.name))?;
        for PhaseTime { phase, time, bytes, share } in part.phases(limits) {
            let share = share
                .map(|(limit, share)| format!("  {:>6} of {}", percent(Some(share)), limit.name()));
            output::line(format_args!(
                "{:10} {time:10.3} {:10.2}{}",
                phase.name(),
                bytes as f64 / 1e6,
                share.unwrap_or_default()
            ))?;
        }
        let time = part.profile.time().as_secs_f64() * 1e3 / part.tokens as f64;
        let share = percent(Some(part.disk_share(limits)));
        output::line(format_args!("{:10} {time:10.3} {:10}  {share:>6} of disk", "all", ""))?;
        let share = percent(Some(part.profile.one_thread_share(part.time)));
        output::line(format_args!("{share} of the time can use only one thread"))?;
    }
    Ok(())
}
