//! SIMD arithmetic for quantized mixture-of-experts models.
