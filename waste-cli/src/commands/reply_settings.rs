//! How replies are sampled and how long they may be. The options set that, and `/set` changes it.

use std::error::Error;

use anyhow::{Result, anyhow, bail};
use clap::{Args, FromArgMatches};
use waste_model::{Generation, Model, Sampling};

use crate::args::{SamplingFlags, Shared, token_limit};
use crate::input::nearest;

/// The default limit on a reply to a raw prompt, since such a reply seldom ends by itself.
const RAW_TOKENS: usize = 128;

/// The settings, which have the names of their options.
pub const NAMES: [&str; 11] = [
    "temp",
    "top-k",
    "top-p",
    "min-p",
    "typical-p",
    "repeat-penalty",
    "repeat-last-n",
    "presence-penalty",
    "frequency-penalty",
    "seed",
    "max-tokens",
];

pub struct ReplySettings {
    pub sampling: Sampling,
    max_tokens: Option<usize>,
    stop: String,
}

impl ReplySettings {
    pub fn new(model: &Model, flags: &Shared) -> Self {
        let reply = &flags.reply;
        let sampling = reply.sampling.apply(model.sampling());
        Self {
            sampling: if reply.ignore_eos { model.ban_eos(sampling) } else { sampling },
            max_tokens: reply.max_tokens,
            stop: reply.stop.clone().unwrap_or_default(),
        }
    }

    /// The most tokens in a reply.
    pub fn limit(&self, is_raw: bool) -> usize {
        self.max_tokens.or(is_raw.then_some(RAW_TOKENS)).unwrap_or(usize::MAX)
    }

    pub fn generation(&self, is_raw: bool) -> Generation {
        let generation = Generation::new().sampling(self.sampling.clone());
        generation.stop_text(&self.stop).max_tokens(self.limit(is_raw))
    }

    /// The one of [`NAMES`] that `typed` stands for. It may be spelt as an option, or as in the APIs.
    pub fn name(typed: &str) -> Result<&'static str> {
        let name = typed.trim_start_matches('-').to_lowercase().replace('_', "-");
        let name = match name.as_str() {
            "temperature" => "temp",
            "n" | "num-predict" => "max-tokens",
            other => other,
        };
        NAMES.into_iter().find(|&known| known == name).ok_or_else(|| {
            let advice = match nearest(name, NAMES.into_iter().chain(["temperature"])) {
                Some(near) => format!("did you mean {near}?"),
                None => "/set lists them".into(),
            };
            anyhow!("there is no setting `{typed:.40}`; {advice}")
        })
    }

    /// Gives one of [`NAMES`] a value, which is read and checked as that of its option is.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        if name == "max-tokens" {
            match token_limit(value) {
                Ok(limit) => self.max_tokens = Some(limit),
                Err(cause) => bail!("{name}: {cause}, or -1 for no limit"),
            }
            return Ok(());
        }
        let parser = SamplingFlags::augment_args(clap::Command::new("set").no_binary_name(true));
        let matches =
            parser.try_get_matches_from([format!("--{name}={value}")]).map_err(|error| {
                let cause = error.source().map_or(error.kind().to_string(), ToString::to_string);
                anyhow!("{name} cannot be `{value:.40}`: {cause}")
            })?;
        let seed = self.sampling.seed;
        self.sampling = SamplingFlags::from_arg_matches(&matches)?.apply(self.sampling.clone());
        if name != "seed" {
            self.sampling.seed = seed;
        }
        Ok(())
    }

    /// Each of [`NAMES`] with its value, as that would be typed.
    pub fn values(&self, is_raw: bool) -> impl Iterator<Item = (&'static str, String)> {
        let count = |count: usize, endless: &str| match count {
            usize::MAX => format!("-1 ({endless})"),
            _ => count.to_string(),
        };
        let sampling = &self.sampling;
        NAMES.into_iter().zip([
            sampling.temperature.to_string(),
            sampling.top_k.to_string(),
            sampling.top_p.to_string(),
            sampling.min_p.to_string(),
            sampling.typical_p.to_string(),
            sampling.repeat_penalty.to_string(),
            count(sampling.repeat_last_n, "all"),
            sampling.presence_penalty.to_string(),
            sampling.frequency_penalty.to_string(),
            sampling.seed.map_or("-1 (random)".into(), |seed| seed.to_string()),
            count(self.limit(is_raw), "no limit"),
        ])
    }
}
