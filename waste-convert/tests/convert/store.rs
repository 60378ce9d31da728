//! Listing and removing stored models.

use std::fs;

use tempfile::TempDir;
use waste_convert::{Error, HubId, State, Store};

use crate::release::Release;
use crate::resume::run_until;
use crate::support::run;
use crate::{native, snapshot};

#[test]
fn models_in_any_state_are_listed_and_all_but_running_ones_removed() {
    let (source, root) = (Release::granite().write(1), TempDir::new().unwrap());
    let store = Store::new(root.path().join("store"));
    assert_eq!(store.list().unwrap(), []);
    let [done, begun, foreign]: [HubId; 3] =
        ["a/done", "b/begun@refs/pr/1", "a/photos"].map(|id| id.parse().unwrap());
    let states =
        || -> Vec<_> { store.list().unwrap().into_iter().map(|m| (m.id, m.state)).collect() };
    run(&source, store.path(&done), &native()).unwrap();
    fs::create_dir(store.path(&foreign)).unwrap();
    fs::write(store.path(&foreign).join("manifest.json"), "{}").unwrap();
    fs::write(store.root().join("notes"), "").unwrap();

    run_until(&source, &store.path(&begun), &native(), |progress| {
        if progress.done > 0 {
            assert_eq!(states()[1], (begun.clone(), State::Converting));
            assert!(matches!(store.remove(&begun), Err(Error::Busy(_))));
        }
        progress.done > 0
    });
    assert_eq!(states(), [(done.clone(), State::Ready), (begun.clone(), State::Unfinished)]);

    let bytes: usize = snapshot(store.path(&done)).values().map(Vec::len).sum();
    assert_eq!(store.remove(&"A/Done".parse().unwrap()).unwrap().unwrap().bytes, bytes as u64);
    assert_eq!(store.remove(&begun).unwrap().unwrap().state, State::Unfinished);
    assert_eq!([&done, &foreign].map(|id| store.remove(id).unwrap()), [None, None]);
    assert!(states().is_empty() && store.path(&foreign).exists());
    assert!(!store.root().join("b").exists() && !store.path(&done).exists());
}

#[test]
#[cfg(unix)]
fn removing_a_linked_model_keeps_what_it_links_to() {
    let (source, root) = (Release::granite().write(1), TempDir::new().unwrap());
    let (store, elsewhere) = (Store::new(root.path()), TempDir::new().unwrap());
    run(&source, &elsewhere, &native()).unwrap();
    let (id, before) = ("a/b".parse().unwrap(), snapshot(&elsewhere));
    fs::create_dir(root.path().join("a")).unwrap();
    std::os::unix::fs::symlink(&elsewhere, store.path(&id)).unwrap();
    store.remove(&id).unwrap().unwrap();
    assert!(!store.path(&id).is_symlink() && snapshot(&elsewhere) == before);
}
