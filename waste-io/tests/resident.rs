//! Resident memory belongs to the process, so this binary holds one test.

use waste_io::{AlignedBuf, Resident};

#[test]
fn a_buffer_commits_lazily_and_never_past_its_length() {
    const NOISE: u64 = 1 << 20;
    let resident = || Resident::detect().unwrap().current;
    // Each ends one page into a huge page, which must not be committed whole.
    let len = (4 << 20) + 4096;
    let before = resident();
    let mut buffers: Vec<_> = (0..8).map(|_| AlignedBuf::zeroed(len).unwrap()).collect();
    assert!(resident() < before + NOISE);

    buffers.iter_mut().for_each(|buffer| buffer.fill(1));
    let filled = resident();
    assert!((filled - before).abs_diff(8 * len as u64) < NOISE, "{before} to {filled}");

    drop(buffers);
    assert!(resident() < before + NOISE);
    assert!(Resident::detect().unwrap().peak + NOISE >= filled);
}
