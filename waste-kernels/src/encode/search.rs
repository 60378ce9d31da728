//! Beam search through codebooks that lie on an integer grid.
//!
//! Most vectors go to the [`shortlist`](super::shortlist) search. Where some dimensions count for
//! more, the nearest entry may lie in any orthant, so all are tried: sixteen vectors side by side,
//! in sixteenths of a grid step. A target is clamped to ±127 steps and no sum of entries exceeds
//! that, so a residual is under 2¹² and a key under 2³¹.

use std::array::from_fn;

use half::f16;

use super::shortlist::{LIST_LEN, Stage};
use super::{Code, Isa, Vector, round_to_int};

/// How many vectors are searched side by side.
pub(super) const LANES: usize = 16;
/// Entries are scanned in runs of this many, and only the best of each run may enter the beam.
pub(super) const RUN: usize = 4;
/// The most steps that a sum of one entry per stage reaches in any dimension.
pub(super) const MAX_STEPS: i32 = 127;
/// The stored size of a grid step. A power of two keeps every entry exact in f16; the true step
/// goes into the row scales.
pub(super) const STORED_STEP: f32 = 1.0 / 32.0;

/// Converts steps to sixteenths of a step, rounded to a multiple of four. A product of two such
/// numbers and 16 is a multiple of 256, which leaves a key's low byte free for the index.
fn to_fine(steps: f32) -> i16 {
    (round_to_int(4.0 * steps) << 2) as i16
}

/// One residual per lane, as four planes of pairs of dimensions.
pub(super) type Residuals = [[[i16; 2]; LANES]; 4];
pub(super) type Keys = [i32; LANES];

/// An entry `c` at index `k`, such that `bias + factors · r + 8|r|² = 8|r − c|² + k`, to a
/// multiple of 256.
#[derive(Clone, Copy, Debug)]
pub(super) struct Entry {
    pub bias: i32,
    pub factors: [[i16; 2]; 4],
}

/// The bits of a key that say which of `count` residuals it extends.
pub(super) fn parent_mask(count: usize) -> i32 {
    (count.next_power_of_two() as i32 - 1) << 8
}

/// How many partial codes survive each stage of the search.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Beam {
    /// One survives, so each stage takes its nearest entry.
    Greedy,
    /// About four survive.
    Narrow,
    /// About twelve survive.
    Wide,
}

impl Beam {
    /// See [`shortlist::search`](super::shortlist::search).
    fn slack(self) -> u32 {
        match self {
            Self::Greedy => 0,
            Self::Narrow => 10,
            Self::Wide => 20,
        }
    }
}

/// The codebooks of a residual vector quantizer, ready to encode with. [`Fit`](super::Fit) makes it.
///
/// All entries are integer multiples of one step, and no sum of one entry per stage exceeds 127
/// steps, so a decoder can expand weights exactly by adding signed bytes.
#[derive(Clone, Debug)]
pub struct Rvq {
    pub(super) step: f32,
    pub(super) books: Vec<Vec<[i16; 8]>>,
    /// The factor of each dimension's error, at most 1.
    emphasis: Vector,
    /// The entries as the search sees them: emphasized, and in sixteenths of a step.
    fine: Vec<Vec<[i16; 8]>>,
    tables: Vec<Vec<Entry>>,
    /// The shortlists of each stage. There are none if the search must try every entry, which is so
    /// with emphasis and for very small codebooks.
    shortlists: Vec<Stage>,
    isa: Isa,
}

impl Rvq {
    pub(super) fn new(isa: Isa, step: f32, books: Vec<Vec<[i16; 8]>>, emphasis: Vector) -> Self {
        let refine = |c: &[i16; 8]| from_fn(|j| to_fine(f32::from(c[j]) * emphasis[j]));
        let fine: Vec<Vec<_>> =
            books.iter().map(|book| book.iter().map(refine).collect()).collect();
        let entry = |(index, c): (usize, &[i16; 8])| Entry {
            bias: ((8 * c.iter().map(|&c| i32::from(c).pow(2)).sum::<i32>()) & !0xFF)
                + index as i32,
            factors: bytemuck::cast(c.map(|c| -16 * c)),
        };
        let tables = fine.iter().map(|book| book.iter().enumerate().map(entry).collect()).collect();
        let is_listed = emphasis == [1.0; 8] && books[0].len() >= LIST_LEN;
        let shortlists = books.iter().filter(|_| is_listed).map(|book| Stage::new(book)).collect();
        Self { step, books, emphasis, fine, tables, shortlists, isa }
    }

    /// The same codebooks, searched for the least `Σ importance[j] · error[j]²`.
    pub(super) fn weighted(&self, importance: &Vector) -> Self {
        let most = importance.iter().copied().fold(0.0, f32::max);
        Self::new(self.isa, self.step, self.books.clone(), importance.map(|w| (w / most).sqrt()))
    }

    /// The entries as a container stores them, stage by stage, as f16 bits.
    pub fn stored_entries(&self) -> Vec<[u16; 8]> {
        let stored = |c: i16| f16::from_f32(f32::from(c) * STORED_STEP).to_bits();
        self.books.iter().flatten().map(|entry| entry.map(stored)).collect()
    }

    /// Finds a code for each vector.
    ///
    /// # Panics
    /// If the slices differ in length.
    pub fn search(&self, beam: Beam, vectors: &[Vector], codes: &mut [Code]) {
        self.search_scaled(beam, 1.0, vectors, codes);
    }

    /// The vector that `code` stands for.
    pub fn decode(&self, code: Code) -> Vector {
        self.steps(code).map(|steps| f32::from(steps) * self.step)
    }

    pub(super) fn steps(&self, code: Code) -> [i16; 8] {
        let entries = self.books.iter().zip(code).map(|(book, k)| &book[usize::from(k)]);
        entries.fold([0; 8], |sum, entry| from_fn(|j| sum[j].wrapping_add(entry[j])))
    }

    /// Searches for `vectors / scale`.
    pub(super) fn search_scaled(
        &self,
        beam: Beam,
        scale: f32,
        vectors: &[Vector],
        codes: &mut [Code],
    ) {
        assert_eq!(vectors.len(), codes.len());
        let factor = (self.step.recip() / scale).min(f32::MAX);
        let to_steps = |weight: f32| (weight * factor).clamp(-MAX_STEPS as f32, MAX_STEPS as f32);
        if !self.shortlists.is_empty() {
            let mut targets = [[0; 8]; 64];
            for (vectors, codes) in vectors.chunks(64).zip(codes.chunks_mut(64)) {
                for (target, &weight) in
                    targets.as_flattened_mut().iter_mut().zip(vectors.as_flattened())
                {
                    *target = round_to_int(to_steps(weight)) as i8;
                }
                self.isa.search(&self.shortlists, beam.slack(), &targets[..codes.len()], codes);
            }
            return;
        }
        for (vectors, codes) in vectors.chunks(LANES).zip(codes.chunks_mut(LANES)) {
            let mut targets = [[0; 8]; LANES];
            for (target, vector) in targets.iter_mut().zip(vectors) {
                *target = from_fn(|j| to_fine(to_steps(vector[j]) * self.emphasis[j]));
            }
            // The first stage offers one candidate per run, which must fill the beam.
            let found = match (beam, self.books[0].len() / RUN) {
                (Beam::Wide, 12..) => self.search_lanes::<12>(&targets),
                (Beam::Wide | Beam::Narrow, 4..) => self.search_lanes::<4>(&targets),
                _ => self.search_lanes::<1>(&targets),
            };
            codes.copy_from_slice(&found[..codes.len()]);
        }
    }

    fn search_lanes<const WIDTH: usize>(&self, targets: &[[i16; 8]; LANES]) -> [Code; LANES] {
        let last = self.books.len() - 1;
        let mut residuals = [[[0i16; 8]; LANES]; WIDTH];
        let mut codes = [[0u64; LANES]; WIDTH];
        let mut planes = [[[[0; 2]; LANES]; 4]; WIDTH];
        let mut live = 1;
        residuals[0] = *targets;
        planes[0] = transpose(targets);
        for stage in 0..last {
            let keys = self.isa.scan::<WIDTH>(&self.tables[stage], &planes[..live]);
            let (parents, parent_codes, mask) = (residuals, codes, parent_mask(live));
            for (rank, keys) in keys.iter().enumerate() {
                for (lane, &key) in keys.iter().enumerate() {
                    let (parent, index) = ((key & mask) as usize >> 8, key as u8);
                    let (r, c) = (&parents[parent][lane], &self.fine[stage][usize::from(index)]);
                    residuals[rank][lane] = from_fn(|j| r[j].wrapping_sub(c[j]));
                    codes[rank][lane] =
                        parent_codes[parent][lane] | u64::from(index) << (8 * stage);
                }
                planes[rank] = transpose(&residuals[rank]);
            }
            live = WIDTH;
        }
        // The last stage scans one residual at a time, so that its keys spend no bits on naming the
        // residual and the deciding distance keeps its precision.
        let mut best = [(i32::MAX, 0); LANES];
        for (rank, planes) in planes[..live].chunks(1).enumerate() {
            let [keys] = self.isa.scan::<1>(&self.tables[last], planes);
            for (best, key) in best.iter_mut().zip(keys) {
                *best = std::hint::select_unpredictable(key < best.0, (key, rank), *best);
            }
        }
        from_fn(|lane| {
            let (key, rank) = best[lane];
            (codes[rank][lane] | u64::from(key as u8) << (8 * last)).to_le_bytes()
        })
    }
}

fn transpose(vectors: &[[i16; 8]; LANES]) -> Residuals {
    let pairs: &[[[i16; 2]; 4]; LANES] = bytemuck::cast_ref(vectors);
    let mut planes = [[[0; 2]; LANES]; 4];
    for (lane, pairs) in pairs.iter().enumerate() {
        for (plane, &pair) in planes.iter_mut().zip(pairs) {
            plane[lane] = pair;
        }
    }
    planes
}
