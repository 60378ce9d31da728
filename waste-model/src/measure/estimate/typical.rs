//! The rates of typical hardware. docs/scaling.md lists them, and the tests beside this file hold them
//! against the measurements in docs/performance.md.

use waste_format::{ExpertFormat, Manifest, Storage};

use crate::measure::workload;
use crate::{Backend, Options, Plan, Precision};

/// The bytes a second of an NVMe SSD: the best of PCIe 3, and the low end of PCIe 4.
pub(super) const DISK: f64 = 3.5e9;
/// The bytes a second of two channels of memory, as in a desktop or a laptop.
const MEMORY: f64 = 50e9;
/// A machine with many cores has more channels, and at least this many bytes a second for each core.
const MEMORY_PER_CORE: f64 = 3e9;
/// The bytes a second at which one core updates a recurrent state.
const STATE_RATE: f64 = 2e9;
/// What a layer takes besides its matrices and its recurrent state, early in the context.
const LAYER_SECONDS: f64 = 100e-6;
/// The seconds of one core that a byte from disk costs, in the system and in the caches that it clears.
const READ_SECONDS: f64 = 0.2e-9;

/// The bytes of weights that one core multiplies by a token in a second.
#[derive(Clone, Copy, Debug)]
pub(super) struct KernelRates {
    /// Grouped integers and floats. With SIMD, this is what one core can read from memory.
    plain: f64,
    /// Trellis codes, and Q3G, which takes about as long to unpack.
    trellis: f64,
    /// The formats with codebooks.
    codebook: f64,
}

impl KernelRates {
    pub const AVX512: Self = Self { plain: 16e9, trellis: 12e9, codebook: 10e9 };
    pub const AVX2: Self = Self { plain: 14e9, trellis: 12e9, codebook: 3.2e9 };
    const PORTABLE: Self = Self { plain: 1.6e9, trellis: 0.25e9, codebook: 1e9 };

    pub fn of(options: &Options) -> Self {
        // NEON has not been timed, and is taken to be like AVX2.
        let rates = match options.backend.unwrap_or_else(Backend::best).name() {
            "amx" | "avx512" => Self::AVX512,
            "portable" => Self::PORTABLE,
            _ => Self::AVX2,
        };
        match options.precision {
            Precision::Fast => rates,
            Precision::Exact => {
                // Formats of a few bits have to be widened to floats.
                let widened = rates.trellis.min(2e9);
                Self { plain: 3.5 * widened, trellis: widened, codebook: widened }
            }
        }
    }

    fn trunk(&self, storage: Storage) -> f64 {
        match storage {
            Storage::T4 | Storage::Q3G => self.trellis,
            _ => self.plain,
        }
    }

    fn experts(&self, format: ExpertFormat) -> f64 {
        match format {
            ExpertFormat::Trellis(_) => self.trellis,
            ExpertFormat::Vq(_) => self.codebook,
            _ => self.plain,
        }
    }
}

/// A processor, as far as decoding goes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Processor {
    pub rates: KernelRates,
    /// The cores that have a compute thread.
    pub cores: usize,
}

/// The seconds of one token with everything in RAM.
pub(super) struct CachedTime {
    pub seconds: f64,
    /// The part of them in which the cores wait for the memory bus.
    pub at_memory_limit: f64,
}

impl Processor {
    pub fn cached_time(&self, manifest: &Manifest, plan: &Plan) -> CachedTime {
        let trunk = workload::layer_matrices(manifest).chain([workload::head(manifest)]);
        let trunk = trunk.map(|entry| (entry.bytes() as f64, self.rates.trunk(entry.storage)));
        let experts = manifest.banks().iter().map(|bank| {
            let bytes = bank.record_bytes() as f64 * plan.experts_per_token as f64;
            (bytes, self.rates.experts(manifest.layout_of(bank.layer).format()))
        });
        let state = (plan.recurrent_bytes as f64, STATE_RATE);

        let cores = self.cores as f64;
        let memory = MEMORY.max(MEMORY_PER_CORE * cores);
        let seconds = LAYER_SECONDS * manifest.model().layers.len() as f64;
        let mut time = CachedTime { seconds, at_memory_limit: 0.0 };
        for (bytes, rate) in trunk.chain(experts).chain([state]) {
            time.seconds += bytes / memory.min(rate * cores);
            if rate * cores >= memory {
                time.at_memory_limit += bytes / memory;
            }
        }
        time
    }

    /// The seconds that each byte from disk adds to the arithmetic.
    pub fn read_seconds(&self) -> f64 {
        READ_SECONDS / self.cores as f64
    }
}
