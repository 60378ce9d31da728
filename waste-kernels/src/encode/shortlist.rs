//! Beam search that tries only the entries near a residual's orthant.
//!
//! The signs of a residual pick one of 256 lists of 32 entries, which is an eighth of a codebook
//! and nearly always holds the nearest. A list has those signs taken out, so its bytes multiply the
//! residual's magnitudes. Distances are half the square, in grid steps, and wrap in 16 bits, which
//! only an entry far on the wrong side can reach.

use std::array::from_fn;

use super::Code;

/// How many entries a list has. It is also the most partial codes that can survive a stage.
pub(super) const LIST_LEN: usize = 32;

/// A longer target is shortened to this, which keeps distances from wrapping. It is over ten times
/// a row's RMS, and further than sums of entries reach.
const MAX_TARGET_LENGTH: i32 = 300;

/// A target or a residual, in grid steps.
pub(super) type Steps = [i8; 8];

/// The entries near one orthant.
#[derive(Clone, Debug)]
#[repr(C, align(64))]
pub(super) struct List {
    /// The entries, indexed by pair of dimensions and then by entry. They are negated in each
    /// dimension where the orthant is negative.
    pub pairs: [[[i8; 2]; LIST_LEN]; 4],
    /// Half of each entry's squared length.
    pub halves: [u16; LIST_LEN],
}

/// A partial code.
#[derive(Clone, Copy, Default)]
pub(super) struct Path {
    pub residual: Steps,
    /// Half the residual's squared length.
    pub distance: u16,
    pub orthant: u8,
    code: u64,
}

/// For each place in a list, the least distance that any path reaches by it, and the first such path.
pub(super) struct Nearest {
    pub distances: [u16; LIST_LEN],
    pub paths: [u16; LIST_LEN],
}

/// The steps of the search that an instruction set speeds up.
pub(super) trait Scan: Copy {
    fn nearest(self, lists: &[List; 256], paths: &[Path]) -> Nearest;

    /// Returns a mask with a bit set for each distance that is at most `margin` above the least.
    #[inline(always)]
    fn within(self, distances: &[u16; LIST_LEN], margin: u16) -> u32 {
        let limit = distances.iter().fold(u16::MAX, |a, &b| a.min(b)).saturating_add(margin);
        (0..LIST_LEN).fold(0, |mask, place| mask | u32::from(distances[place] <= limit) << place)
    }
}

/// One stage's codebook, as lists.
#[derive(Clone, Debug)]
pub(super) struct Stage {
    lists: Box<[List; 256]>,
    /// The entry at each place of each list.
    indices: Box<[[u8; LIST_LEN]; 256]>,
    entries: Box<[Steps; 256]>,
    /// Half the mean squared length of the entries: about the distance that this stage takes away.
    reach: u32,
}

impl Stage {
    /// `book` has at least [`LIST_LEN`] entries.
    pub fn new(book: &[[i16; 8]]) -> Self {
        // Half squares are rounded up, here and for a target, so that no distance falls below zero
        // and wraps.
        let half = |c: &[i16; 8]| (c.iter().map(|&c| i32::from(c).pow(2)).sum::<i32>() + 1) / 2;
        let flip = |c: i16, orthant: usize, j: usize| if orthant >> j & 1 == 1 { -c } else { c };
        let near = |orthant: usize| -> [u8; LIST_LEN] {
            let key = |(index, entry): (usize, &[i16; 8])| {
                let outside = (0..8).map(|j| i32::from(flip(entry[j], orthant, j).min(0)).pow(2));
                outside.sum::<i32>() << 8 | index as i32
            };
            let mut keys: Vec<i32> = book.iter().enumerate().map(key).collect();
            keys.select_nth_unstable(LIST_LEN - 1);
            keys[..LIST_LEN].sort_unstable();
            // Paths compete place by place, so their likeliest entries should not share places.
            from_fn(|place| keys[(13 * place + orthant + 11 * (orthant >> 5)) % LIST_LEN] as u8)
        };
        let indices: Vec<_> = (0..256).map(near).collect();
        let list = |(orthant, indices): (usize, &[u8; LIST_LEN])| {
            let entries = indices.map(|index| &book[usize::from(index)]);
            let pair = |entry: &[i16; 8], at: usize| {
                from_fn(|j| flip(entry[at + j], orthant, at + j) as i8)
            };
            List {
                pairs: from_fn(|plane| entries.map(|entry| pair(entry, 2 * plane))),
                halves: entries.map(|entry| half(entry) as u16),
            }
        };
        let lists: Vec<_> = indices.iter().enumerate().map(list).collect();
        Self {
            lists: lists.try_into().expect("a list for each orthant"),
            indices: indices.try_into().expect("a list for each orthant"),
            entries: Box::new(from_fn(|k| book.get(k).map_or([0; 8], |c| c.map(|c| c as i8)))),
            reach: (book.iter().map(half).sum::<i32>() / book.len() as i32) as u32,
        }
    }
}

impl Path {
    #[inline(always)]
    fn start(mut target: Steps) -> Self {
        let square = |target: &Steps| target.iter().map(|&t| i32::from(t).pow(2)).sum::<i32>();
        if square(&target) > MAX_TARGET_LENGTH.pow(2) {
            let factor = MAX_TARGET_LENGTH as f32 / (square(&target) as f32).sqrt();
            target = target.map(|t| (f32::from(t) * factor) as i8);
        }
        Self::new(target, ((square(&target) + 1) / 2) as u16, 0)
    }

    #[inline(always)]
    fn new(residual: Steps, distance: u16, code: u64) -> Self {
        // The product gathers the eight sign bits in its top byte.
        let signs = u64::from_le_bytes(bytemuck::cast(residual)) & 0x8080_8080_8080_8080;
        let orthant = (signs.wrapping_mul(0x0002_0408_1020_4081) >> 56) as u8;
        Self { residual, distance, orthant, code }
    }
}

/// Finds a code for each target. A path survives a stage if it is behind the best by at most
/// `slack` sixteenths of the next stage's reach.
#[inline(always)]
pub(super) fn search(
    scan: impl Scan,
    stages: &[Stage],
    slack: u32,
    targets: &[Steps],
    codes: &mut [Code],
) {
    // Several searches advance stage by stage together, so that the CPU can work on one while
    // another waits for memory.
    const INTERLEAVED: usize = 8;
    let mut buffers = [[[Path::default(); LIST_LEN]; INTERLEAVED]; 2];
    for (targets, codes) in targets.chunks(INTERLEAVED).zip(codes.chunks_mut(INTERLEAVED)) {
        let ([old, new], mut counts) = (&mut buffers, [1; INTERLEAVED]);
        let (mut old, mut new) = (old, new);
        for (paths, &target) in old.iter_mut().zip(targets) {
            paths[0] = Path::start(target);
        }
        for (number, stage) in stages.iter().enumerate() {
            let margin = stages.get(number + 1).map_or(0, |next| next.reach * slack / 16);
            let searches = old.iter().zip(new.iter_mut()).zip(&mut counts[..targets.len()]);
            for ((old, new), count) in searches {
                let nearest = scan.nearest(&stage.lists, &old[..*count]);
                let mut places = scan.within(&nearest.distances, margin.min(0xFFFF) as u16);
                *count = if margin == 0 { 1 } else { places.count_ones() as usize };
                for new in &mut new[..*count] {
                    let place = places.trailing_zeros() as usize % LIST_LEN;
                    places &= places.wrapping_sub(1);
                    let path = &old[usize::from(nearest.paths[place]) % LIST_LEN];
                    let index = stage.indices[usize::from(path.orthant)][place];
                    let entry = stage.entries[usize::from(index)];
                    let residual = from_fn(|j| path.residual[j].saturating_sub(entry[j]));
                    let code = path.code | u64::from(index) << (8 * number);
                    *new = Path::new(residual, nearest.distances[place], code);
                }
            }
            std::mem::swap(&mut old, &mut new);
        }
        for (code, paths) in codes.iter_mut().zip(old.iter()) {
            *code = paths[0].code.to_le_bytes();
        }
    }
}
