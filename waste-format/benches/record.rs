//! What checking a Kimi K3 expert costs on each read.

use std::hint::black_box;

use criterion::Criterion;
use waste_format::synth::Shape;
use waste_format::{ExpertFormat, ExpertRecord, Manifest, Model, Settings, Vq};

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    let model = Model::from_config(&Shape::K3Slice.config()).unwrap();
    for format in [ExpertFormat::Vq(Vq::VQ3R), ExpertFormat::Mxfp4] {
        let manifest =
            Manifest::predict(&model, &Settings::default().with_experts(format)).unwrap();
        let layout = manifest.record_layout();
        let mut record = vec![1; layout.record_bytes()];
        layout.seal(&mut record, 0, 0);
        let parse = || ExpertRecord::parse(black_box(&record), 0, 0, layout).unwrap();
        criterion.bench_function(&format!("parse/{}", format.name()), |b| b.iter(parse));
        criterion.bench_function(&format!("verify/{}", format.name()), |b| {
            b.iter(|| parse().verify_crc().unwrap());
        });
    }
    criterion.final_summary();
}
