//! Runs [`waste_fuzz::psd`].
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| waste_fuzz::psd(data));
