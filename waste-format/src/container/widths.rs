//! Containers whose layers have trellis codes of different widths.

use crate::{
    Bank, ExpertFormat, FieldError, Manifest, Model, Part, RecordLayout, Storage, Tensor, Trellis,
};

impl Bank {
    /// The size of each of its records.
    pub fn record_bytes(&self) -> usize {
        self.bytes as usize / self.experts
    }
}

impl Manifest {
    /// The layout of the expert records of `layer`. Only trellis codes can differ between layers.
    pub fn layout_of(&self, layer: usize) -> &RecordLayout {
        let is_used = |layout: &&RecordLayout| {
            self.banks.iter().any(|bank| bank.layer == layer && bank.format == layout.format())
        };
        self.narrower.iter().find(is_used).unwrap_or(&self.layout)
    }

    /// Whether the experts of some layers differ in width from those of others.
    pub fn has_mixed_widths(&self) -> bool {
        !self.narrower.is_empty()
    }

    /// The layout of a container with this trunk, whose experts are in trellis codes. `widths` is
    /// given the number of each bank, from 0.
    pub fn with_widths(
        &self,
        mut widths: impl FnMut(usize) -> Trellis,
    ) -> Result<Self, FieldError> {
        let storage = |tensor: &Tensor| self.find(&tensor.name).map_or(Storage::F32, |e| e.storage);
        let format = |bank| ExpertFormat::Trellis(widths(bank));
        Ok(self.lend_table_formats(Self::lay_out_banks(self.model(), format, storage)?))
    }

    /// Like [`lay_out`](Self::lay_out), with the experts and tables in the formats of this manifest. If `model`
    /// has fewer banks, they take the formats of banks at even distances.
    pub fn lay_out_alike(
        &self,
        model: &Model,
        storage: impl FnMut(&Tensor) -> Storage,
    ) -> Result<Self, FieldError> {
        let (ours, theirs) = (self.banks.len(), model.moe_layers().count());
        let format = |bank: usize| self.banks[(2 * bank + 1) * ours / (2 * theirs)].format;
        Ok(self.lend_table_formats(Self::lay_out_banks(model, format, storage)?))
    }

    /// Gives the first n-gram tables of `other` the formats of this manifest's.
    fn lend_table_formats(&self, other: Self) -> Self {
        let own = other.tables.clone();
        other.with_table_formats(|table| self.tables.get(table).unwrap_or(&own[table]).format)
    }

    /// The name of the experts' format, such as `VQ3R` or `T2/T223 (2.13 bits)`.
    pub(super) fn experts_name(&self) -> String {
        if !self.has_mixed_widths() {
            return self.layout.format().name();
        }
        let layouts = self.narrower.iter().chain([&self.layout]);
        let names: Vec<_> = layouts.map(|layout| layout.format().name()).collect();
        let bits = self.banks.iter().map(|bank| match bank.format {
            ExpertFormat::Trellis(widths) => Part::ALL.map(|part| widths.bits(part)).iter().sum(),
            _ => 0,
        });
        let mean = bits.sum::<usize>() as f64 / (3 * self.banks.len()) as f64;
        format!("{} ({mean:.2} bits)", names.join("/"))
    }
}

/// The largest layout of `banks`, and their other layouts by rising size. `given` is the one that the
/// manifest names for all banks that name none.
pub(super) fn distinct_layouts(
    model: &Model,
    given: RecordLayout,
    banks: &[Bank],
) -> Result<(RecordLayout, Vec<RecordLayout>), FieldError> {
    let mut layouts = Vec::<RecordLayout>::new();
    for bank in banks {
        if layouts.iter().all(|layout| layout.format() != bank.format) {
            let mut layout = RecordLayout::new(model, bank.format)?;
            layout.codebook_bases.clone_from(&given.codebook_bases);
            layouts.push(layout);
        }
    }
    layouts.sort_by_key(|layout| layout.content().end);
    Ok((layouts.pop().unwrap_or(given), layouts))
}
