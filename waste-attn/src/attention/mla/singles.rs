//! MLA for tokens that each belong to another sequence.
//!
//! Only the attention itself needs a token's own cache. Widening the absorbed weights takes far longer
//! than multiplying one token by them, so that is done for many tokens at a time, as in a prompt.

use waste_kernels::{Engine, Grid};

use super::{Mla, MlaInputs, TOKENS};
use crate::attention::dense::Keys;
use crate::sparse::blocks::{Chosen, ChosenRows};
use crate::state::KvCache;

impl Mla {
    /// Like [`attend`](Self::attend), with the next of `caches` for each token.
    pub fn attend_each<'c>(
        &self,
        engine: &mut Engine,
        mut caches: impl Iterator<Item = &'c mut KvCache>,
        inputs: MlaInputs,
        scratch: &mut [f32],
        out: &mut [f32],
    ) {
        let (scratch, absorbed) = scratch.split_at_mut(self.dense().scratch_floats());
        let (row, width) = (self.position_floats(), self.heads * self.position_floats());
        for (MlaInputs { q, latents, projection, method }, out) in self.runs(inputs, out) {
            let absorbed = &mut absorbed[..latents.len() / row * width];
            self.absorb(engine, projection, q, absorbed);
            for (latent, q) in latents.chunks(row).zip(absorbed.chunks_mut(width)) {
                let cache = caches.next().expect("a cache for each token");
                let position = self.store(engine, cache, latent);
                self.dense().attend(engine, Keys::all(cache), position, q, scratch);
            }
            self.project(engine, projection, method, Grid::new(absorbed, width), out);
        }
    }

    /// Like [`attend_sparse`](Self::attend_sparse), with the next of `caches` for each token, and the
    /// positions that it has chosen there.
    pub fn attend_each_sparse<'c>(
        &self,
        engine: &mut Engine,
        mut caches: impl Iterator<Item = (&'c mut KvCache, Chosen<'c>)>,
        inputs: MlaInputs,
        scratch: &mut [f32],
        out: &mut [f32],
    ) {
        let (row, mean_width) = (self.position_floats(), self.heads * self.rank);
        for (MlaInputs { q, latents, projection, method }, out) in self.runs(inputs, out) {
            let mut floats = &mut *scratch;
            let [scratch, absorbed, means] = self.sparse_scratch(latents.len() / row).map(|len| {
                floats.split_off_mut(..len).expect("counted by `sparse_scratch_floats`")
            });
            self.absorb(engine, projection, q, absorbed);
            let queries = absorbed.chunks_mut(self.heads * row).zip(means.chunks_mut(mean_width));
            for (latent, (q, mean)) in latents.chunks(row).zip(queries) {
                let (cache, chosen) = caches.next().expect("a cache for each token");
                let first = self.store(engine, cache, latent);
                let lists = ChosenRows { cache, chosen, skipped: 0, first };
                self.gathered().attend(engine, q, &lists, &[], scratch, mean);
            }
            self.project(engine, projection, method, Grid::new(means, mean_width), out);
        }
    }

    /// Cuts the tokens into runs whose absorbed queries are held at once.
    fn runs<'a, 'o>(
        &self,
        inputs: MlaInputs<'a>,
        out: &'o mut [f32],
    ) -> impl Iterator<Item = (MlaInputs<'a>, &'o mut [f32])> + use<'a, 'o> {
        let q = inputs.q.chunks(TOKENS * self.heads * (self.own_dim + self.shared_dim));
        let latents = inputs.latents.chunks(TOKENS * self.position_floats());
        let runs = q.zip(latents).map(move |(q, latents)| MlaInputs { q, latents, ..inputs });
        runs.zip(out.chunks_mut(TOKENS * self.heads * self.value_dim))
    }
}
