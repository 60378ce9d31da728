//! Streams a file through the cache, 16 misses to a request, beside the disk's own limit.
//!
//! `cargo run --release -p waste-cache --example stream -- FILE`, on a file of some gigabytes.

use std::error::Error;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::time::{Duration, Instant};

use waste_cache::{Demand, ExpertCache, Kind, Options, Shape, Source};
use waste_io::{Access, DirectFile, default_readers, measure_disk};

const SPAN: Duration = Duration::from_millis(150);
const ROUNDS: usize = 7;

struct Bank(DirectFile);

impl Source for Bank {
    type Error = waste_io::Error;

    fn read(&self, _: usize, expert: u32, record: &mut [u8]) -> Result<(), Self::Error> {
        self.0.read_exact_at(record, u64::from(expert) * record.len() as u64)
    }
}

/// GB/s, and the mean milliseconds until a request's first record.
fn stream(path: &Path, record_bytes: usize, readers: usize) -> Result<[f64; 2], Box<dyn Error>> {
    let file = DirectFile::open(path, Access::Direct)?;
    let experts = (file.size() / record_bytes as u64).min(1 << 16) as usize;
    if experts < 64 {
        return Err("the file holds fewer than 64 records".into());
    }
    let shape = Shape { layers: 1, experts, record_bytes, slots: 16 };
    let mut cache = ExpertCache::new(Bank(file), shape, Options::default().readers(readers))?;
    let (mut order, random): (Vec<_>, _) = ((0..experts as u32).collect(), RandomState::new());
    order.sort_by_key(|expert| random.hash_one(expert));
    let mut order = order.into_iter().cycle();
    let mut request = |cache: &mut ExpertCache<Bank>| -> Result<Duration, Box<dyn Error>> {
        let demands = order.by_ref().take(16).map(|expert| Demand { expert, tokens: 1 });
        let (demands, start): (Vec<_>, _) = (demands.collect(), Instant::now());
        let mut reads = cache.request(0, &demands, Kind::Decode);
        reads.next_wave(16)?;
        let first = start.elapsed();
        while reads.next_wave(16)?.is_some() {}
        Ok(first)
    };
    request(&mut cache)?;
    let (before, start, mut waits) = (cache.stats(), Instant::now(), Vec::new());
    while start.elapsed() < SPAN {
        cache.advance(8);
        waits.push(request(&mut cache)?.as_secs_f64() * 1e3);
    }
    let speed = cache.stats().since(&before).bytes_read as f64 / start.elapsed().as_nanos() as f64;
    Ok([speed, waits.iter().sum::<f64>() / waits.len() as f64])
}

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args_os().nth(1).ok_or("name a file to read")?;
    println!("   record  readers  disk GB/s  cache GB/s  first record ms");
    for record in [12_406_784, 2_666_496, 598_016] {
        let mut rows = [1, 2, 3, 4, 8].map(|readers| (readers, Vec::new()));
        // Interleaved, so that a slow spell of the disk falls on every count alike.
        for _ in 0..ROUNDS {
            for (readers, rounds) in &mut rows {
                let limit = measure_disk(&[&path], record, *readers, SPAN)?.gb_per_s();
                let [speed, first] = stream(path.as_ref(), record, *readers)?;
                rounds.push([limit, speed, first]);
            }
        }
        for (readers, mut rounds) in rows {
            let [limit, speed, first] = [0, 1, 2].map(|column| {
                rounds.sort_by(|a, b| a[column].total_cmp(&b[column]));
                rounds[ROUNDS / 2][column]
            });
            let mark = if readers == default_readers(record) { "  default" } else { "" };
            println!("{record:>9} {readers:>8} {limit:>10.2} {speed:>11.2} {first:>16.2}{mark}");
        }
    }
    Ok(())
}
