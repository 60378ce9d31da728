//! Register-blocked float products, written once for every back end.

use crate::backend::{Backend, dispatch};
use crate::grid::{Grid, GridMut};
use crate::isa::Simd;
use crate::prefetch::prefetch;

/// The dot product of each of `R` rows with each of `T` tokens, all of one length.
#[inline(always)]
pub(crate) fn dots<S: Simd, const R: usize, const T: usize>(
    s: S,
    rows: [&[[f32; 16]]; R],
    tokens: [&[[f32; 16]]; T],
) -> [[f32; R]; T] {
    let len = rows[0].len();
    assert!(rows.iter().chain(&tokens).all(|vectors| vectors.len() == len));
    let mut sums = [[s.splat(0.0); R]; T];
    for i in 0..len {
        let mut weights = [s.splat(0.0); R];
        for r in 0..R {
            // SAFETY: every slice has `len` elements.
            weights[r] = s.load(unsafe { rows[r].get_unchecked(i) });
        }
        for t in 0..T {
            // SAFETY: every slice has `len` elements.
            let x = s.load(unsafe { tokens[t].get_unchecked(i) });
            for r in 0..R {
                sums[t][r] = s.mul_add(weights[r], x, sums[t][r]);
            }
        }
    }
    let mut out = [[0.0; R]; T];
    for t in 0..T {
        for r in 0..R {
            out[t][r] = s.sum(sums[t][r]);
        }
    }
    out
}

/// The left factor of a product, whose elements are broadcast and so may lie at any strides.
#[derive(Clone, Copy)]
struct Left<'a> {
    data: &'a [f32],
    row_step: usize,
    depth_step: usize,
}

impl Backend {
    /// `c += a · b`. Each element adds its terms in order, whatever the shapes.
    pub fn add_product(self, a: Grid, b: Grid, c: GridMut) {
        assert_eq!((a.rows(), a.cols(), b.cols()), (c.rows(), b.rows(), c.cols()));
        self.add_strided(Left { data: a.data, row_step: a.stride, depth_step: 1 }, b, c);
    }

    /// `c += aᵀ · b`. Each element adds its terms in order, whatever the shapes.
    pub fn add_transposed_product(self, a: Grid, b: Grid, c: GridMut) {
        assert_eq!((a.cols(), a.rows(), b.cols()), (c.rows(), b.rows(), c.cols()));
        self.add_strided(Left { data: a.data, row_step: 1, depth_step: a.stride }, b, c);
    }

    fn add_strided(self, a: Left, b: Grid, mut c: GridMut) {
        if b.rows() > 0 {
            dispatch!(self, |isa| all_columns(isa, a, b, &mut c));
        }
    }

    /// One step of the gated delta rule on `S`, a row for each key channel:
    /// `S = diag(decay)·S`, then `S += k ⊗ β(v − Sᵀk)`, then `out = Sᵀq`.
    ///
    /// With `previous`, the step starts from that state, and `state` is only written.
    pub fn delta_rule(
        self,
        previous: Option<&[f32]>,
        state: &mut [f32],
        [q, k, v, decay]: [&[f32]; 4],
        beta: f32,
        out: &mut [f32],
    ) {
        let d = out.len();
        assert!([q, k, v, decay].iter().all(|x| x.len() == d) && state.len() == d * d);
        assert!(previous.is_none_or(|previous| previous.len() == d * d));
        let to = state.as_mut_ptr();
        let from = previous.map_or(to.cast_const(), <[f32]>::as_ptr);
        let step = Delta { from, to, q, k, v, decay, beta };
        dispatch!(self, |isa| step.all_columns(isa, out));
    }
}

#[inline(always)]
fn all_columns<S: Simd>(s: S, a: Left, b: Grid, c: &mut GridMut) {
    let mut column = 0;
    // Few rows leave registers for more columns, and need them to hide the multiplier's latency.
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
    a: Left,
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
    a: Left,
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
            // So few rows use `b` that it is probably streaming from memory.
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

/// A step of the delta rule. `from` and `to` each span `d × d` floats, and may be the same.
struct Delta<'a> {
    from: *const f32,
    to: *mut f32,
    q: &'a [f32],
    k: &'a [f32],
    v: &'a [f32],
    decay: &'a [f32],
    beta: f32,
}

impl Delta<'_> {
    #[inline(always)]
    fn all_columns<S: Simd>(&self, s: S, out: &mut [f32]) {
        let (d, mut column) = (out.len(), 0);
        while S::WIDE && column + 128 <= d {
            self.columns::<S, 8>(s, column, out);
            column += 128;
        }
        while column + 32 <= d {
            self.columns::<S, 2>(s, column, out);
            column += 32;
        }
        for column in column..d {
            let mut recalled = 0.0;
            for i in 0..d {
                // SAFETY: `i` and `column` are below `d`.
                recalled += self.k[i] * self.decay[i] * unsafe { *self.from.add(i * d + column) };
            }
            let change = self.beta * (self.v[column] - recalled);
            out[column] = 0.0;
            for i in 0..d {
                // SAFETY: `i` and `column` are below `d`.
                unsafe {
                    let value = self.decay[i] * *self.from.add(i * d + column) + self.k[i] * change;
                    *self.to.add(i * d + column) = value;
                    out[column] += self.q[i] * value;
                }
            }
        }
    }

    /// Steps `N` vectors of value channels, which depend on no others.
    #[inline(always)]
    fn columns<S: Simd, const N: usize>(&self, s: S, column: usize, out: &mut [f32]) {
        let d = out.len();
        let v = self.v[column..][..N * 16].as_chunks().0;
        let mut change = [s.splat(0.0); N];
        for n in 0..N {
            change[n] = s.load(&v[n]);
        }
        for i in 0..d {
            let weight = s.splat(-self.k[i] * self.decay[i]);
            for n in 0..N {
                // SAFETY: `i < d`, and slicing `v` showed that these columns are below `d`.
                let old = s.load(unsafe { &*self.from.add(i * d + column + n * 16).cast() });
                change[n] = s.mul_add(weight, old, change[n]);
            }
        }
        let mut sums = [s.splat(0.0); N];
        for i in 0..d {
            let (k, q) = (s.splat(self.k[i] * self.beta), s.splat(self.q[i]));
            let decay = s.splat(self.decay[i]);
            for n in 0..N {
                let at = i * d + column + n * 16;
                // SAFETY: in bounds as above, and the read is over before the write.
                unsafe {
                    let old = s.load(&*self.from.add(at).cast());
                    let new = s.mul_add(k, change[n], s.mul(decay, old));
                    self.to.add(at).cast::<[f32; 16]>().write(s.store(new));
                    sums[n] = s.mul_add(q, new, sums[n]);
                }
            }
        }
        for n in 0..N {
            out[column + n * 16..][..16].copy_from_slice(&s.store(sums[n]));
        }
    }
}
