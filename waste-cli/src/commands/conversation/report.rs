//! Prints what follows a reply: its JSON, its statistics, and why it was cut.

use std::io::{self, IsTerminal};

use anyhow::Result;
use serde_json::json;
use waste_model::io::format_size;
use waste_model::{ContextAdvice, Finish, Model, Reply, Stats, Timing};

use crate::args::Shared;
use crate::output::{self, notice};
use crate::reply_printer::dim_notice;
use crate::units::{percent, rounded};

pub struct Reporter<'a> {
    model: &'a Model,
    flags: &'a Shared,
    is_chat: bool,
    /// Whether this is a chat that has a terminal to itself, in which a reply gets only a short line.
    pub is_interactive: bool,
    /// The statistics of the last reply, if they were left out of that line.
    pub withheld: Option<String>,
}

impl<'a> Reporter<'a> {
    pub fn new(model: &'a Model, flags: &'a Shared, is_chat: bool) -> Self {
        let has_terminal =
            io::stdin().is_terminal() && io::stdout().is_terminal() && io::stderr().is_terminal();
        let is_interactive = is_chat && has_terminal && !flags.json;
        Self { model, flags, is_chat, is_interactive, withheld: None }
    }

    /// Reports on a `reply` that could have had `limit` tokens.
    pub fn report(&mut self, reply: &Reply, stats: &Stats, limit: usize) -> Result<()> {
        if self.flags.json {
            output::line(json!({
                "text": reply.text,
                "reasoning": reply.reasoning,
                "ids": reply.tokens,
                "finish": reply.finish.name(),
                "prompt_tokens": reply.prefill.tokens,
                "prefill_tok_per_s": rounded(reply.prefill.rate(), 4),
                "decode_tok_per_s": rounded(reply.decode.rate(), 4),
                "drafted_tokens": reply.drafted,
                "experts_hit": stats.hits,
                "experts_missed": stats.misses,
                "bytes_read": stats.bytes_read,
            }))?;
        }
        if reply.finish == Finish::ContextFull {
            let context = self.model.plan().ctx;
            let advice = match self.model.context_advice(context + 1) {
                ContextAdvice::Budget { .. } => "a larger --budget makes it longer".into(),
                other => other.to_string(),
            };
            notice(format_args!(
                "the reply was cut, since the context of {context} is full; {advice}"
            ));
        }
        let mut line = summary(reply.prefill, reply.decode, reply.tokens.len(), stats);
        if reply.drafted > 0 {
            line += &format!(", {} tokens from drafts", reply.drafted);
        }
        if !self.flags.quiet {
            let ending = match reply.finish {
                Finish::MaxTokens => " (cut by -n)",
                Finish::Stopped => " (stopped)",
                _ => "",
            };
            match self.is_interactive {
                true => dim_notice(&brief(reply)),
                false => notice(format_args!("{line}{ending}")),
            }
            if reply.finish == Finish::MaxTokens {
                self.explain_limit(reply, limit);
            }
        }
        self.withheld = self.is_interactive.then_some(line);
        Ok(())
    }

    /// Says that `reply` has reached the limit of tokens, and how to get more.
    fn explain_limit(&self, reply: &Reply, limit: usize) {
        let is_in_thought = reply.text.is_empty() && !reply.reasoning.is_empty();
        let place = if is_in_thought { ", before the model had finished thinking" } else { "" };
        let advice = match &self.flags.session {
            _ if self.is_chat => {
                "/continue goes on with it, and /set max-tokens -1 lifts the limit"
            }
            Some(_) => {
                "-n -1 lifts the limit, and /continue in `waste chat --session` goes on with it"
            }
            None => "-n sets another limit, and -n -1 lifts it",
        };
        let limit = tokens(limit);
        notice(format_args!("the reply was cut at the limit of {limit}{place}; {advice}"));
    }
}

/// The length and the speed of a reply. Its first token comes from the prefill, and has no speed.
fn brief(reply: &Reply) -> String {
    let length = tokens(reply.tokens.len());
    match reply.decode.tokens {
        0 => length,
        _ if reply.decode.rate() < 1.0 => format!("{length}, {:.2} tokens/s", reply.decode.rate()),
        _ => format!("{length}, {:.1} tokens/s", reply.decode.rate()),
    }
}

fn tokens(count: usize) -> String {
    if count == 1 { "1 token".into() } else { format!("{count} tokens") }
}

pub fn summary(prefill: Timing, decode: Timing, generated: usize, stats: &Stats) -> String {
    let speed = |timing: Timing| match timing.tokens {
        0 => String::new(),
        _ => format!(" at {:.2} tok/s", timing.rate()),
    };
    format!(
        "prefill {} tokens{}, decode {generated} tokens{}, hit rate {}, read {}",
        prefill.tokens,
        speed(prefill),
        speed(decode),
        percent(stats.hit_rate()),
        format_size(stats.bytes_read),
    )
}
