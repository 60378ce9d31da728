use waste_format::synth::Shape;
use waste_format::{ExpertFormat, Model, Settings, Trellis};

use super::*;
use crate::{Bottleneck, Fit};

const GIB: u64 = 1 << 30;

/// Four layers of K3, with a trunk of 1.2 GB and 12.4 MB for each expert.
fn slice(experts: usize) -> Manifest {
    let settings = Settings::default().with_experts(ExpertFormat::Trellis(Trellis::T3));
    let model = Model::from_config(&Shape::K3Slice.config_with_experts(experts)).unwrap();
    Manifest::predict(&model, &settings.with_trunk(settings.four_bit_trunk())).unwrap()
}

fn verdict(
    manifest: &Manifest,
    options: Options,
    hardware: Hardware,
    free: Option<u64>,
) -> Verdict {
    let mut scenario = Scenario::new(manifest, &options, None, hardware).unwrap();
    scenario.space = free.map(|bytes| (Path::new("store"), bytes));
    Verdict::on(&scenario).unwrap()
}

fn change(verdict: &Verdict) -> Option<Change> {
    println!("{verdict}");
    verdict.advice.map(|advice| advice.change)
}

#[test]
fn the_advice_on_speed_follows_what_limits_it() {
    let (small, large, default) = (slice(128), slice(896), Options::default);
    let advised = |manifest, options, hardware| {
        let verdict = verdict(manifest, options, hardware, None);
        assert!(verdict.fits());
        assert!(verdict.advice.is_none_or(|advice| Some(advice.decode) > verdict.estimate.decode));
        (verdict.estimate.bottleneck.unwrap(), change(&verdict))
    };
    let machine = |ram, cores| Hardware::imagined(ram * GIB, cores);
    let with_drive = |disk| {
        let mut hardware = machine(8, 16);
        hardware.disk = disk;
        hardware
    };
    let mut crowded = machine(16, 16);
    crowded.ram.available = Some(3 * GIB);
    use {Bottleneck::*, Change::*};
    let cases = [
        (advised(&small, default().threads(1), machine(16, 8)), Cpu, Some(Threads(8))),
        (advised(&small, default(), machine(16, 1)), Cpu, Some(Cores(2))),
        (advised(&small, default(), machine(16, 8)), Memory, None),
        (advised(&small, default().budget(2 * GIB), machine(64, 8)), Disk, Some(Budget(8 * GIB))),
        (advised(&small, default(), machine(4, 16)), Disk, Some(Ram(8 * GIB))),
        (advised(&small, default(), crowded), Disk, Some(FreeRam)),
        (advised(&large, default(), with_drive(0.5e9)), Disk, Some(FasterDrive(3_500_000_000))),
        (advised(&large, default(), with_drive(3.5e9)), Disk, Some(FasterDrive(7_000_000_000))),
        (advised(&large, default(), with_drive(7e9)), Disk, Some(SecondDrive)),
    ];
    for (number, (found, bottleneck, change)) in cases.into_iter().enumerate() {
        assert_eq!(found, (bottleneck, change), "case {number}");
    }
    let (_, shorter) = advised(&small, default().context(1 << 20), machine(4, 16));
    assert!(matches!(shorter, Some(Context(4096..1_000_000))), "{shorter:?}");
}

#[test]
fn a_model_that_does_not_fit_gets_a_change_after_which_it_does() {
    let (manifest, default) = (slice(128), Options::default);
    let plan = crate::Plan::for_manifest(&manifest, &default().threads(8)).unwrap();
    let advised = |options: Options, hardware, free| {
        let verdict = verdict(&manifest, options, hardware, free);
        assert!(verdict.shortfalls.iter().all(|short| short.needed > short.available));
        (Vec::from_iter(verdict.shortfalls.iter().map(Shortfall::name)).join(" "), change(&verdict))
    };
    let (tiny, roomy) = (Hardware::imagined(GIB / 2, 8), Hardware::imagined(16 * GIB, 8));
    let mut crowded = roomy;
    crowded.ram.available = Some(GIB / 2);
    let below_floor = plan.floor_bytes - 1;
    let lacking = manifest.folder_bytes() - GIB;
    use Change::{Budget, FreeDisk, FreeRam, Ram, StreamTrunk};
    let cases = [
        (advised(default(), tiny, None), "ram", Some(Ram(2 * GIB))),
        (advised(default(), crowded, None), "free_ram", Some(FreeRam)),
        (advised(default().budget(GIB), roomy, None), "budget", Some(Budget(8 * GIB))),
        (
            advised(default().budget(below_floor).context(1024).reserve(64 << 20), crowded, None),
            "budget",
            Some(StreamTrunk),
        ),
        (
            advised(default().budget(64 * GIB), Hardware::imagined(4 * GIB, 8), None),
            "ram_for_budget",
            Some(Budget(3 * GIB)),
        ),
        (advised(default(), roomy, Some(7_000_000_000)), "disk", Some(Change::Fit(6_860_000_000))),
        (advised(default(), roomy, Some(GIB)), "disk", Some(FreeDisk(lacking))),
        (advised(default(), tiny, Some(GIB)), "ram disk", None),
    ];
    for (number, (found, shortfalls, change)) in cases.into_iter().enumerate() {
        assert_eq!(found, (shortfalls.to_owned(), change), "case {number}");
    }
}

#[test]
fn a_verdict_is_one_sentence() {
    let mut verdict = Verdict {
        shortfalls: Vec::new(),
        estimate: Estimate {
            fit: Fit::StreamsExperts,
            decode: Some(3.24),
            bottleneck: Some(Bottleneck::Disk),
        },
        is_measured: false,
        advice: Some(Advice { change: Change::Budget(1536 << 20), decode: 5.0 }),
        cores: 8,
        disk: 3.5e9,
    };
    assert_eq!(
        verdict.to_string(),
        "It fits, with its experts streamed from disk, and runs at about 3.2 tokens a second (estimated), \
         limited by the drive, taken to read 3.5 GB/s; --budget 1536M would help most, giving about 5."
    );
    let resource = Resource::Disk("store".into());
    verdict.shortfalls.push(Shortfall { resource, needed: 30 * GIB, available: 25 * GIB });
    verdict.advice = Some(Advice { change: Change::Fit(26_300_000_000), decode: 1.0 });
    verdict.is_measured = true;
    assert_eq!(
        verdict.to_string(),
        "It does not fit, since it needs 30.00 GiB of disk and store has room for 25.00 GiB; with --fit \
         26.3GB (at a cost in quality) it would run at about 1 token a second (from a measurement)."
    );
}
