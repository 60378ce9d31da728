//! Choosing the widths that give the least error within a size on disk.
//!
//! The errors of matrices add up nearly linearly, and each bit leaves a quarter of a matrix's error.
//! The experts therefore start at 2 bits, and each further bit goes where it removes the most.
//!
//! The shares of the error were measured on Granite. A conversion is resumed only if it is given the
//! same widths again, so changing a constant here costs users their unfinished work.

use crate::{
    ExpertFormat, FieldError, Manifest, Model, PAGE, Part, RecordLayout, Settings, Storage, Trellis,
};

/// The shares of the gate, up and down matrices in the error of the experts.
const PART_SHARES: [f64; 3] = [0.24, 0.38, 0.38];
/// How much more the error of the first and last layers counts than that of the middle one. With this
/// spread, every matrix has 3 bits before any has 4, which keeps records alike in size.
const END_WEIGHT: f64 = 2.0;
/// The error of a 4-bit trunk, where that of 3-bit experts is 1.
const FOUR_BIT_TRUNK_ERROR: f64 = 0.6;

/// The room for the tokenizer, for each token. The largest take about 140 bytes.
const TOKEN_BYTES: usize = 160;
/// The room for the manifest's entry of a tensor.
const ENTRY_BYTES: usize = 320;
/// The room for a checksum in the manifest and a line in the hotlist, for each expert.
const EXPERT_BYTES: usize = 24;
/// The room for the config, the chat template and the other small files.
const SMALL_FILES_BYTES: usize = 256 << 10;

/// One more bit for one of the three matrices of every expert in a bank.
struct Upgrade {
    bank: usize,
    part: Part,
    /// The error that it removes, where that of 3-bit experts is 1.
    gain: f64,
}

impl Manifest {
    /// The size that the container's folder is expected to stay within: its
    /// [weights](Self::disk_bytes), and a margin for the manifest and the side files.
    pub fn folder_bytes(&self) -> u64 {
        let banks = self.banks.len() * (PAGE + EXPERT_BYTES * self.model().moe().experts);
        let lists = TOKEN_BYTES * self.model().vocab + ENTRY_BYTES * self.trunk.len();
        self.disk_bytes() + (banks + lists + SMALL_FILES_BYTES) as u64
    }

    /// The manifest with the least error whose [folder](Self::folder_bytes) takes at most `size`
    /// bytes. **If there is none, it is the smallest one.**
    ///
    /// The experts are in trellis codes, whatever `settings` say. The trunk has 4 or 8 bits, unless
    /// they name its storage.
    pub fn fit(model: &Model, settings: &Settings, size: u64) -> Result<Self, FieldError> {
        let settings = settings.with_experts(ExpertFormat::Trellis(Trellis::T2));
        let trunks = match settings.trunk {
            Some(given) => vec![(given, 0.0)],
            None => vec![(Storage::Q8G, 0.0), (settings.four_bit_trunk(), FOUR_BIT_TRUNK_ERROR)],
        };
        let mut candidates = Vec::new();
        for (trunk, trunk_error) in trunks {
            let (manifest, gain) =
                Self::predict(model, &settings.with_trunk(trunk))?.widen(size)?;
            candidates.push((
                manifest.folder_bytes().saturating_sub(size),
                trunk_error - gain,
                manifest,
            ));
        }
        let best = candidates.into_iter().min_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
        Ok(best.expect("there is a trunk").2)
    }

    /// Upgrades these 2-bit experts as far as `size` allows, and also returns the error that this removes.
    fn widen(&self, size: u64) -> Result<(Self, f64), FieldError> {
        let model = self.model();
        let code = |bits| Trellis::new(bits).expect("a matrix is upgraded at most twice");
        let bank_bytes = |bits| {
            let layout = RecordLayout::new(model, ExpertFormat::Trellis(code(bits)))?;
            Ok::<_, FieldError>((model.moe().experts * layout.record_bytes()) as u64)
        };
        let mut widths = vec![[2; 3]; self.banks.len()];
        let (mut bytes, mut gain) = (self.folder_bytes(), 0.0);
        for upgrade in upgrades(self.banks.len()) {
            let mut wider = widths[upgrade.bank];
            wider[upgrade.part as usize] += 1;
            bytes += bank_bytes(wider)? - bank_bytes(widths[upgrade.bank])?;
            if bytes > size {
                break;
            }
            widths[upgrade.bank] = wider;
            gain += upgrade.gain;
        }
        Ok((self.with_widths(|bank| code(widths[bank]))?, gain))
    }
}

/// Every upgrade of this many banks, the best first. All matrices have as many weights, so all upgrades
/// cost the same.
fn upgrades(banks: usize) -> Vec<Upgrade> {
    let mut all = Vec::new();
    for bank in 0..banks {
        let from_middle = (2 * bank + 1).abs_diff(banks) as f64 / banks as f64;
        let weight = 1.0 + (END_WEIGHT - 1.0) * from_middle * from_middle;
        let share = weight / (banks as f64 * (END_WEIGHT + 2.0) / 3.0);
        for part in Part::ALL {
            let error = share * PART_SHARES[part as usize];
            // At 2, 3 and 4 bits the error is 4, 1 and a quarter times that.
            all.extend([3.0, 0.75].map(|drop| Upgrade { bank, part, gain: drop * error }));
        }
    }
    all.sort_by(|a, b| b.gain.total_cmp(&a.gain));
    all
}
