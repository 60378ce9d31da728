//! Runs [`waste_fuzz::container`].
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| waste_fuzz::container(data));
