//! Runs [`waste_fuzz::tokenizer`].
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| waste_fuzz::tokenizer(data));
