use std::fs;
use std::ops::ControlFlow;

use waste_cache::Hotlist;

use crate::support::*;

/// The start of a file that the C engine wrote.
const VERSION_1: &[u8] = b"WUSG\x01\0\0\0\xb0\x01\0\0\0\0\0\0\
    \x01\0\x07\0\x26\0\0\0\xa8\x01\0\0\0\0\0\0\
    \x01\0\0\0\x16\0\0\0\x9f\x01\0\0\0\0\0\0\
    \x01\0\x05\0\x09\0\0\0\x7d\x01\0\0\0\0\0\0";

fn entry(layer: u16, expert: u16, hits: u32) -> Vec<u8> {
    [&layer.to_le_bytes()[..], &expert.to_le_bytes(), &hits.to_le_bytes(), &[0; 8]].concat()
}

fn carry_on(_: usize, _: usize) -> ControlFlow<()> {
    ControlFlow::Continue(())
}

#[test]
fn version_1_is_read_and_written_to_the_byte() {
    let list = Hotlist::parse(VERSION_1).unwrap();
    let first = list.entries()[0];
    assert_eq!((first.layer, first.expert, first.hits, first.last_seen), (1, 7, 38, 424));
    assert_eq!(list.to_bytes(), VERSION_1);
}

#[test]
fn a_bad_file_is_named() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join(Hotlist::FILE_NAME);
    let newer = [b"WUSG\x02", &VERSION_1[5..]].concat();
    let huge = [VERSION_1, &vec![0; 16 << 20]].concat();
    for bytes in [&[][..], &VERSION_1[..9], &VERSION_1[..40], &VERSION_1[16..], &newer, &huge] {
        fs::write(&path, bytes).unwrap();
        assert!(Hotlist::load(&path).unwrap_err().to_string().contains("usage.waste: it"));
    }
    assert!(Hotlist::load(dir.path()).is_err());
    assert!(Hotlist::default().save(dir.path().join("absent/usage.waste")).is_err());
}

#[test]
fn warming_takes_the_hottest_and_skips_what_is_wrong() {
    let extra = [entry(9, 0, 99), entry(0, 896, 99), entry(1, 7, 1), entry(2, 2, 30)].concat();
    let list = Hotlist::parse(&[VERSION_1, &extra].concat()).unwrap();
    let (mut cache, disk) = cache(3, readers(1));
    disk.spoil((2, 2), Trouble::Fail);
    assert_eq!(cache.warm(&list, carry_on), 2);
    assert_eq!(disk.take_log(), [(1, 7), (2, 2), (1, 0)]);
    assert_eq!(cache.stats().hit_rate(), None);
    assert_eq!(decode(&mut cache, 1, [0, 7]), 2);
}

#[test]
fn a_saved_list_restores_the_cache_unless_warming_is_cancelled() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join(Hotlist::FILE_NAME);
    fs::write(&path, "older").unwrap();
    let (mut first, _) = cache(1000, readers(2));
    (0..2).for_each(|layer| assert_eq!(decode(&mut first, layer, 0..500), 0));
    first.hotlist().save(&path).unwrap();
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 1);
    let list = Hotlist::load(&path).unwrap();

    let (mut second, _) = cache(1000, readers(2));
    assert_eq!(second.warm(&list, carry_on), 1000);
    (0..2).for_each(|layer| assert_eq!(decode(&mut second, layer, 0..500), 500));
    assert_eq!(cache(1000, readers(0)).0.warm(&list, |_, _| ControlFlow::Break(())), 1);
}
