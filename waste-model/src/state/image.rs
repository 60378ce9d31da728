//! An encoded image, as a session holds it.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use waste_cache::Loan;
use waste_io::AlignedBuf;

use super::{Digest, Identity};

/// The token whose positions an image takes, unless the vision settings name another.
pub(crate) const PLACEHOLDER: &str = "<|media_pad|>";

/// The embeddings of an image, from [`Model::encode_image`](crate::Model::encode_image). Clones share them.
#[derive(Clone)]
pub struct Image(pub(crate) Arc<ImageEmbeddings>);

/// The content that all clones of an [`Image`] share.
pub(crate) struct ImageEmbeddings {
    pub model: Arc<Identity>,
    pub placeholder: u32,
    pub size: [usize; 2],
    pub positions: usize,
    pub rows: AlignedBuf,
    /// The digest of the rows, once a save or a load has needed it.
    pub digest: OnceLock<Digest>,
    /// It covers the rows.
    pub _loan: Loan,
}

impl Drop for ImageEmbeddings {
    fn drop(&mut self) {
        self.model.image_positions.fetch_sub(self.positions, Relaxed);
    }
}

impl Image {
    pub(crate) fn new(embeddings: ImageEmbeddings) -> Self {
        embeddings.model.image_positions.fetch_add(embeddings.positions, Relaxed);
        Self(embeddings.into())
    }

    /// The positions that it takes.
    pub fn positions(&self) -> usize {
        self.0.positions
    }

    /// A row for each position.
    pub fn embeddings(&self) -> &[f32] {
        bytemuck::cast_slice(&self.0.rows)
    }

    /// The markup that stands for it in a prompt, with one placeholder.
    pub fn markup(&self) -> String {
        Self::markup_for(self.0.size)
    }

    /// That markup for any image of this [size](waste_vision::Picture::size).
    pub fn markup_for([width, height]: [usize; 2]) -> String {
        format!("<|media_begin|>image {width}x{height}<|media_content|>{PLACEHOLDER}<|media_end|>")
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Image").field("positions", &self.positions()).finish_non_exhaustive()
    }
}
