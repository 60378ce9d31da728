//! Compressed attention against its equations, from the projections to the outputs.

use waste_attn::{
    Compressed, CompressedInputs, Compressor, CompressorShape, Rope, RowCache, RowWindow, Sparsity,
};
use waste_kernels::{Backend, KvBits};

use super::rows::rounded;
use super::{attend, check, dot, engine, noise, wide};

const HEADS: usize = 3;
const WIDTH: usize = 24;
const ROTATED: usize = 8;
const EPSILON: f32 = 1e-3;
/// The most entries that a token chooses.
const TOP: usize = 4;

#[derive(Clone, Copy, Debug)]
struct Case {
    ratio: usize,
    overlaps: bool,
    window: usize,
    /// Whether tokens choose among the entries, and queries are normalised.
    chooses: bool,
    /// The position of the first token. Every row and projection before it is zero.
    start: usize,
    tokens: usize,
    step: usize,
    /// The widths that are checked besides 32 bits.
    narrow: &'static [KvBits],
}

struct Data {
    q: Vec<f32>,
    kv: Vec<f32>,
    values: Vec<f32>,
    gates: Vec<f32>,
    bias: Vec<f32>,
    norm: Vec<f32>,
    sinks: Vec<f32>,
}

/// The rotated rows of the tokens, and the entries from [`Case::first_entry`] on.
struct Rows {
    tokens: Vec<f32>,
    entries: Vec<f32>,
}

/// Turns the last channels in neighbouring pairs. Angles are rounded to f32, as in training.
fn turned(mut x: Vec<f64>, position: f32) -> Vec<f64> {
    for (pair, x) in x[WIDTH - ROTATED..].chunks_mut(2).enumerate() {
        let speed = 1e4f32.powf(2.0 * pair as f32 / ROTATED as f32).recip();
        let (sin, cos) = f64::from(position * speed).sin_cos();
        (x[0], x[1]) = (x[0] * cos - x[1] * sin, x[1] * cos + x[0] * sin);
    }
    x
}

fn unit_rms(x: Vec<f64>) -> Vec<f64> {
    let rms = (dot(&x, &x) / x.len() as f64 + f64::from(EPSILON)).sqrt();
    x.iter().map(|x| x / rms).collect()
}

impl Case {
    fn input_width(self) -> usize {
        if self.overlaps { 2 * WIDTH } else { WIDTH }
    }

    fn entries_seen(self, position: usize) -> Vec<usize> {
        let complete = (position + 1) / self.ratio;
        match self.chooses {
            true => (complete.saturating_sub(6)..complete)
                .filter(|j| !(j + position).is_multiple_of(3))
                .collect(),
            false => (0..complete).collect(),
        }
    }

    fn entry(self, data: &Data, j: usize) -> Vec<f64> {
        let (r, input) = (self.ratio, self.input_width());
        if (j + 1) * r <= self.start {
            return vec![0.0; WIDTH];
        }
        let own = (j * r..(j + 1) * r).map(|t| (t, input - WIDTH));
        let before = (j.saturating_sub(1) * r..j * r).filter(|_| self.overlaps).map(|t| (t, 0));
        let channel = |c: usize| {
            let term = |(t, half): (usize, usize)| match t.checked_sub(self.start) {
                Some(token) => {
                    let (at, bias) =
                        (token * input + half + c, data.bias[t % r * input + half + c]);
                    (f64::from(data.gates[at] + bias), vec![f64::from(data.values[at])])
                }
                None => (0.0, vec![0.0]),
            };
            let (gates, values): (Vec<_>, Vec<_>) =
                own.clone().chain(before.clone()).map(term).unzip();
            attend(&gates, &values)[0]
        };
        let pooled = unit_rms((0..WIDTH).map(channel).collect());
        turned(pooled.iter().zip(wide(&data.norm)).map(|(x, w)| x * w).collect(), (j * r) as f32)
    }

    /// The first entry that any token sees.
    fn first_entry(self) -> usize {
        (self.start / self.ratio).saturating_sub(6)
    }

    fn exact_rows(self, data: &Data) -> Rows {
        let tokens = data.kv.chunks(WIDTH).zip(self.start..);
        let tokens = tokens.flat_map(|(kv, t)| turned(wide(kv), t as f32));
        let entries = self.first_entry()..(self.start + self.tokens) / self.ratio;
        let entries = entries.flat_map(|j| self.entry(data, j));
        Rows {
            tokens: tokens.map(|x| x as f32).collect(),
            entries: entries.map(|x| x as f32).collect(),
        }
    }

    fn definition(self, data: &Data, stored: &Rows) -> Vec<f64> {
        let entry = |j: usize| wide(&stored.entries[(j - self.first_entry()) * WIDTH..][..WIDTH]);
        let row = |t: usize| match t.checked_sub(self.start) {
            Some(token) => wide(&stored.tokens[token * WIDTH..][..WIDTH]),
            None => vec![0.0; WIDTH],
        };
        let mut out = Vec::new();
        for (t, q) in (self.start..).zip(data.q.chunks(HEADS * WIDTH)) {
            let mut rows: Vec<_> = ((t + 1).saturating_sub(self.window)..=t).map(row).collect();
            rows.extend(self.entries_seen(t).into_iter().map(entry));
            rows.push(vec![0.0; WIDTH]);
            for (q, &sink) in q.chunks(WIDTH).zip(&data.sinks) {
                let q = turned(if self.chooses { unit_rms(wide(q)) } else { wide(q) }, t as f32);
                let mut scores: Vec<_> =
                    rows.iter().map(|k| dot(&q, k) / (WIDTH as f64).sqrt()).collect();
                scores[rows.len() - 1] = sink.into();
                out.extend(turned(attend(&scores, &rows), -(t as f32)));
            }
        }
        out
    }

    /// How many entries the token chooses, and then those.
    fn choice(self, position: usize) -> Vec<u32> {
        let mut row = self.entries_seen(position);
        row.insert(0, row.len());
        row.resize(1 + TOP, 0);
        row.into_iter().map(|number| number as u32).collect()
    }

    /// Gives the outputs, and the rows as they were before they were stored.
    fn run(self, backend: Backend, bits: KvBits, data: &Data, step: usize) -> (Vec<f32>, Rows) {
        let Self { ratio, start, tokens, .. } = self;
        let core =
            Compressed::new(HEADS, WIDTH, self.window, Rope::new(ROTATED, 1e4).interleaved());
        let core = if self.chooses { core.with_query_norm(EPSILON) } else { core };
        let core = core.with_sinks(data.sinks.clone());
        let mut shape = CompressorShape::new(WIDTH, ratio);
        shape.overlaps = self.overlaps;
        let compressor = Compressor::new(shape, data.norm.clone(), EPSILON);
        let compressor = compressor.with_position_bias(data.bias.clone());

        let zeros = |width, window, bits| {
            let mut rows = RowWindow::new(width, window, start + tokens, bits).unwrap();
            rows.restore_stored(start, bits, |_| Ok::<_, ()>(())).unwrap();
            rows
        };
        let mut window = zeros(WIDTH, self.window - 1, bits);
        let mut unfinished = zeros(2 * shape.input_width(), shape.reach() - 1, KvBits::F32);
        let mut entries = RowCache::new(WIDTH, ratio, start + tokens, bits).unwrap();
        entries.extend(start, &vec![0.0; start / ratio * WIDTH]);
        let mut made = vec![0.0; (start / ratio - self.first_entry()) * WIDTH];

        let engine = &mut engine(backend, core.worker_floats(), 0);
        let mut scratch = vec![f32::NAN; core.scratch_floats(tokens)];
        let (mut q, mut kv, mut gates) = (data.q.clone(), data.kv.clone(), data.gates.clone());
        for first in (0..tokens).step_by(step) {
            let end = tokens.min(first + step);
            let floats = |width: usize| first * width..end * width;
            let added = entries.next_rows(end - first);
            let rows = &mut vec![0.0; added.len() * WIDTH];
            let values = &data.values[floats(shape.input_width())];
            if shape.reach() == 1 {
                compressor.compress_singles(engine, values, rows);
            } else {
                let gates = &mut gates[floats(shape.input_width())];
                compressor.compress(engine, &mut unfinished, values, gates, rows);
            }
            core.rotate(engine, rows, 1, WIDTH, |row| (added.start + row) * ratio);
            entries.extend(end - first, rows);
            made.append(rows);
            let positions = (start + first..start + end).filter(|_| self.chooses);
            let chosen: Vec<u32> = positions.flat_map(|position| self.choice(position)).collect();
            let inputs = CompressedInputs {
                q: &mut q[floats(HEADS * WIDTH)],
                kv: &mut kv[floats(WIDTH)],
                entries: Some(&entries),
                chosen: self.chooses.then(|| Sparsity::new(ratio, TOP).chosen(&chosen)),
            };
            core.attend(engine, &mut window, inputs, &mut scratch);
        }
        (q, Rows { tokens: kv, entries: made })
    }

    fn check(self) {
        let (seed, input) = (&mut (self.ratio as u64), self.input_width());
        let data = Data {
            q: noise(self.tokens * HEADS * WIDTH, seed),
            kv: noise(self.tokens * WIDTH, seed),
            values: noise(self.tokens * input, seed),
            gates: noise(self.tokens * input, seed).iter().map(|gate| 4.0 * gate).collect(),
            bias: noise(self.ratio * input, seed),
            norm: noise(WIDTH, seed),
            sinks: noise(HEADS, seed),
        };
        let exact = self.definition(&data, &self.exact_rows(&data));
        for backend in Backend::available() {
            check(&exact, self.step, |step| self.run(backend, KvBits::F32, &data, step).0);
            for &bits in self.narrow {
                // The last bit of a row may decide how it rounds, so these are the back end's own rows.
                let Rows { tokens, entries } = self.run(backend, KvBits::F32, &data, self.tokens).1;
                let [tokens, entries] = [tokens, entries].map(|rows| rounded(bits, &rows, WIDTH));
                let expected = self.definition(&data, &Rows { tokens, entries });
                check(&expected, self.step, |step| self.run(backend, bits, &data, step).0);
            }
        }
    }
}

const PLAIN: Case = Case {
    ratio: 2,
    overlaps: false,
    window: 5,
    chooses: false,
    start: 0,
    tokens: 40,
    step: 1,
    narrow: &[],
};
const NARROW: &[KvBits] = &[KvBits::F16, KvBits::I8];

#[test]
fn blocks_of_128_are_pooled_across_calls_that_end_inside_them() {
    for step in [1, 50, 129] {
        Case { ratio: 128, window: 20, tokens: 270, step, ..PLAIN }.check();
    }
}

#[test]
fn overlapping_blocks_take_the_first_half_of_the_block_before() {
    for (step, chooses) in [(1, true), (3, false), (7, true)] {
        Case { ratio: 4, overlaps: true, chooses, step, narrow: NARROW, ..PLAIN }.check();
    }
}

#[test]
fn entries_of_one_or_two_positions_may_overlap_the_window() {
    Case { ratio: 1, window: 30, tokens: 210, step: 97, ..PLAIN }.check();
    Case { window: 1, chooses: true, step: 3, ..PLAIN }.check();
}

#[test]
fn a_long_call_sees_its_own_rows_as_rounded() {
    Case { ratio: 4, chooses: true, tokens: 100, step: 33, narrow: &[KvBits::I8], ..PLAIN }.check();
}

#[test]
fn positions_near_a_million_keep_their_blocks_and_angles() {
    for (ratio, overlaps) in [(4, true), (128, false)] {
        Case { ratio, overlaps, chooses: true, start: 1_048_309, tokens: 150, step: 7, ..PLAIN }
            .check();
    }
}
