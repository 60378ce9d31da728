// Turns rows of floats into the operand of a product. It joins a gate and an up projection, rotates
// the result and rounds it to bytes, each if it is asked to.
//
// A workgroup takes a span of 1,024 columns of one row, and a thread four of them. Rows are padded
// with zeros to whole runs of 128 columns. A packed run is eight vectors of bytes and one of scales.

// `records.rs` describes the fields.
struct Preparation {
    cols: u32,
    input: u32,
    up: u32,
    activation: u32,
    first_constant: f32,
    second_constant: f32,
    is_rotated: u32,
    factors: u32,
    is_packed: u32,
    output: u32,
    output_words: u32,
}

@group(0) @binding(0) var<storage, read> job: Preparation;
@group(0) @binding(1) var<storage, read> table: array<u32>;
@group(0) @binding(2) var<storage, read> words: array<u32>;
@group(0) @binding(4) var<storage, read> input: array<f32>;
@group(0) @binding(5) var<storage, read_write> output: array<u32>;

var<workgroup> span: array<vec4<f32>, 256>;
var<workgroup> peaks: array<u32, 256>;

fn load_four(start: u32, cols: vec4<u32>) -> vec4<f32> {
    let at = start + cols;
    return vec4(input[at.x], input[at.y], input[at.z], input[at.w]);
}

fn load_factors(start: u32, cols: vec4<u32>) -> vec4<f32> {
    let at = start / 4u + cols / 2u;
    return vec4(
        widen_half(words[at.x], cols.x),
        widen_half(words[at.y], cols.y),
        widen_half(words[at.z], cols.z),
        widen_half(words[at.w], cols.w),
    );
}

// Multiplies the span by the Hadamard matrices of its blocks, whose sizes are the binary digits of its
// length. So an aligned group of threads lies in one block just if it ends within `threads`.
fn transform(x: vec4<f32>, thread: u32, threads: u32) -> vec4<f32> {
    let pairs = vec4(x.x + x.y, x.x - x.y, x.z + x.w, x.z - x.w);
    var y = vec4(pairs.xy + pairs.zw, pairs.xy - pairs.zw);
    var size = 4.0;
    for (var distance = 1u; distance < 256u; distance *= 2u) {
        span[thread] = y;
        workgroupBarrier();
        if (thread | (2u * distance - 1u)) < threads {
            y = span[thread ^ distance] + select(y, -y, (thread & distance) != 0u);
            size *= 2.0;
        }
        workgroupBarrier();
    }
    return y * inverseSqrt(size);
}

// The largest magnitude in the thread's block. As bits, NaN counts as the largest, and so reaches the scale.
fn block_peak(x: vec4<f32>, thread: u32) -> f32 {
    let bits = bitcast<vec4<u32>>(x) & vec4(0x7fffffffu);
    peaks[thread] = max(max(bits.x, bits.y), max(bits.z, bits.w));
    workgroupBarrier();
    var peak = 0u;
    for (var other = 0u; other < 8u; other++) {
        peak = max(peak, peaks[thread ^ other]);
    }
    return bitcast<f32>(peak);
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let first = 1024u * group.x + 4u * thread;
    let wanted = first + vec4(0u, 1u, 2u, 3u);
    let cols = min(wanted, vec4(job.cols - 1u));
    var x = load_four(job.input + group.y * job.cols, cols);
    if job.up != ABSENT {
        let up = load_four(job.up + group.y * job.cols, cols);
        x = activate(job.activation, job.first_constant, job.second_constant, x, up);
    }
    if job.factors != ABSENT {
        x *= load_factors(table[job.factors + group.y], cols);
    }
    x = select(vec4(0.0), x, cols == wanted);
    if job.is_rotated != 0u {
        let signs = (vec4(SIGNS[thread / 8u]) >> (wanted % 32u)) & vec4(1u);
        let threads = min((job.cols + 31u) / 32u * 8u - 256u * group.x, 256u);
        x = transform(select(x, -x, signs == vec4(1u)), thread, threads);
    }

    let row = job.output + group.y * job.output_words;
    let is_stored = first / 128u * 128u < job.cols;
    if job.is_packed != 0u {
        let peak = block_peak(x, thread);
        let inverse = select(0.0, 127.0 / peak, peak > 1e-30);
        let run = row + first / 128u * 36u;
        if is_stored {
            output[run + thread % 32u] = pack4xI8(vec4<i32>(round(x * inverse)));
        }
        if is_stored && thread % 8u == 0u {
            output[run + 32u + thread % 32u / 8u] = bitcast<u32>(peak / 127.0);
        }
    } else if is_stored {
        output[row + first] = bitcast<u32>(x.x);
        output[row + first + 1u] = bitcast<u32>(x.y);
        output[row + first + 2u] = bitcast<u32>(x.z);
        output[row + first + 3u] = bitcast<u32>(x.w);
    }
}
