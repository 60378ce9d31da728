use serde_json::{Value, json};
use waste_format::synth::Shape;
use waste_format::{ExpertFormat, Model, Settings, Trellis};

use super::typical::KernelRates;
use super::*;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

fn machine(ram_bytes: u64, cores: usize, rates: KernelRates, disk: f64) -> Hardware {
    let mut hardware = Hardware::imagined(ram_bytes, cores);
    (hardware.rates, hardware.disk) = (rates, disk);
    hardware
}

fn estimate(hardware: &Hardware, manifest: &Manifest, options: &Options) -> Estimate {
    let options = options.clone().threads(hardware.cores);
    let plan = Plan::new(manifest, 0, None, &options, hardware.ram).unwrap();
    hardware.estimate(manifest, &plan, &options)
}

fn predict(config: &Value, settings: &Settings) -> Manifest {
    Manifest::predict(&Model::from_config(config).unwrap(), settings).unwrap()
}

fn slice(shape: Shape, experts: usize) -> Manifest {
    predict(&shape.config_with_experts(experts), &shape.settings())
}

fn granite(experts: ExpertFormat) -> Manifest {
    let config = json!({
        "model_type": "granitemoe", "hidden_size": 1024, "intermediate_size": 512,
        "num_hidden_layers": 24, "num_attention_heads": 16, "num_key_value_heads": 8,
        "num_local_experts": 32, "num_experts_per_tok": 8, "vocab_size": 49155,
        "tie_word_embeddings": true,
    });
    predict(&config, &Settings::default().with_experts(experts))
}

fn qwen3_next() -> Manifest {
    let config = json!({
        "model_type": "qwen3_next", "hidden_size": 2048, "num_hidden_layers": 48, "head_dim": 256,
        "num_attention_heads": 16, "num_key_value_heads": 2, "full_attention_interval": 4,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4, "intermediate_size": 5120,
        "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "num_experts": 512,
        "num_experts_per_tok": 10, "vocab_size": 151936, "partial_rotary_factor": 0.25,
    });
    predict(&config, &Settings::default().with_experts(ExpertFormat::Trellis(Trellis::T3)))
}

/// Each row is a measurement of docs/performance.md, on two cores and with that machine's disk.
#[test]
fn estimates_are_near_the_measured_speeds() {
    let zen4 = machine(64 * GIB, 2, KernelRates::AVX512, 4.7e9);
    let t3 = ExpertFormat::Trellis(Trellis::T3);
    let k3_in_t3 = |experts| {
        let settings = Shape::K3Slice.settings().with_experts(t3);
        let settings = settings.with_trunk(settings.four_bit_trunk());
        predict(&Shape::K3Slice.config_with_experts(experts), &settings)
    };
    let rows = [
        ("Granite", granite(t3), zen4, 700 * MIB, 97.5),
        ("Granite, streamed", granite(t3), zen4, 350 * MIB, 42.3),
        ("Granite at its floor", granite(t3), zen4, 245 * MIB, 33.4),
        ("Qwen3-Next", qwen3_next(), zen4, 4 * GIB, 5.0),
        ("K3", k3_in_t3(16), zen4, 4 * GIB, 15.3),
        ("K3, streamed", k3_in_t3(128), zen4, 3 * GIB, 5.7),
        ("K3 in VQ3R", slice(Shape::K3Slice, 16), zen4, 4 * GIB, 11.1),
        ("K3 in VQ3R, streamed", slice(Shape::K3Slice, 128), zen4, 3 * GIB, 6.2),
    ];
    let ratios = rows.map(|(name, manifest, hardware, budget, measured)| {
        let options = Options::default().budget(budget).context(256);
        (name, estimate(&hardware, &manifest, &options).decode.unwrap() / measured)
    });
    println!("{ratios:.2?}");
    assert!(ratios.iter().all(|(_, ratio)| (1.0 / 1.6..1.6).contains(ratio)), "{ratios:.2?}");
}

#[test]
fn less_ram_streams_the_experts_then_the_trunk_and_then_does_not_fit() {
    let manifest = slice(Shape::K3Slice, 128);
    let at = |ram, options: &Options| {
        estimate(&machine(ram, 8, KernelRates::AVX2, typical::DISK), &manifest, options)
    };
    let automatic = [16 * GIB, 4 * GIB, 2 * GIB, GIB].map(|ram| at(ram, &Options::default()));
    assert_eq!(
        automatic.map(|estimate| (estimate.fit, estimate.bottleneck)),
        [
            (Fit::Whole, Some(Bottleneck::Cpu)),
            (Fit::StreamsExperts, Some(Bottleneck::Disk)),
            (Fit::StreamsTrunk, Some(Bottleneck::Disk)),
            (Fit::No, None),
        ]
    );
    assert!(automatic.is_sorted_by(|more, less| more.decode > less.decode));

    let huge = Options::default().budget(1024 * GIB);
    assert_eq!([16 * GIB, 4 * GIB].map(|ram| at(ram, &huge).fit), [Fit::Whole, Fit::No]);
    assert_eq!(at(16 * GIB, &Options::default().budget(GIB)).fit, Fit::No);
}

#[test]
fn many_cores_wait_for_the_memory() {
    let manifest = granite(ExpertFormat::Trellis(Trellis::T3));
    let limits = [1, 16].map(|cores| {
        let hardware = machine(16 * GIB, cores, KernelRates::AVX2, typical::DISK);
        estimate(&hardware, &manifest, &Options::default()).bottleneck
    });
    assert_eq!(limits, [Some(Bottleneck::Cpu), Some(Bottleneck::Memory)]);
}

#[test]
fn a_speed_has_at_most_two_digits() {
    let speeds = [0.004, 0.083, 0.097, 0.4, 0.347, 3.24, 9.97, 17.4, 99.7, 254.0, 1249.0];
    let shown = ["0.004", "0.08", "0.1", "0.4", "0.35", "3.2", "10", "17", "100", "250", "1200"];
    assert_eq!(speeds.map(Estimate::format_speed), shown);
}
