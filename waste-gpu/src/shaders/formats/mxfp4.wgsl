// MXFP4: an E2M1 number for each weight, and a power of two for each block. Doubled, the numbers are whole.

fn doubled(codes: vec4<u32>) -> vec4<u32> {
    let low = byte_masks(codes, vec4(0u));
    let high = byte_masks(codes, vec4(1u));
    let large = look_up(vec4(4u, 6u, 8u, 12u), low, high);
    let magnitudes = blend(codes & vec4(3u * ONES), large, byte_masks(codes, vec4(2u)));
    let negative = byte_masks(codes, vec4(3u));
    return subtract_bytes(magnitudes & ~negative, magnitudes & negative);
}

fn load_block(tile: Tile, row: u32, block: u32) -> Block {
    let codes = vectors[row_start(tile, row) / 16u + block];
    let byte = tile.scales + row * product.scale_bytes + block;
    let exponent = (words[byte / 4u] >> (8u * (byte & 3u))) & 255u;
    let power = bitcast<f32>(max(exponent << 23u, 1u << 22u));
    return Block(doubled(spread_nibbles(codes.xy)), doubled(spread_nibbles(codes.zw)), 0.5 * power);
}
