//! The row caches and row windows against a plain list of every position.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use waste_attn::{RowCache, RowWindow};
use waste_kernels::{Backend, KvBits};

pub const WIDTHS: [KvBits; 3] = [KvBits::F32, KvBits::F16, KvBits::I8];

const WIDTH: usize = 3;
const CONTEXT: usize = 150;

fn stored(bits: KvBits, values: &[f32]) -> Vec<u8> {
    let mut row = vec![0; bits.row_bytes(values.len())];
    Backend::portable().narrow_row(bits, values, &mut row);
    row
}

/// What a cache of these `bits` makes of some rows of `width`.
pub fn rounded(bits: KvBits, rows: &[f32], width: usize) -> Vec<f32> {
    let mut rows = rows.to_vec();
    for row in rows.chunks_mut(width) {
        Backend::portable().widen_row(bits, &stored(bits, row), row);
    }
    rows
}

/// How some tentative positions end.
#[derive(Clone, Debug)]
enum End {
    Continue,
    Commit,
    RollBack,
    /// Up to this many are forgotten, as those of a draft are.
    Reject(usize),
}

fn steps() -> impl Strategy<Value = Vec<(usize, End)>> {
    let ends = prop_oneof![
        Just(End::Continue),
        Just(End::Commit),
        Just(End::RollBack),
        (0..=RowWindow::SLACK).prop_map(End::Reject),
    ];
    vec((prop_oneof![0..5usize, 0..50usize], ends), 1..20)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::with_cases(100) })]

    #[test]
    fn they_hold_what_a_list_does(
        size in 0..CONTEXT / 4,
        stride in 1..9usize,
        bits in select(&WIDTHS[..]),
        steps in steps(),
    ) {
        let mut window = RowWindow::new(WIDTH, size, CONTEXT, bits).unwrap();
        let mut cache = RowCache::new(WIDTH, stride, CONTEXT, bits).unwrap();
        let (mut list, mut committed) = (Vec::<[f32; WIDTH]>::new(), 0);
        for (step, (count, end)) in steps.into_iter().enumerate() {
            let added = list.len()..CONTEXT.min(list.len() + count);
            list.extend(added.clone().map(|position| [position as f32, step as f32, 1.0]));
            window.extend(list[added.clone()].as_flattened());
            // A row of the cache is that of the last position that it stands for.
            let rows = cache.next_rows(added.len()).map(|number| list[(number + 1) * stride - 1]);
            cache.extend(added.len(), Vec::from_iter(rows).as_flattened());

            cache.try_reserve(list.len() + step).unwrap();
            (window, cache) = (window.try_clone().unwrap(), cache.try_clone().unwrap());
            match end {
                End::Continue => {}
                End::Commit => {
                    window.commit();
                    cache.commit();
                    committed = list.len();
                }
                End::RollBack => {
                    window.roll_back();
                    cache.roll_back();
                    list.truncate(committed);
                }
                End::Reject(most) => {
                    let count = most.min(list.len() - committed);
                    committed = list.len() - count;
                    window.commit_all_but(count);
                    cache.commit();
                    cache.truncate(committed);
                    list.truncate(committed);
                }
            }

            cache.shrink_to_fit();
            prop_assert_eq!([window.positions(), cache.positions()], [list.len(); 2]);
            let mut row = vec![0; bits.row_bytes(WIDTH)];
            for position in [committed, list.len()].into_iter().flat_map(|len| len.saturating_sub(size)..len) {
                window.read_stored(position, &mut row);
                prop_assert_eq!(&row, &stored(bits, &list[position]));
            }
            let mut rows = vec![0.0; cache.rows_within(list.len()) * WIDTH];
            cache.read(0, &mut rows);
            let last = Vec::from_iter(list.iter().skip(stride - 1).step_by(stride).flatten().copied());
            prop_assert_eq!(rows, rounded(bits, &last, WIDTH));
        }
    }
}

#[test]
fn stored_rows_are_rounded_anew_only_for_another_width() {
    let (width, values) = (40, super::noise(40, &mut 1));
    for (from, to) in WIDTHS.into_iter().flat_map(|from| WIDTHS.map(|to| (from, to))) {
        let row = stored(from, &values);
        let expected =
            if from == to { row.clone() } else { stored(to, &rounded(from, &values, width)) };
        let (mut of_cache, mut of_window) = (vec![0; expected.len()], vec![0; expected.len()]);

        let mut cache = RowCache::new(width, 2, CONTEXT, to).unwrap();
        cache.push_stored(&[], from);
        cache.push_stored(&row, from);
        cache.read_stored(0, &mut of_cache);
        let mut window = RowWindow::new(width, 1, CONTEXT, to).unwrap();
        let fill = |out: &mut [u8]| std::io::Read::read_exact(&mut &row[..], out);
        window.restore_stored(50, from, fill).unwrap();
        window.read_stored(49, &mut of_window);
        assert!(of_cache == expected && of_window == expected, "{from:?} to {to:?}");
    }
}
