//! What the `image` crate's decoders do not tell, from a walk over a file's segments or chunks.

use image::metadata::Orientation;

/// The scans of a JPEG, or `None` if it is cut, in which case its decoder would finish it in grey.
/// The end marker of a thumbnail lies inside a segment, and is passed over with it.
pub(super) fn jpeg_scans(mut file: &[u8]) -> Option<usize> {
    let mut scans = 0;
    loop {
        file = match file {
            [0xFF, 0xD9, ..] => return Some(scans),
            // Padding, a data byte, a restart and the start have no length.
            [0xFF, 0xFF | 0x00 | 0x01 | 0xD0..=0xD8, ..] => &file[1..],
            [0xFF, marker, high, low, ..] => {
                // A progressive file is held whole, however few scans it has.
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

/// Those inside the frames of an animation take the frames' place.
fn webp_chunks(file: &[u8]) -> impl Iterator<Item = Chunk<'_>> {
    let mut rest = file.get(12..).unwrap_or_default();
    std::iter::from_fn(move || {
        let name = rest.split_off(..4)?.first_chunk()?;
        let len = u32::from_le_bytes(*rest.split_off(..4)?.first_chunk()?) as usize;
        let len = if name == b"ANMF" { 16 } else { len.next_multiple_of(2) };
        Some((name, rest.split_off(..len.min(rest.len()))?))
    })
}

/// The orientation of a PNG or a WebP, wherever its EXIF chunk is and however that starts.
pub(super) fn orientation(file: &[u8]) -> Option<Orientation> {
    let is_exif = |(name, _): &Chunk| name.eq_ignore_ascii_case(b"exif");
    let (_, exif) = match file.first()? {
        0x89 => png_chunks(file).find(is_exif)?,
        b'R' => webp_chunks(file).find(is_exif)?,
        _ => return None,
    };
    Orientation::from_exif_chunk(exif.strip_prefix(b"Exif\0\0").unwrap_or(exif))
}

/// What is wrong with a WebP of this size that its decoder would miss, or find only after it has
/// taken the memory.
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
        return Some(super::CUT);
    }
    webp_chunks(file).any(is_too_large).then_some("a frame is larger than the image")
}
