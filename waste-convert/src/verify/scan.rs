//! Reading every byte of the trunk, the banks and the n-gram tables.

use std::ops::Range;
use std::path::Path;

use crc32fast::Hasher;
use rayon::ThreadPoolBuilder;
use rayon::prelude::*;
use waste_format::{ExpertRecord, Manifest, RecordLayout, Storage, TRUNK_FILE, TrunkEntry};
use waste_io::{ALIGN, Access, AlignedBuf, DirectFile};

use super::Damage;
use super::tables::{RUN_BYTES, TableScan};
use crate::{Error, Result};

/// Enough reads in flight to keep a drive busy while some threads compute checksums.
const READERS: usize = 8;
/// The largest number of bytes of the trunk that are read at once.
const CHUNK_BYTES: usize = 4 << 20;
/// The bytes between two reports of progress.
const REPORT_BYTES: u64 = 512 << 20;

/// What one thread checks at a time.
enum Item<'a> {
    Tensor(&'a TrunkEntry),
    /// Bytes of the trunk that belong to no tensor.
    Gap(Range<u64>),
    Expert {
        layout: &'a RecordLayout,
        layer: usize,
        expert: usize,
    },
    /// A run of a table's pages.
    Pages(&'a TableScan, usize),
}

/// Adds each damaged tensor, expert and run of pages to `damage`, and returns the bytes read.
pub(super) fn weights(
    dir: &Path,
    manifest: &Manifest,
    has_checksums: bool,
    damage: &mut Vec<Damage>,
    mut report: impl FnMut(u64, u64) -> Result<()>,
) -> Result<u64> {
    let mut open = |name: &str, expected: Range<u64>| {
        let path = dir.join(name);
        let file = DirectFile::open(&path, Access::Direct);
        let file = file.map_err(|error| damage.push(Damage::new(&path, error))).ok()?;
        if !expected.contains(&file.size()) {
            let reason = format!("has {} bytes, not {}", file.size(), expected.start);
            damage.push(Damage::new(&path, reason));
        }
        Some(file)
    };
    // A trunk that the C engine has rewritten may hold dead bytes.
    let least = manifest.trunk_file_bytes();
    let trunk = open(TRUNK_FILE, least..if has_checksums { least + 1 } else { u64::MAX });
    let banks =
        manifest.banks().iter().map(|bank| (bank, open(&bank.file, bank.bytes..bank.bytes + 1)));
    let banks: Vec<_> = banks.collect();
    let tables = manifest.tables().iter().filter_map(|entry| {
        let scan = TableScan::open(dir, manifest.model(), entry);
        scan.map_err(|fault| damage.push(Damage::new(&dir.join(&entry.file), fault))).ok()
    });
    let tables: Vec<_> = tables.collect();

    // A file that is cut short has been reported above, so the parts that it lacks are skipped.
    let mut items = Vec::new();
    if let Some(file) = &trunk {
        let mut end = 0;
        for entry in manifest.trunk().iter().filter(|entry| entry.end() <= file.size()) {
            if has_checksums && end < entry.values.start {
                items.push((file, Item::Gap(end..entry.values.start)));
            }
            items.push((file, Item::Tensor(entry)));
            end = end.max(entry.end());
        }
    }
    for (bank, file) in banks.iter().filter_map(|(bank, file)| Some((bank, file.as_ref()?))) {
        let (layer, layout) = (bank.layer, manifest.layout_of(bank.layer));
        let whole = bank.experts.min((file.size() / layout.record_bytes() as u64) as usize);
        items.extend((0..whole).map(|expert| (file, Item::Expert { layout, layer, expert })));
    }
    for table in &tables {
        items.extend(table.runs().map(|run| (&table.file, Item::Pages(table, run))));
    }

    let pool = ThreadPoolBuilder::new().num_threads(READERS).build();
    let pool = pool.map_err(|cause| Error::Thread(cause.to_string()))?;
    let buffer = |_| {
        AlignedBuf::zeroed(
            manifest.record_layout().record_bytes().max(CHUNK_BYTES + ALIGN).max(RUN_BYTES),
        )
        .map(std::sync::Mutex::new)
    };
    let buffers: std::result::Result<Vec<_>, _> = (0..READERS).map(buffer).collect();
    let buffers = buffers.map_err(|cause| Error::Thread(cause.to_string()))?;
    let check = |(file, item): &(&DirectFile, Item)| {
        let mut buffer = buffers[rayon::current_thread_index()?].lock().ok()?;
        item.check(file, &mut buffer).err().map(|reason| Damage::new(file.path(), reason))
    };

    let total = items.iter().map(|(_, item)| item.bytes()).sum();
    let (mut rest, mut done) = (&items[..], 0);
    while !rest.is_empty() {
        report(done, total)?;
        let goal = done + REPORT_BYTES;
        let mut count = 0;
        while count < rest.len() && done < goal {
            (done, count) = (done + rest[count].1.bytes(), count + 1);
        }
        let round = rest.split_off(..count).expect("counted within the rest");
        pool.install(|| damage.par_extend(round.par_iter().with_max_len(1).filter_map(check)));
    }
    for table in &tables {
        damage.extend(table.finish().err().map(|fault| Damage::new(table.file.path(), fault)));
    }
    report(total, total).map(|()| total)
}

impl Item<'_> {
    fn bytes(&self) -> u64 {
        match self {
            Self::Tensor(entry) => entry.bytes(),
            Self::Gap(range) => range.end - range.start,
            Self::Expert { layout, .. } => layout.record_bytes() as u64,
            Self::Pages(table, run) => table.run_bytes(*run) as u64,
        }
    }

    fn check(&self, file: &DirectFile, buffer: &mut [u8]) -> CheckResult {
        match *self {
            Self::Tensor(entry) => {
                tensor(file, entry, buffer).map_err(|reason| format!("{}: {reason}", entry.name))
            }
            Self::Gap(ref range) => read(file, range.clone(), buffer, |bytes| {
                let is_blank = bytes.iter().all(|&byte| byte == 0);
                is_blank
                    .then_some(())
                    .ok_or(format!("the padding at byte {} is not zero", range.start))
            }),
            Self::Pages(table, run) => table.check_run(run, buffer),
            Self::Expert { layout, layer, expert } => {
                let record = &mut buffer[..layout.record_bytes()];
                let read = file.read_exact_at(record, (expert * layout.record_bytes()) as u64);
                let checked = read.map_err(|error| error.to_string()).and_then(|()| {
                    let parsed = ExpertRecord::parse(record, layer, expert, layout);
                    let sound = parsed.and_then(|r| r.verify_crc().and(r.verify_padding()));
                    sound.map_err(|error| error.to_string())
                });
                checked.map_err(|reason| format!("expert {expert} of layer {layer}: {reason}"))
            }
        }
    }
}

type CheckResult = std::result::Result<(), String>;

fn tensor(file: &DirectFile, entry: &TrunkEntry, buffer: &mut [u8]) -> CheckResult {
    // The size of each kind of float, and the exponent bits of its last two bytes.
    let values = match entry.storage {
        Storage::F32 => Some((4, 0x7F80)),
        Storage::Bf16 => Some((2, 0x7F80)),
        _ => None,
    };
    let mut crc = Hasher::new();
    for (range, floats) in [(&entry.values, values), (&entry.scales, Some((2, 0x7C00)))] {
        read(file, range.clone(), buffer, |bytes| {
            crc.update(bytes);
            let is_finite =
                floats.filter(|_| entry.crc.is_none()).is_none_or(|(size, exponent)| {
                    let top = |float: &[u8]| u16::from_le_bytes([float[size - 2], float[size - 1]]);
                    bytes.chunks_exact(size).all(|float| top(float) & exponent != exponent)
                });
            is_finite.then_some(()).ok_or_else(|| "holds a value that is not finite".to_owned())
        })?;
    }
    match entry.crc {
        Some(stored) if stored != crc.finalize() => {
            Err("its checksum is not the manifest's".into())
        }
        _ => Ok(()),
    }
}

/// Reads `range` in chunks, and passes each to `check`.
fn read(
    file: &DirectFile,
    range: Range<u64>,
    buffer: &mut [u8],
    mut check: impl FnMut(&[u8]) -> CheckResult,
) -> CheckResult {
    // If the buffer has the file's alignment within a page, only the ends of a chunk need copying.
    let buffer = &mut buffer[range.start as usize % ALIGN..];
    range.clone().step_by(CHUNK_BYTES).try_for_each(|start| {
        let chunk = &mut buffer[..CHUNK_BYTES.min((range.end - start) as usize)];
        file.read_exact_at(chunk, start).map_err(|error| error.to_string())?;
        check(chunk)
    })
}
