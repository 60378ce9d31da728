//! Opening a rank file of Kimi's size, and encoding with it.

use std::fs;
use std::hint::black_box;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use waste_tokenizer::{Mode, Tokenizer};

const RANKS: usize = 163_584;

/// Single bytes, then the shortest words of small letters.
fn rank_file() -> String {
    let mut tokens: Vec<Vec<u8>> = (0..=255).map(|byte| vec![byte]).collect();
    for stem in (usize::from(b'a')..=usize::from(b'z')).chain(256..RANKS / 26 + 256) {
        let stem = tokens[stem].clone();
        tokens.extend((b'a'..=b'z').map(|last| [&stem[..], &[last]].concat()));
    }
    let line = |(rank, token)| format!("{} {rank}\n", STANDARD.encode(token));
    tokens.into_iter().take(RANKS).enumerate().map(line).collect()
}

fn tokenizer(c: &mut Criterion) {
    let dir = tempfile::tempdir().expect("a temporary folder");
    fs::write(dir.path().join("tokenizer.model"), rank_file()).expect("room for the ranks");
    let open = || Tokenizer::open(dir.path()).expect("valid ranks");
    c.bench_function("open", |b| b.iter(open));

    let tokenizer = open();
    let prose = "The keeper climbed 142 steps, lit the lamp and wrote: 今夜は霧。\n".repeat(1000);
    let mut group = c.benchmark_group("encode");
    for (name, text) in [("prose", prose), ("one word", "lighthouse".repeat(10_000))] {
        group.throughput(Throughput::Bytes(text.len() as u64));
        group.bench_function(name, |b| b.iter(|| tokenizer.encode(black_box(&text), Mode::Text)));
    }
    group.finish();
}

criterion_group!(benches, tokenizer);
criterion_main!(benches);
