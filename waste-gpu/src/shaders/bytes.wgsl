// Work on the bytes of 32-bit words, which the weight formats share.

// The lowest bit of each byte.
const ONES = 0x01010101u;

// Widens half number `index % 2` of a word. The built-in function may flush subnormal scales to zero.
fn widen_half(word: u32, index: u32) -> f32 {
    let bits = word >> (16u * (index & 1u));
    let rest = bits & 0x7fffu;
    let normal = bitcast<f32>((rest << 13u) + (select(112u, 224u, rest >= 0x7c00u) << 23u));
    let magnitude = select(normal, f32(rest) / 16777216.0, rest < 0x400u);
    return select(magnitude, -magnitude, (bits & 0x8000u) != 0u);
}

// Fills each byte with its own bit at the given place.
fn byte_masks(words: vec4<u32>, places: vec4<u32>) -> vec4<u32> {
    return ((words >> places) & vec4(ONES)) * 255u;
}

// Takes the bits of `b` where the mask is set, and those of `a` elsewhere.
fn blend(a: vec4<u32>, b: vec4<u32>, mask: vec4<u32>) -> vec4<u32> {
    return a ^ ((a ^ b) & mask);
}

// Gives each byte one of four entries. The masks are the two bits of its index.
fn look_up(entries: vec4<u32>, low: vec4<u32>, high: vec4<u32>) -> vec4<u32> {
    let table = entries * ONES;
    return blend(blend(table.xxxx, table.yyyy, low), blend(table.zzzz, table.wwww, low), high);
}

// Gives each of the 16 nibbles of two words a byte of its own, in order.
fn spread_nibbles(words: vec2<u32>) -> vec4<u32> {
    let halves = (words.xxyy >> vec4(0u, 16u, 0u, 16u)) & vec4(0xffffu);
    let pairs = (halves | (halves << vec4(8u))) & vec4(0x00ff00ffu);
    return (pairs | (pairs << vec4(4u))) & vec4(0x0f0f0f0fu);
}

// Subtracts the bytes of `b` from those of `a`. All are below 128, so that no byte borrows from the next.
fn subtract_bytes(a: vec4<u32>, b: vec4<u32>) -> vec4<u32> {
    return ((a | vec4(128u * ONES)) - b) ^ vec4(128u * ONES);
}
