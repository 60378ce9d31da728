//! Binding the tensors of an n-gram table.

use safetensors::Dtype;
use waste_format::TableFormat;
use waste_format::model::Ngram;

use super::{Checkpoint, Found, mark_bound};
use crate::source::table::{Integers, TableSource};
use crate::{Error, Result};

impl Checkpoint<'_> {
    /// Binds the table of `layer`. It returns `None` if any of it lies in a pending shard.
    pub fn bind_table(&self, layer: usize, ngram: &Ngram) -> Result<Option<TableSource>> {
        let source = ngram.source();
        let is_whole = source.parts.is_empty() || self.source_of(&source.whole).is_some();
        let names = if is_whole { vec![source.whole] } else { source.parts };
        let (mut parts, mut formats, mut is_pending) = (Vec::new(), Vec::new(), false);
        for name in &names {
            if self.bind_if_pending(name) {
                is_pending = true;
                continue;
            }
            let found = self.find(&self.stored_name(name))?;
            if !matches!(found.shape[..], [_, width] if width == ngram.width) {
                let rows = ngram.rows.div_ceil(names.len() as u64) as usize;
                return Err(self.wrong_shape(&found, &[rows, ngram.width]));
            }
            mark_bound(&found.entries);
            formats.push(exact_format(&found));
            parts.push(found.span);
        }
        let mut constants = Vec::new();
        let counts = [ngram.longest, ngram.columns(), ngram.columns()];
        for (name, count) in source.constants.iter().flatten().zip(counts) {
            match self.bind_if_pending(name) {
                true => is_pending = true,
                false => constants.push(self.bind_integers(name, count)?),
            }
        }
        if is_pending {
            return Ok(None);
        }
        let rows: u64 = parts.iter().map(|part| (part.elements / ngram.width) as u64).sum();
        if rows != ngram.rows {
            let reason = format!(
                "the n-gram table that starts with {} has {rows} rows, but the config calls for {}",
                parts[0].name, ngram.rows
            );
            return Err(Error::checkpoint(&self.location, reason));
        }
        formats.dedup();
        let exact_format = if let [only] = formats[..] { only } else { TableFormat::F32 };
        let constants = constants.try_into().ok();
        Ok(Some(TableSource { layer, width: ngram.width, parts, exact_format, constants }))
    }

    fn bind_integers(&self, name: &str, count: usize) -> Result<Integers> {
        let name = self.stored_name(name);
        let refuse = |reason| Err(Error::checkpoint(&self.location, reason));
        let entry = self.tensors.get(&*name);
        let Some((entry, stored)) = entry.and_then(|entry| Some((entry, entry.stored.as_ref()?)))
        else {
            return refuse(format!("has no tensor {name}"));
        };
        let (dtype, shape) = (stored.dtype, &stored.shape);
        if dtype != Dtype::I64 || *shape != [count] {
            return refuse(format!(
                "{name} is {dtype:?} of shape {shape:?}, but must be I64 of shape [{count}]"
            ));
        }
        mark_bound(&[entry]);
        let bytes = stored.offset..stored.offset + 8 * count as u64;
        Ok(Integers { file: stored.file.clone(), bytes })
    }

    fn stored_name(&self, name: &str) -> String {
        self.source_of(name).map_or_else(|| name.to_owned(), |source| source.name)
    }
}

/// The narrowest format that keeps a matrix exactly.
fn exact_format(found: &Found) -> TableFormat {
    let stored: Vec<_> = found.entries.iter().flat_map(|entry| &entry.stored).collect();
    let (rows, width) = (found.shape[0], found.shape[1]);
    match stored[..] {
        [values] if values.dtype == Dtype::BF16 => TableFormat::Bf16,
        [values, scales]
            if values.dtype == Dtype::F8_E4M3
                && matches!(scales.dtype, Dtype::F8_E8M0 | Dtype::U8)
                && width.is_multiple_of(32)
                && scales.shape == [rows, width / 32] =>
        {
            TableFormat::Fp8
        }
        _ => TableFormat::F32,
    }
}
