//! Formats sizes and durations to three digits, in the unit that suits them.

fn scaled(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value.abs() >= step - 0.5 && unit + 1 < units.len() {
        (value, unit) = (value / step, unit + 1);
    }
    let below = [99.95, 9.995].iter().filter(|&&limit| value.abs() < limit);
    let decimals = if unit == 0 { 0 } else { below.count() };
    // Adding zero turns a negative zero into a plain one.
    format!("{:.decimals$} {}", value + 0.0, units[unit])
}

pub fn size(bytes: f64) -> String {
    scaled(bytes, 1024.0, &["B", "KiB", "MiB", "GiB", "TiB", "PiB"])
}

pub fn duration(microseconds: f64) -> String {
    scaled(microseconds, 1000.0, &["µs", "ms", "s"])
}
