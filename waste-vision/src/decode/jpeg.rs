//! Telling a whole JPEG from a cut one, which its decoder would finish in grey.

/// Whether the markers lead to the end of the image. That of a thumbnail lies inside a segment, and
/// is passed over with it.
pub(super) fn is_whole(mut file: &[u8]) -> bool {
    loop {
        file = match file {
            [0xFF, 0xD9, ..] => return true,
            // Padding, a data byte, a restart and the start have no length.
            [0xFF, 0xFF | 0x00 | 0x01 | 0xD0..=0xD8, ..] => &file[1..],
            [0xFF, _, high, low, ..] => {
                file.get(2 + usize::from(u16::from_be_bytes([*high, *low]))..).unwrap_or_default()
            }
            [_, rest @ ..] => rest,
            [] => return false,
        };
    }
}
