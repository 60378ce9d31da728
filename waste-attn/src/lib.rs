//! KDA, Gated DeltaNet, MLA, grouped-query and compressed attention, with their state.
//!
//! Each takes the projections of one sequence's new tokens, token by token in flat slices, and
//! runs on the threads of an [`Engine`](waste_kernels::Engine). A token's result is the same, to
//! the bit, however the sequence is cut into calls.
//!
//! New tokens are tentative. `commit` keeps them, and `roll_back` returns a state to its last
//! commit, so a pass that fails halfway loses nothing.
//!
//! In the source, `attention/` has a module for each kind of attention, `rope` has rotary position
//! embeddings, `sparse/` has the indexer and attention over chosen rows, and `state/` has what
//! a layer remembers between calls.

mod attention;
mod rope;
mod sparse;
mod state;

pub use attention::compressed::{Compressed, CompressedInputs, Compressor, CompressorShape};
pub use attention::delta_net::{DeltaNet, DeltaNetInputs, DeltaNetShape, DeltaNetWeights};
pub use attention::gqa::{Gqa, GqaInputs};
pub use attention::kda::{Kda, KdaInputs, KdaShape, KdaWeights};
pub use attention::mla::{Mla, MlaInputs};
pub use attention::sparse_gqa::{SparseGqa, SparseGqaInputs};
pub use rope::{Rope, Yarn};
pub use sparse::blocks::{Chosen, Sparsity};
pub use sparse::indexer::{Indexer, IndexerState, KeyPooling};
pub use sparse::search::SearchInputs;
pub use state::{KdaState, KvCache, KvShape, RowCache, RowWindow, WindowCache};

/// Another name for [`KvCache`].
#[deprecated = "use `KvCache`"]
pub type History = KvCache;
