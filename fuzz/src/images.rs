//! The target for Photoshop files, the one image format that WASTE decodes by itself.

use waste_model::vision::{Picture, Preparation, dimensions};

use crate::edits::Input;

/// The colour mode whose pixels are indices into a palette.
const INDEXED: u8 = 2;

/// A Photoshop file is refused, or read at the size that its header gives.
pub fn psd(data: &[u8]) {
    let mut input = Input(data);
    let valid = valid_psd(&mut input);
    let file = input.patch(&valid);
    let mut preparation = Preparation::default();
    (preparation.patch, preparation.max_patches) = (2, 4);
    match Picture::decode(&file, &preparation, 4 << 20) {
        Ok(picture) => assert_eq!(picture.size(), dimensions(&file).unwrap()),
        Err(error) => assert!(data.len() > 2, "{error}"),
    }
}

/// A file of 3 × 2 pixels. Two bytes of the input choose its colour mode and its compression.
fn valid_psd(input: &mut Input) -> Vec<u8> {
    let [channels, bits, mode] =
        *input.pick(&[[4, 8, 3], [1, 1, 0], [1, 16, 1], [1, 8, INDEXED], [5, 8, 4]]);
    let is_run_length_encoded = *input.pick(&[false, true]);
    let (rows, row_bytes) = (2 * usize::from(channels), (3 * bits as u16).div_ceil(8) as u8);

    let header =
        [&b"8BPS\0\x01\0\0\0\0\0\0\0"[..], &[channels, 0, 0, 0, 2, 0, 0, 0, 3, 0, bits, 0, mode]]
            .concat();
    let palette =
        if mode == INDEXED { [&[0, 0, 3, 0][..], &[7; 768]].concat() } else { vec![0; 4] };
    let resources_and_layers = vec![0, 0, 0, 0, 0, 0, 0, 6, 0, 0, 0, 2, 255, 255];
    let pixels = if is_run_length_encoded {
        [vec![0, 1], [0, 3].repeat(rows), [128, 1u8.wrapping_sub(row_bytes), 9].repeat(rows)]
            .concat()
    } else {
        vec![0; 2 + rows * usize::from(row_bytes)]
    };
    [header, palette, resources_and_layers, pixels].concat()
}
