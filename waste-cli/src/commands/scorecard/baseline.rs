//! Comparing prefill with that of another `waste`, which may be too old to have a scorecard.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use waste_model::{Error, Scorecard};

use crate::interrupt;

const ROUNDS: usize = 3;

/// The tokens a second of a prompt on the K3 slice.
#[derive(Clone, Copy)]
pub struct Speeds {
    pub ours: f64,
    pub theirs: f64,
}

impl Speeds {
    pub fn ratio(&self) -> f64 {
        self.ours / self.theirs
    }
}

/// Returns `program` as it can be started, if it runs and prints JSON as a `waste` does.
pub fn check(program: &Path) -> Result<PathBuf> {
    // A bare name would be looked for only in `PATH`.
    let path = if program.is_file() { Path::new(".").join(program) } else { program.to_owned() };
    run(&path, ["version"]).context("--baseline has to be a `waste` program")?;
    Ok(path)
}

/// Times this program on trellis codes and `theirs` on VQ3R in turn, and returns the median round.
pub fn compare(theirs: &Path, dir: &Path, threads: usize) -> Result<Speeds> {
    let ours = &std::env::current_exe().context("the path of this program")?;
    // A later measurement deletes folders of this name, if a killed one has left them.
    let folder = || {
        let folder = tempfile::Builder::new().prefix(".waste-measure-").tempdir_in(dir);
        folder.with_context(|| dir.display().to_string())
    };
    let (our_slice, their_slice) = (folder()?, folder()?);
    let with_slice = |program, before: &str, slice: &Path, after: &str| {
        let [before, after] = [before, after].map(|words| words.split(' ').map(OsStr::new));
        run(program, before.chain([slice.as_os_str()]).chain(after))
    };
    with_slice(ours, "synth k3-slice", our_slice.path(), "--quiet --expert-format t3")?;
    with_slice(theirs, "synth k3-slice", their_slice.path(), "--quiet")?;

    let tokens = Scorecard::PROMPT_TOKENS;
    let flags = format!("--budget 3G --prompt-tokens {tokens} -n 1 --threads {threads}");
    let speed = |program, slice| {
        let speed = with_slice(program, "bench", slice, &flags)?["prefill_tok_per_s"].as_f64();
        speed.with_context(|| format!("{}: its bench has no prefill_tok_per_s", program.display()))
    };
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let (ours, theirs) = (speed(ours, our_slice.path())?, speed(theirs, their_slice.path())?);
        rounds.push(Speeds { ours, theirs });
    }
    rounds.sort_by(|a, b| a.ratio().total_cmp(&b.ratio()));
    Ok(rounds[ROUNDS / 2])
}

fn run(program: &Path, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<Value> {
    let name = program.display();
    let output = Command::new(program).args(arguments).arg("--json").stdin(Stdio::null()).output();
    let output = output.with_context(|| name.to_string())?;
    ensure!(interrupt::check().is_continue(), Error::Cancelled);
    let (status, message) = (output.status, String::from_utf8_lossy(&output.stderr));
    ensure!(status.success(), "{}", format!("{name} failed ({status})\n{message}").trim());
    serde_json::from_slice(&output.stdout).with_context(|| format!("{name} printed no JSON"))
}
