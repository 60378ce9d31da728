//! Choosing which matrices stay in RAM when the trunk does not fit.
//!
//! The layer that streams most always gives up its largest matrix next. All layers then stream
//! about as much, which keeps the disk evenly busy and the ring's buffers small.

use std::collections::BinaryHeap;

use waste_format::{Manifest, Role, Storage, TrunkEntry};
use waste_io::{Ring, Window};

/// A way to divide the trunk.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Split {
    /// How many matrices, in the order of [`Splits`], have become resident.
    pub kept: usize,
    /// The RAM of the resident part and of the ring.
    pub memory: u64,
    /// What each pass reads.
    pub streamed: u64,
}

/// Every split, from streaming all that can be to streaming nothing.
pub(crate) struct Splits<'a> {
    splits: Vec<Split>,
    /// The matrices that can be streamed, each with its layer, in the order in which they become
    /// resident.
    matrices: Vec<(usize, &'a TrunkEntry)>,
}

pub(crate) fn window(entries: &[&TrunkEntry]) -> Window {
    Window::new(entries.iter().flat_map(|entry| [entry.values.clone(), entry.scales.clone()]))
}

/// The bytes of the trunk when all of it is resident. An embedding table that is not also the head
/// stays on disk, and the matrices that are `on_card` need no RAM. Their names are in ascending order.
pub(crate) fn trunk_bytes(manifest: &Manifest, on_card: &[String]) -> u64 {
    let model = manifest.model();
    let resident = model.tensors().into_iter().skip(usize::from(model.head.is_some()));
    let entries = resident.map(|tensor| manifest.entry(tensor));
    entries.filter(|entry| on_card.binary_search(&entry.name).is_err()).map(TrunkEntry::bytes).sum()
}

impl<'a> Splits<'a> {
    pub fn of(manifest: &'a Manifest, on_card: &[String]) -> Self {
        // Routers stay for lookahead. Floats are used in place, so they have to be aligned.
        let can_stream = |entry: &&TrunkEntry| {
            (entry.storage != Storage::F32 || entry.values.start.is_multiple_of(4))
                && on_card.binary_search(&entry.name).is_err()
        };
        let mut layers: Vec<Vec<_>> = Vec::new();
        for layer in &manifest.model().layers {
            let tensors = layer.tensors().into_iter().filter(|tensor| tensor.role == Role::Matrix);
            let entries = tensors.map(|tensor| manifest.entry(tensor)).filter(can_stream);
            layers.push_mut(entries.collect()).sort_by_key(|entry| entry.bytes());
        }
        let size = |entries: &[&TrunkEntry]| window(entries).bytes() as u64;
        let mut sizes: BinaryHeap<_> = layers.iter().map(|layer| size(layer)).zip(0..).collect();
        let mut streamed: u64 = layers.iter().flatten().map(|entry| entry.bytes()).sum();
        let (all, mut splits, mut matrices) =
            (trunk_bytes(manifest, on_card), Vec::new(), Vec::new());
        while let Some((largest, layer)) = sizes.pop() {
            let memory = (all - streamed).saturating_add(Ring::BUFFERS as u64 * largest);
            splits.push(Split { kept: matrices.len(), memory, streamed });
            let Some(entry) = layers[layer].pop() else { break };
            streamed -= entry.bytes();
            matrices.push((layer, entry));
            sizes.push((size(&layers[layer]), layer));
        }
        Self { splits, matrices }
    }

    /// The least RAM that any split takes.
    pub fn least_memory(&self) -> u64 {
        self.splits.iter().map(|split| split.memory).min().expect("there is a layer")
    }

    /// The split that streams least within `memory`. If none fits, it is the smallest.
    pub fn within(&self, memory: u64) -> Split {
        let memory = memory.max(self.least_memory());
        *self.splits.iter().rfind(|split| split.memory <= memory).expect("the least fits")
    }

    /// For each layer, the matrices that it streams when `kept` of them are resident.
    pub fn streamed(&self, kept: usize, layers: usize) -> Vec<Vec<&'a TrunkEntry>> {
        let mut all = vec![Vec::new(); layers];
        self.matrices.iter().skip(kept).for_each(|&(layer, entry)| all[layer].push(entry));
        all
    }
}
