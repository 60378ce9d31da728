//! What an output folder still lacks, and which parts of the source that needs.

use std::collections::{BTreeSet, HashSet};

use waste_format::{Bank, TableEntry};

use super::calibration::Calibration;
use super::output::Output;
use super::plan::{LayerWork, Plan, TableWork, calibrated_entries};
use super::{table, trunk};
use crate::Options;
use crate::source::Span;

/// Parts of a container that are to be written, in the order of writing.
#[derive(Default)]
pub(super) struct RemainingWork {
    /// The numbers of the trunk entries that come before any layer.
    pub trunk: Vec<usize>,
    pub layers: Vec<LayerWork>,
}

impl RemainingWork {
    /// All that a run which started now would have to do.
    pub fn remaining(plan: &Plan, output: &Output, calibration: Option<&Calibration>) -> Self {
        let (manifest, layers) = (&plan.manifest, 0..plan.manifest.model().layers.len());
        let deferred =
            |layer| calibration.map_or_else(Vec::new, |_| calibrated_entries(manifest, layer));
        let later: HashSet<usize> = layers.clone().flat_map(deferred).collect();
        let (written, all) = (output.trunk_tensors(manifest), manifest.trunk().len());
        let trunk = if written == all || plan.can_resume_trunk { written..all } else { 0..all };
        let trunk: Vec<_> = trunk.filter(|number| !later.contains(number)).collect();

        let (to_run, calibrated_layers) = match calibration {
            Some(calibration) if trunk.is_empty() => calibration.remaining(output),
            _ => (layers, 0),
        };
        let work = |layer| {
            let lacks = |bank: &Bank| bank.layer == layer && !output.has_layer(manifest, bank);
            let trunk = if layer < calibrated_layers { Vec::new() } else { deferred(layer) };
            let lacks_table = |entry: &TableEntry| {
                entry.layer == layer && !output.has_table(manifest.model(), entry)
            };
            let table = manifest.tables().iter().position(lacks_table).map(|number| TableWork {
                number,
                written: output.table_progress(&manifest.tables()[number]),
            });
            LayerWork { layer, trunk, bank: manifest.banks().iter().position(lacks), table }
        };
        let layers = to_run
            .map(work)
            .filter(|work| calibration.is_some() || work.bank.is_some() || work.table.is_some());
        let layers = layers.collect();
        Self { trunk, layers }
    }

    /// Splits the work into what this run is asked and able to do, and the rest.
    pub fn split(self, plan: &Plan, options: &Options) -> (Self, Self) {
        let is_mine = |work: &LayerWork| {
            options.layers.as_ref().is_none_or(|layers| layers.contains(work.layer))
                && work.bank.is_none_or(|bank| !plan.banks[bank].is_pending())
                && work.table.is_none_or(|table| plan.tables[table.number].is_some())
        };
        let (mut mine, mut rest) = (Self::default(), Self::default());
        (mine.layers, rest.layers) = self.layers.into_iter().partition(is_mine);
        let writer =
            if options.skip_trunk || plan.trunk.is_pending() { &mut rest } else { &mut mine };
        writer.trunk = self.trunk;
        (mine, rest)
    }

    pub fn is_empty(&self) -> bool {
        self.trunk.is_empty() && self.layers.is_empty()
    }

    /// The spans that the work reads, in order. Those in pending shards are left out.
    pub fn reads(&self, plan: &Plan) -> Vec<Span> {
        let chunks = |&number: &usize| {
            let span = plan.trunk.spans.get(number).into_iter();
            span.flat_map(move |span| trunk::chunks(&plan.manifest.trunk()[number], span))
        };
        let mut reads: Vec<_> = self.trunk.iter().flat_map(chunks).collect();
        for layer in &self.layers {
            if let Some(TableWork { number, written }) = layer.table
                && let Some(source) = &plan.tables[number]
            {
                reads.extend(table::reads(&plan.manifest.tables()[number], source, written.pages));
            }
            reads.extend(layer.trunk.iter().flat_map(chunks));
            reads.extend(layer.bank.iter().flat_map(|&bank| &plan.banks[bank].spans).cloned());
        }
        reads
    }

    /// The shards that the trunk needs, and then those of each layer. Until the trunk or a table has
    /// its final name it may have to start over, so it needs all of its shards.
    pub fn shards<'a>(&self, plan: &'a Plan) -> Vec<BTreeSet<&'a str>> {
        let trunk = plan.trunk.shards.iter().filter(|_| !self.trunk.is_empty());
        let layers = self.layers.iter().map(|work| {
            let deferred = work.trunk.iter().flat_map(|&number| plan.trunk.spans[number].shards());
            let bank = work.bank.iter().flat_map(|&bank| &plan.banks[bank].shards);
            let table = work.table.iter().flat_map(|table| plan.table_shards(table.number));
            deferred.chain(bank).chain(table).map(|name| &**name).collect()
        });
        std::iter::once(trunk.map(|name| &**name).collect()).chain(layers).collect()
    }
}
