//! Windows of a file, read ahead in a cycle.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::TempPath;
use waste_io::{ALIGN, Access, DirectFile, Drives, Error, Ring, Window};

/// The file takes more than two of the ring's reads, and does not end on a block boundary.
const SIZE: u64 = (9 << 20) + 77;

fn file() -> (TempPath, Vec<u8>) {
    let pattern: Vec<u8> = (0..65_521u32).map(|i| (i.wrapping_mul(i) >> 7) as u8).collect();
    let mut bytes = pattern.repeat(145);
    bytes.truncate(SIZE as usize);
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    std::fs::write(&path, &bytes).unwrap();
    (path, bytes)
}

fn ring(path: &TempPath, windows: &[Window]) -> Ring {
    let (file, drives) = (DirectFile::open(path, Access::Direct).unwrap(), Drives::new(1));
    Ring::new(file, windows.to_vec(), Arc::new(drives), Duration::from_secs(600)).unwrap()
}

fn range() -> impl Strategy<Value = Range<u64>> {
    let len = prop_oneof![1..9000u64, 1..SIZE];
    (0..SIZE, len).prop_map(|(start, len)| start..SIZE.min(start + len))
}

#[test]
fn every_range_arrives_whole_in_any_order_of_windows() {
    let (path, bytes) = file();
    let config = ProptestConfig { cases: 16, rng_seed: RngSeed::Fixed(1), ..Default::default() };
    let turns = vec((0..5usize, any::<bool>()), 8);
    proptest!(config, |(lists in vec(vec(range(), 1..5), 1..5), turns in turns)| {
        let windows: Vec<_> = lists.iter().cloned().map(Window::new).collect();
        let mut ring = ring(&path, &windows);
        let in_order = (0..2 * windows.len()).map(|turn| (turn, true));
        for (turn, releases) in in_order.chain(turns) {
            let number = turn % windows.len();
            let buffer = ring.get(number).unwrap();
            for range in &lists[number] {
                let got = &buffer[windows[number].place(range)];
                prop_assert!(*got == bytes[range.start as usize..range.end as usize]);
                prop_assert_eq!(got.as_ptr().addr() % ALIGN, range.start as usize % ALIGN);
            }
            if releases {
                ring.release();
            }
        }
    });
}

#[test]
fn a_cut_file_fails_only_while_it_is_cut() {
    let (path, bytes) = file();
    let windows = [0..10, 10..5000, 5000..9000, 9000..SIZE].map(|range| Window::new([range]));
    let mut ring = ring(&path, &windows);
    std::fs::write(&path, b"").unwrap();
    assert!(matches!(ring.get(2), Err(Error::Short { .. })));
    std::fs::write(&path, &bytes).unwrap();
    assert!(ring.get(3).unwrap()[windows[3].place(&(9000..SIZE))] == bytes[9000..]);
    assert_eq!(ring.get(2).unwrap()[windows[2].place(&(5000..9000))], bytes[5000..9000]);
}
