//! Sizes, durations and booleans as people type them. An error says what is allowed.

use std::time::Duration;

/// Splits `1.5 MiB` into `1.5` and `mib`.
fn quantity(text: &str) -> Option<(f64, String)> {
    let text = text.trim().replace('_', "").to_ascii_lowercase();
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let value: f64 = number.trim().parse().ok()?;
    (value.is_finite() && value >= 0.0).then(|| (value, text[number.len()..].to_owned()))
}

/// Bytes: `4096`, `64k`, `4M`, `4 MiB`, `1.5GB`. Every prefix is a power of 1024.
pub fn parse_size(text: &str) -> Result<usize, &'static str> {
    let bytes = quantity(text).and_then(|(value, unit)| {
        let shift = match unit.as_str() {
            "" | "b" | "byte" | "bytes" => 0,
            "k" | "kb" | "ki" | "kib" => 10,
            "m" | "mb" | "mi" | "mib" => 20,
            "g" | "gb" | "gi" | "gib" => 30,
            "t" | "tb" | "ti" | "tib" => 40,
            _ => return None,
        };
        let bytes = value * (1u64 << shift) as f64;
        (bytes < isize::MAX as f64 && (shift > 0 || bytes.fract() == 0.0)).then_some(bytes as usize)
    });
    bytes.ok_or("a size such as 4096, 64K or 4 MiB")
}

/// `30s`, `500 ms`, `2min`, `1h`. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let duration = quantity(text).and_then(|(value, unit)| {
        let seconds = match unit.as_str() {
            "ms" | "msec" | "msecs" | "millisecond" | "milliseconds" => 1e-3,
            "" | "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
            "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
            "h" | "hr" | "hrs" | "hour" | "hours" => 3600.0,
            "d" | "day" | "days" => 86_400.0,
            _ => return None,
        };
        Duration::try_from_secs_f64(value * seconds).ok()
    });
    duration.ok_or("a duration such as 30s, 500ms or 2min")
}

/// `1`, `true`, `yes`, `on` and their opposites, in any case.
pub fn parse_bool(text: &str) -> Result<bool, &'static str> {
    match text.trim().to_ascii_lowercase().as_str() {
        "1" | "true" | "t" | "yes" | "y" | "on" => Ok(true),
        "0" | "false" | "f" | "no" | "n" | "off" | "" => Ok(false),
        _ => Err("1, true, yes or on, or 0, false, no or off"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes() {
        for text in ["4M", "4 MiB", " 4mb ", "4\u{a0}MiB\r", "4096K", "4_194_304", "4194304 B"] {
            assert_eq!(parse_size(text), Ok(4 << 20), "{text}");
        }
        for text in ["", "M", "-1", "1.5", "4 furlongs", "1,024", "inf", "1e30"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations() {
        for text in ["30", "30s", "30 S", "0.5min", "30000ms", "3e1"] {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(30)), "{text}");
        }
        for text in ["1d", " 24 hrs\n"] {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(86_400)), "{text}");
        }
        for text in ["", "soon", "0,5s", "1h30", "-1s", "nan", "1e300h"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn booleans() {
        assert_eq!(["TRUE", "0", " on"].map(parse_bool), [Ok(true), Ok(false), Ok(true)]);
        assert!(parse_bool("maybe").is_err());
    }
}
