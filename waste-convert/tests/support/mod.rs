//! A plain decoder of containers, written from the format's description, and small conveniences.

mod trellis;

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use half::{bf16, f16};
use waste_convert::{Error, Options, Source, convert};
use waste_format::{
    Container, ExpertFormat, ExpertRecord, Part, Storage, Table, TableFormat, Tensor, TrunkEntry,
};

pub fn options(change: impl FnOnce(&mut Options)) -> Options {
    let mut options = Options::default();
    change(&mut options);
    options
}

pub fn run(
    source: impl AsRef<Path>,
    out: impl AsRef<Path>,
    options: &Options,
) -> Result<Container, Error> {
    convert(&Source::Folder(source.as_ref().into()), out, options, |_| ControlFlow::Continue(()))
}

pub fn relative_error(exact: &[f32], rounded: &[f32]) -> f64 {
    assert_eq!(exact.len(), rounded.len());
    let wrong: f64 = exact.iter().zip(rounded).map(|(a, b)| f64::from(a - b).powi(2)).sum();
    (wrong / exact.iter().map(|&a| f64::from(a).powi(2)).sum::<f64>()).sqrt()
}

fn pair(bytes: &[u8], index: usize) -> [u8; 2] {
    [bytes[2 * index], bytes[2 * index + 1]]
}

/// The field of `bits` bits that starts at bit `first`.
fn field(bytes: &[u8], first: usize, bits: usize) -> usize {
    let window =
        usize::from(bytes[first / 8]) | usize::from(*bytes.get(first / 8 + 1).unwrap_or(&0)) << 8;
    window >> (first % 8) & ((1 << bits) - 1)
}

pub fn mxfp4(nibbles: &[u8], exponents: &[u8], i: usize) -> f32 {
    let nibble = field(nibbles, 4 * i, 4);
    let size = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][nibble % 8];
    (if nibble < 8 { size } else { -size }) * 2f32.powi(i32::from(exponents[i / 32]) - 127)
}

/// A T4 tensor of `trunk`, which is the content of `trunk.bin`.
pub fn t4_matrix<'a>(entry: &TrunkEntry, trunk: &'a [u8]) -> trellis::Matrix<'a> {
    let [values, scales] =
        [&entry.values, &entry.scales].map(|at| &trunk[at.start as usize..at.end as usize]);
    trellis::Matrix { rows: entry.rows, cols: entry.cols, bits: 4, values, scales }
}

/// `trunk` is the content of `trunk.bin`.
pub fn tensor(container: &Container, trunk: &[u8], tensor: &Tensor) -> Vec<f32> {
    let entry = container.manifest().entry(tensor);
    if entry.storage == Storage::T4 {
        return t4_matrix(entry, trunk).weights();
    }
    let weight = |i: usize| {
        let (row, col, bits) = (i / entry.cols, i % entry.cols, entry.storage.bits());
        let values = &trunk[entry.values.start as usize + row * entry.row_bytes..];
        let level = match entry.storage {
            Storage::F32 => return f32::from_le_bytes(values.as_chunks().0[col]),
            Storage::Bf16 => return bf16::from_le_bytes(pair(values, col)).to_f32(),
            Storage::Q8G => f32::from(values[col] as i8),
            Storage::Q4G | Storage::Q3G => {
                field(values, col * bits, bits) as f32 - (1 << (bits - 1)) as f32
            }
            other => panic!("no decoder for {other:?}"),
        };
        let group = row * entry.groups_per_row() + col / entry.group;
        level * f16::from_le_bytes(pair(&trunk[entry.scales.start as usize..], group)).to_f32()
    };
    (0..tensor.elements()).map(weight).collect()
}

/// The gate, up and down matrices of one expert after another.
pub fn experts(container: &Container, layer: usize) -> Vec<Vec<f32>> {
    let layout = container.manifest().record_layout();
    let bank = fs::read(container.bank_path(layer).unwrap()).unwrap();
    let mut matrices = Vec::new();
    for (expert, bytes) in bank.chunks(layout.record_bytes()).enumerate() {
        let record = ExpertRecord::parse(bytes, layer, expert, layout).unwrap();
        record.verify_crc().unwrap();
        for part in Part::ALL {
            let m = record.matrix(part);
            if let ExpertFormat::Trellis(code) = layout.format() {
                let (rows, cols, values, scales) = (m.rows, m.cols, m.values, m.scales);
                let bits = code.bits(part);
                matrices.push(trellis::Matrix { rows, cols, bits, values, scales }.weights());
                continue;
            }
            let books = container.codebooks().stages(record.codebook_id(), part);
            let weight = |i: usize| match layout.format() {
                ExpertFormat::Bf16 => bf16::from_le_bytes(pair(m.values, i)).to_f32(),
                ExpertFormat::F32 => f32::from_le_bytes(m.values.as_chunks().0[i]),
                ExpertFormat::Mxfp4 => mxfp4(m.values, m.scales, i),
                ExpertFormat::Vq(vq) => {
                    let (row, col) = (i / m.cols, i % m.cols);
                    let code = ((row / 64 * (m.cols / 8) + col / 8) * 64 + row % 64) * vq.stages;
                    let index =
                        |s: usize| field(m.values, (code + s) * vq.index_bits, vq.index_bits);
                    let entry =
                        |s| f16::from_bits(books[s * vq.entries + index(s)][col % 8]).to_f32();
                    f16::from_le_bytes(pair(m.scales, row)).to_f32()
                        * (0..vq.stages).map(entry).sum::<f32>()
                }
                other => panic!("no decoder for {other:?}"),
            };
            matrices.push((0..m.rows * m.cols).map(weight).collect());
        }
    }
    matrices
}

/// Every row of an n-gram table.
pub fn table_rows(table: &Table) -> Vec<f32> {
    let (entry, file) = (table.entry(), fs::read(table.path()).unwrap());
    let (width, size) = (entry.width, entry.row_bytes());
    let rows = file.chunks(4096).flat_map(|page| page[..4092].chunks_exact(size));
    let value = |row: &[u8], col: usize| match entry.format {
        TableFormat::Q8 => {
            f32::from(row[col] as i8) * bf16::from_le_bytes(pair(&row[width..], 0)).to_f32()
        }
        TableFormat::Fp8 => {
            let (exponent, fraction) = (i32::from(row[col] >> 3 & 15), f32::from(row[col] & 7));
            let size = (fraction / 8.0 + exponent.min(1) as f32) * 2f32.powi(exponent.max(1) - 7);
            let scale = 2f32.powi(i32::from(row[width + col / 32]) - 127);
            if row[col] < 128 { size * scale } else { -size * scale }
        }
        TableFormat::Bf16 => bf16::from_le_bytes(pair(row, col)).to_f32(),
        TableFormat::F32 => f32::from_le_bytes(row.as_chunks().0[col]),
        other => panic!("no decoder for {other:?}"),
    };
    rows.take(entry.rows as usize)
        .flat_map(|row| (0..width).map(move |col| value(row, col)))
        .collect()
}

/// The mean relative error of the experts' matrices in `layers`.
pub fn expert_error(
    exact: &Container,
    rounded: &Container,
    layers: impl Iterator<Item = usize>,
) -> f64 {
    let pairs =
        layers.flat_map(|layer| experts(exact, layer).into_iter().zip(experts(rounded, layer)));
    let errors: Vec<f64> = pairs.map(|(exact, rounded)| relative_error(&exact, &rounded)).collect();
    errors.iter().sum::<f64>() / errors.len() as f64
}
