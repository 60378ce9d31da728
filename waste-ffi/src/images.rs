//! The queue of images for the next prompt.

use std::ffi::{c_char, c_int, c_void};
use std::fs::File;
use std::io::Read;

use waste_model::vision::{Picture, dimensions};
use waste_model::{Image, Model};

use crate::boundary::{self, Out, fill, guard, required};
use crate::status::{Result, failure};
use crate::{WASTE_E_ARG, WASTE_E_IO, waste_ctx, waste_status};

const MAX_IMAGES: usize = 32;
/// An image's header, and any metadata before it, lie within this many bytes of the file's start.
const HEADER_BYTES: u64 = 32 << 20;

/// Reads an image file's width and height from its header, after any rotation that it asks for.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn waste_image_dimensions(
    path: *const c_char,
    w: *mut c_int,
    h: *mut c_int,
) -> waste_status {
    // SAFETY: the crate's contract.
    let (path, sides) = unsafe { (boundary::bytes(path), [Out::new(w), Out::new(h)]) };
    guard(|| {
        let (path, [w, h]) = (boundary::path(path, "path")?, sides);
        let (w, h, mut start) = (required(w, "w")?, required(h, "h")?, Vec::new());
        let fail = |cause: &dyn std::fmt::Display| {
            failure(WASTE_E_IO, format_args!("{}: {cause}", path.display()))
        };
        File::open(&path)
            .and_then(|file| file.take(HEADER_BYTES).read_to_end(&mut start))
            .map_err(|e| fail(&e))?;
        let size = dimensions(&start).map_err(|e| fail(&e))?;
        [w, h]
            .iter()
            .zip(size)
            .for_each(|(out, side)| out.set(side.try_into().unwrap_or(c_int::MAX)));
        Ok(())
    })
}

impl waste_ctx {
    fn queue(
        &mut self,
        count: Option<Out<usize>>,
        read: impl FnOnce(&Model) -> waste_model::Result<Picture>,
    ) -> Result {
        let picture = read(&self.model)?;
        let queued: usize = self.images.iter().map(Image::positions).sum();
        if self.images.len() == MAX_IMAGES || queued + picture.positions() > self.model.plan().ctx {
            let reason = format_args!(
                "the queue holds {MAX_IMAGES} images at most, and no more than fit the context"
            );
            return Err(failure(WASTE_E_ARG, reason));
        } else if self.model.image_room().is_some_and(|room| picture.positions() > room) {
            let reason = "the budget holds no more images, unless the context is given";
            return Err(failure(WASTE_E_ARG, reason));
        }
        self.images.push(self.model.encode_image(&picture, &mut self.observer)?);
        count.inspect(|count| count.set(picture.positions()));
        Ok(())
    }

    /// Gives the queued images to the placeholders in `prompt`, which starts at position `first`,
    /// and says whether it has any.
    pub(crate) fn attach_images(&mut self, first: usize, prompt: &[u32]) -> Result<bool> {
        let Some(pad) = self.model.image_placeholder().ok().filter(|_| !self.images.is_empty())
        else {
            return Ok(false);
        };
        let places: Vec<_> =
            (first..).zip(prompt).filter(|(_, id)| **id == pad).map(|(place, _)| place).collect();
        if places.is_empty() {
            return Ok(false);
        }
        let misfit = || {
            failure(
                WASTE_E_ARG,
                "the placeholders are not those of waste_image_expand for the queue",
            )
        };
        let (mut rest, mut starts) = (&places[..], Vec::new());
        for len in self.images.iter().map(Image::positions) {
            let run = rest.split_off(..len).filter(|run| run[len - 1] - run[0] == len - 1);
            starts.push(run.ok_or_else(misfit)?[0]);
        }
        rest.is_empty().then_some(()).ok_or_else(misfit)?;
        starts
            .into_iter()
            .zip(&self.images)
            .try_for_each(|(start, image)| self.session.attach(start, image.clone()))?;
        Ok(true)
    }
}

/// Encodes an image file at once, and queues it. `n_tokens_out`, which may be null, gets the
/// positions that it takes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn waste_image_add(
    ctx: *mut waste_ctx,
    path: *const c_char,
    n_tokens_out: *mut usize,
) -> waste_status {
    // SAFETY: the crate's contract.
    let (context, path, count) =
        unsafe { (ctx.as_mut(), boundary::bytes(path), Out::new(n_tokens_out)) };
    guard(|| {
        let path = boundary::path(path, "path")?;
        required(context, "ctx")?.queue(count, |model| model.read_image(path))
    })
}

/// Like `waste_image_add`, but takes the `size` bytes of an image file from memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn waste_image_add_memory(
    ctx: *mut waste_ctx,
    data: *const c_void,
    size: usize,
    n_tokens_out: *mut usize,
) -> waste_status {
    guard(|| {
        // SAFETY: the crate's contract.
        let (context, file, count) = unsafe {
            (ctx.as_mut(), boundary::items(data.cast(), size, "data")?, Out::new(n_tokens_out))
        };
        required(context, "ctx")?.queue(count, |model| model.decode_image(file))
    })
}

/// Repeats each placeholder in `tokens` for the positions of its queued image. It gives
/// `WASTE_E_ARG` unless there is one for each image, or if `cap` is too small.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn waste_image_expand(
    ctx: *mut waste_ctx,
    tokens: *const i32,
    n: usize,
    out: *mut i32,
    cap: usize,
    n_out: *mut usize,
) -> waste_status {
    guard(|| {
        // SAFETY: the crate's contract.
        let (context, tokens) = unsafe { (ctx.as_ref(), boundary::ids(tokens, n, "tokens")?) };
        let waste_ctx { model, images, .. } = required(context, "ctx")?;
        if tokens.contains(&model.image_placeholder()?) && images.is_empty() {
            return Err(failure(
                WASTE_E_ARG,
                "the tokens have a placeholder, and no image is queued",
            ));
        }
        let positions: Vec<_> = images.iter().map(Image::positions).collect();
        let (ids, _) =
            model.expand_images(tokens, &positions).map_err(|error| failure(WASTE_E_ARG, error))?;
        // SAFETY: the crate's contract.
        unsafe { fill(&ids, out.cast(), cap, n_out) }
    })
}

/// Empties the queue of images. A prompt that uses them empties it too. `ctx` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn waste_image_clear(ctx: *mut waste_ctx) {
    // SAFETY: the crate's contract.
    if let Some(context) = unsafe { ctx.as_mut() } {
        context.images.clear();
    }
}
