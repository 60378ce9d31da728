//! Runs [`waste_fuzz::gbnf`].
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| waste_fuzz::gbnf(data));
