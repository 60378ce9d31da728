//! The gated delta rule, which is the recurrence of linear attention.

use crate::backends::isa::Simd;
use crate::backends::{Backend, dispatch};
use crate::memory::{prefetch_far, stream};

/// One token's inputs to [`Backend::delta_rule_step`], for one head. The value may have another
/// length than the other slices.
#[derive(Clone, Copy, Debug)]
pub struct DeltaRuleInputs<'a> {
    /// The query.
    pub q: &'a [f32],
    /// The key.
    pub k: &'a [f32],
    /// The value.
    pub v: &'a [f32],
    /// The factor by which the state of each key channel fades.
    pub decay: &'a [f32],
    /// The strength of the update, `β`.
    pub beta: f32,
}

impl Backend {
    /// Takes one step of the gated delta rule on the state `S`, which has a row for each key
    /// channel: `S = diag(decay)·S`, then `S += k ⊗ β(v − Sᵀk)`, then `out = Sᵀq`.
    ///
    /// With `previous`, the step starts from that state, and `state` is only written.
    pub fn delta_rule_step(
        self,
        previous: Option<&[f32]>,
        state: &mut [f32],
        inputs: DeltaRuleInputs,
        out: &mut [f32],
    ) {
        let DeltaRuleInputs { q, k, v, decay, beta } = inputs;
        assert!(q.len() == k.len() && decay.len() == k.len() && out.len() == v.len());
        assert!(k.len().checked_mul(v.len()) == Some(state.len()));
        assert!(previous.is_none_or(|previous| previous.len() == state.len()));
        let to = state.as_mut_ptr();
        let from = previous.map_or(to.cast_const(), <[f32]>::as_ptr);
        let step = Step { from, to, q, k, v, decay, beta };
        dispatch!(self, |isa| step.all_columns(isa, out));
    }

    /// Calls [`delta_rule_step`](Self::delta_rule_step) with inputs that are given by position.
    #[deprecated = "use `delta_rule_step`"]
    pub fn delta_rule(
        self,
        previous: Option<&[f32]>,
        state: &mut [f32],
        [q, k, v, decay]: [&[f32]; 4],
        beta: f32,
        out: &mut [f32],
    ) {
        self.delta_rule_step(previous, state, DeltaRuleInputs { q, k, v, decay, beta }, out);
    }
}

/// A step of the delta rule. `from` and `to` may be the same. Each has a row for every channel of `k`,
/// and a column for every channel of `v`.
struct Step<'a> {
    from: *const f32,
    to: *mut f32,
    q: &'a [f32],
    k: &'a [f32],
    v: &'a [f32],
    decay: &'a [f32],
    beta: f32,
}

impl Step<'_> {
    #[inline(always)]
    fn all_columns<S: Simd>(&self, s: S, out: &mut [f32]) {
        let (rows, d, mut column) = (self.k.len(), out.len(), 0);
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
            for i in 0..rows {
                // SAFETY: `i < rows` and `column < d`.
                recalled += self.k[i] * self.decay[i] * unsafe { *self.from.add(i * d + column) };
            }
            let change = self.beta * (self.v[column] - recalled);
            out[column] = 0.0;
            for i in 0..rows {
                // SAFETY: `i < rows` and `column < d`.
                unsafe {
                    let value = self.decay[i] * *self.from.add(i * d + column) + self.k[i] * change;
                    *self.to.add(i * d + column) = value;
                    out[column] += self.q[i] * value;
                }
            }
        }
    }

    /// Takes the step for `N` vectors of value channels. Each channel is independent of the others.
    #[inline(always)]
    fn columns<S: Simd, const N: usize>(&self, s: S, column: usize, out: &mut [f32]) {
        let (rows, d) = (self.k.len(), out.len());
        let v = self.v[column..][..N * 16].as_chunks().0;
        let mut change = [s.splat(0.0); N];
        for n in 0..N {
            change[n] = s.load(&v[n]);
        }
        for i in 0..rows {
            // A decoded token finds both copies of the state in memory, and not in the cache.
            if column == 0 && self.from != self.to {
                for line in (i * d..(i + 1) * d).step_by(16) {
                    // SAFETY: `i < rows`, and nothing writes the state in this pass.
                    let (from, to) = unsafe { (&*self.from.add(line), &*self.to.add(line)) };
                    stream(from, 0);
                    prefetch_far(to, 0);
                }
            }
            let weight = s.splat(-self.k[i] * self.decay[i]);
            for n in 0..N {
                // SAFETY: `i < rows`, and slicing `v` showed that these columns are below `d`.
                let old = s.load(unsafe { &*self.from.add(i * d + column + n * 16).cast() });
                change[n] = s.mul_add(weight, old, change[n]);
            }
        }
        let mut sums = [s.splat(0.0); N];
        for i in 0..rows {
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
