//! Every lock and thread of the crate comes from here, so that a model checker can stand in.

pub(crate) use parking_lot::{Condvar, Mutex, MutexGuard};
pub(crate) use waste_io::ReaderPool;
