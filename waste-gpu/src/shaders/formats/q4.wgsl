// Q4G: a nibble for each weight, with an offset of 8.

fn load_block(tile: Tile, row: u32, block: u32) -> Block {
    let codes = vectors[row_start(tile, row) / 16u + block];
    let low = subtract_bytes(spread_nibbles(codes.xy), vec4(8u * ONES));
    let high = subtract_bytes(spread_nibbles(codes.zw), vec4(8u * ONES));
    return Block(low, high, group_scale(tile, row, block));
}
