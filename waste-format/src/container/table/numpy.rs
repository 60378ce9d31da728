//! The numbers of NumPy's `default_rng(seed).integers(bound)`, which Engram's multipliers are.

const PCG_MULTIPLIER: u128 = 0x2360_ED05_1FC6_5DA4_4385_DF64_9FCC_F645;

/// PCG64, with its XSL-RR output.
pub(super) struct Generator {
    state: u128,
    increment: u128,
}

impl Generator {
    pub fn new(seed: u32) -> Self {
        let words = seed_sequence(seed).map(u128::from);
        // Pairs of words are little-endian, and of two pairs the first is the high half.
        let wide = |w: &[u128]| (w[0] | w[1] << 32) << 64 | w[2] | w[3] << 32;
        let increment = wide(&words[4..]) << 1 | 1;
        let mut generator = Self { state: increment.wrapping_add(wide(&words[..4])), increment };
        generator.next();
        generator
    }

    fn next(&mut self) -> u64 {
        self.state = self.state.wrapping_mul(PCG_MULTIPLIER).wrapping_add(self.increment);
        ((self.state >> 64) as u64 ^ self.state as u64).rotate_right((self.state >> 122) as u32)
    }

    /// Lemire's unbiased draw. NumPy draws in another way for a `bound` of up to 32 bits.
    pub fn below(&mut self, bound: u64) -> u64 {
        debug_assert!(bound > 1 << 32);
        loop {
            let product = u128::from(self.next()) * u128::from(bound);
            if product as u64 >= bound.wrapping_neg() % bound {
                return (product >> 64) as u64;
            }
        }
    }
}

/// The first words that `SeedSequence(seed)` generates.
fn seed_sequence(seed: u32) -> [u32; 8] {
    let mut hash = running_hash(0x43B0_D7E5, 0x931E_8875);
    let mut pool = [seed, 0, 0, 0].map(&mut hash);
    for from in 0..pool.len() {
        for to in (0..pool.len()).filter(|&to| to != from) {
            let other = hash(pool[from]).wrapping_mul(0x4973_F715);
            pool[to] = fold(pool[to].wrapping_mul(0xCA01_F9DD).wrapping_sub(other));
        }
    }
    let mut hash = running_hash(0x8B51_F9DD, 0x58F3_8DED);
    std::array::from_fn(|index| hash(pool[index % pool.len()]))
}

/// A hash whose `key` is multiplied by `step` at every call.
fn running_hash(mut key: u32, step: u32) -> impl FnMut(u32) -> u32 {
    move |value| {
        let keyed = value ^ key;
        key = key.wrapping_mul(step);
        fold(keyed.wrapping_mul(key))
    }
}

fn fold(value: u32) -> u32 {
    value ^ value >> 16
}
