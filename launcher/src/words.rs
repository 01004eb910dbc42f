//! Numbers and lists, as messages spell them.

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn listed(items: &[impl ToString], separator: &str) -> String {
    let items: Vec<_> = items.iter().map(ToString::to_string).collect();
    if items.is_empty() { "none".into() } else { items.join(separator) }
}

/// Rounded down, in the largest unit that leaves at least one.
pub fn bytes(count: u64) -> String {
    let power = (count.max(1).ilog2() / 10).min(3);
    format!("{} {}", count >> (10 * power), ["bytes", "KiB", "MiB", "GiB"][power as usize])
}
