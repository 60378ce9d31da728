//! Widths that differ by layer, and their choice for a size on disk.

use serde_json::json;
use tempfile::TempDir;
use waste_format::synth::{self, Shape};
use waste_format::{
    Container, ExpertFormat, ExpertRecord, Manifest, Model, Part, Settings, Storage, Trellis,
};

use crate::{assert_refused, set};

/// Layers 1 to 3 have experts, and the widest are in the middle.
fn mixed() -> Manifest {
    let model = Model::from_config(&Shape::Tiny.config()).unwrap();
    let uniform = Manifest::predict(&model, &Shape::Tiny.settings()).unwrap();
    let widths = [[2, 2, 2], [4, 4, 4], [2, 3, 4]];
    uniform.with_widths(|bank| Trellis::new(widths[bank]).unwrap()).unwrap()
}

fn bits(manifest: &Manifest) -> Vec<usize> {
    let of_bank = |bank: &waste_format::Bank| match manifest.layout_of(bank.layer).format() {
        ExpertFormat::Trellis(widths) => Part::ALL.map(|part| widths.bits(part)),
        other => panic!("{other:?}"),
    };
    manifest.banks().iter().flat_map(of_bank).collect()
}

fn model() -> Model {
    Model::from_config(&Shape::LinearSlice.config()).unwrap()
}

fn uniform(widths: Trellis, trunk: Storage) -> Manifest {
    let settings = Settings::default().with_experts(ExpertFormat::Trellis(widths));
    Manifest::predict(&model(), &settings.with_trunk(trunk)).unwrap()
}

#[test]
fn each_bank_has_records_of_its_own_widths() {
    let dir = TempDir::new().unwrap();
    synth::write_manifest(&dir, mixed(), 1, |_, _| std::ops::ControlFlow::Continue(())).unwrap();
    let container = Container::open(&dir).unwrap();
    let manifest = container.manifest();
    assert_eq!(bits(manifest), [2, 2, 2, 4, 4, 4, 2, 3, 4]);
    assert!(manifest.quantization().starts_with("experts T2/T234/T4 (3.00 bits), trunk"));
    assert_eq!(manifest.record_layout(), manifest.layout_of(2));
    let json = manifest.to_json();
    assert_eq!(json["expert_quant"]["bits"], json!([4, 4, 4]));
    let own = ["1", "2", "3"].map(|layer| json["layers"][layer]["bits"].clone());
    assert_eq!(json!(own), json!([[2, 2, 2], null, [2, 3, 4]]));

    // A matrix has 6,144 weights, and a record is rounded up to whole pages.
    let sizes = Vec::from_iter(manifest.banks().iter().map(|bank| bank.record_bytes()));
    assert_eq!(sizes, [8192, 12_288, 8192]);
    for bank in manifest.banks() {
        let bytes = std::fs::read(container.bank_path(bank.layer).unwrap()).unwrap();
        for (expert, record) in bytes.chunks(bank.record_bytes()).enumerate() {
            let parse =
                |of| ExpertRecord::parse(record, bank.layer, expert, manifest.layout_of(of));
            parse(bank.layer).unwrap().verify_crc().unwrap();
            assert!(parse(bank.layer % 3 + 1).is_err());
        }
    }
    assert!(manifest.check_small_parts(&dir).is_empty());
}

#[test]
fn impossible_widths_of_a_layer_are_refused() {
    for (path, value, words) in [
        ("layers/1/bits", json!([2, 2]), "layers.1.bits"),
        ("layers/1/bits", json!([2, 2, 5]), "layers.1.bits"),
        ("layers/1/bits", json!([1, 2, 2]), "layers.1.bits"),
        ("layers/1/bits", json!("222"), "layers.1.bits"),
        ("layers/1/bits", json!([4, 4, 4]), "layers.1.bytes"),
        ("layers/1/bits", json!(null), "layers.1.bytes"),
        ("expert_quant", json!({ "fmt": "BF16" }), "only for trellis codes"),
        ("format_version", json!(1), "fmt"),
    ] {
        let mut json = mixed().to_json();
        set(&mut json, path, value);
        assert_refused(Manifest::from_json(&json), words);
    }
}

#[test]
fn the_largest_record_is_found_whichever_the_manifest_names_first() {
    let mut json = mixed().to_json();
    set(&mut json, "expert_quant/bits", json!([2, 2, 2]));
    set(&mut json, "layers/2/bits", json!([4, 4, 4]));
    assert_eq!(Manifest::from_json(&json).unwrap().to_json(), mixed().to_json());
}

#[test]
fn a_slice_keeps_the_widths_of_layers_at_even_distances() {
    let widths = [Trellis::T2, Trellis::T3, Trellis::T2, Trellis::T4];
    let whole = uniform(Trellis::T2, Storage::T4).with_widths(|bank| widths[bank]).unwrap();
    assert_eq!(bits(&synth::slice(&whole, 2, 16).unwrap()), [3, 3, 3, 4, 4, 4]);
}

#[test]
fn the_choice_fills_its_size_and_grows_with_it() {
    let (model, free) = (model(), Settings::default());
    let least = uniform(Trellis::T2, Storage::T4).folder_bytes();
    let most = uniform(Trellis::T4, Storage::Q8G).folder_bytes();
    let one_bit = (model.moe().experts * model.moe().width * model.moe().inner / 8) as u64;
    let (mut last_bytes, mut last_bits) = (0, vec![2; 12]);
    for size in (0..=100).map(|step| least + (most - least) * step / 100) {
        let chosen = Manifest::fit(&model, &free, size).unwrap();
        let bytes = chosen.folder_bytes();
        assert!(last_bytes <= bytes && bytes <= size && size - bytes < one_bit + (2 << 20));
        assert_eq!(Manifest::fit(&model, &free, bytes).unwrap().to_json(), chosen.to_json());
        last_bytes = bytes;

        let given = Manifest::fit(&model, &free.with_trunk(Storage::T4), size).unwrap();
        assert!(given.folder_bytes() <= size && given.quantization().contains("trunk T4"));
        assert!(bits(&given).iter().zip(&last_bits).all(|(now, before)| now >= before));
        last_bits = bits(&given);
    }
}

#[test]
fn the_size_of_three_bits_gives_three_bits_throughout() {
    let three = uniform(Trellis::T3, Storage::Q8G);
    let chosen = Manifest::fit(&model(), &Settings::default(), three.folder_bytes()).unwrap();
    assert_eq!(chosen.to_json(), three.to_json());
}

#[test]
fn the_choice_ends_at_two_and_four_bits() {
    let fit = |size| Manifest::fit(&model(), &Settings::default(), size).unwrap().to_json();
    let (least, most) = (uniform(Trellis::T2, Storage::T4), uniform(Trellis::T4, Storage::Q8G));
    for size in [0, least.folder_bytes()] {
        assert_eq!(fit(size), least.to_json());
    }
    for size in [most.folder_bytes(), u64::MAX] {
        assert_eq!(fit(size), most.to_json());
    }
}
