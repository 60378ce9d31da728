//! Rows of tables in real files, through each of the system's ways to keep reads in flight.

use std::io::{Seek, SeekFrom, Write};
use std::ops::Range;
use std::time::Duration;

use tempfile::NamedTempFile;
use waste_cache::{RowFault, RowId, RowReader, RowShape, RowSource, Stats};
use waste_io::{Access, DirectFile};

const PAGE: usize = 4096;
const ROWS_PER_PAGE: u64 = 5;
/// More pages than the reader has in flight at once.
const PAGES: u64 = 300;
const ROW_BYTES: [usize; 2] = [16, 24];
const ACCESSES: [Access; 2] = [Access::Direct, Access::Buffered];

/// Two tables. A row starts with its own name, and a page ends with its number.
struct Tables;

impl RowSource for Tables {
    type Error = &'static str;

    fn page(&self, id: RowId) -> Range<u64> {
        let start = id.row / ROWS_PER_PAGE * PAGE as u64;
        start..start + PAGE as u64
    }

    fn row<'a>(&self, id: RowId, page: &'a [u8]) -> Result<&'a [u8], &'static str> {
        let is_sound = page.ends_with(&(id.row / ROWS_PER_PAGE).to_le_bytes());
        is_sound.then(|| &page[place_in_page(id)]).ok_or("wrong page")
    }
}

fn place_in_page(RowId { table, row }: RowId) -> Range<usize> {
    let start = (row % ROWS_PER_PAGE) as usize * ROW_BYTES[table];
    start..start + ROW_BYTES[table]
}

fn name(id: RowId) -> [u8; 8] {
    (2 * id.row + id.table as u64).to_le_bytes()
}

fn files() -> [NamedTempFile; 2] {
    [0, 1].map(|table| {
        let mut bytes = vec![0; PAGES as usize * PAGE];
        for id in (0..PAGES * ROWS_PER_PAGE).map(|row| RowId { table, row }) {
            let page = &mut bytes[Tables.page(id).start as usize..][..PAGE];
            page[place_in_page(id)][..8].copy_from_slice(&name(id));
            page[PAGE - 8..].copy_from_slice(&(id.row / ROWS_PER_PAGE).to_le_bytes());
        }
        let mut file = NamedTempFile::new().unwrap();
        file.write_all(&bytes).unwrap();
        file
    })
}

fn reader(files: &[NamedTempFile], access: Access, cache_bytes: usize) -> RowReader<Tables> {
    let files = files.iter().map(|file| DirectFile::open(file, access).unwrap()).collect();
    let shape = RowShape { row_bytes: 24, page_bytes: PAGE, request_rows: 1000, cache_bytes };
    RowReader::new(Tables, files, shape, Duration::from_secs(600)).unwrap()
}

fn scattered(count: u64, seed: u64) -> Vec<RowId> {
    let id = |n: u64| RowId { table: (n % 2) as usize, row: (n * n / 3 + seed) * 7 % 1500 };
    (0..count).map(id).collect()
}

fn assert_delivers(reader: &mut RowReader<Tables>, ids: &[RowId]) {
    reader.request(ids.iter().copied());
    for table in 0..2 {
        let rows = reader.wait(table).unwrap();
        for (index, &id) in ids.iter().enumerate().filter(|(_, id)| id.table == table) {
            assert_eq!(rows.get(index)[..8], name(id), "{id:?}");
        }
    }
}

#[test]
fn every_row_arrives_whatever_the_cache_and_whatever_was_abandoned() {
    let files = files();
    for access in ACCESSES {
        for cache_bytes in [0, 2000, 1 << 20] {
            let mut reader = reader(&files, access, cache_bytes);
            assert_delivers(&mut reader, &scattered(16, 0));
            reader.request(scattered(1000, 1));
            assert_delivers(&mut reader, &scattered(1000, 2));
            assert_delivers(&mut reader, &scattered(48, 2));
            assert_delivers(&mut reader, &[]);
        }
    }
}

#[test]
fn a_row_and_a_page_are_read_once() {
    let files = files();
    let mut reader = reader(&files, Access::Direct, 1 << 20);
    let ids = [(0, 7), (1, 7), (0, 9), (0, 7), (0, 10)].map(|(table, row)| RowId { table, row });
    assert_delivers(&mut reader, &ids);
    assert_delivers(&mut reader, &ids[..2]);
    let mut stats = Stats::default();
    reader.add_stats(&mut stats);
    assert_eq!((stats.row_hits, stats.row_misses, stats.bytes_read), (2, 4, 3 * PAGE as u64));
    assert_eq!(reader.files().iter().map(DirectFile::bytes_read).sum::<u64>(), stats.bytes_read);
}

#[test]
fn a_bad_page_fails_its_rows_each_time_and_no_others() {
    let mut files = files();
    files[0].seek(SeekFrom::Start(3 * PAGE as u64 - 1)).unwrap();
    files[0].write_all(&[1]).unwrap();
    files[1].as_file().set_len(10 * PAGE as u64 + 512).unwrap();
    for access in ACCESSES {
        let mut reader = reader(&files, access, 1 << 20);
        let sound = RowId { table: 0, row: 15 };
        for (table, row) in [(0, 11), (0, 11), (1, 50), (1, 900), (1, 1 << 40)] {
            let id = RowId { table, row };
            reader.request([sound, id]);
            let error = reader.wait(1).unwrap_err();
            assert_eq!(error.id, id);
            match error.fault {
                RowFault::Damaged("wrong page") => assert_eq!(table, 0),
                RowFault::Read(waste_io::Error::Short { .. }) => assert_eq!(table, 1),
                other => panic!("{other}"),
            }
            assert_delivers(&mut reader, &[sound, RowId { table: 1, row: 49 }]);
        }
    }
}
