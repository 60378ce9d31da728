//! From the bytes of a file to its pixels.

mod psd;
mod structure;

use std::io::Cursor;

use image::metadata::Orientation;
use image::{ColorType, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits};

use crate::{Error, MAX_PIXELS, Result};

const MAX_SIDE: u32 = 65_535;
const TRUNCATED: &str = "the file is cut short";

/// Pixels as their file has them. They are turned upright and converted line by line, since a copy
/// of a large image would double its memory.
pub(crate) struct Pixels {
    bytes: Vec<u8>,
    stored: [usize; 2],
    /// The number of channels: 1 for grey, 3 for RGB, and one more if there is alpha.
    channels: usize,
    /// The size of one sample in bytes, which are in this machine's byte order.
    depth: usize,
    orientation: Orientation,
}

/// Whether an orientation swaps the axes, and then whether it reverses the stored columns and rows.
fn axis_changes(orientation: Orientation) -> (bool, [bool; 2]) {
    match orientation {
        Orientation::NoTransforms => (false, [false, false]),
        Orientation::FlipHorizontal => (false, [true, false]),
        Orientation::Rotate180 => (false, [true, true]),
        Orientation::FlipVertical => (false, [false, true]),
        Orientation::Rotate90FlipH => (true, [false, false]),
        Orientation::Rotate90 => (true, [false, true]),
        Orientation::Rotate270FlipH => (true, [true, true]),
        Orientation::Rotate270 => (true, [true, false]),
    }
}

fn upright([width, height]: [usize; 2], orientation: Orientation) -> [usize; 2] {
    if axis_changes(orientation).0 { [height, width] } else { [width, height] }
}

impl Pixels {
    /// The width and the height, upright.
    pub fn size(&self) -> [usize; 2] {
        upright(self.stored, self.orientation)
    }

    /// Writes one line of the upright image as 8-bit RGBA: a row if `axis` is 0, and a column if it
    /// is 1.
    pub fn line(&self, axis: usize, number: usize, out: &mut [[u8; 4]]) {
        let (is_swapped, is_reversed) = axis_changes(self.orientation);
        let along = axis ^ usize::from(is_swapped);
        let steps = [1, self.stored[0]].map(|pixels| pixels * self.channels * self.depth);
        let place = |axis: usize, index: usize| {
            steps[axis] * if is_reversed[axis] { self.stored[axis] - 1 - index } else { index }
        };
        let high = if cfg!(target_endian = "little") { self.depth - 1 } else { 0 };
        let start = place(1 - along, number) + high;
        for (index, out) in out.iter_mut().enumerate() {
            let pixel = &self.bytes[start + place(along, index)..];
            let at = |channel: usize| pixel[channel * self.depth];
            *out = match self.channels {
                1 => [at(0), at(0), at(0), 255],
                2 => [at(0), at(0), at(0), at(1)],
                3 => [at(0), at(1), at(2), 255],
                _ => [at(0), at(1), at(2), at(3)],
            };
        }
    }
}

/// A file format that the `image` crate decodes.
#[derive(Clone, Copy)]
struct Format {
    kind: ImageFormat,
    name: &'static str,
    /// The bytes for each pixel that its decoder may take besides its output.
    overhead: u64,
}

fn format(file: &[u8]) -> Result<Format> {
    // TGA has no signature, only a header that few other files resemble.
    let is_tga = matches!(file, [_, 0 | 1, 1..=3 | 9..=11, ..])
        && matches!(file.get(16), Some(1 | 8 | 15 | 16 | 24 | 32));
    let (kind, name, overhead) = match image::guess_format(file) {
        Ok(format @ ImageFormat::Png) => (format, "PNG", 0),
        Ok(format @ ImageFormat::Jpeg) => (format, "JPEG", 8),
        Ok(format @ ImageFormat::Gif) => (format, "GIF", 5),
        Ok(format @ ImageFormat::Bmp) => (format, "BMP", 0),
        Ok(format @ ImageFormat::WebP) => (format, "WebP", 8),
        _ if is_tga => (ImageFormat::Tga, "TGA", 2),
        _ => return Err(Error::Unknown),
    };
    Ok(Format { kind, name, overhead })
}

fn to_error(name: &'static str, error: ImageError) -> Error {
    match error {
        ImageError::IoError(cause) if cause.kind() == std::io::ErrorKind::UnexpectedEof => {
            Error::damaged(name, TRUNCATED)
        }
        other => Error::damaged(name, other.to_string().trim()),
    }
}

/// Opens a decoder, which reads only the header, and finds the image's orientation.
fn open(file: &[u8], format: Format) -> Result<(impl ImageDecoder, Orientation)> {
    let Format { kind, name, .. } = format;
    let mut reader = ImageReader::with_format(Cursor::new(file), kind);
    // This bounds metadata and line buffers. The pixels are checked apart.
    let mut limits = Limits::no_limits();
    limits.max_alloc = Some(if kind == ImageFormat::Png { 16 << 20 } else { 5 * MAX_PIXELS });
    reader.limits(limits);
    let mut decoder = reader.into_decoder().map_err(|error| to_error(name, error))?;
    let orientation = structure::orientation(file).or_else(|| decoder.orientation().ok());
    Ok((decoder, orientation.unwrap_or(Orientation::NoTransforms)))
}

/// The upright width and height of the image in `file`, from its header.
pub fn dimensions(file: &[u8]) -> Result<[usize; 2]> {
    if file.starts_with(psd::SIGNATURE) {
        return Ok(psd::Header::read(file)?.size.map(|side| side as usize));
    }
    let (decoder, orientation) = open(file, format(file)?)?;
    Ok(upright(<[u32; 2]>::from(decoder.dimensions()).map(|side| side as usize), orientation))
}

/// Decodes an image. Before any pixels are allocated, `check_memory` is called with the upright
/// size and the bytes that decoding will take, and may refuse.
pub(crate) fn decode(
    file: &[u8],
    check_memory: impl Fn([usize; 2], u64) -> Result<()>,
) -> Result<Pixels> {
    let check_size = |name, [width, height]: [u32; 2], orientation, pixel_bytes: u64| {
        let (pixels, stored) =
            (u64::from(width) * u64::from(height), [width as usize, height as usize]);
        if pixels == 0 {
            return Err(Error::damaged(name, "it has no pixels"));
        } else if pixels > MAX_PIXELS || width.max(height) > MAX_SIDE {
            return Err(Error::TooLarge { width, height });
        }
        check_memory(upright(stored, orientation), pixels * pixel_bytes).map(|()| stored)
    };
    if file.starts_with(psd::SIGNATURE) {
        let (header, orientation) = (psd::Header::read(file)?, Orientation::NoTransforms);
        let stored = check_size("PSD", header.size, orientation, 4)?;
        return Ok(Pixels { bytes: header.decode()?, stored, channels: 4, depth: 1, orientation });
    }
    let format @ Format { kind, name, overhead } = format(file)?;
    let (mut decoder, orientation) = open(file, format)?;
    let (color, size): (_, [u32; 2]) = (decoder.color_type(), decoder.dimensions().into());
    let scans = (kind == ImageFormat::Jpeg).then(|| structure::jpeg_scans(file));
    // A JPEG of one scan is decoded a few rows at a time.
    let overhead = if scans == Some(Some(1)) { 1 } else { overhead };
    let stored =
        check_size(name, size, orientation, u64::from(color.bytes_per_pixel()) + overhead)?;
    if kind == ImageFormat::Gif {
        // A frame may claim to be larger than the image.
        let mut limits = Limits::no_limits();
        limits.max_alloc = Some(overhead * (stored[0] * stored[1]) as u64 + (1 << 20));
        decoder.set_limits(limits).map_err(|error| to_error(name, error))?;
    }
    if scans == Some(None) {
        return Err(Error::damaged(name, TRUNCATED));
    } else if let Some(fault) =
        structure::webp_fault(file, size).filter(|_| kind == ImageFormat::WebP)
    {
        return Err(Error::damaged(name, fault));
    } else if matches!(color, ColorType::Rgb32F | ColorType::Rgba32F) {
        return Err(Error::damaged(name, "its samples are floats"));
    }
    let mut bytes = vec![0; decoder.total_bytes() as usize];
    decoder.read_image(&mut bytes).map_err(|error| to_error(name, error))?;
    let channels = usize::from(color.channel_count());
    Ok(Pixels {
        bytes,
        stored,
        channels,
        depth: usize::from(color.bytes_per_pixel()) / channels,
        orientation,
    })
}
