//! Runs mixture-of-experts models far larger than RAM.
