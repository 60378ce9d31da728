//! Decoding the kinds of image that people have, and refusing bad files with a clear error.

use std::io::Cursor;

use image::{DynamicImage, ImageFormat, Rgb, RgbImage, Rgba, RgbaImage};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;
use waste_vision::{Config, Error, Picture, Preparation, Result};

fn save(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    image.into().write_to(&mut file, format).unwrap();
    file.into_inner()
}

fn limit(patches: usize) -> Preparation {
    let mut preparation = Preparation::default();
    preparation.max_patches = patches;
    preparation
}

fn decode(file: &[u8]) -> Result<Picture> {
    Picture::decode(file, &limit(4), 8 << 20)
}

/// A file of two rows and three columns, unless `size` says otherwise.
fn psd([channels, bits, mode]: [u8; 3], size: [u32; 2], data: &[u8]) -> Vec<u8> {
    let [width, height] = size.map(u32::to_be_bytes);
    let parts: [&[u8]; _] = [
        b"8BPS\0\x01\0\0\0\0\0\0\0",
        &[channels],
        &height,
        &width,
        &[0, bits, 0, mode],
        &[0; 13],
        data,
    ];
    parts.concat()
}

#[test]
fn black_text_on_a_transparent_ground_is_visible() {
    let text = RgbaImage::from_fn(28, 28, |x, _| Rgba([0, 0, 0, if x == 1 { 255 } else { 0 }]));
    assert_eq!(
        decode(&save(text, ImageFormat::Png)).unwrap().samples()[..9],
        [255, 0, 255, 255, 255, 255, 255, 255, 180]
    );
}

#[test]
fn a_photograph_is_turned_upright_and_a_cut_one_is_refused() {
    let bright_top = RgbImage::from_fn(28, 8, |_, y| Rgb([if y < 4 { 255 } else { 0 }; 3]));
    let plain = save(bright_top, ImageFormat::Jpeg);
    // Orientation 6, and the end marker of a thumbnail.
    let exif = b"\xff\xe1\0\x24Exif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0\xff\xd9";
    let file = [&plain[..2], exif, &plain[2..]].concat();
    let picture = decode(&file).unwrap();
    assert!(picture.size() == [8, 28] && picture.samples()[0] < 20 && picture.samples()[7] > 235);
    assert!(decode(&file[..file.len() - 9]).unwrap_err().to_string().contains("cut short"));
}

#[test]
fn fine_lines_that_are_shrunk_ten_times_become_grey() {
    let lines = RgbImage::from_fn(280, 280, |x, _| Rgb([(x % 2 * 255) as u8; 3]));
    let picture = decode(&save(lines, ImageFormat::Png)).unwrap();
    assert!(
        picture.grid() == [2, 2]
            && picture.samples().iter().all(|sample| sample.abs_diff(128) < 10)
    );
}

#[test]
fn the_limit_of_patches_sets_the_positions() {
    let positions =
        |patches| limit(patches).grid([896, 896]).map(|side| side / 2).iter().product::<usize>();
    assert_eq!([1024, 512, 65_536].map(positions), [256, 144, 1024]);
}

#[test]
fn what_is_too_large_is_refused_from_its_header() {
    let header = |size| decode(&psd([3, 8, 3], size, &[0])).unwrap_err();
    assert!(matches!(header([8193, 8192]), Error::TooLarge { .. }));
    assert!(matches!(header([70_000, 1]), Error::TooLarge { .. }));
    assert!(matches!(header([8192, 8192]), Error::Memory { .. }));
    let mut bitmap = save(RgbImage::new(1, 1), ImageFormat::Bmp);
    (bitmap[19], bitmap[23]) = (64, 64);
    assert!(matches!(decode(&bitmap), Err(Error::TooLarge { width: 16_385, .. })));
    assert!(matches!(decode(b"<svg xmlns=\"http://www.w3.org/2000/svg\"/>"), Err(Error::Unknown)));
}

#[test]
fn photoshop_s_bitmaps_and_16_bit_samples_are_read() {
    let first_row = |file: Vec<u8>| decode(&file).unwrap().samples()[..3].to_vec();
    assert_eq!(first_row(psd([1, 1, 0], [3, 1], &[0, 0b0100_0000])), [255, 0, 255]);
    assert_eq!(first_row(psd([1, 16, 1], [3, 1], &[0, 1, 2, 3, 4, 5, 6])), [1, 3, 5]);
    assert_eq!(first_row(psd([1, 8, 1], [3, 1], &[1, 0, 5, 128, 0, 9, 255, 7])), [9, 7, 7]);
}

#[test]
fn a_fourth_channel_is_transparency_only_if_the_layers_say_so() {
    let file = psd([4, 8, 3], [1, 1], &[0, 7, 7, 7, 0]);
    let with_layers = |count: i16| {
        [&file[..34], &[0, 0, 0, 6, 0, 0, 0, 2], &count.to_be_bytes(), &file[38..]].concat()
    };
    assert_eq!(
        [with_layers(1), with_layers(-1), file.clone()]
            .map(|file| decode(&file).unwrap().samples()[0]),
        [7, 255, 255]
    );
}

#[test]
fn a_frame_that_outgrows_its_image_is_refused() {
    let mut gif = save(RgbaImage::new(900, 900), ImageFormat::Gif);
    gif[6..10].copy_from_slice(&[9, 0, 9, 0]);
    let canvas = b"RIFF\x28\0\0\0WEBPVP8X\x0a\0\0\0\0\0\0\0\x3f\0\0\x3f\0\0";
    let webp = [&canvas[..], b"VP8 \x0a\0\0\0\0\0\0\x9d\x01\x2a\xe0\x2e\xe0\x2e"].concat();
    assert!(decode(&gif).unwrap_err().to_string().contains("limit"));
    assert!(decode(&webp).unwrap_err().to_string().contains("a frame is larger"));
}

#[test]
fn a_setting_is_named_if_it_is_missing_wrong_or_of_another_tower() {
    let sound = json!({"vt_hidden_size": 8, "vt_intermediate_size": 8, "vt_num_hidden_layers": 1,
        "vt_num_attention_heads": 2, "init_pos_emb_width": 2, "init_pos_emb_height": 2, "in_patch_limit": 48});
    let limits = [None, Some(16), Some(99)].map(|given| Config::from_json(&sound, given).unwrap());
    assert_eq!(limits.map(|config| config.preparation.max_patches), [48, 16, 48]);
    let faults = json!({"vt_hidden_size": null, "vt_num_attention_heads": 4, "max_patches": 0,
        "image_std": [1, 1, 0], "norm_type": "layernorm", "attn_bias": true});
    for (key, value) in faults.as_object().unwrap() {
        let mut json = sound.clone();
        json[key] = value.clone();
        assert!(Config::from_json(&json, None).unwrap_err().to_string().starts_with(key));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 2000, ..ProptestConfig::default() })]

    #[test]
    fn no_image_has_more_patches_than_are_planned_for(
        width in 1..20_000usize, height in prop_oneof![1..90usize, 1..20_000usize],
        patches in 1..3000usize, side in 1..600usize,
    ) {
        let mut preparation = limit(patches);
        preparation.max_side = side;
        prop_assert!(preparation.grid([width, height]).iter().product::<usize>() <= preparation.most_patches());
    }

    #[test]
    fn any_psd_is_read_at_its_size_or_refused(
        kind in (0..6u8, prop::sample::select(vec![1u8, 8, 16, 32]), 0..5u8), size in [0..5u32, 0..3u32],
        data in prop::collection::vec(prop_oneof![0..4u8, any::<u8>()], 0..80),
    ) {
        match decode(&psd(kind.into(), size, &data)) {
            Ok(picture) => prop_assert_eq!(picture.size(), size.map(|side| side as usize)),
            Err(error) => prop_assert!(error.to_string().contains("PSD")),
        }
    }
}
