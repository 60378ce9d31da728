// Weights in bfloat16.

fn load_weight(start: u32, col: u32) -> f32 {
    let index = start / 2u + col;
    return bitcast<f32>((words[index / 2u] >> (16u * (index & 1u))) << 16u);
}
