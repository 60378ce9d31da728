//! SIMD arithmetic for quantized mixture-of-experts models, on plain slices.
//!
//! A [`Matrix`] borrows weights as they are stored. A [`Backend`] proves that the CPU has an
//! instruction set, and an [`Engine`] runs products on it with a team of threads:
//!
//! ```
//! use waste_kernels::{Backend, Engine, Matrix, Method, Sizes};
//!
//! let weights = Matrix::f32(2, 3, &[1.0, 0.0, 2.0, 0.0, -1.0, 1.0]);
//! let mut engine = Engine::new(Backend::best(), 2, Sizes::for_columns(3), |_| {})?;
//! let mut y = [0.0; 2];
//! engine.matmul(Method::Exact, &[1.0, 2.0, 3.0], [(weights, &mut y)]);
//! assert_eq!(y, [7.0, 1.0]);
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! An output depends only on its row of weights, its token, the [`Method`] and the back end. The
//! thread count and the other tokens of a batch never change a bit of it.
#![allow(unsafe_code)]
// Kernels walk several register arrays by one index, and iterator adapters that fail to inline
// would lose the caller's instruction set.
#![allow(clippy::needless_range_loop)]

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod backend;
mod buffer;
mod codebooks;
mod decode;
mod engine;
mod float;
mod grid;
mod isa;
mod limits;
pub mod math;
mod matrix;
#[cfg(target_arch = "aarch64")]
mod neon;
mod operand;
mod portable;
mod prefetch;
mod product;
mod quantize;
mod team;
mod vector;

pub use backend::Backend;
pub use buffer::Floats;
pub use codebooks::Codebooks;
pub use engine::{Engine, Sizes, Worker};
pub use grid::{Grid, GridMut};
pub use limits::Limits;
pub use matrix::Matrix;
pub use operand::{Form, Method, Operand, Tokens};
pub use product::Tile;
pub use vector::Activation;

pub mod encode;
