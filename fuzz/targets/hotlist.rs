//! Runs [`waste_fuzz::hotlist`].
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| waste_fuzz::hotlist(data));
