// The product for single tokens, which is bound by memory. A workgroup takes four rows and one token,
// and its 64 threads take the blocks of those rows in turn. The input stays in floats.

fn load_sixteen_inputs(at: u32) -> mat4x4<f32> {
    return mat4x4(
        bitcast<vec4<f32>>(operand[at]),
        bitcast<vec4<f32>>(operand[at + 1u]),
        bitcast<vec4<f32>>(operand[at + 2u]),
        bitcast<vec4<f32>>(operand[at + 3u]),
    );
}

fn add_sixteen(sums: vec4<f32>, a: mat4x4<f32>, b: mat4x4<f32>) -> vec4<f32> {
    return fma(a[3], b[3], fma(a[2], b[2], fma(a[1], b[1], fma(a[0], b[0], sums))));
}

fn block_product(tile: Tile, row: u32, block: u32, low: mat4x4<f32>, high: mat4x4<f32>) -> f32 {
    let weights = load_floats(tile, stored_row(row), block);
    let sums = add_sixteen(add_sixteen(vec4(0.0), weights.low, low), weights.high, high);
    return (sums.x + sums.y + sums.z + sums.w) * weights.scale;
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3<u32>, thread: Thread) {
    let tile = load_tile(group.z);
    let token = group.x;
    let top = group.y * VECTOR_ROWS;
    let input = input_start(tile, token);
    let blocks = select(0u, blocks_in_row(), token < tile.tokens);
    var sums = vec4(0.0);
    for (var block = thread.index; block < blocks; block += 64u) {
        let low = load_sixteen_inputs(input + 8u * block);
        let high = load_sixteen_inputs(input + 8u * block + 4u);
        sums += vec4(
            block_product(tile, top, block, low, high),
            block_product(tile, top + 1u, block, low, high),
            block_product(tile, top + 2u, block, low, high),
            block_product(tile, top + 3u, block, low, high),
        );
    }
    let totals = workgroup_sum(sums, thread);
    let row = top + thread.index;
    if thread.index < VECTOR_ROWS && row < product.rows && token < tile.tokens {
        output[tile.output + token * product.output_stride + row] = totals[thread.index] + bias(tile, row);
    }
}
