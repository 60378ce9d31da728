//! The row caches and row windows against a plain list of every position.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use waste_attn::{RowCache, RowWindow};

const WIDTH: usize = 3;
const CONTEXT: usize = 150;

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
    fn they_hold_what_a_list_does(size in 0..CONTEXT / 4, stride in 1..9usize, steps in steps()) {
        let mut window = RowWindow::new(WIDTH, size, CONTEXT).unwrap();
        let mut cache = RowCache::new(WIDTH, stride, CONTEXT).unwrap();
        let (mut list, mut committed) = (Vec::<[f32; WIDTH]>::new(), 0);
        for (step, (count, end)) in steps.into_iter().enumerate() {
            let added = list.len()..CONTEXT.min(list.len() + count);
            list.extend(added.clone().map(|position| [position as f32, step as f32, 1.0]));
            window.extend(list[added.clone()].as_flattened());
            // A row of the cache is that of the last position that it stands for.
            let (numbers, rows) = cache.grow(added.len());
            for (number, row) in numbers.zip(rows.chunks_mut(WIDTH)) {
                row.copy_from_slice(&list[(number + 1) * stride - 1]);
            }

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

            prop_assert_eq!([window.positions(), cache.positions()], [list.len(); 2]);
            let mut held = list.len().saturating_sub(size)..list.len();
            prop_assert!(held.all(|position| window.row(position) == list[position]));
            prop_assert!(window.committed().eq(&list[committed.saturating_sub(size)..committed]));
            let rows = cache.rows(0..cache.rows_within(list.len())).chunks(WIDTH);
            prop_assert!(rows.eq(list.iter().skip(stride - 1).step_by(stride)));
        }
    }
}
