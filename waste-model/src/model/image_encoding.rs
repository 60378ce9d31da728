//! Running the vision tower over one image, a block at a time.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use bytemuck::cast_slice_mut;
use waste_cache::Loan;
use waste_io::{AlignedBuf, DirectFile};
use waste_vision::Picture;

use super::Model;
use crate::compute::Arithmetic;
use crate::images::{TowerWeights, embedding_bytes};
use crate::observer::{Stage, report};
use crate::state::{Image, ImageEmbeddings};
use crate::{Error, Observer, Result};

/// An image that is partly encoded, from [`Model::start_image`].
///
/// Forward passes may run between its steps, and do not change its result. The budget covers the
/// working memory of one encoding at a time.
pub struct ImageEncoding<'a> {
    model: &'a Model,
    weights: Arc<TowerWeights>,
    placeholder: u32,
    picture: Cow<'a, Picture>,
    scratch: AlignedBuf,
    rows: AlignedBuf,
    blocks_done: usize,
    /// It covers the rows, until the image takes both.
    rows_loan: Loan,
    /// It covers what the working memory takes beyond the plan's.
    _scratch_loan: Loan,
}

impl Model {
    /// Reads the vision tower's weights, unless that has been done. It does not wait for a pass, so
    /// another thread can do it ahead of the first image.
    pub fn load_vision_tower(&self, observer: &mut dyn Observer) -> Result<()> {
        self.tower_weights(observer).map(drop)
    }

    fn tower_weights(&self, observer: &mut dyn Observer) -> Result<Arc<TowerWeights>> {
        let mut weights = self.image_encoder()?.weights.lock();
        Ok(match &*weights {
            Some(weights) => weights.clone(),
            None => {
                let file = DirectFile::open(self.container.trunk_path(), self.access)?;
                let loaded = TowerWeights::load(self.manifest(), &file, self.backend(), observer)?;
                weights.insert(loaded.into()).clone()
            }
        })
    }

    /// Runs the vision tower, which the first call loads. Forward passes may run between its blocks.
    ///
    /// The image [borrows](Self::borrow) the memory for its embeddings. Past
    /// [`image_room`](Self::image_room), that may add to the budget.
    pub fn encode_image(&self, picture: &Picture, observer: &mut dyn Observer) -> Result<Image> {
        let encoder = self.image_encoder()?;
        let _turn = encoder.encoding.lock();
        let mut encoding = self.encoding(Cow::Borrowed(picture), observer)?;
        let blocks = encoder.config.layers;
        loop {
            report(observer, Stage::Image, encoding.blocks_done, blocks)?;
            if let Some(image) = encoding.step()? {
                // The work is done, so a request to stop comes too late to save any.
                let _ = report(observer, Stage::Image, blocks, blocks);
                return Ok(image);
            }
        }
    }

    /// Begins what [`encode_image`](Self::encode_image) does, for a caller that has other work to do
    /// between the blocks of the tower. `observer` sees the tower being loaded.
    pub fn start_image(
        &self,
        picture: Picture,
        observer: &mut dyn Observer,
    ) -> Result<ImageEncoding<'_>> {
        self.encoding(Cow::Owned(picture), observer)
    }

    fn encoding<'a>(
        &'a self,
        picture: Cow<'a, Picture>,
        observer: &mut dyn Observer,
    ) -> Result<ImageEncoding<'a>> {
        let (config, placeholder) = (&self.image_encoder()?.config, self.image_placeholder()?);
        let (positions, context) = (picture.positions(), self.plan().ctx);
        if *picture.preparation() != config.preparation {
            return Err(Error::Image {
                path: None,
                reason: "it was prepared for another model".into(),
            });
        } else if positions > context {
            return Err(Error::ContextFull { needed: positions, room: context, context });
        }
        let scratch_bytes = |positions| 4 * config.scratch_floats(4 * positions);
        let unplanned =
            scratch_bytes(positions).saturating_sub(scratch_bytes(self.plan().floor_ctx));
        let row_bytes = embedding_bytes(self.manifest(), positions);
        Ok(ImageEncoding {
            model: self,
            weights: self.tower_weights(observer)?,
            placeholder,
            picture,
            scratch: AlignedBuf::zeroed(scratch_bytes(positions))?,
            rows: AlignedBuf::zeroed(row_bytes as usize)?,
            blocks_done: 0,
            rows_loan: self.borrow(row_bytes),
            _scratch_loan: self.borrow(unplanned as u64),
        })
    }
}

impl ImageEncoding<'_> {
    /// Runs the next block of the tower, and returns the image after the last. It waits for a
    /// forward pass that is under way.
    ///
    /// # Panics
    ///
    /// If the last block has been run already.
    pub fn step(&mut self) -> Result<Option<Image>> {
        let (model, config) = (self.model, &self.model.image_encoder()?.config);
        let (_bound, mut runtime) = (model.bind()?, model.runtime.lock());
        let method = Arithmetic::new(runtime.precision, usize::MAX).method(usize::MAX);
        let rows: &mut [f32] = cast_slice_mut(&mut self.rows);
        self.weights.tower(config).encode_block(
            &mut runtime.engine,
            method,
            &self.picture,
            self.blocks_done,
            cast_slice_mut(&mut self.scratch),
            rows,
        );
        self.blocks_done += 1;
        if self.blocks_done < config.layers {
            return Ok(None);
        } else if !rows.iter().all(|value| value.is_finite()) {
            return Err(Error::Tensor {
                path: model.dir().into(),
                tensor: "the vision tower's output".into(),
            });
        }
        Ok(Some(Image::new(ImageEmbeddings {
            model: model.identity.clone(),
            placeholder: self.placeholder,
            size: self.picture.size(),
            positions: self.picture.positions(),
            rows: std::mem::take(&mut self.rows),
            _loan: std::mem::replace(&mut self.rows_loan, model.borrow(0)),
            digest: Default::default(),
        })))
    }
}

impl fmt::Debug for ImageEncoding<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ImageEncoding")
            .field("blocks_done", &self.blocks_done)
            .finish_non_exhaustive()
    }
}
