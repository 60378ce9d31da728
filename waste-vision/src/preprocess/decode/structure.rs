//! Facts about a file that the `image` crate's decoders do not report, found by walking its
//! segments or chunks.

use image::metadata::Orientation;

/// Counts the scans of a JPEG. Returns `None` if the file is truncated, which the decoder would
/// hide by filling the rest with grey. A thumbnail's end marker lies inside a segment, and is
/// skipped with it.
pub(super) fn jpeg_scans(mut file: &[u8]) -> Option<usize> {
    let mut scans = 0;
    loop {
        file = match file {
            [0xFF, 0xD9, ..] => return Some(scans),
            // Padding, an escaped data byte, and the restart and start markers have no length
            // field.
            [0xFF, 0xFF | 0x00 | 0x01 | 0xD0..=0xD8, ..] => &file[1..],
            [0xFF, marker, high, low, ..] => {
                // The decoder holds a progressive file whole however few scans it has, so its frame
                // marker counts as one more.
                scans += usize::from(matches!(marker, 0xDA | 0xC2));
                file.get(2 + usize::from(u16::from_be_bytes([*high, *low]))..)?
            }
            _ => file.get(1..)?,
        };
    }
}

type Chunk<'a> = (&'a [u8; 4], &'a [u8]);

fn png_chunks(file: &[u8]) -> impl Iterator<Item = Chunk<'_>> {
    let mut rest = file.get(8..).unwrap_or_default();
    std::iter::from_fn(move || {
        let len = u32::from_be_bytes(*rest.split_off(..4)?.first_chunk()?);
        let chunk = (rest.split_off(..4)?.first_chunk()?, rest.split_off(..len as usize)?);
        rest.split_off(..4).map(|_crc| chunk)
    })
}

/// The chunks of a WebP. Each frame of an animation is replaced by its header and the chunks inside
/// it.
fn webp_chunks(file: &[u8]) -> impl Iterator<Item = Chunk<'_>> {
    let mut rest = file.get(12..).unwrap_or_default();
    std::iter::from_fn(move || {
        let name = rest.split_off(..4)?.first_chunk()?;
        let len = u32::from_le_bytes(*rest.split_off(..4)?.first_chunk()?) as usize;
        let len = if name == b"ANMF" { 16 } else { len.next_multiple_of(2) };
        Some((name, rest.split_off(..len.min(rest.len()))?))
    })
}

/// Reads the orientation of a PNG or a WebP from its EXIF chunk, which may be anywhere in the file
/// and may have an `Exif` prefix.
pub(super) fn orientation(file: &[u8]) -> Option<Orientation> {
    let is_exif = |(name, _): &Chunk| name.eq_ignore_ascii_case(b"exif");
    let (_, exif) = match file.first()? {
        0x89 => png_chunks(file).find(is_exif)?,
        b'R' => webp_chunks(file).find(is_exif)?,
        _ => return None,
    };
    Orientation::from_exif_chunk(exif.strip_prefix(b"Exif\0\0").unwrap_or(exif))
}

/// Finds a fault in a WebP of this size that its decoder would miss, or would find only after
/// allocating the memory.
pub(super) fn webp_fault(file: &[u8], size: [u32; 2]) -> Option<&'static str> {
    let is_too_large = |(name, data): Chunk| match (name, data) {
        (b"VP8 ", [_, _, _, _, _, _, a, b, c, d, ..]) => {
            let sides =
                [[*a, *b], [*c, *d]].map(|side| u32::from(u16::from_le_bytes(side) & 0x3fff));
            sides[0] > size[0] || sides[1] > size[1]
        }
        _ => false,
    };
    if u32::from_le_bytes(*file.get(4..)?.first_chunk()?) as usize > file.len() - 8 {
        return Some(super::TRUNCATED);
    }
    webp_chunks(file).any(is_too_large).then_some("a frame is larger than the image")
}
