//! The target for n-gram tables.

use serde_json::Value;
use waste_model::format::{Manifest, PAGE, Table, TableSealer};

use crate::containers::{edited, plan};
use crate::edits::Input;
use crate::models::folder;

const FILE: &str = "ngrams-L0.bin";

/// The manifest and the table of a sample of each kind.
const SAMPLES: [(&str, &[u8]); 2] = [
    (
        include_str!("../../waste-format/tests/samples/v3-q8/manifest.json"),
        include_bytes!("../../waste-format/tests/samples/v3-q8/ngrams-L0.bin"),
    ),
    (
        include_str!("../../waste-format/tests/samples/v3-fp8/manifest.json"),
        include_bytes!("../../waste-format/tests/samples/v3-fp8/ngrams-L0.bin"),
    ),
];

/// A table with its manifest, its first page or its trailer edited is refused, or gives rows that lie
/// inside it and are finite. Checksums are made to match, so that edits reach the code behind them.
pub fn table(data: &[u8]) {
    let mut input = Input(data);
    let ((manifest, valid), part) = (*input.pick(&SAMPLES), *input.pick(&[0, 1, 2]));
    let (mut json, mut file) = (serde_json::from_str::<Value>(manifest).unwrap(), valid.to_vec());
    json["tables"]["0"]["crc32"].take();
    if part == 0 {
        let Some(changed) = edited(input, &[json]) else { return };
        json = changed;
    } else {
        let start = if part == 1 { 0 } else { file.len() - PAGE };
        let mut page = input.patch(&file[start..start + PAGE]);
        page.resize(PAGE, 0);
        file[start..start + PAGE].copy_from_slice(&page);
    }
    let Ok(manifest) = Manifest::from_json(&json) else { return assert!(!data.is_empty()) };
    plan(&manifest);
    let Some(entry) = manifest.tables().first() else { return };
    let trailer = file.len() - PAGE;
    if part == 1 {
        let mut sealer = TableSealer::default();
        sealer.seal(entry, &mut file[..trailer]);
        file[trailer + 24..][..4].copy_from_slice(&sealer.salt.to_le_bytes());
    }
    let (content, crc) = file[trailer..].split_at_mut(PAGE - 4);
    crc.copy_from_slice(&crc32fast::hash(content).to_le_bytes());

    let dir = folder([(FILE, &file)]);
    let Ok(table) = Table::open(dir.path(), manifest.model(), entry) else {
        return assert!(!data.is_empty());
    };
    let (last, mut values) = (manifest.model().vocab as u32 - 1, vec![0.0; entry.width]);
    for row in [[last; 3], [0, 1, 2]].into_iter().flat_map(|ids| table.hash().rows(ids)).chain([0])
    {
        assert!(row < entry.rows);
        let page = &file[entry.page_offset(entry.page_of(row)) as usize..][..entry.page_bytes()];
        if let Ok(bytes) = table.row(page, row) {
            entry.format.decode(bytes, &mut values);
            assert!(values.iter().all(|value| value.is_finite()));
        }
    }
}
