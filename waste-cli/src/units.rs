//! Sizes and counts, as people write them.

/// Reads a size such as `4096`, `1.5G` or `700 mb`. Units are powers of 1,024.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let lower = text.trim().to_ascii_lowercase();
    let digits = lower.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(lower.len());
    let (number, unit) = lower.split_at(digits);
    let invalid = || "expected a size such as 700M or 1.5G".to_owned();
    let shift = match unit.trim_start() {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 10,
        "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        "t" | "tb" | "tib" => 40,
        _ => return Err(invalid()),
    };
    let bytes = number.parse::<f64>().map_err(|_| invalid())? * (1u64 << shift) as f64;
    if bytes > 0.0 && bytes < 1.0 {
        return Err("less than one byte; add a unit, as in 0.5G".to_owned());
    }
    if bytes < i64::MAX as f64 { Ok(bytes as u64) } else { Err("too large".to_owned()) }
}

/// A size in binary units.
pub fn size(bytes: u64) -> String {
    show(bytes, f64::round)
}

/// A size that is needed, rounded up so that it is enough when typed back.
pub fn size_up(bytes: u64) -> String {
    show(bytes, f64::ceil)
}

fn show(bytes: u64, round: fn(f64) -> f64) -> String {
    match bytes.max(1).ilog2() / 10 {
        0 => format!("{bytes} B"),
        power => {
            let power = power.min(4) as usize;
            let decimals = power / 3 + 1;
            let steps = 10f64.powi(decimals as i32);
            let value = round(bytes as f64 * steps / (1u64 << (10 * power)) as f64) / steps;
            format!("{value:.decimals$} {}", ["KB", "MB", "GB", "TB"][power - 1])
        }
    }
}

pub fn percent(share: Option<f64>) -> String {
    share.map_or_else(|| "-".to_owned(), |share| format!("{:.1}%", 100.0 * share))
}

/// `value` as JSON shows it with at most this many decimals.
pub fn rounded(value: impl Into<f64>, decimals: i32) -> f64 {
    let factor = 10f64.powi(decimals);
    (value.into() * factor).round() / factor
}

#[cfg(test)]
mod tests {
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
    fn a_size_rounded_up_is_enough() {
        for bytes in (0..4000).map(|n| 1000 + n * n * n * 37) {
            assert!(parse_size(&size_up(bytes)).unwrap() >= bytes, "{bytes}");
        }
        assert_eq!([3 << 30, (3 << 30) + 1].map(size_up), ["3.00 GB", "3.01 GB"]);
    }

    #[test]
    fn sizes_are_shown_in_binary_units() {
        let shown = [0, 1023, 1536, 12_406_784, 3 << 30, 1 << 50].map(size);
        assert_eq!(shown, ["0 B", "1023 B", "1.5 KB", "11.8 MB", "3.00 GB", "1024.00 TB"]);
    }
}
