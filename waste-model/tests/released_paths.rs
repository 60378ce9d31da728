//! Released items that cargo-semver-checks cannot follow, because they are re-exported from another
//! crate or kept as aliases. That this file compiles shows that their paths and signatures still work.
#![allow(deprecated)]

use std::fmt::Debug;
use std::panic::{RefUnwindSafe, UnwindSafe};

use waste_model::{Distribution, Piece, Sampler, Sampling, SamplingError};

fn has_auto_traits<T: Debug + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe>() {}

#[test]
fn sampling() {
    fn has_traits<T: Clone + Default + PartialEq>() {}
    has_traits::<Sampling>();
    has_auto_traits::<Sampling>();

    let _: fn(Sampling, f32) -> Sampling = Sampling::temperature;
    let _: fn(Sampling, usize) -> Sampling = Sampling::top_k;
    let _: fn(Sampling, f32) -> Sampling = Sampling::top_p;
    let _: fn(Sampling, u64) -> Sampling = Sampling::seed;
    let _: fn(Sampling, f32, f32) -> Sampling = Sampling::penalties;
    let _: fn(Sampling, u32, f32) -> Sampling = Sampling::bias;
    let _: fn(&Sampling) -> Result<(), SamplingError> = Sampling::validate;

    let sampling: Sampling = Sampling::new();
    let _: [f32; 2] = [sampling.temperature, sampling.top_p];
    let _: [f32; 2] = [sampling.presence_penalty, sampling.frequency_penalty];
    let _: usize = sampling.top_k;
    let _: Option<u64> = sampling.seed;
    let _: Vec<(u32, f32)> = sampling.logit_bias;
}

#[test]
fn sampling_error() {
    use waste_model::SamplingError::{Adjustment, BiasedToken, Temperature, TopP};

    fn has_traits<T: Copy + PartialEq + std::error::Error>() {}
    has_traits::<SamplingError>();
    has_auto_traits::<SamplingError>();

    let _: [fn(f32) -> SamplingError; 3] = [Temperature, TopP, Adjustment];
    let _: fn(u32) -> SamplingError = BiasedToken;
}

#[test]
fn sampler() {
    has_auto_traits::<Sampler>();
    let _: fn(&Sampling, usize) -> Result<Sampler, SamplingError> = Sampler::new;
    let _: fn(usize) -> u64 = Sampler::memory_estimate;
    let _: fn(&mut Sampler, &[f32]) -> u32 = Sampler::sample;
    let _: fn(&mut Sampler, u32) = Sampler::accept;
}

#[test]
fn distribution() {
    fn has_traits<T: Copy>() {}
    has_traits::<Distribution>();
    has_auto_traits::<Distribution>();

    let _: fn(&'static [f32]) -> Distribution<'static> = Distribution::new;
    let _: fn(&Distribution<'static>, usize) -> f64 = Distribution::log_probability;
    let _: fn(&Distribution<'static>, usize) -> Vec<usize> = Distribution::likeliest;
}

#[test]
fn renamed_types() {
    let _: fn(Piece) -> (Option<u32>, &str, &str) =
        |Piece { token, text, reasoning, .. }| (token, text, reasoning);
    let _: fn(&waste_attn::History) = |_| {};
}

/// The tool checks these items in their own crates, but not that this crate still re-exports them.
#[test]
#[allow(unused_imports)]
fn items_of_other_crates() {
    use waste_model::format::Manifest;
    use waste_model::io::raise_open_file_limit;
    use waste_model::tokenizer::Tokenizer;
    use waste_model::vision::{Error, MAX_PIXELS, Picture, Preparation, dimensions};
    use waste_model::{Backend, CachePolicy, CpuList, HotlistError, Stats};
}
