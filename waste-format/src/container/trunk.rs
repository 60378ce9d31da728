//! Where each tensor lies in `trunk.bin`.

use std::ops::Range;

use serde_json::{Value, json};

use crate::container::checksums::set_crc;
use crate::files::fields::{Fields, MAX_DIM, Result};
use crate::{FieldError, Role, Storage, Tensor};

/// Larger than any tensor or file, and small enough that sums and small multiples cannot overflow.
const MAX_ELEMENTS: usize = 1 << 44;
const MAX_OFFSET: usize = 1 << 62;

/// Where one tensor lies in `trunk.bin`. Offsets have no guaranteed alignment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TrunkEntry {
    /// The tensor's name.
    pub name: String,
    /// Its encoding.
    pub storage: Storage,
    /// Its stored shape.
    pub shape: Vec<usize>,
    /// The product of all dimensions but the last.
    pub rows: usize,
    /// The last dimension.
    pub cols: usize,
    /// The columns that share a scale; 0 unless quantized. Rows are padded to whole groups.
    pub group: usize,
    /// The bytes of one row of values.
    pub row_bytes: usize,
    /// The values, row by row.
    pub values: Range<u64>,
    /// The f16 scales, row by row; empty unless quantized.
    pub scales: Range<u64>,
    /// The CRC-32 of the values followed by the scales, if the manifest records it.
    pub crc: Option<u32>,
}

impl TrunkEntry {
    /// An entry at `offset`, with its scales right after its values.
    pub(crate) fn new(
        name: &str,
        shape: &[usize],
        storage: Storage,
        group: usize,
        offset: u64,
    ) -> Self {
        let (&cols, outer) = shape.split_last().expect("a shape has a dimension");
        let rows: usize = outer.iter().product();
        let group = if storage.is_quantized() { group } else { 0 };
        let groups = if group == 0 { 0 } else { cols.div_ceil(group) };
        let row_bits = cols.max(groups * group) * storage.bits();
        let row_bytes = row_bits.div_ceil(8) + usize::from(storage == Storage::Q3G);
        let values = offset..offset + (rows * row_bytes) as u64;
        let scales = values.end..values.end + (2 * rows * groups) as u64;
        let (name, shape) = (name.to_owned(), shape.to_vec());
        Self { name, storage, shape, rows, cols, group, row_bytes, values, scales, crc: None }
    }

    /// The number of weights.
    pub fn elements(&self) -> usize {
        self.rows * self.cols
    }

    /// The scales of one row; 0 unless quantized.
    pub fn groups_per_row(&self) -> usize {
        if self.group == 0 { 0 } else { self.cols.div_ceil(self.group) }
    }

    /// The stored size of values and scales together.
    pub fn bytes(&self) -> u64 {
        (self.values.end - self.values.start) + (self.scales.end - self.scales.start)
    }

    /// The offset in `trunk.bin` just past its last byte.
    pub fn end(&self) -> u64 {
        self.values.end.max(self.scales.end)
    }

    pub(crate) fn parse(value: &Value, index: usize, version: usize) -> Result<Self> {
        let fields = Fields::new(value, format!("trunk[{index}]"))?;
        let name = fields.required("name", fields.text("name")?)?;
        let fields = Fields::new(value, format!("trunk[{name}]"))?;
        let code = fields.required_int("fmt", 0..=255)?;
        let known = Storage::ALL.iter().find(|s| s.code() == code && s.version() <= version);
        let &storage = known.ok_or_else(|| fields.unsupported("fmt"))?;

        let shape = fields.required("shape", fields.ints("shape", 1..=MAX_ELEMENTS)?)?;
        if !(1..=4).contains(&shape.len()) {
            return Err(fields.invalid("shape", "must have 1 to 4 dimensions"));
        }
        let mut padded = shape.clone();
        let mut group = 0;
        if storage.is_quantized() {
            group = fields.required_int("group", 1..=MAX_DIM)?;
            let whole_row = storage.group(shape[shape.len() - 1]);
            if storage == Storage::T4 && group != whole_row {
                return Err(
                    fields.invalid("group", format!("must be {whole_row}, a whole row, in T4"))
                );
            }
            if !(group * storage.bits()).is_multiple_of(8) {
                let reason = format!("of {group} does not fill whole bytes in {}", storage.name());
                return Err(fields.invalid("group", reason));
            }
            padded[shape.len() - 1] = shape[shape.len() - 1].next_multiple_of(group);
        }
        let elements = padded.iter().try_fold(1, |product: usize, &n| product.checked_mul(n));
        if elements.is_none_or(|elements| elements > MAX_ELEMENTS) {
            return Err(fields.invalid("shape", "is too large"));
        }

        let offset = fields.required_int("off", 0..=MAX_OFFSET)? as u64;
        let mut entry = Self::new(name, &shape, storage, group, offset);
        if storage.is_quantized() {
            let start = fields.required_int("scale_off", 0..=MAX_OFFSET)? as u64;
            entry.scales = start..start + (entry.scales.end - entry.scales.start);
        }
        entry.crc = fields.crc("crc32")?;
        match fields.int("bytes", 0..=MAX_OFFSET)? {
            Some(bytes) if bytes as u64 != entry.bytes() => {
                let reason = format!("is {bytes}, but its shape and format take {}", entry.bytes());
                Err(fields.invalid("bytes", reason))
            }
            _ => Ok(entry),
        }
    }

    /// Checks that this entry can stand for `tensor`.
    pub(crate) fn check(&self, tensor: &Tensor) -> Result<()> {
        let fits = match tensor.role {
            Role::DecayLog => self.elements() >= tensor.elements(),
            role if role.is_matrix() && role != Role::Vision => self.shape == tensor.shape,
            _ => self.elements() == tensor.elements(),
        };
        let reason = if !fits {
            format!("has shape {:?}, but the config calls for {:?}", self.shape, tensor.shape)
        } else if !tensor.role.is_matrix() && self.storage != Storage::F32 {
            format!("must be stored as F32, not {}", self.storage.name())
        } else if tensor.role != Role::Matrix && self.storage == Storage::T4 {
            "cannot be stored as T4, which only projections can".to_owned()
        } else {
            return Ok(());
        };
        Err(FieldError::invalid(format!("trunk[{}]", self.name), reason))
    }

    pub(crate) fn to_json(&self) -> Value {
        let mut entry = json!({
            "name": self.name, "fmt": self.storage.code(), "off": self.values.start,
            "shape": self.shape, "bytes": self.bytes(),
        });
        if self.storage.is_quantized() {
            entry["group"] = self.group.into();
            entry["scale_off"] = self.scales.start.into();
        }
        set_crc(&mut entry, "crc32", self.crc);
        entry
    }
}
