//! The products of [`waste_kernels`] on a GPU, through Vulkan, Metal or DirectX 12.
//!
//! An [`Adapter`] is a GPU that the machine has. A [`Gpu`] is an open one, whose buffers were sized for a
//! [`Workload`]. Weights travel as they are stored, and the shaders decode them:
//!
//! ```
//! use waste_gpu::{Adapter, Gpu, Sizes, Weights, Workload};
//! use waste_kernels::{Matrix, Method};
//!
//! // A machine without a driver has no adapter.
//! if let Some(adapter) = Adapter::all().first() {
//!     let weights = Matrix::f32(2, 3, &[1.0, 0.0, 2.0, 0.0, -1.0, 1.0]);
//!     let workload = Workload::new(1).matrix([2, 3], weights.bytes());
//!     let mut gpu = Gpu::open(adapter, Sizes::new(adapter, &workload)?)?;
//!     let mut y = [0.0; 2];
//!     gpu.matmul(Method::Exact, &[1.0, 2.0, 3.0], [(Weights::Host(weights), &mut y[..])])?;
//!     assert_eq!(y, [7.0, 1.0]);
//! }
//! # Ok::<(), waste_gpu::Error>(())
//! ```
//!
//! An output depends only on its row of weights, its token, the method and the adapter. Neither the sizes of
//! the buffers nor the other tokens of a batch change a bit of it, and neither does a [`Resident`] matrix.
//!
//! # The source
//!
//! Each module uses only those above it.
//!
//! | Module | What it holds |
//! |---|---|
//! | `shaders` | The WGSL of each kernel and each weight format, and the records that direct them |
//! | `adapter` | Finding GPUs, and what each can do |
//! | `sizes` | The sizes of the buffers, which are known before a GPU is opened |
//! | `device` | An open device: its pipelines, its failures, and the stream of submissions |
//! | `products` | Products with single matrices, and the experts of a layer |
//! | `timing` | The sizes of work from which a GPU is faster than the CPU |

mod adapter;
mod device;
mod error;
mod products;
mod shaders;
mod sizes;
mod timing;

pub use adapter::{Adapter, Kind};
pub use device::{Counters, Fault};
pub use error::{Error, Result};
pub use products::{Choice, Expert, ExpertBatch, Gpu, Resident, Weights};
pub use sizes::{Sizes, Workload};
pub use timing::Crossovers;
