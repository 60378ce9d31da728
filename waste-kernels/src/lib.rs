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
//!
//! # The source
//!
//! Each module uses only those above it.
//!
//! | Module | What it holds |
//! |---|---|
//! | [`math`] | Scalar functions such as `exp`, written so that loops over them vectorise |
//! | `memory` | Aligned buffers, pages that grow, two-dimensional views and prefetch hints |
//! | `threads` | The team of compute threads |
//! | `formats` | Views of stored weights, and the list of what a new weight format touches |
//! | `backends` | The kernels for each instruction set, behind capability tokens |
//! | `ops` | Float operations: norms, activations, the rotation, small and gathered products, the delta rule and hyper-connections |
//! | `attention` | Attention for a tile of queries, as products of 16-bit integers |
//! | `products` | One thread's product of stored weights and tokens |
//! | `engine` | Products on all threads |
//! | [`encode`] | Encoders, which turn floats into stored weights |
#![allow(unsafe_code)]
// Kernels walk several register arrays by one index, and iterator adapters that fail to inline
// would lose the caller's instruction set.
#![allow(clippy::needless_range_loop)]

mod attention;
mod backends;
pub mod encode;
mod engine;
mod formats;
pub mod math;
mod memory;
mod ops;
mod products;
mod threads;

pub use attention::{QueryTile, TileShape};
pub use backends::Backend;
pub use engine::{Engine, Limits, Sizes, Worker};
pub use formats::Matrix;
pub use formats::codebooks::Codebooks;
pub use formats::kv::KvBits;
pub use formats::layout::{Encoding, Layout};
pub use memory::{Floats, Grid, GridMut, PagedBytes};
pub use ops::rotation::rotation_signs;
pub use ops::{Activation, DeltaRuleInputs, Gathered, KvBlock};
pub use products::{Form, Method, Operand, Tile, Tokens};
