//! Where a checkpoint keeps the matrices of its routed experts.

use super::moe::Moe;
use crate::formats::Part;

/// How a family's releases name a layer's experts.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum ExpertNaming {
    /// Each matrix is `{prefix}{expert}.{part}.weight`. `parts` names gate, up and down.
    Separate { prefix: String, parts: [&'static str; 3] },
    /// All experts are in two tensors. In `gate_up`, each expert's gate rows precede its up rows.
    Fused { gate_up: String, down: String },
    /// All experts are in two tensors. In `gate_up`, even rows are the gate's and odd rows the up
    /// projection's. A copy that is not quantized has each expert transposed.
    Interleaved { gate_up: String, down: String },
}

/// Where a checkpoint keeps one matrix of one expert.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ExpertSource {
    /// The tensor that holds it.
    pub name: String,
    /// That tensor's shape.
    pub shape: Vec<usize>,
    /// The matrix's first row, when the tensor is seen as rows of its last dimension.
    pub first_row: usize,
    /// The distance from one of its rows to the next: 2 where gate and up rows alternate, else 1.
    pub row_step: usize,
    /// Whether a tensor of plain floats has its last two dimensions swapped. The other fields
    /// describe the tensor without that swap.
    pub transposed_when_unquantized: bool,
}

impl Moe {
    /// Where the family's releases keep `part` of `expert`.
    pub fn source(&self, expert: usize, part: Part) -> ExpertSource {
        self.source_by(&self.naming, expert, part)
    }

    /// Every place where a checkpoint may keep `part` of `expert`, starting with
    /// [`source`](Self::source). Any family's experts may be fused, as transformers holds them, or
    /// have a tensor for each matrix.
    pub fn sources(&self, expert: usize, part: Part) -> impl Iterator<Item = ExpertSource> {
        let others = std::iter::once_with(|| self.naming.alternatives()).flatten();
        let others = others.map(move |naming| self.source_by(&naming, expert, part));
        std::iter::once(self.source(expert, part)).chain(others)
    }

    fn source_by(&self, naming: &ExpertNaming, expert: usize, part: Part) -> ExpertSource {
        use ExpertNaming::{Fused, Interleaved, Separate};
        let (rows, cols) = part.shape(self.width, self.inner);
        let stack = |rows| vec![self.experts, rows, cols];
        let (name, shape, first_row, row_step) = match (naming, part) {
            (Separate { prefix, parts }, _) => {
                let matrix = parts[part as usize];
                (format!("{prefix}{expert}.{matrix}.weight"), vec![rows, cols], 0, 1)
            }
            (Fused { down, .. } | Interleaved { down, .. }, Part::Down) => {
                (down.clone(), stack(rows), expert * rows, 1)
            }
            (Fused { gate_up, .. }, Part::Gate | Part::Up) => {
                (gate_up.clone(), stack(2 * rows), (2 * expert + part as usize) * rows, 1)
            }
            (Interleaved { gate_up, .. }, Part::Gate | Part::Up) => {
                (gate_up.clone(), stack(2 * rows), 2 * expert * rows + part as usize, 2)
            }
        };
        let transposed_when_unquantized = matches!(naming, Interleaved { .. });
        ExpertSource { name, shape, first_row, row_step, transposed_when_unquantized }
    }
}

impl ExpertNaming {
    /// The two namings that transformers has for any family: fused, and a tensor for each matrix.
    fn alternatives(&self) -> [Self; 2] {
        let prefix = match self {
            Self::Separate { prefix, .. } => prefix.clone(),
            Self::Fused { down, .. } | Self::Interleaved { down, .. } => {
                let tensor = down.trim_end_matches(".weight");
                let module = tensor.rsplit_once('.').map_or(tensor, |(module, _)| module);
                format!("{}.experts.", module.trim_end_matches(".experts"))
            }
        };
        let (gate_up, down) = (format!("{prefix}gate_up_proj"), format!("{prefix}down_proj"));
        let parts = ["gate_proj", "up_proj", "down_proj"];
        [Self::Fused { gate_up, down }, Self::Separate { prefix, parts }]
    }
}
