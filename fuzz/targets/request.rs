//! Runs [`waste_fuzz::request`].
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| waste_fuzz::request(data));
