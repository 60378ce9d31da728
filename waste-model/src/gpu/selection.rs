//! Choosing the adapter, and finding out how much memory it may use.

use waste_gpu::{Adapter, Crossovers, Kind};
use waste_io::Ram;
use waste_kernels::Backend;

use super::{GpuInfo, timings};
use crate::options::gpu::FreeMemory;
use crate::{Error, GpuChoice, Options, Result};

pub(crate) fn all() -> Vec<GpuInfo> {
    Adapter::all().iter().map(describe).collect()
}

pub(super) fn describe(adapter: &Adapter) -> GpuInfo {
    GpuInfo {
        name: adapter.to_string(),
        driver: adapter.driver(),
        shares_memory: adapter.kind() != Kind::Separate,
        is_software: adapter.kind() == Kind::Software,
    }
}

/// The adapter that `options` choose, with the least sizes of work that it takes. If the automatic choice
/// finds none, this gives the reason. A name that finds none is an error.
pub(super) fn choose(
    options: &Options,
    threads: usize,
) -> Result<Result<(Adapter, Crossovers), String>> {
    let findings = &options.gpu.findings;
    let adapters = || {
        let disguise = |adapter: Adapter| match findings.pretends_card {
            true => adapter.disguised(Kind::Separate, usize::MAX),
            false => adapter,
        };
        Vec::from_iter(Adapter::all().into_iter().map(disguise))
    };
    match &options.gpu.choice {
        Some(GpuChoice::Named(name)) => {
            let found = findings.adapter.get_or_init(|| named(adapters(), name)).clone();
            found.map(Ok).map_err(|reason| Error::Option { name: "gpu", reason })
        }
        _ => Ok(findings.adapter.get_or_init(|| fastest(adapters(), options, threads)).clone()),
    }
}

fn named(adapters: Vec<Adapter>, name: &str) -> Result<(Adapter, Crossovers), String> {
    let names = Vec::from_iter(adapters.iter().map(Adapter::to_string));
    let Some(place) = names.iter().position(|it| it.to_lowercase().contains(&name.to_lowercase()))
    else {
        let known =
            if names.is_empty() { "no GPU with a driver".into() } else { names.join(" and ") };
        return Err(format!("no GPU has {name:?} in its name; this machine has {known}"));
    };
    let mut always = Crossovers::default();
    (always.matrix_tokens, always.expert_tokens, always.resident_bytes) =
        (Some(0), Some(0), Some(0));
    Ok((adapters[place].clone(), always))
}

fn fastest(
    adapters: Vec<Adapter>,
    options: &Options,
    threads: usize,
) -> Result<(Adapter, Crossovers), String> {
    let has_any = !adapters.is_empty();
    let Some(adapter) = adapters.into_iter().find(|adapter| adapter.kind() != Kind::Software)
    else {
        return Err(match has_any {
            true => "this machine has only a software adapter".to_owned(),
            false => "this machine has no GPU with a driver".to_owned(),
        });
    };
    let backend = options.backend.unwrap_or_else(Backend::best);
    match timings::crossovers(&adapter, backend, threads, options.gpu.timings.as_deref()) {
        Ok(crossovers) => Ok((adapter, crossovers)),
        Err(error) => Err(format!("{adapter} could not be timed, since {error}")),
    }
}

/// How many of `wanted` bytes the adapter may use.
pub(super) fn memory(adapter: &Adapter, options: &Options, ram: Ram, wanted: u64) -> u64 {
    if let Some(given @ 1..) = options.gpu.budget {
        return wanted.min(given);
    }
    if adapter.kind() != Kind::Separate {
        // Windows and Linux let a GPU have about half of the RAM, and macOS a little more.
        return wanted.min(ram.physical.map_or(u64::MAX, |bytes| bytes / 2));
    }
    let FreeMemory { asked, free } = &mut *options.gpu.findings.memory.lock();
    if wanted > *asked && free == asked {
        // By now a model may hold what was free before.
        (*asked, *free) = (wanted, adapter.free_bytes(wanted).max(*free));
    }
    wanted.min(*free)
}
