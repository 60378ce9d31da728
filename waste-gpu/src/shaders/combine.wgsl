// Sums the weighted outputs of each token's experts, in routing order. A thread takes one column of one token.

// `records.rs` describes the fields.
struct Combination {
    choices: u32,
    top_k: u32,
    cols: u32,
    output: u32,
}

@group(0) @binding(0) var<storage, read> job: Combination;
@group(0) @binding(1) var<storage, read> table: array<u32>;
@group(0) @binding(4) var<storage, read> input: array<f32>;
@group(0) @binding(5) var<storage, read_write> output: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) place: vec3<u32>) {
    let col = place.x;
    let token = place.y;
    if col >= job.cols {
        return;
    }
    var sum = 0.0;
    for (var choice = token * job.top_k; choice < (token + 1u) * job.top_k; choice++) {
        let at = job.choices + 2u * choice;
        sum = fma(bitcast<f32>(table[at + 1u]), input[table[at] * job.cols + col], sum);
    }
    output[job.output + token * job.cols + col] = sum;
}
