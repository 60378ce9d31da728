//! Rotary position embeddings (RoPE) in two dimensions.

/// The rotations of the patches of one image. Of each four channels of a head, the first two rotate
/// with the patch's column and the last two with its row.
pub(crate) struct Rope {
    head_dim: usize,
    /// The number of patches in a row of the image.
    across: usize,
    /// For each column or row and each frequency, the sine and the cosine of the angle.
    sin_cos: Vec<(f32, f32)>,
}

impl Rope {
    /// `grid` is the number of patches across and down.
    pub fn new(head_dim: usize, grid: [usize; 2]) -> Self {
        let d = head_dim;
        let angle = |at: usize| {
            let (place, i) = (at / (d / 4), at % (d / 4));
            (place as f32 * 10_000f32.powf(4.0 * i as f32 / d as f32).recip()).sin_cos()
        };
        let sin_cos = (0..grid[0].max(grid[1]) * (d / 4)).map(angle).collect();
        Self { head_dim, across: grid[0], sin_cos }
    }

    /// Rotates every head of one patch's queries and keys, in place.
    pub fn rotate(&self, patch: usize, heads: &mut [f32]) {
        let (d, places) = (self.head_dim, [patch % self.across, patch / self.across]);
        let [by_column, by_row] = places.map(|place| &self.sin_cos[place * d / 4..][..d / 4]);
        let rotate = |a, b, (sin, cos): (f32, f32)| [a * cos - b * sin, a * sin + b * cos];
        for head in heads.chunks_mut(d) {
            let fours = head.as_chunks_mut().0.iter_mut();
            for (four, (&column, &row)) in fours.zip(by_column.iter().zip(by_row)) {
                let [a, b, c, e] = *four;
                let ([a, b], [c, e]) = (rotate(a, b, column), rotate(c, e, row));
                *four = [a, b, c, e];
            }
        }
    }
}
