//! The adapter under test, random matrices, and the portable kernels' results.

use std::sync::LazyLock;

use half::{bf16, f16};
use proptest::test_runner::{Config, RngSeed};
use rand_xoshiro::SplitMix64;
use rand_xoshiro::rand_core::{Rng, SeedableRng};
use waste_gpu::{Adapter, Gpu, Kind, Sizes, Workload};
use waste_kernels::{Backend, Encoding, Engine, Matrix, Method};

pub const ENCODINGS: [Encoding; 11] = [
    Encoding::F32,
    Encoding::Bf16,
    Encoding::Grouped { bits: 3, group: 128 },
    Encoding::Grouped { bits: 4, group: 128 },
    Encoding::Grouped { bits: 4, group: 32 },
    Encoding::Grouped { bits: 8, group: 128 },
    Encoding::Grouped { bits: 8, group: 96 },
    Encoding::Mxfp4,
    Encoding::Trellis { bits: 2 },
    T3,
    Encoding::Trellis { bits: 4 },
];
pub const T3: Encoding = Encoding::Trellis { bits: 3 };

/// The adapter whose name has `WASTE_TEST_GPU` in it, which must exist. Without that variable it is the
/// first, and a test is skipped if there is none.
pub fn adapter() -> Option<Adapter> {
    static ADAPTER: LazyLock<Option<Adapter>> = LazyLock::new(|| {
        let name = std::env::var("WASTE_TEST_GPU").unwrap_or_default();
        let found = Adapter::all().into_iter().find(|it| it.to_string().contains(&name));
        assert!(found.is_some() || name.is_empty(), "no adapter is named {name}");
        found
    });
    ADAPTER.clone().or_else(|| {
        eprintln!("skipped, since this machine has no adapter");
        None
    })
}

pub fn open(adapter: &Adapter, workload: Workload) -> Gpu {
    Gpu::open(adapter, Sizes::new(adapter, &workload).unwrap()).unwrap()
}

/// The adapter, with no buffer above so many bytes.
pub fn cramped(adapter: &Adapter, bytes: usize) -> Adapter {
    adapter.clone().disguised(Kind::Software, bytes)
}

pub fn config(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 32,
        ..Config::default()
    }
}

pub struct Random(SplitMix64);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(SplitMix64::seed_from_u64(seed))
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.0.next_u64() as usize % limit
    }

    /// Values that are spread evenly between −1 and 1.
    pub fn floats(&mut self, len: usize) -> Vec<f32> {
        (0..len).map(|_| self.0.next_u32() as i32 as f32 / 2f32.powi(31)).collect()
    }

    fn bytes(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.0.fill_bytes(&mut bytes);
        bytes
    }

    fn halves(&mut self, len: usize, size: f32) -> Vec<u8> {
        self.floats(len).into_iter().flat_map(|v| f16::from_f32(v * size).to_le_bytes()).collect()
    }
}

/// The bytes of a random matrix.
pub struct Stored {
    encoding: Encoding,
    shape: [usize; 2],
    floats: Vec<f32>,
    values: Vec<u8>,
    scales: Vec<u8>,
}

impl Stored {
    /// The scales of an 8-bit matrix are so small that many are subnormal.
    pub fn random(encoding: Encoding, shape: [usize; 2], random: &mut Random) -> Self {
        let ([rows, cols], mut floats) = (shape, Vec::new());
        let (values, scales) = match encoding {
            Encoding::F32 => {
                floats = random.floats(rows * cols);
                (Vec::new(), Vec::new())
            }
            Encoding::Bf16 => {
                let weights = random.floats(rows * cols).into_iter().map(bf16::from_f32);
                (weights.flat_map(bf16::to_le_bytes).collect(), Vec::new())
            }
            Encoding::Grouped { bits, group } => {
                let row_bytes =
                    cols.next_multiple_of(group) * bits as usize / 8 + usize::from(bits == 3);
                let size = if bits == 8 { 2e-4 } else { 0.2 };
                (random.bytes(rows * row_bytes), random.halves(rows * cols.div_ceil(group), size))
            }
            Encoding::Mxfp4 => {
                let powers =
                    random.bytes(rows * cols / 32).iter().map(|byte| 122 + byte % 4).collect();
                (random.bytes(rows * cols / 2), powers)
            }
            Encoding::Trellis { bits } => {
                let row_bytes = cols.next_multiple_of(32) * bits as usize / 8;
                (random.bytes(rows * row_bytes), random.halves(rows, 0.5))
            }
            other => panic!("{other:?} has no random weights"),
        };
        Self { encoding, shape, floats, values, scales }
    }

    /// Gives a trellis matrix a scale for each column.
    pub fn add_column_scales(&mut self, random: &mut Random) {
        if matches!(self.encoding, Encoding::Trellis { .. }) {
            self.scales.extend(random.halves(self.shape[1], 2.0));
        }
    }

    pub fn matrix(&self) -> Matrix<'_> {
        let Self { shape, floats, values, scales, .. } = self;
        match self.encoding {
            Encoding::F32 => Matrix::f32(shape[0], shape[1], floats),
            Encoding::Bf16 => Matrix::bf16(shape[0], shape[1], values),
            Encoding::Grouped { bits, group } => {
                Matrix::grouped(*shape, bits, group, values, scales)
            }
            Encoding::Trellis { bits } => Matrix::trellis(*shape, bits, values, scales),
            _ => Matrix::mxfp4(shape[0], shape[1], values, scales),
        }
    }
}

/// The nearest width from `cols` on that the encoding can have.
pub fn width(encoding: Encoding, cols: usize) -> usize {
    if encoding == Encoding::Mxfp4 { cols.next_multiple_of(32) } else { cols }
}

/// The portable kernels' exact product.
pub fn expected(matrix: Matrix, x: &[f32]) -> Vec<f32> {
    let sizes = waste_kernels::Sizes::for_columns(matrix.cols());
    let mut engine = Engine::new(Backend::portable(), 1, sizes, |_| {}).unwrap();
    let mut out = vec![0.0; x.len() / matrix.cols() * matrix.rows()];
    engine.matmul(Method::Exact, x, [(matrix, &mut out)]);
    out
}

/// The largest difference, as a share of the largest expected value. It is infinite if anything is NaN.
pub fn error(got: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(got.len(), expected.len());
    let largest = |values: &mut dyn Iterator<Item = f32>| {
        values.fold(
            0f32,
            |most, value| if value.is_nan() { f32::INFINITY } else { most.max(value.abs()) },
        )
    };
    largest(&mut got.iter().zip(expected).map(|(a, b)| a - b))
        / largest(&mut expected.iter().copied())
}
