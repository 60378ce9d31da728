// The blocks of a float format, which defines `load_weight`. Its rows are not padded.

fn load_four(start: u32, first: u32) -> vec4<f32> {
    let cols = first + vec4(0u, 1u, 2u, 3u);
    let at = min(cols, vec4(product.cols - 1u));
    let weights = vec4(
        load_weight(start, at.x),
        load_weight(start, at.y),
        load_weight(start, at.z),
        load_weight(start, at.w),
    );
    return select(vec4(0.0), weights, cols == at);
}

fn load_sixteen(start: u32, first: u32) -> mat4x4<f32> {
    return mat4x4(
        load_four(start, first),
        load_four(start, first + 4u),
        load_four(start, first + 8u),
        load_four(start, first + 12u),
    );
}

fn load_floats(tile: Tile, row: u32, block: u32) -> Floats {
    let start = row_start(tile, row);
    return Floats(load_sixteen(start, 32u * block), load_sixteen(start, 32u * block + 16u), 1.0);
}
