//! Reading images for a model, and making room for them in a prompt.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use waste_vision::Picture;

use super::Model;
use crate::images::{self, ImageEncoder};
use crate::state::PLACEHOLDER;
use crate::{Error, Result};

impl Model {
    pub(super) fn image_encoder(&self) -> Result<&ImageEncoder> {
        let reason = match images::is_present(self.manifest()) {
            false => "the model takes no images",
            true => "the model was opened without vision",
        };
        self.image_encoder.as_ref().ok_or(Error::NoVision { reason })
    }

    /// Whether it has a tower and was opened [with vision](crate::Options::vision).
    pub fn takes_images(&self) -> bool {
        self.image_encoder.is_some()
    }

    /// How many more positions of images the budget holds beside a full session and the images that
    /// are in memory now. It is `None` if every position of the context may be an image's, as it may
    /// whenever the [context](crate::Options::context) is given.
    pub fn image_room(&self) -> Option<usize> {
        let (most, held) = (self.plan.image_positions, self.identity.image_positions.load(Relaxed));
        (most < self.plan.ctx).then(|| most.saturating_sub(held))
    }

    /// The token whose positions an image takes, or [`Error::NoVision`].
    pub fn image_placeholder(&self) -> Result<u32> {
        let named = || self.tokenizer.as_ref()?.control_id(PLACEHOLDER);
        let id = self.image_encoder()?.config.placeholder.or_else(named);
        id.ok_or(Error::NoVision { reason: "the model has no token for an image's positions" })
    }

    /// Reads an image file as [`decode_image`](Self::decode_image) does, and names it in errors.
    pub fn read_image(&self, path: impl AsRef<Path>) -> Result<Picture> {
        let (path, limit) = (path.as_ref(), self.plan().decoding_bytes / 2);
        let fail = |reason: String| Error::Image { path: Some(path.into()), reason };
        let _turn = self.image_encoder()?.decoding.lock();
        let mut file = Vec::new();
        let read = File::open(path).and_then(|source| {
            file.try_reserve_exact(source.metadata()?.len().min(limit) as usize + 1)?;
            source.take(limit + 1).read_to_end(&mut file)
        });
        if read.map_err(|cause| fail(cause.to_string()))? as u64 > limit {
            let limit = waste_io::format_size_down(limit);
            return Err(fail(format!("the RAM budget leaves room for a file of at most {limit}")));
        }
        self.decode(&file, Some(path))
    }

    /// Decodes an image and prepares it for this model's tower. That is quick, and does not wait for
    /// a pass.
    ///
    /// # Errors
    ///
    /// [`Error::NoVision`], or [`Error::Image`] if the file is unknown, cut or too large.
    pub fn decode_image(&self, file: &[u8]) -> Result<Picture> {
        let _turn = self.image_encoder()?.decoding.lock();
        self.decode(file, None)
    }

    fn decode(&self, file: &[u8], path: Option<&Path>) -> Result<Picture> {
        let (preparation, memory) =
            (&self.image_encoder()?.config.preparation, self.plan().decoding_bytes);
        let fail = |cause: waste_vision::Error| Error::Image {
            path: path.map(Into::into),
            reason: cause.to_string(),
        };
        Picture::decode(file, preparation, memory).map_err(fail)
    }

    /// Repeats each placeholder in `tokens` for the `positions` of its image. It gives the longer
    /// tokens, and where in them each image starts, to [attach](crate::Session::attach) it there.
    ///
    /// # Errors
    ///
    /// [`Error::Image`] unless there is one placeholder for each image. With no images the tokens
    /// stay as they are.
    pub fn expand_images(
        &self,
        tokens: &[u32],
        positions: &[usize],
    ) -> Result<(Vec<u32>, Vec<usize>)> {
        if positions.is_empty() {
            return Ok((tokens.to_vec(), Vec::new()));
        }
        Self::expand_placeholders(tokens, self.image_placeholder()?, positions)
    }

    /// Does the work of [`expand_images`](Self::expand_images), which needs no tower.
    pub(crate) fn expand_placeholders(
        tokens: &[u32],
        placeholder: u32,
        positions: &[usize],
    ) -> Result<(Vec<u32>, Vec<usize>)> {
        let images = positions.len();
        let places = tokens.iter().filter(|&&token| token == placeholder).count();
        if places != images {
            let reason =
                format!("the prompt has {places} of token {placeholder} for {images} images");
            return Err(Error::Image { path: None, reason });
        }
        let (mut longer, mut starts) = (Vec::new(), Vec::new());
        for &token in tokens {
            let count = if token == placeholder { positions[starts.len()] } else { 1 };
            starts.extend((token == placeholder).then_some(longer.len()));
            longer.resize(longer.len() + count, token);
        }
        Ok((longer, starts))
    }
}
