// What the kernels and the formats of a product share.
//
// A block is 32 columns of one row. An integer format defines `load_block`, and a float format defines
// `load_floats`. `records.rs` describes the fields of `Product` and `Tile`.

struct Product {
    tiles: u32,
    rows: u32,
    cols: u32,
    first_row: u32,
    band_row: u32,
    row_bytes: u32,
    scale_bytes: u32,
    group_blocks: u32,
    input_vectors: u32,
    output_stride: u32,
}

struct Tile {
    values: u32,
    scales: u32,
    biases: u32,
    output: u32,
    tokens: u32,
    // Where the table lists the input row of each token.
    inputs: u32,
}

// A block of weights as signed bytes.
struct Block {
    low: vec4<u32>,
    high: vec4<u32>,
    scale: f32,
}

// A block of weights as floats, which still lack their scale.
struct Floats {
    low: mat4x4<f32>,
    high: mat4x4<f32>,
    scale: f32,
}

@group(0) @binding(0) var<storage, read> record: Product;
@group(0) @binding(1) var<storage, read> table: array<u32>;
// These two are the same buffer.
@group(0) @binding(2) var<storage, read> words: array<u32>;
@group(0) @binding(3) var<storage, read> vectors: array<vec4<u32>>;
@group(0) @binding(4) var<storage, read> operand: array<vec4<u32>>;
@group(0) @binding(5) var<storage, read_write> output: array<f32>;

// A copy of the record, which a compiler can keep in registers.
var<private> product: Product;

// Every kernel calls this first.
fn load_tile(number: u32) -> Tile {
    product = record;
    let at = product.tiles + number * (5u + TILE_TOKENS);
    return Tile(table[at], table[at + 1u], table[at + 2u], table[at + 3u], table[at + 4u], at + 5u);
}

// Loops with barriers depend on this, so it reads the record, which is the same in all threads by definition.
fn blocks_in_row() -> u32 {
    return (record.cols + 31u) / 32u;
}

// The stored row that gives an output. Outputs past the last repeat it, and are never written.
fn stored_row(output_number: u32) -> u32 {
    return product.first_row + min(output_number, product.rows - 1u);
}

// The first vector of a token's input.
fn input_start(tile: Tile, token: u32) -> u32 {
    return table[tile.inputs + token] * product.input_vectors;
}

// The first byte of a row's codes.
fn row_start(tile: Tile, row: u32) -> u32 {
    return tile.values + row * product.row_bytes;
}

// The f16 scale of a block, in a format that has one for each group of columns.
fn group_scale(tile: Tile, row: u32, block: u32) -> f32 {
    let index = (tile.scales + row * product.scale_bytes) / 2u + block / product.group_blocks;
    return widen_half(words[index / 2u], index);
}

fn bias(tile: Tile, output_number: u32) -> f32 {
    if tile.biases == ABSENT {
        return 0.0;
    }
    return bitcast<f32>(words[tile.biases / 4u + stored_row(output_number)]);
}
