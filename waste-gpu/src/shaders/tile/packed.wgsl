// A tile's arithmetic in packed dot products of signed bytes. A step is four blocks, and a part is one.

const STEP_BLOCKS = 4u;
const PARTS = 4u;

var<workgroup> weight_scales: array<f32, 4u * TILE_ROWS>;
var<workgroup> input_scales: array<f32, 4u * TILE_TOKENS>;

// One block of four tokens.
struct Inputs {
    a: Block,
    b: Block,
    c: Block,
    d: Block,
}

fn stage(tile: Tile, top: u32, input: u32, step: u32, thread: u32) {
    let part = thread % 4u;
    // The inputs past the last block are zero, so any finite weights will do there.
    let block = min(4u * step + part, blocks_in_row() - 1u);
    for (var row = thread / 4u; row < TILE_ROWS; row += 16u) {
        let weights = load_block(tile, stored_row(top + row), block);
        staged_weights[2u * part * TILE_ROWS + row] = weights.low;
        staged_weights[(2u * part + 1u) * TILE_ROWS + row] = weights.high;
        weight_scales[part * TILE_ROWS + row] = weights.scale;
    }
    stage_inputs(input + 9u * step, thread);
    let scales = bitcast<vec4<f32>>(operand[input + 9u * step + 8u]);
    let pair = select(scales.xy, scales.zw, thread % 2u == 1u);
    let place = thread % 2u * 2u * TILE_TOKENS + thread / 2u;
    input_scales[place] = pair.x;
    input_scales[place + TILE_TOKENS] = pair.y;
}

fn load_input(part: u32, token: u32) -> Block {
    let at = 2u * part * TILE_TOKENS + token;
    let scale = input_scales[part * TILE_TOKENS + token];
    return Block(staged_inputs[at], staged_inputs[at + TILE_TOKENS], scale);
}

fn load_inputs(part: u32, token: u32) -> Inputs {
    return Inputs(
        load_input(part, token),
        load_input(part, token + 1u),
        load_input(part, token + 2u),
        load_input(part, token + 3u),
    );
}

fn dot_sixteen(a: vec4<u32>, b: vec4<u32>) -> i32 {
    return dot4I8Packed(a.x, b.x) + dot4I8Packed(a.y, b.y) + dot4I8Packed(a.z, b.z) + dot4I8Packed(a.w, b.w);
}

fn dot_block(low: vec4<u32>, high: vec4<u32>, input: Block) -> f32 {
    return f32(dot_sixteen(low, input.low) + dot_sixteen(high, input.high));
}

fn add_products(sums: vec4<f32>, part: u32, row: u32, x: Inputs) -> vec4<f32> {
    let low = staged_weights[2u * part * TILE_ROWS + row];
    let high = staged_weights[(2u * part + 1u) * TILE_ROWS + row];
    let dots = vec4(
        dot_block(low, high, x.a),
        dot_block(low, high, x.b),
        dot_block(low, high, x.c),
        dot_block(low, high, x.d),
    );
    let scales = vec4(x.a.scale, x.b.scale, x.c.scale, x.d.scale);
    return fma(dots, scales * weight_scales[part * TILE_ROWS + row], sums);
}
