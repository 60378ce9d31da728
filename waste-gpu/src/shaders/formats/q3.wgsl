// Q3G: three bits for each weight, with an offset of 4. A row may start at any byte.

// The eight weights whose three bytes start at `byte`, in the low 24 bits.
fn load_eight(byte: u32) -> u32 {
    let shift = 8u * (byte & 3u);
    // A shift by 32 would count as none, so this one takes two steps.
    return (words[byte / 4u] >> shift) | ((words[(byte + 2u) / 4u] << (31u - shift)) << 1u);
}

fn load_sixteen(byte: u32) -> vec4<u32> {
    let eights = vec2(load_eight(byte), load_eight(byte + 3u));
    let fours = (eights.xxyy >> vec4(0u, 12u, 0u, 12u)) & vec4(0xfffu);
    let pairs = (fours | (fours << vec4(10u))) & vec4(0x003f003fu);
    return subtract_bytes((pairs | (pairs << vec4(5u))) & vec4(7u * ONES), vec4(4u * ONES));
}

fn load_block(tile: Tile, row: u32, block: u32) -> Block {
    let byte = row_start(tile, row) + 12u * block;
    return Block(load_sixteen(byte), load_sixteen(byte + 6u), group_scale(tile, row, block));
}
