//! How much sooner a batch ends than the same requests do one after another through the server.
//!
//! `cargo bench -p waste-server --bench batch -- MODEL [--read-limit MB] [--sequential N] [--lines N]`
//!
//! `docs/performance.md` describes the method. Each side runs in a process of its own, so that it has its
//! own peak of memory.

#[expect(dead_code, reason = "the tests use the rest")]
#[path = "../tests/support/client.rs"]
mod client;

use std::error::Error;
use std::net::TcpListener;
use std::ops::ControlFlow;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Instant;
use std::{env, fs, thread};

use client::{Client, TEXT};
use serde_json::{Value, json};
use waste_model::Options;
use waste_model::format::Manifest;
use waste_model::io::Resident;
use waste_server::batch::{Batch, Files};
use waste_server::{Server, Settings};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const REPLY_TOKENS: usize = 64;
/// What the budget has for state, beside the cache and what a server needs in any case.
const STATE_BYTES: u64 = 1_000_000_000;

const TOPICS: [&str; 16] = [
    "Tides rise twice a day on most coasts.",
    "A Python function can merge two sorted lists.",
    "La tour Eiffel fut achevée en 1889.",
    "Lentil soup needs cumin, onions and time.",
    "There are infinitely many prime numbers.",
    "The lighthouse keeper found a letter.",
    "Renting a home can cost less than buying.",
    "Vaccines train the immune system.",
    "Der Rhein fließt in die Nordsee.",
    "SQL indexes speed up reads and slow down writes.",
    "Rome's republic ended in civil war.",
    "Jazz musicians improvise over chord changes.",
    "Central banks raise rates against inflation.",
    "El café llegó a América en el siglo XVIII.",
    "A contract needs an offer and its acceptance.",
    "Marathon runners store glycogen before a race.",
];
const TASKS: [&str; 16] = [
    "Explain this step by step to a child of ten",
    "Write a short poem about it in four stanzas",
    "List five common mistakes that people make about it",
    "Argue against it as a stubborn critic would",
    "Turn it into a dialogue between two old friends",
    "Give three exam questions on it with their answers",
    "Describe how it might change in the next century",
    "Summarise its history in a few dated entries",
    "Draft an email that tells a colleague about it",
    "Compare it with something from everyday life",
    "Put the main facts about it into a JSON object",
    "Tell a detective story in which it is the clue",
    "Plan a lesson of one hour that teaches it",
    "Write a news report on it for the front page",
    "Name the experts to ask about it and say why",
    "Estimate some numbers that would describe it well",
];
const STYLES: [&str; 5] = [
    "and keep the words plain",
    "and be exact about details",
    "with a little dry humour",
    "and give concrete examples",
    "in a formal tone throughout",
];

struct Arguments {
    model: String,
    lines: usize,
    /// How many of the lines go through the server.
    sequential: usize,
    /// In MB a second, or 0 for none.
    read_limit: u64,
    /// The side that this process is to measure, if it is a child.
    side: Option<String>,
}

impl Arguments {
    fn parse() -> Result<Option<Self>> {
        let (mut model, mut lines, mut sequential, mut read_limit, mut side) =
            (None, 256, None, 0, None);
        let mut words = env::args().skip(1).filter(|word| word != "--bench");
        while let Some(word) = words.next() {
            let mut value = || words.next().ok_or(format!("{word} needs a value"));
            match word.as_str() {
                "--lines" => lines = value()?.parse::<usize>()?.max(1),
                "--sequential" => sequential = Some(value()?.parse::<usize>()?),
                "--read-limit" => read_limit = value()?.parse()?,
                "--side" => side = Some(value()?),
                other if other.starts_with('-') => return Err(format!("unknown: {other}").into()),
                _ => model = Some(word),
            }
        }
        let sequential = sequential.unwrap_or(lines).clamp(1, lines);
        Ok(model.map(|model| Self { model, lines, sequential, read_limit, side }))
    }

    /// The options of both sides.
    fn options(&self) -> Result<Options> {
        let plan = Server::plan(&self.model, &Options::default(), &Settings::default())?;
        let manifest = Manifest::load(&self.model)?;
        let experts = manifest.model().moe_layers().count() * manifest.model().moe().experts;
        let cache = plan.record_bytes * experts as u64 / 4;
        let budget = plan.trunk_bytes + plan.scratch_bytes + cache + STATE_BYTES;
        let options = Options::default().budget(budget).expert_cache_limit(cache);
        Ok(options.read_limit(self.read_limit * 1_000_000))
    }
}

/// Neighbouring lines differ in both their topic and their task, and the first 1,280 are all different.
fn request(line: usize) -> Value {
    let (topic, task) = (TOPICS[line % 16], TASKS[(line + line / 16) % 16]);
    let prompt = format!("{topic} {task}, {}.\n\n", STYLES[line % 5]);
    json!({
        "prompt": prompt, "max_tokens": REPLY_TOKENS, "ignore_eos": true, "temperature": 0.8, "seed": line,
    })
}

/// What one side has taken for its `responses`. The seconds are those of opening and of answering.
fn measurement(responses: &[Value], seconds: [f64; 2]) -> Value {
    let numbers =
        |pointer| responses.iter().filter_map(move |body| body.pointer(pointer)?.as_u64());
    let reply_tokens: u64 = numbers("/usage/completion_tokens").sum();
    assert_eq!(reply_tokens as usize, responses.len() * REPLY_TOKENS, "every reply is whole");
    json!({
        "seconds": seconds,
        "prompt_tokens": numbers("/usage/prompt_tokens").sum::<u64>(),
        // Each response has the total so far.
        "bytes_read": numbers("/waste/bytes_read").max(),
        "peak": Resident::detect().map_or(0, |resident| resident.peak),
    })
}

fn one_after_another(arguments: &Arguments) -> Result<Value> {
    let (options, started) = (arguments.options()?, Instant::now());
    let server = Server::open(&arguments.model, &options, Settings::default().log(false), &mut ())?;
    let (listener, opening) = (TcpListener::bind("127.0.0.1:0")?, started.elapsed().as_secs_f64());
    let (client, alive) = (Client(listener.local_addr()?), Arc::new(()));
    let watched = Arc::downgrade(&alive);
    let serving = thread::spawn(move || server.run(listener, || watched.strong_count() == 0));
    let started = Instant::now();
    let ask = |line| client.ask(TEXT, &request(line));
    let responses: Vec<_> = (0..arguments.sequential).map(ask).collect();
    let measured = measurement(&responses, [opening, started.elapsed().as_secs_f64()]);
    drop(alive);
    serving.join().expect("the server does not panic")?;
    Ok(measured)
}

fn as_a_batch(arguments: &Arguments) -> Result<Value> {
    let (options, dir) = (arguments.options()?, tempfile::tempdir()?);
    let [input, output] = ["requests.jsonl", "results.jsonl"].map(|name| dir.path().join(name));
    let lines: Vec<_> = (0..arguments.lines).map(|line| request(line).to_string()).collect();
    fs::write(&input, lines.join("\n"))?;

    let (files, started) = (Files::new(&input, &output)?, Instant::now());
    let batch = Batch::open(&arguments.model, &options, Settings::default(), files, &mut ())?;
    let (opening, started) = (started.elapsed().as_secs_f64(), Instant::now());
    batch.run(|_| ControlFlow::Continue(()))?;
    let seconds = [opening, started.elapsed().as_secs_f64()];

    let mut responses = Vec::new();
    for row in fs::read_to_string(&output)?.lines() {
        responses.push(serde_json::from_str::<Value>(row)?["response"]["body"].take());
    }
    assert_eq!(responses.len(), arguments.lines, "a row for each line");
    Ok(measurement(&responses, seconds))
}

/// Measures a side that answers `count` of the `lines` in a new process. It prints the figures, scaled to
/// all lines, and returns the seconds.
fn report(side: &str, count: usize, lines: usize) -> Result<f64> {
    let mut child = Command::new(env::current_exe()?);
    child.args(env::args().skip(1)).args(["--side", side]).stderr(Stdio::inherit());
    let output = child.output()?;
    if !output.status.success() {
        return Err(format!("the {side} side has failed").into());
    }
    let measured: Value = serde_json::from_slice(&output.stdout)?;
    let number = |pointer| measured.pointer(pointer).and_then(Value::as_f64).unwrap_or(f64::NAN);
    let scale = lines as f64 / count as f64;
    let seconds = number("/seconds/0") + scale * number("/seconds/1");
    println!(
        "{side}: {seconds:.1} s, {:.1} reply tok/s, {:.1} GB of experts read, peak memory {:.0} MB, \
         {:.1} tokens a prompt",
        (lines * REPLY_TOKENS) as f64 / seconds,
        scale * number("/bytes_read") / 1e9,
        number("/peak") / 1e6,
        number("/prompt_tokens") / count as f64,
    );
    if count < lines {
        println!(
            "  Its time and its reads are extrapolated from the first {count} of {lines} lines."
        );
    }
    Ok(seconds)
}

fn main() -> Result<()> {
    let Some(arguments) = Arguments::parse()? else {
        println!("give the folder of a container");
        return Ok(());
    };
    let Arguments { ref model, lines, sequential, read_limit, .. } = arguments;
    match arguments.side.as_deref() {
        Some("batch") => println!("{}", as_a_batch(&arguments)?),
        Some(_) => println!("{}", one_after_another(&arguments)?),
        None => {
            let plan = Server::plan(model, &arguments.options()?, &Settings::default())?;
            let limit = if read_limit > 0 { format!("{read_limit} MB/s") } else { "none".into() };
            println!(
                "{lines} lines, {} threads, budget {:.0} MB, expert cache at most {:.0} MB, read limit {limit}",
                plan.threads,
                plan.budget_bytes as f64 / 1e6,
                plan.expert_cache()? as f64 / 1e6,
            );
            let batch = report("batch", lines, lines)?;
            println!("ratio: {:.1}", report("sequential", sequential, lines)? / batch);
        }
    }
    Ok(())
}
