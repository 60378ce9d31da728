//! Runs [`waste_fuzz::manifest`].
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| waste_fuzz::manifest(data));
