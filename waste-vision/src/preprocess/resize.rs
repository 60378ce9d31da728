//! Shrinking with an antialiased bicubic filter, to the bit as Pillow does it on 8-bit data.
//!
//! The model was trained on these very values, and resizing crates round differently.

use super::decode::Pixels;

type Rgba = [u8; 4];

/// The number of fractional bits in a fixed-point weight.
const SHIFT: u32 = 22;

/// A filter that shrinks one line. For each output pixel it has the first input pixel that
/// contributes, and the weights from that one on.
struct Filter(Vec<(usize, Vec<i32>)>);

fn cubic(x: f64) -> f64 {
    match x.abs() {
        t @ ..1.0 => (1.5 * t - 2.5) * t * t + 1.0,
        t @ ..2.0 => (((t - 5.0) * t + 8.0) * t - 4.0) * -0.5,
        _ => 0.0,
    }
}

impl Filter {
    fn new(from: usize, to: usize) -> Self {
        let scale = from as f64 / to as f64;
        let taps = |index: usize| {
            let centre = (index as f64 + 0.5) * scale;
            let [first, end] = [-2.0, 2.0].map(|reach| (centre + reach * scale + 0.5) as usize);
            let weights = (first..end.min(from)).map(|i| cubic((i as f64 + 0.5 - centre) / scale));
            let sum: f64 = weights.clone().sum();
            (
                first,
                weights
                    .map(|weight| (weight / sum * f64::from(1 << SHIFT)).round() as i32)
                    .collect(),
            )
        };
        Self((0..to).map(taps).collect())
    }

    fn apply<'a>(&self, line: &[Rgba], out: impl Iterator<Item = &'a mut Rgba>) {
        for ((first, weights), out) in self.0.iter().zip(out) {
            let mut sums = [1 << (SHIFT - 1); 4];
            for (pixel, weight) in line[*first..].iter().zip(weights) {
                sums = std::array::from_fn(|c| sums[c] + weight * i32::from(pixel[c]));
            }
            *out = sums.map(|sum: i32| (sum >> SHIFT).clamp(0, 255) as u8);
        }
    }
}

/// The axis that is shrunk first.
fn first_axis(from: [usize; 2], to: [usize; 2]) -> usize {
    usize::from(from[1] - to[1] > 2 * (from[0] - to[0]))
}

/// The memory that [`resize`] takes.
pub(crate) fn bytes(from: [usize; 2], to: [usize; 2]) -> u64 {
    let axis = first_axis(from, to);
    (4 * (to[axis] * from[1 - axis] + to[0] * to[1]) + 96 * (from[0] + from[1])) as u64
}

/// Returns the image's pixels, row by row, at the size `to`, which must be no larger on either
/// side.
pub(crate) fn resize(image: &Pixels, to: [usize; 2]) -> Vec<Rgba> {
    let (from, mut out) = (image.size(), vec![[0; 4]; to[0] * to[1]]);
    if from == to {
        out.chunks_mut(to[0]).enumerate().for_each(|(row, out)| image.line(0, row, out));
        return out;
    }
    // Colours are weighted by their alpha, so that what is invisible does not bleed.
    let (axis, other) = (first_axis(from, to), 1 - first_axis(from, to));
    let (mut line, mut across) = (vec![[0; 4]; from[axis]], vec![[0; 4]; to[axis] * from[other]]);
    let filter = Filter::new(from[axis], to[axis]);
    for number in 0..from[other] {
        image.line(axis, number, &mut line);
        for [colours @ .., alpha] in line.iter_mut().filter(|pixel| pixel[3] < 255) {
            let products = colours.map(|colour| u32::from(colour) * u32::from(*alpha) + 128);
            *colours = products.map(|product| ((product + (product >> 8)) >> 8) as u8);
        }
        filter.apply(&line, across[number..].iter_mut().step_by(from[other]));
    }
    let (filter, steps) = (Filter::new(from[other], to[other]), [1, to[0]]);
    for (number, line) in across.chunks(from[other]).enumerate() {
        filter.apply(line, out[number * steps[axis]..].iter_mut().step_by(steps[other]));
    }
    for [colours @ .., alpha] in out.iter_mut().filter(|pixel| (1..255).contains(&pixel[3])) {
        *colours =
            colours.map(|colour| (255 * u32::from(colour) / u32::from(*alpha)).min(255) as u8);
    }
    out
}
