// Trellis codes of `BITS` bits, whose positive levels are `MAGNITUDES_0` to `MAGNITUDES_3`.
//
// A block is one word of each plane. Bit `j` of its byte `i` belongs to column `4j + i`, so the masks of
// one place decode four neighbouring weights at once.

// The coded bits of the row that lies `distance` above. They count as zero outside the row's band.
fn coded_bits(at: u32, band_row: u32, distance: u32) -> u32 {
    let is_inside = distance <= band_row;
    let word = words[at - select(0u, distance, is_inside) * (product.row_bytes / 4u)];
    return select(0u, word, is_inside);
}

// The levels at the four places from `first` on. `subset` has the low and the high bit of each subset.
fn levels(subset: vec2<u32>, plain: vec3<u32>, first: u32) -> vec4<u32> {
    let places = first + vec4(0u, 1u, 2u, 3u);
    let pairs = first + vec4(2u, 2u, 0u, 0u);
    let pair_low = byte_masks(plain.xyxy, pairs);
    let pair_high = byte_masks(plain.xyxy, pairs + 1u);
    var negative = ~pair_high;
    if BITS == 2u {
        negative = ~byte_masks(plain.xxxx, places ^ vec4(2u));
    } else if BITS == 4u {
        negative = byte_masks(plain.zzzz, places);
    }
    // The negative levels mirror the positive ones, so their indices count down.
    let low = byte_masks(subset.xxxx, places) ^ negative;
    let high = byte_masks(subset.yyyy, places) ^ negative;
    var magnitudes = look_up(MAGNITUDES_0, low, high);
    if BITS == 3u {
        magnitudes = blend(magnitudes, look_up(MAGNITUDES_1, low, high), pair_low ^ negative);
    } else if BITS == 4u {
        let small = blend(magnitudes, look_up(MAGNITUDES_1, low, high), pair_low);
        let large = blend(look_up(MAGNITUDES_2, low, high), look_up(MAGNITUDES_3, low, high), pair_low);
        magnitudes = blend(small, large, pair_high);
    }
    // Flipping all bits but the lowest negates an odd number.
    return magnitudes ^ (negative & vec4(254u * ONES));
}

fn load_block(tile: Tile, row: u32, block: u32) -> Block {
    let at = row_start(tile, row) / 4u + block;
    let band_row = (product.band_row + row) % BAND_ROWS;
    let parity = words[at] ^ coded_bits(at, band_row, 2u) ^ coded_bits(at, band_row, 5u);
    let subset = vec2(coded_bits(at, band_row, 3u), parity);
    let plane = blocks_in_row();
    var plain = vec3(words[at + plane], 0u, 0u);
    if BITS >= 3u {
        plain.y = words[at + 2u * plane];
    }
    if BITS == 4u {
        plain.z = words[at + 3u * plane];
    }
    let index = tile.scales / 2u + row;
    let scale = widen_half(words[index / 2u], index) * LEVEL_UNIT;
    return Block(levels(subset, plain, 0u), levels(subset, plain, 4u), scale);
}
