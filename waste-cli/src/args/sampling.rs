//! The options that say how the tokens of a reply are chosen.

use std::fs::File;
use std::io::Read;

use anyhow::{Context, Result, ensure};
use clap::Args;
use waste_model::Sampling;

/// The heading of these options in the help, and of the others that shape a reply.
pub const REPLY: &str = "Reply";

const MAX_GRAMMAR_BYTES: u64 = 1 << 20;
const EXPECTED_WHOLE: &str = "expected a whole number from 0, or -1";

#[derive(Clone, Copy, Debug, Args)]
pub struct SamplingFlags {
    /// The temperature; 0 takes the likeliest token [default: the model's, else 0]
    #[arg(long, value_name = "F", value_parser = checked(Sampling::temperature))]
    #[arg(allow_negative_numbers = true, help_heading = REPLY)]
    temp: Option<f32>,
    /// Sample from the fewest tokens whose probability reaches F [default: the model's, else 1]
    #[arg(long, value_name = "F", value_parser = checked(Sampling::top_p))]
    #[arg(allow_negative_numbers = true, help_heading = REPLY)]
    top_p: Option<f32>,
    /// Sample from the N likeliest tokens; 0 or -1 is all [default: the model's, else 0]
    #[arg(long, value_name = "N", value_parser = |text: &str| count_or(text, 0))]
    #[arg(allow_negative_numbers = true, help_heading = REPLY)]
    pub top_k: Option<usize>,
    /// Drop tokens less than F times as likely as the likeliest [default: the model's, else 0]
    #[arg(long, value_name = "F", value_parser = checked(Sampling::min_p))]
    #[arg(allow_negative_numbers = true, help_heading = REPLY)]
    min_p: Option<f32>,
    /// Sample from the most typical tokens whose probability reaches F [default: the model's, else 1]
    #[arg(long, alias = "typical", value_name = "F", value_parser = checked(Sampling::typical_p))]
    #[arg(allow_negative_numbers = true, help_heading = REPLY)]
    typical_p: Option<f32>,
    /// Penalise recent tokens of the prompt and the reply; 1 is off [default: the model's, else 1]
    #[arg(long, value_name = "F", value_parser = checked(Sampling::repeat_penalty))]
    #[arg(allow_negative_numbers = true, help_heading = REPLY)]
    repeat_penalty: Option<f32>,
    /// How many tokens count as recent; -1 is all [default: all if the model has a penalty, else 64]
    #[arg(long, value_name = "N", value_parser = |text: &str| count_or(text, usize::MAX))]
    #[arg(allow_negative_numbers = true, help_heading = REPLY)]
    repeat_last_n: Option<usize>,
    /// Subtract F from the logit of each token in the reply [default: the model's, else 0]
    #[arg(long, value_name = "F", value_parser = checked(|all, value| all.penalties(value, 0.0)))]
    #[arg(allow_negative_numbers = true, help_heading = REPLY)]
    presence_penalty: Option<f32>,
    /// Subtract F for each time that a token is in the reply [default: the model's, else 0]
    #[arg(long, value_name = "F", value_parser = checked(|all, value| all.penalties(0.0, value)))]
    #[arg(allow_negative_numbers = true, help_heading = REPLY)]
    frequency_penalty: Option<f32>,
    /// Make sampling repeatable; -1 is random [default: random]
    #[arg(long, value_name = "N", value_parser = seed)]
    #[arg(allow_negative_numbers = true, help_heading = REPLY)]
    seed: Option<Seed>,
}

/// A seed, or `None` for a random one.
#[derive(Clone, Copy, Debug)]
struct Seed(Option<u64>);

impl SamplingFlags {
    /// Each option that is given overrides its one value of `sampling`.
    pub fn apply(&self, mut sampling: Sampling) -> Sampling {
        sampling.temperature = self.temp.unwrap_or(sampling.temperature);
        sampling.top_p = self.top_p.unwrap_or(sampling.top_p);
        sampling.top_k = self.top_k.unwrap_or(sampling.top_k);
        sampling.min_p = self.min_p.unwrap_or(sampling.min_p);
        sampling.typical_p = self.typical_p.unwrap_or(sampling.typical_p);
        sampling.repeat_penalty = self.repeat_penalty.unwrap_or(sampling.repeat_penalty);
        sampling.repeat_last_n = self.repeat_last_n.unwrap_or(sampling.repeat_last_n);
        sampling.presence_penalty = self.presence_penalty.unwrap_or(sampling.presence_penalty);
        sampling.frequency_penalty = self.frequency_penalty.unwrap_or(sampling.frequency_penalty);
        sampling.seed = self.seed.and_then(|seed| seed.0);
        sampling
    }
}

#[derive(Debug, Args)]
pub struct GrammarFlags {
    /// Hold each answer to this grammar, in llama.cpp's GBNF
    #[arg(long, value_name = "GBNF", overrides_with = "grammar_file", help_heading = REPLY)]
    grammar: Option<String>,
    /// Read that grammar from a file
    #[arg(long, value_name = "FILE", value_parser = read_grammar, help_heading = REPLY)]
    grammar_file: Option<String>,
}

impl GrammarFlags {
    /// The text of the grammar, if one is given.
    pub fn text(&self) -> Option<&str> {
        self.grammar.as_deref().or(self.grammar_file.as_deref())
    }
}

/// A parser for a number that the library accepts as the value of `setter`.
fn checked(setter: fn(Sampling, f32) -> Sampling) -> impl Fn(&str) -> Result<f32> + Clone {
    move |text| {
        let value = text.parse().ok().context("expected a number, such as 0.7")?;
        setter(Sampling::new(), value).validate()?;
        Ok(value)
    }
}

fn count_or(text: &str, for_minus_one: usize) -> Result<usize> {
    Ok(if text == "-1" { for_minus_one } else { text.parse().ok().context(EXPECTED_WHOLE)? })
}

fn seed(text: &str) -> Result<Seed> {
    Ok(Seed(if text == "-1" { None } else { Some(text.parse().ok().context(EXPECTED_WHOLE)?) }))
}

fn read_grammar(path: &str) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_GRAMMAR_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_GRAMMAR_BYTES, "it is over the limit of 1 MiB");
    Ok(String::from_utf8(bytes)?)
}
