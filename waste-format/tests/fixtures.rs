//! Containers that the C engine wrote, and the configs of the releases.

use std::path::PathBuf;

use waste_format::{
    Container, ExpertFormat, ExpertRecord, Manifest, Model, Part, Settings, Storage, Trellis,
    read_json,
};

fn fixture(path: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("WASTE_FIXTURES").expect("WASTE_FIXTURES is set")).join(path)
}

fn predict(release: &str) -> Manifest {
    let config = read_json(&fixture(&format!("public/{release}/config.json"))).unwrap();
    Manifest::predict(&Model::from_config(&config).unwrap(), &Settings::default()).unwrap()
}

/// The parameter counts are the C engine's.
#[test]
fn the_c_engines_containers_open_and_every_record_verifies() {
    let (k3, linear) = (("kimi-k3", 3_114_088, 2_137_192), ("kimi-linear", 2_290_901, 1_815_701));
    for (dir, figures, summary) in [
        ("tiny-k3/container-vq3r", k3, "experts VQ3R, trunk Q4G/Q8G/F32"),
        ("tiny-linear/container-vq3r", linear, "experts VQ3R, trunk Q4G/Q8G/F32"),
        ("tiny-linear/container-vq4p", linear, "experts VQ4P, trunk Q4G/Q8G/F32"),
        ("tiny-linear/container-vq2r", linear, "experts VQ2R, trunk Q3G/Q8G/F32"),
    ] {
        let container = Container::open(fixture("generated").join(dir)).unwrap();
        let (manifest, model) = (container.manifest(), container.model());
        let found = (model.arch.as_str(), manifest.params_total(), manifest.params_active());
        assert_eq!(found, figures);
        assert_eq!(manifest.quantization(), summary);
        assert_eq!(model.tensors().len() + model.vision.len(), manifest.trunk().len());
        assert_eq!(manifest.to_json(), read_json(&container.dir().join("manifest.json")).unwrap());

        let layout = manifest.record_layout();
        for bank in manifest.banks() {
            let bytes = std::fs::read(container.bank_path(bank.layer).unwrap()).unwrap();
            for (expert, record) in bytes.chunks(layout.record_bytes()).enumerate() {
                let view = ExpertRecord::parse(record, bank.layer, expert, layout).unwrap();
                view.verify_crc().unwrap();
                let mut resealed = record.to_vec();
                layout.seal(&mut resealed, bank.layer, expert);
                assert_eq!(resealed, record);
            }
        }
    }
}

#[test]
fn the_releases_have_their_published_sizes() {
    let k3 = predict("kimi-k3");
    assert_eq!(k3.record_layout().record_bytes(), 12_406_784);
    assert_eq!(k3.banks().len(), 92);
    assert_eq!(k3.model().source_bytes() / 10_000_000_000, 156);
    assert_eq!(k3.entry(&k3.model().moe().router.weight).storage, Storage::Q8G);
    assert_eq!(k3.quantization(), "experts VQ3R, trunk Q4G/Q8G/F32");
    assert!(k3.trunk_file_bytes() < 30 << 30, "{}", k3.trunk_file_bytes());

    let linear = predict("kimi-linear");
    assert_eq!(linear.record_layout().record_bytes(), 2_666_496);
    assert_eq!(linear.model().source_bytes() / 1_000_000_000, 98);
    assert_eq!(linear.quantization(), "experts VQ3R, trunk Q8G/F32");
}

#[test]
fn trellis_codes_pad_no_real_width_by_more_than_two_percent() {
    let settings = Settings::default()
        .with_experts(ExpertFormat::Trellis(Trellis::T3))
        .with_trunk(Storage::T4);
    let list = |dir: PathBuf| {
        std::fs::read_dir(dir).into_iter().flatten().map(|entry| entry.unwrap().path())
    };
    let folders = list(fixture("public")).chain(list(fixture("public/families")));
    let is_config =
        |path: &PathBuf| path.file_name().unwrap().to_str().unwrap().starts_with("config");
    let mut models = 0;
    for path in folders.flat_map(list).filter(is_config) {
        let (config, mut widths) = (read_json(&path).unwrap(), Vec::new());
        // The widths of a family that is not implemented yet count too.
        let text = config.get("text_config").unwrap_or(&config);
        for key in ["hidden_size", "intermediate_size", "moe_intermediate_size"] {
            widths
                .extend(text[key].as_u64().map(|n| (n as usize, n.next_multiple_of(32) as usize)));
        }
        if let Ok(model) = Model::from_config(&config) {
            let manifest = Manifest::predict(&model, &settings).unwrap();
            let layout = manifest.record_layout();
            widths.extend(Part::ALL.map(|part| {
                let (rows, cols) = layout.shape(part);
                (cols, layout.values(part).len() * 8 / 3 / rows)
            }));
            let trunk = manifest.trunk().iter().filter(|entry| entry.storage == Storage::T4);
            widths.extend(trunk.map(|entry| (entry.cols, 2 * entry.row_bytes)));
            models += 1;
        }
        for (width, stored) in widths {
            assert!(100 * stored <= 102 * width, "{}: {width} takes {stored}", path.display());
        }
    }
    assert!(models >= 10, "{models}");
}
