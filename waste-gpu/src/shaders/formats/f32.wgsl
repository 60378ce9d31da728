// Weights in single precision.

fn load_weight(start: u32, col: u32) -> f32 {
    return bitcast<f32>(words[start / 4u + col]);
}
