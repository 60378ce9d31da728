//! The shaders, each of which is put together from a kernel, a weight format and constants.

pub(crate) mod records;
#[cfg(test)]
mod tests;

use waste_kernels::{Encoding, Layout, rotation_signs};

use self::records::{ABSENT, ActivationKind, TILE_ROWS, TILE_TOKENS, VECTOR_ROWS};

/// The columns that a shader decodes at a time.
pub(crate) const BLOCK: usize = 32;

/// A weight format that the shaders can decode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Format {
    F32,
    Bf16,
    Q3,
    Q4,
    Q8,
    Mxfp4,
    Trellis(u32),
}

/// A way to multiply weights by tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kernel {
    /// Many tokens at once, rounded to bytes.
    PackedTile,
    /// Many tokens at once, in floats.
    PlainTile,
    /// One token at a time, summed by subgroup operations.
    SubgroupVector,
    /// One token at a time, summed through workgroup memory.
    PlainVector,
}

/// One compute shader.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Shader {
    Prepare,
    Product(Kernel, Format),
    Combine,
}

impl Format {
    pub fn of(encoding: Encoding) -> Option<Self> {
        match encoding {
            Encoding::F32 => Some(Self::F32),
            Encoding::Bf16 => Some(Self::Bf16),
            Encoding::Grouped { group, .. } if !group.is_multiple_of(BLOCK) => None,
            Encoding::Grouped { bits: 3, .. } => Some(Self::Q3),
            Encoding::Grouped { bits: 4, .. } => Some(Self::Q4),
            Encoding::Grouped { bits: 8, .. } => Some(Self::Q8),
            Encoding::Mxfp4 => Some(Self::Mxfp4),
            Encoding::Trellis { bits: bits @ 2..=4 } => Some(Self::Trellis(bits)),
            _ => None,
        }
    }

    /// Whether a block of its weights is signed bytes with one scale.
    pub fn is_integer(self) -> bool {
        !matches!(self, Self::F32 | Self::Bf16)
    }

    fn source(self) -> String {
        let own = match self {
            Self::F32 => include_str!("formats/f32.wgsl"),
            Self::Bf16 => include_str!("formats/bf16.wgsl"),
            Self::Q3 => include_str!("formats/q3.wgsl"),
            Self::Q4 => include_str!("formats/q4.wgsl"),
            Self::Q8 => include_str!("formats/q8.wgsl"),
            Self::Mxfp4 => include_str!("formats/mxfp4.wgsl"),
            Self::Trellis(bits) => {
                &(trellis_constants(bits) + include_str!("formats/trellis.wgsl"))
            }
        };
        match self.is_integer() {
            true => [own, include_str!("formats/integers.wgsl")].concat(),
            false => [own, include_str!("formats/floats.wgsl")].concat(),
        }
    }
}

impl Kernel {
    fn source(self) -> String {
        let (tile, vector) = (include_str!("tile/main.wgsl"), include_str!("vector/main.wgsl"));
        match self {
            Self::PackedTile => [include_str!("tile/packed.wgsl"), tile].concat(),
            Self::PlainTile => [include_str!("tile/plain.wgsl"), tile].concat(),
            Self::SubgroupVector => [include_str!("vector/subgroups.wgsl"), vector].concat(),
            Self::PlainVector => [include_str!("vector/plain.wgsl"), vector].concat(),
        }
    }
}

impl Shader {
    /// Its WGSL, whose entry point is `main`.
    pub fn source(self) -> String {
        let (constants, bytes) = (shared_constants(), include_str!("bytes.wgsl"));
        match self {
            Self::Prepare => {
                let (activations, own) =
                    (include_str!("activations.wgsl"), include_str!("prepare.wgsl"));
                [&constants, &sign_constants(), bytes, activations, own].concat()
            }
            Self::Product(kernel, format) => {
                let shared = include_str!("product.wgsl");
                [&constants, bytes, shared, &format.source(), &kernel.source()].concat()
            }
            Self::Combine => include_str!("combine.wgsl").to_owned(),
        }
    }
}

fn shared_constants() -> String {
    let constants = [
        ("TILE_ROWS", TILE_ROWS as u32),
        ("TILE_TOKENS", TILE_TOKENS as u32),
        ("VECTOR_ROWS", VECTOR_ROWS as u32),
        ("ABSENT", ABSENT),
        ("SITU", ActivationKind::Situ as u32),
        ("BOUNDED_SITU", ActivationKind::BoundedSitu as u32),
        ("CLAMPED_SWIGLU", ActivationKind::ClampedSwiglu as u32),
        ("CLAMPED_SILU", ActivationKind::ClampedSilu as u32),
    ];
    constants.map(|(name, value)| format!("const {name} = {value}u;\n")).concat()
}

/// The rotation's signs, as a bit for each value that is negated.
fn sign_constants() -> String {
    let word = |signs: &[f32]| {
        let bits = signs.iter().rev().fold(0, |word, &sign| word << 1 | u32::from(sign < 0.0));
        format!("{bits}u")
    };
    let words = Vec::from_iter(rotation_signs().chunks(32).map(word));
    format!("const SIGNS = array({});\n", words.join(", "))
}

/// A narrow code repeats its magnitudes to fill the four vectors, and never reads the repeats.
fn trellis_constants(bits: u32) -> String {
    let (rows, unit) = (Layout::BAND_ROWS, Layout::LEVEL_UNIT);
    let vectors = (0..4).zip(Layout::magnitudes(bits).as_chunks().0.iter().cycle()).map(
        |(i, [a, b, c, d])| format!("const MAGNITUDES_{i} = vec4<u32>({a}, {b}, {c}, {d});\n"),
    );
    format!("const BITS = {bits}u;\nconst BAND_ROWS = {rows}u;\nconst LEVEL_UNIT = {unit}f;\n")
        + &String::from_iter(vectors)
}
