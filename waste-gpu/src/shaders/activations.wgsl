// The ways to join an expert's gate and up projection. `waste_kernels::Activation` defines them.

// A GPU may give anything for a result that overflows, so the arguments are bounded.
fn sigmoid(x: vec4<f32>) -> vec4<f32> {
    return 1.0 / (1.0 + exp(min(-x, vec4(80.0))));
}

fn bounded(x: vec4<f32>, bound: f32) -> vec4<f32> {
    let y = clamp(x / bound, vec4(-15.0), vec4(15.0));
    let s = y * y;
    // The built-in function may cancel near zero, where the series is exact.
    let series = y + y * s * (-1.0 / 3.0 + s * (2.0 / 15.0 + s * (-17.0 / 315.0 + s * (62.0 / 2835.0))));
    return bound * select(tanh(y), series, s < vec4(0.09));
}

fn is_nan(x: vec4<f32>) -> vec4<bool> {
    return bitcast<vec4<u32>>(abs(x)) > vec4(0x7f800000u);
}

fn activate(kind: u32, first: f32, second: f32, gate: vec4<f32>, up: vec4<f32>) -> vec4<f32> {
    let limited_gate = min(gate, vec4(second));
    let limited_up = clamp(up, vec4(-second), vec4(second));
    var joined = gate * sigmoid(gate) * up;
    if kind == SITU {
        joined = bounded(gate, first) * sigmoid(gate) * up;
    } else if kind == BOUNDED_SITU {
        joined = bounded(gate, first) * sigmoid(gate) * bounded(up, second);
    } else if kind == CLAMPED_SWIGLU {
        joined = limited_gate * sigmoid(first * limited_gate) * (limited_up + 1.0);
    } else if kind == CLAMPED_SILU {
        joined = limited_gate * sigmoid(limited_gate) * limited_up;
    }
    // A bound may hide NaN, which has to show in the layer's output.
    return select(select(joined, up, is_nan(up)), gate, is_nan(gate));
}
