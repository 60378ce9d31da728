//! Batches on tiny random models. The scheduler is turned pass by pass on the test's own thread, so its
//! counts are exact, and each reply is compared with the one that the library generates alone.

use std::ops::ControlFlow;
use std::thread;

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::sync::mpsc::unbounded_channel;
use waste_model::format::synth::{self, Shape};
use waste_model::{Generation, Generator, Options, Precision, Sampling};

use crate::api::{Completion, Input, Prompt, Reply, Request};
use crate::memory::StateMemory;
use crate::prepare::prepare;
use crate::scheduler::Scheduler;
use crate::scheduler::submission::Submission;
use crate::scheduler::writers::Writers;
use crate::{Server, Settings};

fn thin(mut config: Value) -> TempDir {
    let sizes = json!({
        "hidden_size": 32, "vocab_size": 262, "num_local_experts": 4, "num_experts_per_tok": 1,
        "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64, "eos_token_id": 257,
        "max_position_embeddings": 4096,
    });
    config.as_object_mut().unwrap().extend(sizes.as_object().unwrap().clone());
    let dir = tempfile::tempdir().unwrap();
    synth::write(&dir, &config, &Default::default(), 1).unwrap();
    dir
}

fn plain() -> TempDir {
    thin(json!({"model_type": "qwen3_moe", "num_hidden_layers": 1, "moe_intermediate_size": 32}))
}

fn windowed() -> TempDir {
    thin(json!({
        "model_type": "gpt_oss", "num_hidden_layers": 2, "intermediate_size": 32, "sliding_window": 8,
    }))
}

fn recurrent() -> TempDir {
    let (dir, shape) = (tempfile::tempdir().unwrap(), Shape::TinyLinear);
    synth::write(&dir, &shape.config(), &shape.settings(), 1).unwrap();
    dir
}

fn exact() -> Options {
    Options::default().threads(1).precision(Precision::Exact).drafts(false)
}

/// Tokens that differ from those of another `salt` from the first on.
fn text(len: u32, salt: u32) -> Vec<u32> {
    (0..len).map(|i| (i * i + i * salt + salt) % 251).collect()
}

/// Each line has its own seed, and writes only letters.
fn sampling(line: usize) -> Sampling {
    let sampling = Sampling::new().temperature(1.0).seed(line as u64);
    (b'a'..=b'z').fold(sampling, |sampling, letter| sampling.bias(letter.into(), 100.0))
}

/// The lines of a batch.
struct Lines {
    prompts: Vec<Vec<u32>>,
    max_tokens: Option<usize>,
    stops: Vec<String>,
}

impl Lines {
    fn new(prompts: impl IntoIterator<Item = Vec<u32>>, max_tokens: usize) -> Self {
        Self { prompts: Vec::from_iter(prompts), max_tokens: Some(max_tokens), stops: Vec::new() }
    }

    fn request(&self, line: usize) -> Request {
        let input = Input::Completion(Completion::new(Prompt::Tokens(self.prompts[line].clone())));
        let request = Request::new(input, sampling(line));
        Request { max_tokens: self.max_tokens, stops: self.stops.clone(), ..request }
    }

    fn generation(&self, line: usize) -> Generation {
        let generation = Generation::new().sampling(sampling(line));
        let generation = self.stops.iter().fold(generation, Generation::stop_text);
        self.max_tokens.into_iter().fold(generation, Generation::max_tokens)
    }
}

/// What a batch has taken.
#[derive(Debug, Default)]
struct Counts {
    passes: u64,
    /// The tokens that went through the model, other than those of replies.
    prefilled: u64,
    set_aside: u64,
    most_running: u64,
    most_checkpoint_bytes: u64,
}

/// Runs a batch, and checks its replies and that it stays within its memory.
fn run(dir: &TempDir, options: &Options, settings: Settings, lines: &Lines) -> Counts {
    run_within(dir, options, settings, None, lines)
}

/// Does the same with only so much `memory` for state, if that is given.
fn run_within(
    dir: &TempDir,
    options: &Options,
    settings: Settings,
    memory: Option<u64>,
    lines: &Lines,
) -> Counts {
    let server = Server::open(dir, options, settings.for_batch(), &mut ()).unwrap();
    let Server { shared, prefixes, mut budget } = server;
    if let Some(bytes) = memory {
        budget.state = StateMemory { capacity: bytes, ordinary: bytes, checkpoints: bytes };
    }
    let (metrics, mut counts, mut receivers) = (&shared.metrics, Counts::default(), Vec::new());
    thread::scope(|scope| {
        let writers = Writers::spawn(scope, &shared).unwrap();
        let mut scheduler = Scheduler::new(&shared, prefixes, budget.state, writers);
        for line in 0..lines.prompts.len() {
            let (request, _) = prepare(&shared, lines.request(line)).unwrap();
            let ((events, receiver), first_token) = (unbounded_channel(), Default::default());
            scheduler.enqueue(Submission { request, events, first_token, progress: None });
            receivers.push(receiver);
        }
        while scheduler.advance_batch() {
            assert!(shared.model.borrowed_bytes() <= budget.state.capacity);
            counts.most_running = metrics.running.get().max(counts.most_running);
            let checkpoints = metrics.checkpoint_bytes.get();
            counts.most_checkpoint_bytes = checkpoints.max(counts.most_checkpoint_bytes);
        }
    });
    for (line, mut receiver) in receivers.into_iter().enumerate() {
        let mut reply = Reply::default();
        while let Ok(event) = receiver.try_recv() {
            reply.push(event.unwrap().1);
        }
        assert!(reply.finish_reason.is_some(), "line {line}");
        // The first few and the last few show both the leaders and their followers.
        if line < 4 || line + 4 >= lines.prompts.len() {
            let (prompt, generation) = (&lines.prompts[line], lines.generation(line));
            let mut generator = Generator::new(&shared.model).unwrap();
            let alone =
                generator.generate(prompt, &generation, &mut (), |_| ControlFlow::Continue(()));
            assert_eq!(reply.content, alone.unwrap().text, "line {line}");
        }
    }
    // The last token of a reply needs no pass.
    let decoded = metrics.generated_tokens.get() - lines.prompts.len() as u64;
    let (passes, set_aside) = (metrics.passes.get(), metrics.set_aside.get());
    Counts { passes, set_aside, prefilled: metrics.pass_tokens.get() - decoded, ..counts }
}

#[test]
fn hundreds_of_replies_share_each_pass_and_save_nothing() {
    let lines = Lines::new((0..200).map(|salt| text(3, salt)), 4);
    // With a fixed context of 256 a pass holds no more tokens, and only the last three are not full.
    for (options, passes) in [(exact(), 4), (exact().context(256), 1200 / 256 + 1 + 3)] {
        let counts = run(&plain(), &options, Settings::default(), &lines);
        assert!(counts.most_running > 128 && counts.passes <= passes, "{counts:?}");
        assert_eq!([counts.prefilled, counts.most_checkpoint_bytes], [600, 0]);
    }
}

#[test]
fn new_prompts_join_the_passes_of_running_replies() {
    let lines = Lines::new((0..12).map(|salt| text(50, salt)), 8);
    let counts = run(&plain(), &exact().chunk(64), Settings::default(), &lines);
    assert!(counts.passes <= (12 * 57u64).div_ceil(64) + 7, "{counts:?}");
}

#[test]
fn each_shared_prefix_is_computed_once() {
    // Two documents follow one system text, and their questions alternate. Of the last two lines, one is
    // a document alone and the other repeats a line.
    let document = |number: u32| [text(19, 1), text(21, 2 + number)].concat();
    let question = |line: u32| [document(line % 2), text(3, 10 + line)].concat();
    let lines = Lines::new((0..6).map(question).chain([document(1), question(0)]), 3);
    for dir in [plain(), windowed(), recurrent()] {
        for parallel in [1, 100] {
            let counts = run(&dir, &exact(), Settings::default().parallel(parallel), &lines);
            assert_eq!(counts.prefilled, 19 + 2 * 21 + 7 * 3, "{parallel}");
        }
    }
}

#[test]
fn a_prefix_is_shared_however_near_its_end_a_pass_ends() {
    let dir = plain();
    for shared in [33, 47, 48] {
        let lines =
            Lines::new((0..3).map(|line| [text(shared, 1), text(2, 10 + line)].concat()), 1);
        let counts = run(&dir, &exact().chunk(32), Settings::default(), &lines);
        assert_eq!(counts.prefilled, u64::from(shared) + 3 * 2);
    }
}

#[test]
fn checkpoints_do_not_pile_up_as_documents_go_by() {
    let [few, many] = [8, 24].map(|documents: u32| {
        // The two lines of a document lie far apart.
        let line = |line| [text(20, line % documents), text(1, 100 + line)].concat();
        let lines = Lines::new((0..2 * documents).map(line), 1);
        let counts = run(&plain(), &exact(), Settings::default().parallel(1), &lines);
        assert_eq!(counts.prefilled, 22 * u64::from(documents));
        counts.most_checkpoint_bytes
    });
    assert!(0 < many && many <= 2 * few && many < 24 * 20 * 512, "{few} {many}");
}

#[test]
fn replies_without_a_limit_get_the_memory_that_earlier_ones_have_used() {
    // It holds two replies at their limit, and 23 at the first guess of their length.
    let stops = ["a", "b", "c", "d", "e", "f"].map(String::from).into();
    let prompts = (0..150).map(|salt| text(1, salt)).collect();
    let lines = Lines { prompts, max_tokens: None, stops };
    let counts = run_within(&plain(), &exact(), Settings::default(), Some(6 << 20), &lines);
    assert!(counts.most_running > 50 && counts.set_aside == 0, "{counts:?}");
}

#[test]
fn replies_that_outgrow_the_memory_make_way_and_end_as_they_would_alone() {
    let lines = Lines::new((0..3).map(|salt| text(1, salt)), 450);
    let counts = run_within(&plain(), &exact(), Settings::default(), Some(950 << 10), &lines);
    assert!(counts.most_running == 3 && counts.set_aside == 1, "{counts:?}");
}

#[test]
fn a_document_that_is_too_large_to_be_copied_is_still_computed_once() {
    let lines = Lines::new((0..3).map(|line| [text(300, 1), text(2, 10 + line)].concat()), 2);
    let counts = run_within(&plain(), &exact(), Settings::default(), Some(260 << 10), &lines);
    assert_eq!([counts.prefilled, counts.most_running], [300 + 3 * 2, 1]);
}
