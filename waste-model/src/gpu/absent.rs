//! A build without the feature `gpu`. Its types have no values, so the code that takes them is never reached.

use waste_format::{Container, Manifest};
use waste_kernels::{Engine, Method};

use super::{GpuInfo, GpuInputs, GpuPlan, GpuStats};
use crate::weights::trunk::{TrunkView, Weight};
use crate::{Error, GpuChoice, Observer, Options, Plan, Result};

const REASON: &str = "this build leaves out the feature `gpu`";

pub(crate) fn all() -> Vec<GpuInfo> {
    Vec::new()
}

pub(crate) enum GpuDemand {}

impl GpuDemand {
    pub fn find(_: &Manifest, options: &Options, _: GpuInputs) -> Result<Result<Self, String>> {
        match options.gpu.choice {
            Some(GpuChoice::Named(_)) => Err(Error::Option { name: "gpu", reason: REASON.into() }),
            _ => Ok(Err(REASON.into())),
        }
    }

    pub fn most_tokens(&self) -> usize {
        match *self {}
    }

    pub fn on_card(&self) -> &[String] {
        match *self {}
    }

    pub fn ram_bytes(&self, _: usize) -> u64 {
        match *self {}
    }

    pub fn plan(&self, _: usize, _: bool) -> GpuPlan {
        match *self {}
    }
}

pub(crate) enum Offload {}

impl Offload {
    pub fn start(
        _: &Container,
        _: &Plan,
        _: &GpuPlan,
        _: &Options,
        _: &mut dyn Observer,
    ) -> Result<Result<Self, String>> {
        Ok(Err(REASON.into()))
    }

    pub fn start_pass(&mut self, _: usize) {
        match *self {}
    }

    pub fn takes(&self, _: TrunkView, _: &Weight) -> bool {
        match *self {}
    }

    pub fn multiply(
        &mut self,
        _: &mut Engine,
        _: TrunkView,
        _: Method,
        _: &[f32],
        _: Vec<(&Weight, &mut [f32])>,
    ) {
        match *self {}
    }

    pub fn try_block_diagonal(
        &mut self,
        _: Method,
        _: waste_kernels::Matrix,
        _: usize,
        _: &[f32],
        _: &mut [f32],
    ) -> bool {
        match *self {}
    }

    pub fn check(&mut self) -> Result<()> {
        match *self {}
    }

    pub fn stats(&self) -> GpuStats {
        match *self {}
    }
}
