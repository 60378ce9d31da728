//! A GPU that cannot do its work says so, and neither panics nor returns a wrong result.

use waste_gpu::{Error, Fault, Sizes, Weights, Workload};
use waste_kernels::{Activation, Encoding, Method};

use crate::experts::{Layer, workload};
use crate::support::*;

#[test]
fn a_device_that_is_lost_at_any_point_fails_from_then_on() {
    let Some(adapter) = adapter() else { return };
    let (layer, order) =
        (Layer::random([Encoding::F32; 3], Activation::Silu, 40, 1), [0, 1, 2, 3, 4]);
    let mut gpu = open(&adapter, workload());
    layer.run(&mut gpu, Method::Exact, order).unwrap();
    let submissions = gpu.counters().submissions;
    assert!(submissions >= 3);
    let faults = [Fault::Destroyed, Fault::Silent];
    for (last, fault) in
        [1, 2, submissions].into_iter().flat_map(|last| faults.map(|it| (last, it)))
    {
        let mut gpu = open(&adapter, workload());
        gpu.fail_after(last, fault);
        for _ in 0..2 {
            let result = layer.run(&mut gpu, Method::Exact, order).map(drop);
            assert!(matches!(result, Err(Error::Lost(_))), "{fault:?} after {last}: {result:?}");
        }
    }
}

#[test]
fn work_beyond_the_limit_on_buffers_is_refused() {
    let Some(adapter) = adapter() else { return };
    let result = Sizes::new(&cramped(&adapter, 100_000), &workload());
    assert!(matches!(result, Err(Error::TooLarge { limit: 100_000, .. })));
}

#[test]
fn a_format_without_a_shader_is_refused() {
    let Some(adapter) = adapter() else { return };
    let stored =
        Stored::random(Encoding::Grouped { bits: 8, group: 20 }, [4, 40], &mut Random::new(1));
    let mut gpu = open(&adapter, Workload::new(1).matrix([4, 40], 200));
    let result =
        gpu.matmul(Method::Tile, &[0.0; 40], [(Weights::Host(stored.matrix()), &mut [0.0; 4][..])]);
    assert!(matches!(result, Err(Error::Unsupported(_))));
}
