//! The kernels for each instruction set, and the choice between them at run time.
//!
//! [`isa`] lists what a back end provides, and [`layouts`] has the data that its kernels read.
//! [`portable`] defines every result. The other back ends have the same shape, and are tested
//! against it. Each has a capability token: a value that only feature detection can build, so that
//! holding one makes its instructions safe to use.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
pub(crate) mod isa;
pub(crate) mod layouts;
#[cfg(target_arch = "aarch64")]
mod neon;
pub(crate) mod pairs;
mod portable;
pub(crate) mod trellis;

#[cfg(target_arch = "aarch64")]
use self::neon::{Level, Neon};
#[cfg(target_arch = "x86_64")]
use self::{avx2::Avx2, avx512::Avx512};
use self::{isa::Simd, portable::Portable};

/// An instruction set that this CPU has, with the kernels written for it. Only feature detection
/// can make one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backend(pub(crate) Token);

/// The capability token of each back end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Token {
    Portable(Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
}

/// Evaluates `$body` with `$isa` bound to the back end's token and its instructions enabled.
macro_rules! dispatch {
    ($backend:expr, |$isa:ident| $body:expr) => {
        match $backend.0 {
            $crate::backends::Token::Portable($isa) => dispatch!(@run $isa, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::backends::Token::Avx2($isa) => dispatch!(@run $isa, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::backends::Token::Avx512($isa) => dispatch!(@run $isa, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::backends::Token::Neon($isa) => dispatch!(@run $isa, $body),
        }
    };
    (@run $isa:ident, $body:expr) => {
        $crate::backends::isa::Simd::run($isa, #[inline(always)] || $body)
    };
}
pub(crate) use dispatch;

impl Backend {
    /// Every back end that this CPU can run, fastest first.
    pub fn available() -> Vec<Self> {
        Self::detected().collect()
    }

    fn detected() -> impl Iterator<Item = Self> {
        let tokens = [
            #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
            Avx512::detect().and_then(Avx512::with_amx).map(Token::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Token::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect(true).map(Token::Avx2),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect(false).map(Token::Avx2),
            #[cfg(target_arch = "aarch64")]
            Neon::detect(Level::I8mm).map(Token::Neon),
            #[cfg(target_arch = "aarch64")]
            Neon::detect(Level::Dotprod).map(Token::Neon),
            #[cfg(target_arch = "aarch64")]
            Neon::detect(Level::Plain).map(Token::Neon),
            Some(Token::Portable(Portable)),
        ];
        tokens.into_iter().flatten().map(Self)
    }

    /// The fastest back end that this CPU can run. Finding it allocates nothing.
    pub fn best() -> Self {
        Self::detected().next().expect("the portable one runs anywhere")
    }

    /// The plain Rust kernels, which every other back end is tested against.
    pub fn portable() -> Self {
        Self(Token::Portable(Portable))
    }

    /// The back end of this [name](Self::name), if the CPU has it. Letter case, `-` and `_` are
    /// ignored, and `cpu` means `portable`.
    pub fn named(name: &str) -> Option<Self> {
        let plain = |name: &str| name.trim().replace(['-', '_'], "").to_ascii_lowercase();
        let wanted = plain(name);
        let wanted = if wanted == "cpu" { "portable" } else { &wanted };
        Self::available().into_iter().find(|backend| plain(backend.name()) == wanted)
    }

    /// One of `amx`, `avx512`, `avxvnni`, `avx2`, `neon-i8mm`, `neon-dotprod`, `neon` and `portable`.
    pub fn name(self) -> &'static str {
        match self.0 {
            Token::Portable(_) => "portable",
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(isa) => isa.name(),
            #[cfg(target_arch = "x86_64")]
            Token::Avx512(isa) => isa.name(),
            #[cfg(target_arch = "aarch64")]
            Token::Neon(isa) => isa.name(),
        }
    }

    /// Whether [`Method::Vector`](crate::Method::Vector) multiplies RVQ matrices by table lookups.
    /// On a back end that does not, that method is the fastest only for a single token.
    pub fn has_tables(self) -> bool {
        fn of<I: isa::Isa>(_: I) -> bool {
            I::TABLES
        }
        dispatch!(self, |isa| of(isa))
    }

    /// Calls `work` with this instruction set enabled, so that the compiler can vectorise its
    /// loops. Mark the closure, and what it calls, `#[inline(always)]`.
    #[inline(always)]
    pub fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        match self.0 {
            Token::Portable(isa) => isa.run(work),
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(isa) => isa.run(work),
            #[cfg(target_arch = "x86_64")]
            Token::Avx512(isa) => isa.run(work),
            #[cfg(target_arch = "aarch64")]
            Token::Neon(isa) => isa.run(work),
        }
    }
}
