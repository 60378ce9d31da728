//! The weights: reading them from a container, checking them, and viewing them as matrices.
//!
//! The layers above this module see only [`Matrix`](waste_kernels::Matrix) values. They do not know
//! how a matrix is stored, or whether it was resident or has just been read.

pub(crate) mod banks;
pub(crate) mod formats;
pub(crate) mod integrity;
pub(crate) mod tables;
pub(crate) mod trunk;
