//! The layout of a container, from a config and conversion settings alone.

use crate::{
    Bank, ExpertFormat, FieldError, Manifest, Model, RecordLayout, Role, Storage, Tensor,
    TrunkEntry, Vq,
};

/// An 8-bit trunk below this size is the default.
const SMALL_TRUNK_BYTES: u64 = 4 << 30;
const TENSOR_ALIGNMENT: u64 = 64;

/// How a conversion stores weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// The format of routed experts. VQ3R by default.
    pub experts: ExpertFormat,
    /// The storage of the bulk of the trunk. By default Q8G where that trunk is under 4 GiB, else
    /// [four bits](Self::four_bit_trunk). Embeddings, head, routers and vision tower are never below 8 bits.
    pub trunk: Option<Storage>,
    /// Matrices with fewer elements stay F32. 65,536 by default.
    pub small_tensor: usize,
    /// Whether n-gram tables keep the format of the release. By default they have 8 bits.
    pub exact_tables: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            experts: ExpertFormat::Vq(Vq::VQ3R),
            trunk: None,
            small_tensor: 1 << 16,
            exact_tables: false,
        }
    }
}

impl Settings {
    /// Keeps the routed experts and n-gram tables of a release as they are, and a trunk that is in bfloat16.
    pub fn lossless(model: &Model) -> Self {
        let exact = Self { exact_tables: true, ..Self::default() };
        exact.with_experts(model.released_experts()).with_trunk(Storage::Bf16)
    }

    /// Sets [`experts`](Self::experts).
    pub fn with_experts(self, experts: ExpertFormat) -> Self {
        Self { experts, ..self }
    }

    /// Sets [`trunk`](Self::trunk).
    pub fn with_trunk(self, trunk: Storage) -> Self {
        Self { trunk: Some(trunk), ..self }
    }

    /// Sets [`small_tensor`](Self::small_tensor).
    pub fn with_small_tensor(self, small_tensor: usize) -> Self {
        Self { small_tensor, ..self }
    }

    /// The 4-bit storage that goes with the experts: T4 beside trellis codes, and otherwise Q4G, which
    /// the C engine reads.
    pub fn four_bit_trunk(&self) -> Storage {
        if matches!(self.experts, ExpertFormat::Trellis(_)) { Storage::T4 } else { Storage::Q4G }
    }

    fn storage(&self, tensor: &Tensor, bulk: Storage) -> Storage {
        let narrow = bulk.bits() < 8;
        match tensor.role {
            role if !role.is_matrix() || tensor.elements() < self.small_tensor => Storage::F32,
            Role::Matrix => bulk,
            // Releases have them in bfloat16, and there are too many to widen.
            Role::ExpertBias if bulk.is_quantized() => Storage::Bf16,
            _ if narrow => Storage::Q8G,
            // A router's rounding changes which experts run.
            Role::Router => Storage::F32,
            _ => bulk,
        }
    }
}

impl Manifest {
    /// The manifest that converting `model` with `settings` gives.
    pub fn predict(model: &Model, settings: &Settings) -> Result<Self, FieldError> {
        let transposed: Vec<_> =
            model.layers.iter().filter_map(|layer| layer.attention.transposed()).collect();
        let with = |bulk| {
            Self::lay_out(model, settings.experts, |tensor| match settings.storage(tensor, bulk) {
                // Each of its rows would have to be rotated back for every token.
                Storage::T4 if transposed.contains(&tensor) => Storage::Q4G,
                storage => storage,
            })
        };
        let manifest = match settings.trunk {
            Some(bulk) => with(bulk),
            None => match with(Storage::Q8G)? {
                wide if wide.trunk_file_bytes() < SMALL_TRUNK_BYTES => Ok(wide),
                _ => with(settings.four_bit_trunk()),
            },
        }?;
        if !settings.exact_tables {
            return Ok(manifest);
        }
        let released: Vec<_> = model.ngram_layers().map(|(_, n)| model.released_table(n)).collect();
        Ok(manifest.with_table_formats(|table| released[table]))
    }

    /// A manifest with a storage of the caller's choice for each tensor. The trunk is in the order
    /// of [`Model::tensors`], then [`Model::vision`], each tensor on a 64-byte boundary.
    pub fn lay_out(
        model: &Model,
        experts: ExpertFormat,
        storage: impl FnMut(&Tensor) -> Storage,
    ) -> Result<Self, FieldError> {
        Self::lay_out_banks(model, |_| experts, storage)
    }

    /// The same with a format for each bank, by its number. Only trellis codes may differ.
    pub(super) fn lay_out_banks(
        model: &Model,
        mut experts: impl FnMut(usize) -> ExpertFormat,
        mut storage: impl FnMut(&Tensor) -> Storage,
    ) -> Result<Self, FieldError> {
        let banks = model.moe_layers().enumerate().map(|(number, (layer, moe))| {
            let format = experts(number);
            Ok(Bank {
                layer,
                file: format!("experts-L{layer}.bin"),
                experts: moe.experts,
                bytes: (moe.experts * RecordLayout::new(model, format)?.record_bytes()) as u64,
                format,
                ends_crc: None,
                headers_crc: None,
            })
        });
        let banks = banks.collect::<Result<Vec<_>, FieldError>>()?;
        let layout = RecordLayout::new(model, banks[0].format)?;
        let mut offset = 0;
        let trunk = model.tensors().into_iter().chain(&model.vision).map(|tensor| {
            let storage = storage(tensor);
            let group = storage.group(tensor.cols());
            let entry = TrunkEntry::new(&tensor.name, &tensor.shape, storage, group, offset);
            offset = entry.end().next_multiple_of(TENSOR_ALIGNMENT);
            entry
        });
        Self::new(model.clone(), layout, banks, trunk.collect())
    }
}
