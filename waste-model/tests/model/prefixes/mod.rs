//! Paused passes and checkpoints give the very bits of an undisturbed run.

mod progress;
mod widths;

use std::fs;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use tempfile::{TempDir, tempdir};
use waste_model::format::synth::{self, Shape};
use waste_model::{
    Error, KvBits, Logits, Model, Observer, Options, Precision, PrefixKey, Prefixes, Progress,
    Segment, Session,
};

const SHAPES: [Shape; 3] = [Shape::Tiny, Shape::TinyLinear, Shape::TinyGranite];
const PLENTY: u64 = 1 << 30;

fn open(shape: Shape, seed: u64, precision: Precision) -> (TempDir, Model) {
    let dir = tempdir().unwrap();
    synth::write(dir.path(), &shape.config(), &shape.settings(), seed).unwrap();
    let model = Model::open(&dir, &Options::default().threads(1).precision(precision)).unwrap();
    (dir, model)
}

fn exact(shape: Shape) -> (TempDir, Model) {
    open(shape, 1, Precision::Exact)
}

fn ids(count: u32, salt: u32) -> Vec<u32> {
    (0..count).map(|i| (i * i * 7 + i * 13 + salt) % 256).collect()
}

fn cold(model: &Model, tokens: &[u32]) -> Vec<f32> {
    model.eval(&mut model.session().unwrap(), tokens, &mut ()).unwrap().to_vec()
}

fn key(prefixes: &Prefixes, tokens: &[u32]) -> PrefixKey {
    let mut key = prefixes.key();
    key.extend(tokens);
    key
}

fn in_memory(model: &Model, bytes: u64) -> Prefixes {
    let mut prefixes = Prefixes::new(model);
    prefixes.set_memory(bytes);
    prefixes
}

fn on_disk(model: &Model, dir: &TempDir) -> Prefixes {
    Prefixes::open(model, dir, PLENTY, &mut ()).unwrap()
}

/// Runs `tokens` from what is saved, saves them, and gives how many were reused and the logits.
fn run(
    model: &Model,
    prefixes: &mut Prefixes,
    tokens: &[u32],
    stops: &[usize],
) -> (usize, Vec<f32>) {
    let (key, mut session) = (key(prefixes, tokens), model.session().unwrap());
    let reused = prefixes.restore(&mut session, &key).unwrap();
    stops.iter().for_each(|&position| session.checkpoint_at(position).unwrap());
    if reused < tokens.len() {
        model.eval(&mut session, &tokens[reused..], &mut ()).unwrap();
    }
    prefixes.save(&mut session, &key, Logits::Last);
    (reused, session.logits().unwrap().to_vec())
}

fn files(dir: &Path) -> Vec<PathBuf> {
    let all = fs::read_dir(dir).unwrap().map(|item| item.unwrap().path());
    all.filter(|path| path.extension().is_some_and(|end| end == "prefix")).collect()
}

#[test]
fn checkpoints_are_tied_to_the_preference_for_cached_experts() {
    let ((dir, _), folder, tokens) = (exact(Shape::TinyGranite), tempdir().unwrap(), ids(9, 1));
    let reused = [0.5, 0.0, 0.25, 0.5, 0.0].map(|bonus| {
        let model = Model::open(&dir, &Options::default().threads(1).prefer_cached(bonus)).unwrap();
        run(&model, &mut on_disk(&model, &folder), &tokens, &[]).0
    });
    assert_eq!(reused, [0, 0, 0, 9, 9]);
}

/// Lets one layer through.
struct OneLayer(usize);

impl Observer for OneLayer {
    fn progress(&mut self, _: Progress) -> ControlFlow<()> {
        self.0 += 1;
        if self.0 > 1 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

fn one_layer(model: &Model, parts: Vec<(&mut Session, &[u32])>) -> bool {
    let segments =
        parts.into_iter().map(|(session, ids)| Segment::new(session, ids).pausable(true));
    match model.forward(&mut segments.collect::<Vec<_>>(), &mut OneLayer(0)) {
        Err(Error::Cancelled) => false,
        other => other.map(|()| true).unwrap(),
    }
}

#[test]
fn a_pass_goes_on_after_each_pause_whatever_ran_meanwhile() {
    for (shape, precision) in
        SHAPES.into_iter().zip([Precision::Fast, Precision::Exact].into_iter().cycle())
    {
        let (_dir, model) = open(shape, 1, precision);
        let (first, second) = (ids(40, 1), ids(23, 2));
        let [mut a, mut b] = [(); 2].map(|()| model.session().unwrap());
        // The second catches up alone, and the two then change places in the batch.
        assert!(
            !one_layer(&model, vec![(&mut a, &first)])
                && !one_layer(&model, vec![(&mut b, &second)])
        );
        let mut layers = 1;
        while !one_layer(&model, vec![(&mut b, &second), (&mut a, &first)]) {
            layers += 1;
            assert_eq!((a.paused(), a.tokens()), (Some((&first[..], layers)), &[][..]));
            cold(&model, &ids(5, 3));
        }
        assert_eq!(layers + 1, model.manifest().model().layers.len());
        assert!(a.logits().unwrap() == cold(&model, &first), "{shape:?}");
        assert!(b.logits().unwrap() == cold(&model, &second), "{shape:?}");
    }
}

#[test]
fn other_tokens_after_a_pause_start_over() {
    let (_dir, model) = exact(Shape::Tiny);
    let mut session = model.session().unwrap();
    assert!(!one_layer(&model, vec![(&mut session, &ids(20, 1))]));
    let other = ids(20, 2);
    model.forward(&mut [Segment::new(&mut session, &other).pausable(true)], &mut ()).unwrap();
    assert!(session.logits().unwrap() == cold(&model, &other));
}

#[test]
fn only_a_session_without_kda_rewinds() {
    for shape in SHAPES {
        let ((_dir, model), tokens) = (exact(shape), ids(70, 1));
        let mut session = model.session().unwrap();
        model.eval(&mut session, &tokens, &mut ()).unwrap();
        assert_eq!(session.rewind(30), shape == Shape::TinyGranite);
        let all = [session.tokens(), &[7]].concat();
        assert_eq!(all.len(), if shape == Shape::TinyGranite { 31 } else { 71 });
        assert!(model.eval(&mut session, &[7], &mut ()).unwrap() == cold(&model, &all));
    }
}

#[test]
fn the_longest_saved_prefix_is_reused_from_memory_and_after_a_restart() {
    for shape in SHAPES {
        let ((_dir, model), folder) = (exact(shape), tempdir().unwrap());
        let first = ids(300, 1);
        let longer = [&first[..], &ids(9, 2)].concat();
        let edited = [&first[..270], &ids(9, 3)].concat();
        let [edit, cut] = if shape == Shape::TinyGranite { [270, 264] } else { [265, 100] };
        let cases =
            [(&first[..], 0), (&first, 300), (&longer, 300), (&edited, edit), (&first[..265], cut)];
        let mut memory = in_memory(&model, PLENTY);
        for (tokens, reused) in cases {
            let expected = (reused, cold(&model, tokens));
            assert!(run(&model, &mut memory, tokens, &[100, 265]) == expected, "{shape:?}");
            assert!(run(&model, &mut on_disk(&model, &folder), tokens, &[100, 265]) == expected);
        }
    }
}

#[test]
fn the_sequence_used_longest_ago_gives_way_within_each_limit() {
    let ((_dir, model), folder) = (exact(Shape::Tiny), tempdir().unwrap());
    let [a, b, c] = [1, 2, 3].map(|salt| ids(20, salt));
    let mut probe = in_memory(&model, PLENTY);
    run(&model, &mut probe, &a, &[]);
    let limit = probe.memory_bytes() * 9 / 4;
    let reopen = || Prefixes::open(&model, &folder, limit, &mut ()).unwrap();
    let mut memory = in_memory(&model, limit);
    for (tokens, reused) in [(&a, 0), (&b, 0), (&a, 20), (&c, 0), (&a, 20), (&c, 20), (&b, 0)] {
        assert_eq!(run(&model, &mut memory, tokens, &[]).0, reused);
        assert_eq!(run(&model, &mut reopen(), tokens, &[]).0, reused);
        let disk: u64 =
            files(folder.path()).iter().map(|file| file.metadata().unwrap().len()).sum();
        assert!(memory.memory_bytes() <= limit && disk <= limit);
    }
}

#[test]
fn other_weights_and_another_precision_find_nothing_and_break_nothing() {
    let ((_dir, model), folder, tokens) = (exact(Shape::Tiny), tempdir().unwrap(), ids(20, 1));
    run(&model, &mut on_disk(&model, &folder), &tokens, &[]);
    for (seed, precision, reused) in
        [(2, Precision::Exact, 0), (1, Precision::Fast, 0), (1, Precision::Exact, 20)]
    {
        let (_dir, other) = open(Shape::Tiny, seed, precision);
        assert_eq!(run(&other, &mut on_disk(&other, &folder), &tokens, &[]).0, reused);
    }
}

#[test]
fn a_damaged_file_is_computed_anew_and_other_files_are_left_alone() {
    let ((_dir, model), folder, tokens) = (exact(Shape::Tiny), tempdir().unwrap(), ids(20, 1));
    fs::write(folder.path().join("notes.prefix.tmp"), "mine").unwrap();
    let expected = run(&model, &mut on_disk(&model, &folder), &tokens, &[]);
    for file in files(folder.path()) {
        let sound = fs::read(&file).unwrap();
        let flip = |at: usize| [&sound[..at], &[!sound[at]], &sound[at + 1..]].concat();
        let flips = [0, 8, 12, 16, 20, 24, sound.len() / 2, sound.len() - 1].map(flip);
        let cuts = [Vec::new(), sound[..sound.len() - 1].to_vec(), [&sound[..], &[0]].concat()];
        for damaged in flips.into_iter().chain(cuts) {
            fs::write(&file, damaged).unwrap();
            assert!(run(&model, &mut on_disk(&model, &folder), &tokens, &[]) == expected);
            assert!(fs::read(&file).unwrap() == sound);
        }
        #[cfg(unix)]
        assert_eq!(std::os::unix::fs::MetadataExt::mode(&file.metadata().unwrap()) & 0o077, 0);
    }
    assert_eq!(fs::read_to_string(folder.path().join("notes.prefix.tmp")).unwrap(), "mine");
}

#[test]
fn a_file_is_read_once_if_there_is_memory_for_it() {
    let ((_dir, model), folder, tokens) = (exact(Shape::Tiny), tempdir().unwrap(), ids(20, 1));
    let logits = run(&model, &mut on_disk(&model, &folder), &tokens, &[]).1;
    let mut prefixes = on_disk(&model, &folder);
    prefixes.set_memory(PLENTY);
    run(&model, &mut prefixes, &tokens, &[]);
    files(folder.path()).iter().for_each(|file| fs::remove_file(file).unwrap());
    assert!(run(&model, &mut prefixes, &tokens, &[]) == (20, logits));
}

#[test]
fn a_pending_save_keeps_its_copy_or_else_needs_its_session() {
    for (memory, needs_session) in [(PLENTY, false), (0, true)] {
        let ((_dir, model), folder, tokens) = (exact(Shape::Tiny), tempdir().unwrap(), ids(20, 1));
        let (mut prefixes, mut session) = (on_disk(&model, &folder), model.session().unwrap());
        prefixes.set_memory(memory);
        let key = key(&prefixes, &tokens);
        session.checkpoint_at(9).unwrap();
        let logits = model.eval(&mut session, &tokens, &mut ()).unwrap().to_vec();
        let mut pending = prefixes.start_save(&mut session, &key, Logits::Last);
        assert!(pending.needs_session() == needs_session && files(folder.path()).is_empty());

        // What is yet to be written stays counted, and a file that is not there is never offered.
        prefixes.set_memory(0);
        assert_eq!(prefixes.memory_bytes(), prefixes.pinned_bytes());
        assert_eq!(prefixes.reusable(&key), if needs_session { 0 } else { 20 });
        pending.write(needs_session.then_some(&session));
        assert!(prefixes.finish_save(pending) && prefixes.memory_bytes() == 0);
        assert!(run(&model, &mut prefixes, &tokens, &[]) == (20, logits));
        assert_eq!(run(&model, &mut prefixes, &tokens[..12], &[]).0, 9);
    }
}

#[test]
fn a_save_whose_files_cannot_be_written_says_so_and_is_made_up_for() {
    let ((_dir, model), folder, tokens) = (exact(Shape::Tiny), tempdir().unwrap(), ids(20, 1));
    let (mut prefixes, mut session) = (on_disk(&model, &folder), model.session().unwrap());
    let key = key(&prefixes, &tokens);
    model.eval(&mut session, &tokens, &mut ()).unwrap();
    let unwritten = prefixes.start_save(&mut session, &key, Logits::Last);
    assert!(unwritten.is_whole() && !prefixes.finish_save(unwritten));
    assert_eq!((prefixes.reusable(&key), prefixes.disk_bytes()), (0, 0));
    assert!(prefixes.save(&mut session, &key, Logits::Last));
    assert_eq!(prefixes.reusable(&key), 20);
}

#[test]
fn a_folder_serves_one_store_at_a_time() {
    let ((_dir, model), folder) = (exact(Shape::Tiny), tempdir().unwrap());
    let _first = on_disk(&model, &folder);
    let refusal = Prefixes::open(&model, &folder, PLENTY, &mut ()).unwrap_err();
    assert!(refusal.to_string().contains("another process"));
}

#[test]
fn stored_checkpoints_of_version_1_still_open() {
    let sample = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples");
    let folder = tempdir().unwrap();
    for file in files(&sample.join("prefixes-v1")) {
        fs::copy(&file, folder.path().join(file.file_name().unwrap())).unwrap();
    }
    let options = Options::default().precision(Precision::Exact);
    let model = Model::open(sample.join("model"), &options).unwrap();
    for (tokens, expected) in
        [(&[1, 2, 3, 4, 5][..], 5), (&[1, 2, 3, 4, 5, 6], 5), (&[1, 2, 3, 9], 3)]
    {
        let (reused, logits) = run(&model, &mut on_disk(&model, &folder), tokens, &[]);
        assert_eq!(reused, expected);
        assert!(logits.iter().zip(cold(&model, tokens)).all(|(a, b)| (a - b).abs() < 5e-4));
    }
}

#[test]
fn opening_a_folder_removes_the_checkpoints_that_a_killed_process_was_writing() {
    let ((_dir, model), folder) = (exact(Shape::Tiny), tempdir().unwrap());
    let path = |ending| folder.path().join(format!("{}.prefix{ending}", "a1".repeat(16)));
    let (left, users) = ([".4321-7.tmp", ".waste-a1B2c3D4e5F6.tmp"].map(path), path(".copy.tmp"));
    left.iter().chain([&users]).for_each(|path| fs::write(path, "half").unwrap());
    drop(on_disk(&model, &folder));
    assert!(!left.iter().any(|path| path.exists()) && users.exists());
}
