//! The disk space that a run needs.

use super::calibration::Calibration;
use super::output::{Output, activations_file, partial_table};
use super::plan::{LayerWork, Plan};
use super::work::RemainingWork;

/// The most bytes that `work` adds to the disk at any time. `freed` has the bytes that are deleted
/// from that disk after the trunk and after each layer.
pub(super) fn needed(
    plan: &Plan,
    work: &RemainingWork,
    output: &Output,
    calibration: Option<&Calibration>,
    freed: &[u64],
) -> u64 {
    let manifest = &plan.manifest;
    let entries = |numbers: &[usize]| -> u64 {
        let entries = numbers.iter().map(|&number| &manifest.trunk()[number]);
        entries.map(|entry| entry.scales.end - entry.values.start).sum()
    };
    let layer = |work: &LayerWork| {
        let bank = work.bank.map(|bank| &manifest.banks()[bank]);
        // A killed run's temporary file that could not be deleted is overwritten.
        let bank = bank.map(|b| b.bytes.saturating_sub(output.size(&format!("{}.tmp", b.file))));
        let table = work.table.map(|table| &manifest.tables()[table.number]);
        let table = table.map(|t| t.bytes().saturating_sub(output.size(&partial_table(t))));
        entries(&work.trunk) + bank.unwrap_or(0) + table.unwrap_or(0)
    };
    let written = std::iter::once(entries(&work.trunk)).chain(work.layers.iter().map(layer));

    let activations = calibration.map_or(0, |calibration| {
        let pair = |work: &LayerWork| {
            calibration.activation_bytes(work.layer) + calibration.activation_bytes(work.layer + 1)
        };
        let present =
            work.layers.first().map_or(0, |work| output.size(&activations_file(work.layer)));
        work.layers.iter().map(pair).max().unwrap_or(0).saturating_sub(present)
    });
    // The codebooks take twice their size while the parts are joined.
    peak(written, freed) + activations + 2 * manifest.codebook_bytes()
}

fn peak(written: impl Iterator<Item = u64>, freed: &[u64]) -> u64 {
    let (mut added, mut removed, mut peak) = (0u64, 0, 0);
    for (step, bytes) in written.enumerate() {
        added += bytes;
        peak = added.saturating_sub(removed).max(peak);
        removed += freed.get(step).unwrap_or(&0);
    }
    peak
}

#[cfg(test)]
mod tests {
    use super::peak;

    #[test]
    fn a_deleted_shard_makes_room_only_for_later_steps() {
        let steps = || [30, 10, 10, 10].into_iter();
        assert_eq!(peak(steps(), &[]), 60);
        assert_eq!(peak(steps(), &[0, 15, 15, 15]), 40);
        assert_eq!(peak(steps(), &[5, 0, 0, 99]), 55);
        assert_eq!(peak(steps(), &[99, 0, 0, 0]), 30);
    }
}
