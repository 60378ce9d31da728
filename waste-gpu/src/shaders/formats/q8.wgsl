// Q8G: a signed byte for each weight.

fn load_block(tile: Tile, row: u32, block: u32) -> Block {
    let at = row_start(tile, row) / 16u + 2u * block;
    return Block(vectors[at], vectors[at + 1u], group_scale(tile, row, block));
}
