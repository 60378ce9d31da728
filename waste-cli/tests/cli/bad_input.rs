//! Exit codes, and messages that name the fault.

use std::fs;

use crate::support::{CommandExt, Hub, Sandbox};

fn check(sandbox: &Sandbox, code: i32, cases: &[(&str, &str)]) {
    for (line, naming) in cases {
        sandbox.waste(&line.split_whitespace().collect::<Vec<_>>()).fails(code, naming);
    }
}

#[test]
fn bad_usage_exits_2() {
    let cases = [
        ("", "Usage"),
        ("walk m", "walk"),
        ("run", "<MODEL>"),
        ("run m", "no prompt"),
        ("run granite:1b", "no prompt"),
        ("run Why?", "no model: name one first, as in `waste run granite:1b TEXT`"),
        ("run granit", "did you mean granite:1b?"),
        ("eval Why?", "no model"),
        ("tokenize Why?", "no model"),
        ("detokenize 1,2", "no model"),
        ("render {}", "no model"),
        ("run m a --temp abc", "expected a number"),
        ("run m a --top-k 0.5", "expected a whole number"),
        ("run m a --seed x", "expected a whole number"),
        ("run m a b", "'b'"),
        ("run m a --colour", "--colour"),
        ("run m a --budget", "--budget"),
        ("run m a --budget -1", "--budget"),
        ("run m a --budget 4X", "--budget"),
        ("run m a --budget 0.5", "less than one byte"),
        ("run m a --threads 1025", "--threads"),
        ("convert m out --threads 1025", "--threads"),
        ("run m a --ctx 0", "--ctx"),
        ("run m a -n 0", "above 0"),
        ("run m a --temp -1", "--temp"),
        ("run m a --temp nan", "--temp"),
        ("run m a --prefer-cached -1", "--prefer-cached"),
        ("run m a --prefer-cached nan", "--prefer-cached"),
        ("run m a --prefer-cached 11", "from 0.001 to 10"),
        ("run m a --top-p 0", "--top-p"),
        ("run m --file absent", "absent"),
        ("eval m a --ids 1", "--ids"),
        ("detokenize m 1,x", "\"x\" is not a token id"),
        ("perplexity m --ctx 2", "--ctx"),
        ("synth huge out", "k3-slice"),
        ("synth tiny out --experts 1", "--experts"),
        ("synth m out --experts 1", "--experts"),
        ("synth m out --layers 99", "--layers"),
        ("convert m", "SOURCE OUT"),
        ("convert m out --layers 3-1", "--layers"),
        ("convert m out --layers 1 --calibrate m/chat.json", "--calibrate"),
        ("convert m out --reclaim yes", "--reclaim"),
        ("convert m m/out --reclaim on", "holds the other"),
        ("download", "ID DEST"),
        ("download a/b out --jobs 0", "--jobs"),
        ("remove ../m", "not a hub id"),
        ("convert m out --trunk-bits 5", "--trunk-bits"),
        ("convert m out --lossless --trunk-bits 4", "--lossless"),
    ];
    check(&Sandbox::new(), 2, &cases);
}

#[test]
fn what_this_version_lacks_is_refused_by_name() {
    let cases = [
        ("serve m --parallel 0", "--parallel"),
        ("serve nowhere", "no such folder"),
        ("convert --src m --out o --cb-sample 8", "support `--cb-sample`"),
        ("convert --src m --out o --experts 4", "support `--experts 4`"),
        ("convert --src m --out o --device mps", "support `--device mps`"),
        ("convert --src m --out o --stages 6", "support `--stages 6"),
    ];
    check(&Sandbox::new(), 2, &cases);
}

#[test]
fn a_failure_of_the_engine_exits_1() {
    let cases = [
        ("run absent a", "absent"),
        ("run m a --budget 1M", "floor"),
        ("plan m --budget 1M", "floor"),
        ("run m a --cpus 3-1", "--cpus"),
        ("run m abcdef --raw --ctx 6", "context of 6"),
        ("run m a --ctx 99999999999", "context"),
        ("eval m --ids 320", "320"),
        ("eval m a --dump-logits absent/out", "absent"),
        ("eval m a --dump-logits m", "not a regular file"),
        ("bench m --prompt-tokens 99999999999", "--prompt-tokens"),
        ("bench m --ctx 90 -n 20", "context of 90"),
        ("perplexity m --file m/chat.json", "fewer than one window"),
        ("plan m/chat.json", "chat.json"),
        ("convert m out", "config.json"),
        ("synth tiny .", "not empty"),
    ];
    check(&Sandbox::new(), 1, &cases);
}

#[test]
fn a_bad_variable_is_named() {
    let sandbox = Sandbox::new();
    for name in ["THREADS", "BACKEND", "MLOCK", "IO_THREADS", "IO_DEPTH", "LOOKAHEAD"] {
        let name = format!("WASTE_{name}");
        sandbox.waste(&["run", "m", "a"]).env(&name, "many").fails(2, &name);
    }
    sandbox.waste(&["run", "m", "a"]).env("WASTE_CPUS", "many").fails(1, "WASTE_CPUS");
    sandbox.waste(&["run", "m", "a"]).env("WASTE_DUMP_ROUTE", "m").fails(1, "WASTE_DUMP_ROUTE");
}

#[test]
fn a_cut_or_missing_file_is_named() {
    let sandbox = Sandbox::new();
    for name in ["manifest.json", "trunk.bin", "codebooks.bin", "experts-L1.bin", "tokenizer.model"]
    {
        let path = sandbox.path("m").join(name);
        let whole = fs::read(&path).unwrap();
        fs::write(&path, &whole[..whole.len() / 2]).unwrap();
        sandbox.waste(&["run", "m", "a", "-n", "1"]).fails(1, name);
        fs::remove_file(&path).unwrap();
        sandbox.waste(&["run", "m", "a", "-n", "1"]).fails(1, name);
        fs::write(&path, whole).unwrap();
    }
}

#[test]
fn verifying_finds_a_flipped_bit() {
    let sandbox = Sandbox::new();
    let path = sandbox.path("m/experts-L1.bin");
    let mut bank = fs::read(&path).unwrap();
    let record = bank.len() / 16;
    bank.chunks_mut(record).for_each(|record| record[1000] ^= 1);
    fs::write(&path, bank).unwrap();
    sandbox.waste(&["eval", "m", "a"]).fails(1, "of layer 1");
    sandbox.waste(&["eval", "m", "a", "--verify"]).fails(1, "of layer 1");
    sandbox.waste(&["eval", "m", "a"]).env("WASTE_VERIFY", "yes").fails(1, "experts-L1.bin");
}

#[cfg(target_os = "linux")]
#[test]
fn a_failed_write_is_an_error() {
    let full = fs::File::options().write(true).open("/dev/full").unwrap();
    Sandbox::new().waste(&["run", "m", "a", "-n", "2"]).stdout(full).fails(1, "standard output");
}

#[test]
fn a_mistyped_path_is_not_taken_for_a_hub_id() {
    let sandbox = Sandbox::new();
    let hub = Hub::serve(sandbox.path("absent"));
    fs::create_dir(sandbox.path("models")).unwrap();
    for args in
        [&["run", "models/foo", "a"][..], &["plan", "models/foo"], &["convert", "models/foo", "o"]]
    {
        sandbox.waste(args).env("HF_ENDPOINT", &hub.endpoint).fails(1, "models/foo");
    }
    assert_eq!(hub.requests(), 0);
    sandbox
        .waste(&["plan", "models/foo@main"])
        .env("HF_ENDPOINT", &hub.endpoint)
        .fails(1, "hub id");
}

#[test]
fn the_floor_that_is_shown_is_enough() {
    let sandbox = Sandbox::new();
    for context in ["100", "1000", "2000", "3000"] {
        let plan = sandbox.waste(&["plan", "m", "--ctx", context]).succeeds();
        let floor = plan.lines().find_map(|line| line.trim().strip_prefix("floor")).unwrap();
        sandbox.waste(&["eval", "m", "a", "--ctx", context, "--budget", floor]).succeeds();
    }
}

#[cfg(unix)]
#[test]
fn an_exclusive_open_fails_while_another_process_has_one() {
    let sandbox = Sandbox::new();
    sandbox.waste(&["eval", "m", "a", "--exclusive-open"]).succeeds();
    let folder = fs::File::open(sandbox.path("m")).unwrap();
    folder.lock().unwrap();
    sandbox.waste(&["eval", "m", "a", "--exclusive-open"]).fails(1, "m: another process");
    sandbox.waste(&["eval", "m", "a"]).succeeds();
}
