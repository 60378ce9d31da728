//! The cost of one read, aligned and not.

use std::io::Write;

use criterion::{Criterion, Throughput};
use waste_io::{Access, AlignedBuf, DirectFile};

const RECORD: usize = 2_666_496;
const RECORDS: usize = 32;

fn main() {
    let mut temp = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    temp.write_all(&vec![1; (RECORDS + 1) * RECORD]).unwrap();
    temp.as_file().sync_all().unwrap();
    let file = DirectFile::open(&temp, Access::Direct).unwrap();
    let mut buf = AlignedBuf::zeroed(RECORD).unwrap();

    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group("read");
    for (name, len, skew) in [("record", RECORD, 0), ("unaligned", RECORD, 1), ("row", 7168, 1)] {
        let mut offsets = (0..RECORDS).map(|n| (n * 13 % RECORDS * RECORD + skew) as u64).cycle();
        group.throughput(Throughput::Bytes(len as u64)).bench_function(name, |bencher| {
            bencher.iter(|| file.read_exact_at(&mut buf[..len], offsets.next().unwrap()).unwrap());
        });
    }
    group.finish();
    criterion.final_summary();
}
