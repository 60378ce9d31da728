// The floats of an integer format.

fn widen_bytes(bytes: vec4<u32>) -> mat4x4<f32> {
    return mat4x4(
        vec4<f32>(unpack4xI8(bytes.x)),
        vec4<f32>(unpack4xI8(bytes.y)),
        vec4<f32>(unpack4xI8(bytes.z)),
        vec4<f32>(unpack4xI8(bytes.w)),
    );
}

fn load_floats(tile: Tile, row: u32, block: u32) -> Floats {
    let weights = load_block(tile, row, block);
    return Floats(widen_bytes(weights.low), widen_bytes(weights.high), weights.scale);
}
