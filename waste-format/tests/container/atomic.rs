//! Files that appear whole or not at all, and what killed writers leave of them.

use std::fs::{self, File};
use std::path::Path;
use std::time::UNIX_EPOCH;

use tempfile::tempdir;
use waste_format::{AtomicFile, remove_abandoned, write_atomic};

use crate::assert_refused;

fn names(dir: &Path) -> Vec<String> {
    let entries = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().file_name());
    let mut names: Vec<_> = entries.map(|name| name.into_string().unwrap()).collect();
    names.sort();
    names
}

fn make_old(path: &Path) {
    File::options().write(true).open(path).unwrap().set_modified(UNIX_EPOCH).unwrap();
}

#[test]
fn a_dropped_file_leaves_the_old_one_and_nothing_else() {
    for create in [AtomicFile::create, AtomicFile::create_unique, AtomicFile::create_private] {
        let dir = tempdir().unwrap();
        let path = dir.path().join("file");
        write_atomic(&path, b"old").unwrap();
        create(&path).unwrap().append(b"new").unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(names(dir.path()), ["file"]);
    }
}

#[test]
fn a_second_writer_never_spoils_the_work_of_the_first() {
    let dir = tempdir().unwrap();
    let path = dir.path().join("file");
    let mut first = AtomicFile::create(&path).unwrap();
    first.append(b"first").unwrap();
    first.sync().unwrap();
    assert_refused(AtomicFile::create(&path), "another process");
    AtomicFile::remove_leftover(&path);
    AtomicFile::create_unique(&path).unwrap().commit().unwrap();
    first.append(b" and last").unwrap();
    first.commit().unwrap();
    assert_eq!(fs::read(&path).unwrap(), b"first and last");
}

#[test]
fn only_the_files_of_dead_writers_are_removed() {
    let dir = tempdir().unwrap();
    let path = dir.path().join("file");
    let live = AtomicFile::create_private(&path).unwrap();
    let (dead, old, recent) = ("other.waste-a1B2c3D4e5F6.tmp", "earlier-1.tmp", "earlier-2.tmp");
    let users = ["file.tmp", "file.waste-notes.tmp", "file.waste-a1B2c3D4e5F6.txt"];
    for name in [dead, old, recent].iter().chain(&users) {
        fs::write(dir.path().join(name), "some bytes").unwrap();
    }
    users.iter().chain([&old]).for_each(|name| make_old(&dir.path().join(name)));

    remove_abandoned(&path, |stem| stem.starts_with("earlier-"));
    live.commit().unwrap();
    let mut kept = [&users[..], &[recent, "file"]].concat();
    kept.sort();
    assert_eq!(names(dir.path()), kept);
}

#[test]
fn a_name_of_the_greatest_length_can_be_written() {
    let dir = tempdir().unwrap();
    let name = "a".to_owned() + &"é".repeat(127);
    AtomicFile::create_unique(&dir.path().join(&name)).unwrap().commit().unwrap();
    assert_eq!(names(dir.path()).len(), 1);
}

#[test]
#[cfg(unix)]
fn a_file_has_the_usual_permissions_or_those_of_the_file_that_it_replaces() {
    use std::os::unix::fs::PermissionsExt;

    let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    for create in [AtomicFile::create, AtomicFile::create_unique] {
        let dir = tempdir().unwrap();
        let (path, plain) = (dir.path().join("file"), dir.path().join("plain"));
        fs::write(&plain, "").unwrap();
        create(&path).unwrap().commit().unwrap();
        assert_eq!(mode(&path), mode(&plain));

        fs::set_permissions(&path, fs::Permissions::from_mode(0o660)).unwrap();
        create(&path).unwrap().commit().unwrap();
        assert_eq!(mode(&path), 0o660);
        AtomicFile::create_private(&path).unwrap().commit().unwrap();
        assert_eq!(mode(&path), 0o600);
    }
}

/// The null device stands for a file system that takes writes and refuses to sync them.
#[test]
#[cfg(target_os = "linux")]
fn a_refused_sync_does_not_fail_a_write() {
    let dir = tempdir().unwrap();
    let temporary = dir.path().join("file.tmp");
    std::os::unix::fs::symlink("/dev/null", &temporary).unwrap();
    assert!(File::options().write(true).open(&temporary).unwrap().sync_all().is_err());
    write_atomic(&dir.path().join("file"), b"bytes").unwrap();
}
