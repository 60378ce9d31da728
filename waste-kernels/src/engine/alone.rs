//! Giving each thread whole tasks of its own, which are written for an engine.

use super::{Engine, Worker};
use crate::backends::Backend;
use crate::memory::Floats;
use crate::products::{Operand, Tile};
use crate::threads::Team;

impl Engine {
    /// An engine without memory for each of several `threads`.
    pub(super) fn solos(backend: Backend, threads: usize) -> std::io::Result<Vec<Self>> {
        let solo = |_| {
            let worker =
                Worker { tile: Tile::empty(), operand: Operand::new(0), floats: Floats::default() };
            let (team, operand) = (Team::new(1, |_| {})?, Operand::new(0));
            Ok(Self { backend, team, workers: vec![worker], operand, solos: Vec::new() })
        };
        (0..if threads > 1 { threads } else { 0 }).map(solo).collect()
    }

    /// Calls `work` on every item, on all threads, with an engine that has just that thread and its
    /// [`Worker`]. It suits many small tasks, each of which would keep the whole team busy only briefly.
    ///
    /// `work` must not call [`matmul`](Self::matmul) or its like, for which that engine has no memory.
    pub fn for_each_alone<I: Iterator + Send>(
        &mut self,
        items: I,
        work: impl Fn(&mut Self, I::Item) + Sync,
    ) {
        if self.solos.is_empty() {
            return items.for_each(|item| work(self, item));
        }
        self.swap_workers();
        let Lender(engine) = &mut Lender(self);
        engine.team.for_each(&mut engine.solos, items, work);
    }

    fn swap_workers(&mut self) {
        for (worker, solo) in self.workers.iter_mut().zip(&mut self.solos) {
            std::mem::swap(worker, &mut solo.workers[0]);
        }
    }
}

/// An engine that has lent its workers. It takes them back when this is dropped, even by a panic.
struct Lender<'a>(&'a mut Engine);

impl Drop for Lender<'_> {
    fn drop(&mut self) {
        self.0.swap_workers();
    }
}
