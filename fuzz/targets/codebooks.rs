//! Runs [`waste_fuzz::codebooks`].
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| waste_fuzz::codebooks(data));
