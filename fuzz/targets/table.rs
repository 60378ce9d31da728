//! Runs [`waste_fuzz::table`].
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| waste_fuzz::table(data));
