//! Reads sizes in bytes as users write them, and formats them for messages in binary units such as MiB and GiB.

use unit_prefix::{NumberPrefix, Prefix};

/// Reads a size such as `4096`, `1.5G` or `700 mb`. Units are powers of 1,024.
pub fn parse_size(text: &str) -> Result<u64, String> {
    parse_with_kilobyte(text, 1024)
}

/// Like [`parse_size`], but `KB`, `MB`, `GB` and `TB` are powers of 1,000, as on a drive's label. What
/// fits in `300GB` then does so whichever was meant.
pub fn parse_disk_size(text: &str) -> Result<u64, String> {
    parse_with_kilobyte(text, 1000)
}

fn parse_with_kilobyte(text: &str, kilobyte: u64) -> Result<u64, String> {
    let lower = text.trim().to_ascii_lowercase();
    let digits = lower.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(lower.len());
    let (number, unit) = lower.split_at(digits);
    let invalid = || "expected a size such as 700M or 1.5G".to_owned();
    let unit = unit.trim_start();
    let power = match unit {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 1,
        "m" | "mb" | "mib" => 2,
        "g" | "gb" | "gib" => 3,
        "t" | "tb" | "tib" => 4,
        _ => return Err(invalid()),
    };
    let base = if unit.len() == 2 { kilobyte } else { 1024 };
    let bytes = number.parse::<f64>().map_err(|_| invalid())? * base.pow(power) as f64;
    if bytes > 0.0 && bytes < 1.0 {
        return Err("less than one byte; add a unit, as in 0.5G".to_owned());
    }
    if bytes < i64::MAX as f64 { Ok(bytes as u64) } else { Err("too large".to_owned()) }
}

/// Formats a size, rounded to the nearest digit shown: `1023 B`, `11.8 MiB` or `3.00 GiB`.
pub fn format_size(bytes: u64) -> String {
    format_rounded(bytes as f64, f64::round)
}

/// Formats a size that is needed. It is rounded up, so that the size shown is enough.
pub fn format_size_up(bytes: u64) -> String {
    format_rounded(bytes as f64, f64::ceil)
}

/// Formats a size that is available. It is rounded down, so that it never reads as high as a larger
/// size that [`format_size_up`] shows beside it.
pub fn format_size_down(bytes: u64) -> String {
    // A typed size such as `36.8M` has lost a fraction of a byte, and should still read as typed.
    format_rounded(bytes as f64 + 0.999, f64::floor)
}

fn format_rounded(bytes: f64, round: fn(f64) -> f64) -> String {
    match NumberPrefix::binary(bytes) {
        NumberPrefix::Standalone(bytes) => format!("{} B", round(bytes)),
        NumberPrefix::Prefixed(prefix, value) => {
            let (decimals, scale) = match prefix {
                Prefix::Kibi | Prefix::Mebi => (1, 10.0),
                _ => (2, 100.0),
            };
            format!("{:.decimals$} {prefix}B", round(value * scale) / scale)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_shown_in_binary_units() {
        let shown = [0, 1023, 1536, 12_406_784, 3 << 30, 1 << 40].map(format_size);
        assert_eq!(shown, ["0 B", "1023 B", "1.5 KiB", "11.8 MiB", "3.00 GiB", "1.00 TiB"]);
    }

    #[test]
    fn a_refused_budget_reads_as_typed_and_below_the_floor() {
        let budget = (36.8 * f64::from(1 << 20)) as u64;
        assert_eq!(
            [format_size_down(budget), format_size_up(budget + 1)],
            ["36.8 MiB", "36.9 MiB"]
        );
        assert_eq!([1023, (3 << 30) - 1].map(format_size_down), ["1023 B", "2.99 GiB"]);
        assert_eq!([3 << 30, (3 << 30) + 1].map(format_size_up), ["3.00 GiB", "3.01 GiB"]);
    }
}
