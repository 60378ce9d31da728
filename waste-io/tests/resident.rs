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

    // Pieces of three pages, of which the upper half goes. Locking may be refused.
    let whole = AlignedBuf::zeroed(6 << 20).unwrap();
    let _ = whole.lock();
    let mut pieces: Vec<_> = whole.split(3 * 4096 - 5).collect();
    pieces.iter_mut().for_each(|piece| piece.fill(1));
    let (full, (kept, lent)) = (resident(), pieces.split_at_mut(256));
    AlignedBuf::discard(&mut *lent);
    assert!((full - resident()).abs_diff(3 << 20) < NOISE);
    AlignedBuf::reuse(&mut *lent, false);
    lent.iter_mut().for_each(|piece| piece.fill(2));
    assert!(kept.iter().all(|piece| piece[0] == 1 && piece[piece.len() - 1] == 1));
    assert!(resident().abs_diff(full) < NOISE);
    assert!(Resident::detect().unwrap().peak + NOISE >= filled);
}
