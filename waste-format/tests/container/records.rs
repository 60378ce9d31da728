use std::fs;

use half::f16;
use waste_format::{ExpertFormat, ExpertRecord, Part, RecordError, RecordLayout, Vq};

use crate::{T3, VQ3R, tiny};

/// Expert 1 of layer 2.
fn record(format: ExpertFormat) -> (Vec<u8>, RecordLayout) {
    let (_dir, container) = tiny(format);
    let layout = container.manifest().record_layout().clone();
    let bank = fs::read(container.bank_path(2).unwrap()).unwrap();
    (bank.chunks(layout.record_bytes()).nth(1).unwrap().to_vec(), layout)
}

fn fault(bytes: &[u8], layout: &RecordLayout) -> Option<RecordError> {
    ExpertRecord::parse(bytes, 2, 1, layout).err()
}

#[test]
fn every_meaningful_byte_of_the_header_is_checked() {
    for format in [
        T3,
        VQ3R,
        ExpertFormat::Vq(Vq::VQ4P),
        ExpertFormat::Bf16,
        ExpertFormat::Mxfp4,
        ExpertFormat::F32,
    ] {
        let (sound, layout) = record(format);
        assert_eq!(fault(&sound, &layout), None);
        assert!(matches!(fault(&sound[1..], &layout), Some(RecordError::Short { .. })));
        for at in (0..14).chain(16..36) {
            let mut bytes = sound.clone();
            bytes[at] ^= 2;
            assert!(fault(&bytes, &layout).is_some(), "{format:?}, byte {at}");
        }
        let misplaced = ExpertRecord::parse(&sound, 2, 0, &layout).unwrap_err();
        assert!(matches!(misplaced, RecordError::WrongExpert { layer: 2, expert: 1, .. }));
        for at in [36, 48, layout.scales(Part::Down).end - 2] {
            let mut bytes = sound.clone();
            bytes[at] ^= 1;
            assert!(ExpertRecord::parse(&bytes, 2, 1, &layout).unwrap().verify_crc().is_err());
        }
    }
}

#[test]
fn exactly_the_finite_scales_pass() {
    let (mut bytes, layout) = record(VQ3R);
    let at = layout.scales(Part::Up).end - 2;
    for bits in 0..=u16::MAX {
        bytes[at..at + 2].copy_from_slice(&bits.to_le_bytes());
        let expected =
            (!f16::from_bits(bits).is_finite()).then_some(RecordError::NonFiniteScale(Part::Up));
        assert_eq!(fault(&bytes, &layout), expected);
    }
    let (mut bytes, layout) = record(ExpertFormat::Mxfp4);
    bytes[layout.scales(Part::Down).start] = 255;
    assert_eq!(fault(&bytes, &layout), Some(RecordError::NonFiniteScale(Part::Down)));
}

#[test]
fn the_row_and_column_scales_of_trellis_codes_must_be_finite() {
    let (sound, layout) = record(T3);
    for part in Part::ALL {
        for at in [layout.scales(part).start, layout.scales(part).end - 2] {
            let mut bytes = sound.clone();
            bytes[at..at + 2].copy_from_slice(&f16::INFINITY.to_le_bytes());
            assert_eq!(fault(&bytes, &layout), Some(RecordError::NonFiniteScale(part)));
        }
    }
}

#[test]
fn an_index_cannot_leave_a_small_codebook() {
    let (mut bytes, layout) = record(ExpertFormat::Vq(Vq::new(6, 16, 8).unwrap()));
    assert_eq!(fault(&bytes, &layout), None);
    bytes[layout.values(Part::Gate).start + 5] = 16;
    assert_eq!(fault(&bytes, &layout), Some(RecordError::IndexOutOfRange(Part::Gate)));
}

#[test]
fn version_one_sections_start_on_cache_lines() {
    let (_, layout) = record(ExpertFormat::Mxfp4);
    assert_eq!(Part::ALL.map(|part| layout.values(part).start), [64, 3136, 6208]);
    assert_eq!(Part::ALL.map(|part| layout.scales(part).start), [9280, 9472, 9664]);
}
