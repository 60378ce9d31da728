use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};
use waste_cache::{Demand, ExpertCache, Kind, Options, Reads, Shape, Source};

pub const RECORD: usize = 4096;
pub const EXPERTS: usize = 896;

pub type Name = (usize, u32);
pub type Cache = ExpertCache<Disk>;

#[derive(Clone, Copy, PartialEq)]
pub enum Trouble {
    Fail,
    Panic,
    Hang,
    /// The read hangs, and then fails even if the fault has been cleared meanwhile.
    FailLate,
}

#[derive(Default)]
struct Script {
    troubles: HashMap<Name, Trouble>,
    started: Vec<Name>,
}

/// Logs each read, and misbehaves on request.
#[derive(Clone, Default)]
pub struct Disk(Arc<(Mutex<Script>, Condvar)>);

impl Disk {
    pub fn spoil(&self, name: Name, trouble: Trouble) {
        self.0.0.lock().troubles.insert(name, trouble);
    }

    pub fn mend(&self, name: Name) {
        self.0.0.lock().troubles.remove(&name);
        self.0.1.notify_all();
    }

    /// The reads started since the last call.
    pub fn take_log(&self) -> Vec<Name> {
        std::mem::take(&mut self.0.0.lock().started)
    }

    pub fn await_start(&self, name: Name) {
        self.0.1.wait_while(&mut self.0.0.lock(), |script| !script.started.contains(&name));
    }
}

impl Source for Disk {
    type Error = &'static str;

    fn read(&self, layer: usize, expert: u32, record: &mut [u8]) -> Result<(), &'static str> {
        let (name, mut script) = ((layer, expert), self.0.0.lock());
        script.started.push(name);
        self.0.1.notify_all();
        record.fill(0xEE);
        let trouble = script.troubles.get(&name).copied();
        self.0.1.wait_while(&mut script, |script| {
            matches!(script.troubles.get(&name), Some(Trouble::Hang | Trouble::FailLate))
        });
        match trouble {
            Some(Trouble::Fail | Trouble::FailLate) => return Err("short read"),
            Some(Trouble::Panic) => panic!("broken source"),
            _ => record[..8].copy_from_slice(&stamp(name)),
        }
        Ok(())
    }
}

fn stamp((layer, expert): Name) -> [u8; 8] {
    ((layer as u64) << 32 | u64::from(expert)).to_le_bytes()
}

pub fn check(name: Name, record: &[u8]) {
    assert_eq!((record.as_ptr().addr() % 4096, record.len()), (0, RECORD));
    assert_eq!(record[..8], stamp(name));
}

pub fn cache(slots: usize, options: Options) -> (Cache, Disk) {
    let (disk, shape) =
        (Disk::default(), Shape { layers: 4, experts: EXPERTS, record_bytes: RECORD, slots });
    (ExpertCache::new(disk.clone(), shape, options).unwrap(), disk)
}

pub fn readers(count: usize) -> Options {
    Options::default().readers(count)
}

pub fn demands(experts: impl IntoIterator<Item = u32>) -> Vec<Demand> {
    experts.into_iter().map(|expert| Demand { expert, tokens: 1 }).collect()
}

/// Takes the rest of a request, and returns the experts in the order they came.
pub fn drain(mut reads: Reads<'_, Disk>, layer: usize, demands: &[Demand]) -> Vec<u32> {
    let mut order = Vec::new();
    while let Some(wave) = reads.next_wave(8).unwrap() {
        for (index, record) in wave.iter() {
            check((layer, demands[index].expert), record);
            order.push(demands[index].expert);
        }
    }
    order
}

/// Runs a whole request, and returns its hits.
pub fn run(cache: &mut Cache, layer: usize, demands: &[Demand], kind: Kind) -> u64 {
    let before = cache.stats();
    let mut got = drain(cache.request(layer, demands, kind), layer, demands);
    let mut wanted: Vec<_> = demands.iter().map(|demand| demand.expert).collect();
    got.sort_unstable();
    wanted.sort_unstable();
    assert_eq!(got, wanted);
    cache.stats().since(&before).hits
}

pub fn decode(cache: &mut Cache, layer: usize, experts: impl IntoIterator<Item = u32>) -> u64 {
    run(cache, layer, &demands(experts), Kind::Decode)
}

/// Makes experts as hot as they get.
pub fn heat(cache: &mut Cache, layer: usize, experts: std::ops::Range<u32>) {
    for _ in 0..40 {
        cache.advance(1);
        decode(cache, layer, experts.clone());
    }
}
