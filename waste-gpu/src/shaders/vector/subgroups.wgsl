// The sum over a workgroup of 64 threads, with subgroup operations.

struct Thread {
    @builtin(local_invocation_index) index: u32,
    @builtin(subgroup_invocation_id) lane: u32,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(num_subgroups) subgroups: u32,
}

var<workgroup> partial_sums: array<vec4<f32>, 64>;

fn workgroup_sum(sums: vec4<f32>, thread: Thread) -> vec4<f32> {
    let of_subgroup = subgroupAdd(sums);
    if thread.lane == 0u {
        partial_sums[thread.subgroup] = of_subgroup;
    }
    workgroupBarrier();
    var totals = vec4(0.0);
    for (var subgroup = 0u; subgroup < thread.subgroups; subgroup++) {
        totals += partial_sums[subgroup];
    }
    return totals;
}
