// The product for many tokens. A workgroup takes 64 rows and the 32 tokens of a tile.
//
// For each step along the rows, its 64 threads decode the weights into workgroup memory and copy the
// inputs there. Each thread then multiplies 8 rows by 4 tokens. A step is eight vectors of each row,
// whose meaning `packed.wgsl` or `plain.wgsl` gives. An output depends only on its row and its token.

// Both hold the first vector of all rows, then the second, so that neighbouring threads read neighbours.
var<workgroup> staged_weights: array<vec4<u32>, 8u * TILE_ROWS>;
var<workgroup> staged_inputs: array<vec4<u32>, 8u * TILE_TOKENS>;

// Copies a step's eight vectors of one token, half of them in each of two threads.
fn stage_inputs(start: u32, thread: u32) {
    let first = 4u * (thread % 2u);
    let place = first * TILE_TOKENS + thread / 2u;
    staged_inputs[place] = operand[start + first];
    staged_inputs[place + TILE_TOKENS] = operand[start + first + 1u];
    staged_inputs[place + 2u * TILE_TOKENS] = operand[start + first + 2u];
    staged_inputs[place + 3u * TILE_TOKENS] = operand[start + first + 3u];
}

// Writes one row's sums for the four tokens from `token` on.
fn store(tile: Tile, row: u32, token: u32, sums: vec4<f32>) {
    if row < product.rows {
        let biased = sums + bias(tile, row);
        for (var i = token; i < min(token + 4u, tile.tokens); i++) {
            output[tile.output + i * product.output_stride + row] = biased[i - token];
        }
    }
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let tile = load_tile(group.x);
    let top = group.y * TILE_ROWS;
    let input = input_start(tile, thread / 2u);
    let row = thread % 8u;
    let token = thread / 8u * 4u;
    let parts = select(0u, PARTS, token < tile.tokens);
    let steps = (blocks_in_row() + STEP_BLOCKS - 1u) / STEP_BLOCKS;
    // The rows are written out, since an array that a loop indexes may not stay in registers.
    var a = mat4x4<f32>();
    var b = mat4x4<f32>();
    for (var step = 0u; step < steps; step++) {
        stage(tile, top, input, step, thread);
        workgroupBarrier();
        for (var part = 0u; part < parts; part++) {
            let inputs = load_inputs(part, token);
            a[0] = add_products(a[0], part, row, inputs);
            a[1] = add_products(a[1], part, row + 8u, inputs);
            a[2] = add_products(a[2], part, row + 16u, inputs);
            a[3] = add_products(a[3], part, row + 24u, inputs);
            b[0] = add_products(b[0], part, row + 32u, inputs);
            b[1] = add_products(b[1], part, row + 40u, inputs);
            b[2] = add_products(b[2], part, row + 48u, inputs);
            b[3] = add_products(b[3], part, row + 56u, inputs);
        }
        workgroupBarrier();
    }
    store(tile, top + row, token, a[0]);
    store(tile, top + row + 8u, token, a[1]);
    store(tile, top + row + 16u, token, a[2]);
    store(tile, top + row + 24u, token, a[3]);
    store(tile, top + row + 32u, token, b[0]);
    store(tile, top + row + 40u, token, b[1]);
    store(tile, top + row + 48u, token, b[2]);
    store(tile, top + row + 56u, token, b[3]);
}
