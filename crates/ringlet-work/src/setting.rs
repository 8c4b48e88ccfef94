//! The one parser for each kind of setting, whether it comes from a variable, an option or the
//! command line. Each takes a value as people type it, and its error says what is allowed.

use std::time::Duration;

use crate::{Error, Result};

/// What a parser returns: the value, or a phrase for what is allowed.
pub type Parsed<T> = std::result::Result<T, String>;

/// `text` without the blanks around it, and quotes that no shell has removed.
pub fn unquoted(text: &str) -> &str {
    text.trim().trim_matches(['"', '\'']).trim()
}

/// Reads `text`, which was typed for `name`.
pub fn parse<T>(name: &str, text: &str, parser: impl FnOnce(&str) -> Parsed<T>) -> Result<T> {
    parser(unquoted(text))
        .map_err(|allowed| Error::Value(format!("{name} is {text:?}, but must be {allowed}")))
}

/// Reads an environment variable. A blank one counts as unset.
pub fn variable<T>(name: &str, parser: impl FnOnce(&str) -> Parsed<T>) -> Result<Option<T>> {
    let text = std::env::var_os(name).unwrap_or_default();
    parse(name, &text.to_string_lossy(), |text| {
        (!text.is_empty()).then(|| parser(text)).transpose()
    })
}

/// Splits `1.5 MiB` into `1.5` and `mib`.
fn quantity(text: &str) -> Option<(f64, String)> {
    let text = text.trim().replace('_', "").to_ascii_lowercase();
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let value: f64 = number.trim().parse().ok()?;
    (value.is_finite() && value >= 0.0).then(|| (value, text[number.len()..].to_owned()))
}

/// Bytes: `4096`, `64k`, `4M`, `4 MiB`, `1.5GB`. Every prefix is a power of 1024.
pub fn size(text: &str) -> Parsed<usize> {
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
    bytes.ok_or("a size such as 4096, 64K or 4 MiB".into())
}

/// `30s`, `500 ms`, `2min`, `1h`. A bare number is seconds. `off` is [`Duration::MAX`].
pub fn duration(text: &str) -> Parsed<Duration> {
    let word = text.trim().to_ascii_lowercase();
    if ["off", "never", "none", "no", "false", "inf", "infinity"].contains(&word.as_str()) {
        return Ok(Duration::MAX);
    }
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
    duration.ok_or("a duration such as 30s, 500ms or 2min, or off".into())
}

/// `1`, `true`, `yes`, `on` and their opposites, in any case.
pub fn boolean(text: &str) -> Parsed<bool> {
    match text.trim().to_ascii_lowercase().as_str() {
        "1" | "true" | "t" | "yes" | "y" | "on" => Ok(true),
        "0" | "false" | "f" | "no" | "n" | "off" | "" => Ok(false),
        _ => Err("1, true, yes or on, or 0, false, no or off".into()),
    }
}

/// `a,b` or `a; b`. Blank items do not count.
pub fn list(text: &str) -> Vec<&str> {
    text.split([',', ';']).map(unquoted).filter(|item| !item.is_empty()).collect()
}

/// The place of `text` among `names`, whatever its case, hyphens and underscores.
pub fn choice(text: &str, names: &[impl AsRef<str>]) -> Parsed<usize> {
    let letters = |word: &str| word.trim().replace(['_', '-'], "").to_ascii_lowercase();
    names.iter().position(|name| letters(name.as_ref()) == letters(text)).ok_or_else(|| {
        let all = names.iter().map(AsRef::as_ref).collect::<Vec<_>>().join(", ");
        all.rsplit_once(", ").map_or(all.clone(), |(most, last)| format!("{most} or {last}"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes() {
        for text in ["4M", "4 MiB", " 4mb ", "4\u{a0}MiB\r", "4096K", "4_194_304", "4194304 B"] {
            assert_eq!(size(text), Ok(4 << 20), "{text}");
        }
        for text in ["", "M", "-1", "1.5", "4 furlongs", "1,024", "inf", "1e30"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations() {
        for text in ["30", "30s", "30 S", "0.5min", "30000ms", "3e1"] {
            assert_eq!(duration(text), Ok(Duration::from_secs(30)), "{text}");
        }
        for text in ["1d", " 24 hrs\n"] {
            assert_eq!(duration(text), Ok(Duration::from_secs(86_400)), "{text}");
        }
        for text in ["off", "Never", "inf", "False"] {
            assert_eq!(duration(text), Ok(Duration::MAX), "{text}");
        }
        for text in ["", "soon", "0,5s", "1h30", "-1s", "nan", "1e300h"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn booleans() {
        assert_eq!(["TRUE", "0", " on"].map(boolean), [Ok(true), Ok(false), Ok(true)]);
        assert!(boolean("maybe").is_err());
    }

    #[test]
    fn lists_and_choices() {
        assert_eq!(list(" ib0 , 'eth0';4 MiB,\r"), ["ib0", "eth0", "4 MiB"]);
        let names = ["all_reduce", "all_gather", "barrier"];
        for text in ["all_gather", "ALL-GATHER", " AllGather\n"] {
            assert_eq!(choice(text, &names), Ok(1), "{text}");
        }
        assert_eq!(choice("all", &names), Err("all_reduce, all_gather or barrier".into()));
    }

    #[test]
    fn quotes_do_not_count_and_a_refusal_shows_what_was_typed() {
        assert_eq!(parse("x", " '4 MiB'\r", size), Ok(4 << 20));
        let refusal = parse("x", "udp ", |text| choice(text, &["auto", "tcp"])).unwrap_err();
        assert_eq!(refusal.to_string(), r#"x is "udp ", but must be auto or tcp"#);
    }
}
