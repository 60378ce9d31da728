//! The options that go on with a conversion, found from its own record.

use std::path::Path;

use super::output;
use crate::{Effort, Experts, Options, TrunkBits};

/// `options` with the widths of the conversion in `dir`, finished or not. It is `None` if `dir` holds no
/// weights, or calibrated ones, whose text is not recorded.
pub(crate) fn resuming_options(dir: &Path, options: &Options) -> Option<Options> {
    let settings = output::earlier_settings(dir).filter(|_| output::holds_weights(dir))?;
    // A record such as `experts T233/T3 (2.80 bits), trunk Q8G/F32, fit 1234` is a part of the
    // conversion's fingerprint, so its form cannot change.
    let value = |key: &str| settings.split(", ").find_map(|part| part.strip_prefix(key));
    if value("calibrated on ").is_some() {
        return None;
    }
    let fit = value("fit ").and_then(|bytes| bytes.parse().ok());
    let experts = match fit {
        Some(_) => Experts::Auto,
        None => value("experts ")?.parse().unwrap_or(Experts::Native),
    };
    // The narrowest storage is the trunk's own, since the other tensors only ever get more bits.
    let trunk = value("trunk ")?;
    let widths = [
        ("Q3G", TrunkBits::Three),
        ("Q4G", TrunkBits::Four),
        ("T4", TrunkBits::Four),
        ("Q8G", TrunkBits::Eight),
        ("BF16", TrunkBits::Sixteen),
    ];
    let named = widths.into_iter().find(|(name, _)| trunk.split('/').any(|found| found == *name));
    let trunk_bits = Some(named.map_or(TrunkBits::Eight, |(_, bits)| bits));
    let effort = value("effort ").and_then(|name| name.parse().ok()).unwrap_or(Effort::Normal);
    Some(Options { experts, trunk_bits, fit, effort, ..options.clone() })
}
