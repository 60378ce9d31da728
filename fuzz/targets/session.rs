//! Runs [`waste_fuzz::session`].
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| waste_fuzz::session(data));
