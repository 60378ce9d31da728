//! Small products of float matrices, such as attention's, blocked to fit the registers.

use crate::backends::isa::Simd;
use crate::backends::{Backend, dispatch};
use crate::memory::{Grid, GridMut, prefetch};

/// The left factor of a product, whose elements are broadcast and so may lie at any strides.
#[derive(Clone, Copy)]
struct StridedMatrix<'a> {
    data: &'a [f32],
    row_step: usize,
    depth_step: usize,
}

impl Backend {
    /// `c += a · b`. Each element adds its terms in order, whatever the shapes.
    pub fn add_product(self, a: Grid, b: Grid, c: GridMut) {
        assert_eq!((a.rows(), a.cols(), b.cols()), (c.rows(), b.rows(), c.cols()));
        self.add_strided(StridedMatrix { data: a.data, row_step: a.stride, depth_step: 1 }, b, c);
    }

    /// `c += aᵀ · b`. Each element adds its terms in order, whatever the shapes.
    pub fn add_transposed_product(self, a: Grid, b: Grid, c: GridMut) {
        assert_eq!((a.cols(), a.rows(), b.cols()), (c.rows(), b.rows(), c.cols()));
        self.add_strided(StridedMatrix { data: a.data, row_step: 1, depth_step: a.stride }, b, c);
    }

    fn add_strided(self, a: StridedMatrix, b: Grid, mut c: GridMut) {
        if b.rows() > 0 {
            dispatch!(self, |isa| all_columns(isa, a, b, &mut c));
        }
    }
}

#[inline(always)]
fn all_columns<S: Simd>(s: S, a: StridedMatrix, b: Grid, c: &mut GridMut) {
    let mut column = 0;
    // With few rows there are registers for more columns, and more columns are needed to hide the
    // multiplier's latency.
    while (S::WIDE || c.rows() == 1) && column + 64 <= c.cols() {
        all_rows::<S, 6, 4>(s, a, b, c, column);
        column += 64;
    }
    while S::WIDE && column + 32 <= c.cols() {
        all_rows::<S, 8, 2>(s, a, b, c, column);
        column += 32;
    }
    while column + 16 <= c.cols() {
        if S::WIDE {
            all_rows::<S, 8, 1>(s, a, b, c, column);
        } else {
            all_rows::<S, 6, 1>(s, a, b, c, column);
        }
        column += 16;
    }
    if column < c.cols() {
        for row in 0..c.rows() {
            for i in 0..b.rows() {
                let factor = a.data[row * a.row_step + i * a.depth_step];
                for (c, b) in c.row(row)[column..].iter_mut().zip(&b.row(i)[column..]) {
                    *c += factor * b;
                }
            }
        }
    }
}

#[inline(always)]
fn all_rows<S: Simd, const M: usize, const N: usize>(
    s: S,
    a: StridedMatrix,
    b: Grid,
    c: &mut GridMut,
    column: usize,
) {
    let mut row = 0;
    while row + M <= c.rows() {
        block::<S, M, N>(s, a, b, c, row, column);
        row += M;
    }
    if row + 4 <= c.rows() {
        block::<S, 4, N>(s, a, b, c, row, column);
        row += 4;
    }
    if row + 2 <= c.rows() {
        block::<S, 2, N>(s, a, b, c, row, column);
        row += 2;
    }
    if row < c.rows() {
        block::<S, 1, N>(s, a, b, c, row, column);
    }
}

/// Updates `M` rows by `N` vectors of `c`.
#[inline(always)]
fn block<S: Simd, const M: usize, const N: usize>(
    s: S,
    a: StridedMatrix,
    b: Grid,
    c: &mut GridMut,
    row: usize,
    column: usize,
) {
    let last = b.rows() - 1;
    let left = &a.data[row * a.row_step..][..=(M - 1) * a.row_step + last * a.depth_step];
    let right = &b.data[column..][..last * b.stride + N * 16];
    let mut sums = [[s.splat(0.0); N]; M];
    for m in 0..M {
        let from = c.row(row + m)[column..][..N * 16].as_chunks().0;
        for n in 0..N {
            sums[m][n] = s.load(&from[n]);
        }
    }
    for i in 0..b.rows() {
        let mut vectors = [s.splat(0.0); N];
        for n in 0..N {
            // SAFETY: `right` reaches to the end of vector `N - 1` of row `last`.
            let vector: &[f32; 16] = unsafe { &*right.as_ptr().add(i * b.stride + n * 16).cast() };
            vectors[n] = s.load(vector);
            // When this few rows use `b`, it is probably streaming from memory and not from the
            // cache.
            if M <= 2 {
                prefetch(vector, 2048);
            }
        }
        for m in 0..M {
            // SAFETY: `left` reaches to element `last` of row `M - 1`.
            let factor = s.splat(unsafe { *left.get_unchecked(m * a.row_step + i * a.depth_step) });
            for n in 0..N {
                sums[m][n] = s.mul_add(factor, vectors[n], sums[m][n]);
            }
        }
    }
    for m in 0..M {
        let to = c.row(row + m)[column..][..N * 16].as_chunks_mut().0;
        for n in 0..N {
            to[n] = s.store(sums[m][n]);
        }
    }
}
