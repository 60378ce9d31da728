// A tile's arithmetic in floats. A step is one block, and a part is four of its columns.

const STEP_BLOCKS = 1u;
const PARTS = 8u;

fn stage_sixteen(place: u32, weights: mat4x4<f32>, scale: f32) {
    staged_weights[place] = bitcast<vec4<u32>>(weights[0] * scale);
    staged_weights[place + TILE_ROWS] = bitcast<vec4<u32>>(weights[1] * scale);
    staged_weights[place + 2u * TILE_ROWS] = bitcast<vec4<u32>>(weights[2] * scale);
    staged_weights[place + 3u * TILE_ROWS] = bitcast<vec4<u32>>(weights[3] * scale);
}

fn stage(tile: Tile, top: u32, input: u32, step: u32, thread: u32) {
    let weights = load_floats(tile, stored_row(top + thread), step);
    stage_sixteen(thread, weights.low, weights.scale);
    stage_sixteen(thread + 4u * TILE_ROWS, weights.high, weights.scale);
    stage_inputs(input + 8u * step, thread);
}

// Each vector of the result is one column of four tokens.
fn load_inputs(part: u32, token: u32) -> mat4x4<f32> {
    let at = part * TILE_TOKENS + token;
    return transpose(mat4x4(
        bitcast<vec4<f32>>(staged_inputs[at]),
        bitcast<vec4<f32>>(staged_inputs[at + 1u]),
        bitcast<vec4<f32>>(staged_inputs[at + 2u]),
        bitcast<vec4<f32>>(staged_inputs[at + 3u]),
    ));
}

fn add_products(sums: vec4<f32>, part: u32, row: u32, x: mat4x4<f32>) -> vec4<f32> {
    let w = bitcast<vec4<f32>>(staged_weights[part * TILE_ROWS + row]);
    return fma(w.wwww, x[3], fma(w.zzzz, x[2], fma(w.yyyy, x[1], fma(w.xxxx, x[0], sums))));
}
