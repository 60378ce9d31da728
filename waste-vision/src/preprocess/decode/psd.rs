//! The flattened image at the end of a Photoshop file.

use super::TRUNCATED;
use crate::{Error, Result};

pub(super) const SIGNATURE: &[u8] = b"8BPS";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Bitmap,
    Grey,
    Indexed,
    Rgb,
    Cmyk,
}

pub(super) struct Header<'a> {
    pub size: [u32; 2],
    channels: usize,
    bits: usize,
    mode: Mode,
    rest: &'a [u8],
}

fn damaged(reason: impl std::fmt::Display) -> Error {
    Error::damaged("PSD", reason)
}

fn take<'a>(bytes: &mut &'a [u8], len: usize) -> Result<&'a [u8]> {
    bytes.split_off(..len).ok_or_else(|| damaged(TRUNCATED))
}

/// A big-endian number of `len` bytes.
fn number(bytes: &mut &[u8], len: usize) -> Result<usize> {
    Ok(take(bytes, len)?.iter().fold(0, |value, &byte| value << 8 | usize::from(byte)))
}

fn section<'a>(bytes: &mut &'a [u8]) -> Result<&'a [u8]> {
    let len = number(bytes, 4)?;
    take(bytes, len)
}

impl<'a> Header<'a> {
    pub fn read(mut file: &'a [u8]) -> Result<Self> {
        let mut fields = [4, 2, 6, 2, 4, 4, 2, 2];
        for field in &mut fields {
            *field = number(&mut file, *field)?;
        }
        let [_, version, _, channels, height, width, bits, mode] = fields;
        let (mode, needed) = match (mode, bits) {
            _ if version != 1 => {
                return Err(damaged(format_args!("version {version} is not read")));
            }
            (0, 1) => (Mode::Bitmap, 1),
            // A duotone image is stored as a grey one.
            (1 | 8, 8 | 16) => (Mode::Grey, 1),
            (2, 8) => (Mode::Indexed, 1),
            (3, 8 | 16) => (Mode::Rgb, 3),
            (4, 8 | 16) => (Mode::Cmyk, 4),
            _ => {
                return Err(damaged(format_args!("colour mode {mode} at {bits} bits is not read")));
            }
        };
        if channels < needed {
            return Err(damaged(format_args!("it has {channels} of its {needed} channels")));
        }
        Ok(Self { size: [width as u32, height as u32], channels, bits, mode, rest: file })
    }

    /// The pixels as RGBA. The size must have been checked.
    pub fn decode(mut self) -> Result<Vec<u8>> {
        let (file, [width, height]) = (&mut self.rest, self.size.map(|side| side as usize));
        let [palette, _resources, layers] = [section(file)?, section(file)?, section(file)?];
        if self.mode == Mode::Indexed && palette.len() < 768 {
            return Err(damaged("its palette is missing"));
        }
        let mut lengths = match number(file, 2)? {
            0 => None,
            1 => Some(take(file, 2 * self.channels * height)?),
            other => return Err(damaged(format_args!("compression {other} is not read"))),
        };
        // Extra channels are saved selections, unless the count of layers is negative, which makes
        // the first of them the transparency. In a file with no layers, a fourth channel is taken
        // as the transparency, as Pillow does.
        let has_alpha = match layers {
            [a, b, c, d, high, ..] if [*a, *b, *c, *d] != [0; 4] => {
                *high >= 0x80 && self.channels > 3
            }
            _ => self.channels == 4,
        };
        let planes = match self.mode {
            Mode::Cmyk => 4,
            Mode::Rgb => 3 + usize::from(has_alpha),
            _ => 1,
        };
        let mut pixels = vec![[255; 4]; width * height];
        let mut line = vec![0; (width * self.bits).div_ceil(8)];
        for plane in 0..planes {
            for row in pixels.chunks_mut(width) {
                if let Some(lengths) = &mut lengths {
                    unpack(take(file, number(lengths, 2)?)?, &mut line)?;
                } else {
                    let stored = take(file, line.len())?;
                    line.copy_from_slice(stored);
                }
                for (column, pixel) in row.iter_mut().enumerate() {
                    let byte = line[column * self.bits / 8];
                    pixel[plane] = if self.bits == 1 { byte << (column % 8) >> 7 } else { byte };
                }
            }
        }
        pixels.iter_mut().for_each(|pixel| *pixel = self.mode.to_rgba(*pixel, palette));
        Ok(pixels.into_flattened())
    }
}

impl Mode {
    fn to_rgba(self, samples: [u8; 4], palette: &[u8]) -> [u8; 4] {
        let colour = |channel: usize| match self {
            Self::Rgb => samples[channel],
            _ if channel == 3 => 255,
            Self::Bitmap => 255 * (1 - samples[0]),
            Self::Grey => samples[0],
            Self::Indexed => palette[256 * channel + usize::from(samples[0])],
            // Inks are stored as the light that they let through.
            Self::Cmyk => ((u32::from(samples[channel]) * u32::from(samples[3]) + 127) / 255) as u8,
        };
        std::array::from_fn(colour)
    }
}

/// Fills `line` from PackBits.
fn unpack(mut packed: &[u8], mut line: &mut [u8]) -> Result<()> {
    let misfit = || damaged("a row is not as long as the image is wide");
    while !line.is_empty() {
        let code = usize::from(*packed.split_off_first().ok_or_else(misfit)?);
        let (stored, len) = match code {
            ..128 => (code + 1, code + 1),
            128 => continue,
            _ => (1, 257 - code),
        };
        let (bytes, out) =
            packed.split_off(..stored).zip(line.split_off_mut(..len)).ok_or_else(misfit)?;
        out.iter_mut().zip(bytes.iter().cycle()).for_each(|(out, byte)| *out = *byte);
    }
    Ok(())
}
