//! MLA over the positions that an indexer has chosen.

use waste_kernels::{Engine, Grid};

use super::{Mla, MlaInputs, TOKENS};
use crate::sparse::blocks::{Chosen, ChosenRows};
use crate::sparse::gather::GatheredAttention;
use crate::state::KvCache;

impl Mla {
    /// The floats that each worker of the engine needs for [`attend_sparse`](Self::attend_sparse).
    pub fn sparse_worker_floats(&self) -> usize {
        self.gathered().worker_floats().max(self.worker_floats())
    }

    /// The scratch floats that [`attend_sparse`](Self::attend_sparse) needs for this many tokens.
    pub fn sparse_scratch_floats(&self, tokens: usize) -> usize {
        self.sparse_scratch(tokens.min(TOKENS)).iter().sum()
    }

    /// The lengths of the scratch buffers: that of the gathered attention, the absorbed queries, and
    /// their means of the latents.
    pub(super) fn sparse_scratch(&self, tokens: usize) -> [usize; 3] {
        let queries = tokens * self.heads;
        [self.gathered().scratch_floats(), queries * self.position_floats(), queries * self.rank]
    }

    pub(super) fn gathered(&self) -> GatheredAttention {
        let (heads, key_dim) = (self.heads, self.position_floats());
        GatheredAttention { heads, groups: 1, key_dim, values: 0..self.rank, scale: self.scale() }
    }

    /// Like [`attend`](Self::attend), but each token reads only the positions that it has `chosen`.
    pub fn attend_sparse(
        &self,
        engine: &mut Engine,
        cache: &mut KvCache,
        inputs: MlaInputs,
        chosen: Chosen,
        scratch: &mut [f32],
        out: &mut [f32],
    ) {
        let MlaInputs { q, latents, projection, method } = inputs;
        let past = self.store(engine, cache, latents);
        let q = q.chunks(TOKENS * self.heads * (self.own_dim + self.shared_dim));
        let out = out.chunks_mut(TOKENS * self.heads * self.value_dim);
        for (skipped, (q, out)) in (0..).step_by(TOKENS).zip(q.zip(out)) {
            let (tokens, mut floats) = (out.len() / self.heads / self.value_dim, &mut *scratch);
            let [scratch, absorbed, means] = self.sparse_scratch(tokens).map(|len| {
                floats.split_off_mut(..len).expect("counted by `sparse_scratch_floats`")
            });
            self.absorb(engine, projection, q, absorbed);
            let lists = ChosenRows { cache, chosen, skipped, first: past + skipped };
            self.gathered().attend(engine, absorbed, &lists, &[], scratch, means);
            self.project(engine, projection, method, Grid::new(means, self.heads * self.rank), out);
        }
    }
}
