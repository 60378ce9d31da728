// The sum over a workgroup of 64 threads, through workgroup memory.

struct Thread {
    @builtin(local_invocation_index) index: u32,
}

var<workgroup> partial_sums: array<vec4<f32>, 64>;

fn workgroup_sum(sums: vec4<f32>, thread: Thread) -> vec4<f32> {
    partial_sums[thread.index] = sums;
    for (var distance = 32u; distance > 0u; distance /= 2u) {
        workgroupBarrier();
        if thread.index < distance {
            partial_sums[thread.index] += partial_sums[thread.index + distance];
        }
    }
    workgroupBarrier();
    return partial_sums[0];
}
