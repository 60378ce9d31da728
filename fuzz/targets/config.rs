//! Runs [`waste_fuzz::config`].
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| waste_fuzz::config(data));
