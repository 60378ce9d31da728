//! Direct reads, held to the bytes that were written.

use std::io::{Seek, SeekFrom, Write};
use std::thread;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use tempfile::NamedTempFile;
use waste_io::{ALIGN, Access, AlignedBuf, DirectFile, Error, measure_disk};

fn pattern(len: usize) -> Vec<u8> {
    (0..len as u32).map(|n| (n.wrapping_mul(0x9E37_79B1) >> 24) as u8).collect()
}

fn file_of(bytes: &[u8]) -> NamedTempFile {
    let mut temp = NamedTempFile::new().unwrap();
    temp.write_all(bytes).unwrap();
    temp.as_file().sync_all().unwrap();
    temp
}

fn open(temp: &NamedTempFile) -> DirectFile {
    DirectFile::open(temp, Access::Direct).unwrap()
}

#[test]
fn any_range_reads_into_any_address() {
    let bytes = pattern(30 * ALIGN + 77);
    let temp = file_of(&bytes);
    let (direct, buffered) = (open(&temp), DirectFile::open(&temp, Access::Buffered).unwrap());
    let was_direct = direct.is_direct();
    let edge = || (0..32usize, 0..3usize).prop_map(|(n, d)| (n * ALIGN + d).saturating_sub(1));
    let place = || prop_oneof![edge(), 0..31 * ALIGN].prop_map(|at| at.min(30 * ALIGN + 77));
    let config =
        Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let cases = (place(), place(), proptest::option::of(0..ALIGN));
    let result = TestRunner::new(config).run(&cases, |(a, b, skew)| {
        let (start, end) = (a.min(b), a.max(b));
        let skew = skew.unwrap_or(start % ALIGN);
        for file in [&direct, &buffered] {
            let mut buf = AlignedBuf::zeroed(skew + end - start).unwrap();
            file.read_exact_at(&mut buf[skew..], start as u64).unwrap();
            prop_assert!(buf[skew..] == bytes[start..end]);
        }
        Ok(())
    });
    result.unwrap();
    assert_eq!(direct.is_direct(), was_direct);
    assert!(!buffered.is_direct() && buffered.fallback().is_none());
}

#[test]
fn threads_read_ranges_longer_than_the_scratch() {
    let bytes = pattern(2 * DirectFile::SCRATCH_BYTES + 12_345);
    let temp = file_of(&bytes);
    let file = open(&temp);
    let mut loaded = vec![0; bytes.len() - 3];
    let half = loaded.len().div_ceil(2);
    thread::scope(|scope| {
        for (n, part) in loaded.chunks_mut(half).enumerate() {
            let file = &file;
            scope.spawn(move || file.read_exact_at(part, (3 + n * half) as u64).unwrap());
        }
    });
    assert!(loaded == bytes[3..]);
}

#[test]
fn a_record_of_an_odd_number_of_pages_stays_direct() {
    let bytes = pattern(9 * ALIGN);
    let temp = file_of(&bytes);
    let file = open(&temp);
    let was_direct = file.is_direct();
    for (n, mut record) in AlignedBuf::zeroed(9 * ALIGN).unwrap().split(3 * ALIGN).enumerate() {
        file.read_exact_at(&mut record, (n * 3 * ALIGN) as u64).unwrap();
        assert!(*record == bytes[n * 3 * ALIGN..][..3 * ALIGN]);
    }
    assert_eq!((file.is_direct(), file.bytes_read()), (was_direct, 9 * ALIGN as u64));
}

/// This is skipped on Windows, where a hole in a file is written out in full.
#[cfg(unix)]
#[test]
fn a_record_beyond_4_gib_is_read() {
    let (bytes, offset) = (pattern(3 * ALIGN), (5 << 30) + ALIGN as u64);
    let mut temp = NamedTempFile::new().unwrap();
    temp.seek(SeekFrom::Start(offset)).unwrap();
    temp.write_all(&bytes).unwrap();
    let mut record = AlignedBuf::zeroed(bytes.len()).unwrap();
    open(&temp).read_exact_at(&mut record, offset).unwrap();
    assert!(*record == bytes);
}

#[test]
fn a_file_cut_after_opening_gives_a_short_read() {
    let mut temp = file_of(&pattern(4 * ALIGN));
    let file = open(&temp);
    let end = temp.seek(SeekFrom::Start(ALIGN as u64 + 100)).unwrap();
    temp.as_file().set_len(end).unwrap();
    let was_direct = file.is_direct();
    for (offset, len) in [(0, 2 * ALIGN), (4097, 100), (8192, ALIGN), (u64::MAX, 1), (1 << 63, 1)] {
        let error = file.read_exact_at(&mut AlignedBuf::zeroed(len).unwrap(), offset).unwrap_err();
        assert!(matches!(error, Error::Short { .. }), "{error}");
        assert!(error.to_string().contains(temp.path().to_str().unwrap()));
    }
    assert_eq!(file.is_direct(), was_direct);
}

#[test]
fn a_missing_file_and_a_folder_are_named() {
    let dir = tempfile::tempdir().unwrap();
    for path in [dir.path().join("missing.bin"), dir.path().into()] {
        let error = DirectFile::open(&path, Access::Direct).unwrap_err();
        assert!(error.to_string().contains(path.to_str().unwrap()), "{error}");
    }
}

#[test]
fn the_disk_is_measured_in_whole_records() {
    let temps = [file_of(&pattern(8 * ALIGN)), file_of(&pattern(5 * ALIGN))];
    let limit = measure_disk(&temps, 2 * ALIGN, 3, Duration::ZERO).unwrap();
    assert_eq!(limit.bytes, 3 * 2 * ALIGN as u64);
    assert!(limit.gb_per_s() > 0.0);
    assert!(matches!(measure_disk(&temps, 9 * ALIGN, 1, Duration::ZERO), Err(Error::Short { .. })));
}

#[cfg(target_os = "linux")]
#[test]
fn a_file_system_that_refuses_direct_reads_is_reported() {
    let file = DirectFile::open("/proc/version", Access::Direct).unwrap();
    let mut word = [0; 5];
    file.read_exact_at(&mut word, 0).unwrap();
    assert_eq!(&word, b"Linux");
    assert!(!file.is_direct() && file.fallback().is_some());
}
