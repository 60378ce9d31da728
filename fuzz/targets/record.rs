//! Runs [`waste_fuzz::record`].
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| waste_fuzz::record(data));
