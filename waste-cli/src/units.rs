//! Formats sizes, percentages and JSON numbers.

use waste_model::io::format_size;
pub use waste_model::io::{parse_disk_size, parse_size};

/// Writes a size so that [`parse_size`] reads the very same one.
pub fn exact_size(bytes: u64) -> String {
    let units = [(30, "G"), (20, "M"), (10, "K")];
    let unit = units.into_iter().find(|(bits, _)| bytes.trailing_zeros() >= *bits);
    unit.map_or_else(|| bytes.to_string(), |(bits, name)| format!("{}{name}", bytes >> bits))
}

/// Writes the size of a download or of a model on disk in powers of 1,000, as the hub and drives do.
pub fn disk_size(bytes: u64) -> String {
    disk_size_rounded(bytes, f64::round)
}

/// Like [`disk_size`], for a size that has to be rounded up or down.
pub fn disk_size_rounded(bytes: u64, round: fn(f64) -> f64) -> String {
    let (scale, unit) = match bytes {
        ..1000 => return format!("{bytes} B"),
        1000..100_000 => (1e3, "kB"),
        100_000..100_000_000 => (1e6, "MB"),
        _ => (1e9, "GB"),
    };
    match round(10.0 * bytes as f64 / scale) {
        tenths @ ..100.0 => format!("{:.1} {unit}", tenths / 10.0),
        _ => format!("{} {unit}", round(bytes as f64 / scale)),
    }
}

/// Writes a size on disk in both kinds of unit, for a table that has sizes of memory too.
pub fn disk_size_in_both(bytes: u64) -> String {
    format!("{} ({})", format_size(bytes), disk_size(bytes))
}

pub fn percent(share: Option<f64>) -> String {
    share.map_or_else(|| "-".to_owned(), |share| format!("{:.1}%", 100.0 * share))
}

/// Rounds `value`, so that JSON shows it with at most this many decimals.
pub fn rounded(value: impl Into<f64>, decimals: i32) -> f64 {
    let factor = 10f64.powi(decimals);
    (value.into() * factor).round() / factor
}

#[cfg(test)]
mod tests {
    use waste_model::io::format_size_up;

    use super::*;

    #[test]
    fn sizes_are_read_in_binary_units() {
        let sizes = [("0", 0), ("12.9", 12), ("2k", 2048), ("700 Mb", 700 << 20), (".5T", 1 << 39)];
        for (text, bytes) in sizes {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
        for text in
            ["", "G", "-1", "1,5G", "1.2.3", "4X", "inf", "0.5", ".0001k", "٤G", "99999999999T"]
        {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_disk_size_in_gb_is_decimal() {
        let sizes = ["300 GB", "300G", "300GiB", "1.5kb", "7b"].map(parse_disk_size);
        assert_eq!(sizes, [300_000_000_000, 300 << 30, 300 << 30, 1500, 7].map(Ok));
    }

    #[test]
    fn a_disk_size_is_written_in_decimal_units() {
        let sizes = [999, 1500, 25_400_000, 590_000_000, 9_960_000_000, 1_561_200_000_000];
        let shown = ["999 B", "1.5 kB", "25 MB", "0.6 GB", "10 GB", "1561 GB"];
        assert_eq!(sizes.map(disk_size), shown);
        assert_eq!(disk_size_rounded(31_000_000_001, f64::ceil), "32 GB");
        assert_eq!(disk_size_rounded(9_999_999_999, f64::floor), "9.9 GB");
    }

    #[test]
    fn a_size_rounded_up_is_enough() {
        for bytes in (0..4000).map(|n| 1000 + n * n * n * 37) {
            assert!(parse_size(&format_size_up(bytes)).unwrap() >= bytes, "{bytes}");
        }
    }
}
