//! Which columns of an expert's down matrix must be kept most exactly.
//!
//! A few neurons of a trained model give the first token an activation thousands of times the usual
//! size, and all later attention depends on the result. An error in their columns is magnified as
//! much. They can be found from the weights alone: their gate and up rows are long, and nearly
//! parallel. An activation that is clamped allows no such neuron.

use rayon::prelude::*;
use waste_format::Model;
use waste_format::model::Activation;

use crate::Result;
use crate::encode::Expert;
use crate::encode::calibrate::median;

/// A neuron counts as ordinary up to this many times the median peak. Below that, a higher peak
/// goes with a neuron that fires less often, and favouring it does harm.
const ORDINARY_PEAK: f32 = 3.0;
/// The highest importance. With more, a column could get no more exact than the codebooks allow.
const MAX_IMPORTANCE: f32 = 64.0;
/// The median peak is estimated from about this many neurons.
const SAMPLED_NEURONS: usize = 256;

/// The importance of each neuron, which is 1 for nearly all of them.
pub(crate) fn neuron_importance(model: &Model, [gate, up, _]: &Expert) -> Result<Vec<f32>> {
    let (width, inner) = (model.moe().width, model.moe().inner);
    if matches!(model.activation, Activation::ClampedSwiglu { .. }) {
        return Ok(vec![1.0; inner]);
    }
    let neuron = |n| Ok(peak(&gate.decode(n * width, width)?, &up.decode(n * width, width)?));
    Ok(from_peaks(&(0..inner).into_par_iter().map(neuron).collect::<Result<Vec<_>>>()?))
}

/// As [`neuron_importance`], but it reads few of the weights. `sizes` are in proportion to the length of
/// each neuron's gate row times that of its up row.
pub(crate) fn neuron_importance_by_size(
    model: &Model,
    [gate, up, _]: &Expert,
    sizes: &[f32],
) -> Result<Vec<f32>> {
    if matches!(model.activation, Activation::ClampedSwiglu { .. }) {
        return Ok(vec![1.0; sizes.len()]);
    }
    let width = model.moe().width;
    let neuron = |n| Ok(peak(&gate.decode(n * width, width)?, &up.decode(n * width, width)?));
    let sample = (0..sizes.len()).into_par_iter().step_by(sizes.len().div_ceil(SAMPLED_NEURONS));
    let typical = median(sample.map(neuron).collect::<Result<Vec<_>>>()?);
    // A peak is at most twice the product of the lengths, so a smaller neuron cannot stand out.
    let least = 0.45 * ORDINARY_PEAK * median(sizes.to_vec());
    let of_neuron =
        |(n, &size)| Ok(if size > least { importance(neuron(n)?, typical) } else { 1.0 });
    sizes.par_iter().enumerate().map(of_neuron).collect()
}

/// Twice the largest `|(gate · x)(up · x)|` over inputs of length 1.
fn peak(gate: &[f32], up: &[f32]) -> f32 {
    let dot = |a: &[f32], b: &[f32]| {
        let mut sums = [0.0; 8];
        for (a, b) in a.as_chunks::<8>().0.iter().zip(b.as_chunks::<8>().0) {
            sums = std::array::from_fn(|j| sums[j] + a[j] * b[j]);
        }
        sums.iter().sum::<f32>()
    };
    dot(gate, gate).sqrt() * dot(up, up).sqrt() + dot(gate, up).abs()
}

fn from_peaks(peaks: &[f32]) -> Vec<f32> {
    let typical = median(peaks.to_vec());
    peaks.iter().map(|&peak| importance(peak, typical)).collect()
}

fn importance(peak: f32, typical: f32) -> f32 {
    match peak / (ORDINARY_PEAK * typical) {
        excess if excess > 1.0 && typical > 0.0 => {
            (0..8).fold(1.0, |w, _| w * excess).min(MAX_IMPORTANCE)
        }
        _ => 1.0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_neurons_far_above_the_median_stand_out() {
        let axis =
            |j: usize, length: f32| std::array::from_fn::<_, 8, _>(|i| f32::from(i == j) * length);
        let (crossed, opposed) =
            (peak(&axis(0, 1.0), &axis(1, 1.0)), peak(&axis(0, 2.0), &axis(0, -2.0)));
        assert_eq!((crossed, opposed), (1.0, 8.0));
        assert_eq!(
            from_peaks(&[1.0, 0.0, opposed, 1.0, 2.9]),
            [1.0, 1.0, MAX_IMPORTANCE, 1.0, 1.0]
        );
        assert_eq!(from_peaks(&[0.0, 0.0, 5.0]), [1.0; 3]);
    }
}
