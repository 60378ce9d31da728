//! The choice of instruction set.

use super::Code;
use super::groups::{GROUP, best_scale};
use super::portable::{self, Portable};
use super::search::{Entry, Keys, Residuals};
use super::shortlist::{self, Stage, Steps};
#[cfg(target_arch = "x86_64")]
use super::x86::{avx2, avx512};

/// An instruction set for encoding that this CPU has. Only detection makes one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(Kind);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "aarch64")]
    Neon,
}

impl Isa {
    /// Every instruction set that this CPU has, slowest first.
    pub fn available() -> Vec<Self> {
        let kinds = [
            (Kind::Portable, true),
            #[cfg(target_arch = "x86_64")]
            (Kind::Avx2, is_x86_feature_detected!("avx2")),
            #[cfg(target_arch = "x86_64")]
            (
                Kind::Avx512,
                is_x86_feature_detected!("avx2")
                    && is_x86_feature_detected!("avx512f")
                    && is_x86_feature_detected!("avx512vnni"),
            ),
            #[cfg(target_arch = "aarch64")]
            (Kind::Neon, std::arch::is_aarch64_feature_detected!("neon")),
        ];
        kinds.into_iter().filter_map(|(kind, found)| found.then_some(Self(kind))).collect()
    }

    /// The fastest instruction set that this CPU has.
    pub fn detect() -> Self {
        Self::available().pop().unwrap_or(Self(Kind::Portable))
    }

    /// Its name, to print beside a timing.
    pub fn name(self) -> &'static str {
        match self.0 {
            Kind::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 => "avx2",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 => "avx512",
            #[cfg(target_arch = "aarch64")]
            Kind::Neon => "neon",
        }
    }

    /// See [`shortlist::search`].
    pub(super) fn search(
        self,
        stages: &[Stage],
        slack: u32,
        targets: &[Steps],
        codes: &mut [Code],
    ) {
        match self.0 {
            Kind::Portable => shortlist::search(Portable, stages, slack, targets, codes),
            // SAFETY: these kinds come from `available`, which found AVX2.
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 | Kind::Avx512 => unsafe { avx2::search(stages, slack, targets, codes) },
            // SAFETY: this kind comes from `available`, which found NEON.
            #[cfg(target_arch = "aarch64")]
            Kind::Neon => unsafe { super::neon::search(stages, slack, targets, codes) },
        }
    }

    /// See [`portable::scan`].
    pub(super) fn scan<const KEEP: usize>(
        self,
        book: &[Entry],
        from: &[Residuals],
    ) -> [Keys; KEEP] {
        match self.0 {
            Kind::Portable => portable::scan(book, from),
            // NEON is the baseline there, so the compiler uses it for the portable code.
            #[cfg(target_arch = "aarch64")]
            Kind::Neon => portable::scan(book, from),
            // SAFETY: this kind comes from `available`, which found AVX2.
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 => unsafe { avx2::scan(book, from) },
            // SAFETY: this kind comes from `available`, which found AVX-512 F and VNNI.
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 => unsafe { avx512::scan(book, from) },
        }
    }

    /// See [`best_scale`].
    pub(super) fn best_scale(self, weights: &[f32; GROUP], bits: usize) -> f32 {
        match self.0 {
            Kind::Portable => best_scale(weights, bits),
            #[cfg(target_arch = "aarch64")]
            Kind::Neon => best_scale(weights, bits),
            // SAFETY: this kind comes from `available`, which found AVX2.
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 => unsafe { avx2::best_scale(weights, bits) },
            // SAFETY: this kind comes from `available`, which found AVX-512 F.
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 => unsafe { avx512::best_scale(weights, bits) },
        }
    }
}
