//! Reads `-H` and hostfiles. Both are lists of entries such as `me@host:4` and `host slots=4`.

use std::collections::HashMap;
use std::net::Ipv6Addr;

use crate::values::{parse_count, parse_host, parse_user, parse_word};

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    /// Safe to hand to ssh, srun and mpirun as one argument.
    pub name: String,
    pub user: Option<String>,
    pub slots: usize,
}

/// An entry that was refused.
#[derive(Debug, PartialEq)]
pub struct BadEntry {
    /// Counted from 1.
    pub number: usize,
    pub text: String,
    pub reason: String,
}

type Parsed<T> = Result<T, String>;

pub fn parse_list(text: &str) -> Result<Vec<Entry>, BadEntry> {
    parse_all(text.split(','))
}

pub fn parse_file(bytes: &[u8]) -> Result<Vec<Entry>, BadEntry> {
    // A byte-order mark selects UTF-16, which PowerShell writes. Comments may be in any encoding.
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    // Joining files on Windows leaves further marks inside, and a Ctrl-Z at the end.
    let text = text.replace(['\u{feff}', '\x1a'], "");
    let lines = text.lines().flat_map(|line| line.trim_end().split('\r'));
    parse_all(lines.map(|line| line.split('#').next().unwrap_or_default()))
}

/// A repeated host keeps its first position, and its slots add up.
fn parse_all<'a>(texts: impl Iterator<Item = &'a str>) -> Result<Vec<Entry>, BadEntry> {
    let (mut entries, mut places) = (Vec::<Entry>::new(), HashMap::new());
    for (number, text) in (1..).zip(texts.map(str::trim)).filter(|(_, text)| !text.is_empty()) {
        let refuse =
            |reason: String| BadEntry { number, text: shortened(text), reason: shortened(&reason) };
        let entry = parse_entry(text).map_err(refuse)?;
        let place = *places.entry(entry.name.to_ascii_lowercase()).or_insert(entries.len());
        match entries.get_mut(place) {
            Some(first) if first.user == entry.user => first.slots += entry.slots,
            Some(_) => return Err(refuse("this host is listed before, with another user".into())),
            None => entries.push(entry),
        }
    }
    Ok(entries)
}

/// A file that is no hostfile may be one long line.
fn shortened(text: &str) -> String {
    text.char_indices().nth(200).map_or(text.into(), |(end, _)| format!("{}...", &text[..end]))
}

fn parse_entry(text: &str) -> Parsed<Entry> {
    let (login, fields) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    let (user, host) = match login.rsplit_once('@') {
        Some((user, host)) => (Some(parse_user(user)?), host),
        None => (None, login),
    };
    let (name, count) = split_count(host)?;
    let (mut slots, mut most) = (count.map(parse_slots).transpose()?, None);

    let fields = fields.replace('=', " = ");
    let mut words = fields.split_whitespace().peekable();
    while let Some(word) = words.next() {
        let (key, value) = match words.next_if_eq(&"=") {
            Some(_) => (word.to_lowercase().replace('-', "_"), words.next().unwrap_or_default()),
            None => ("slots".into(), word),
        };
        let field = match &key[..] {
            "slots" => &mut slots,
            "max_slots" => &mut most,
            _ => return Err(format!("{word:?} is neither `slots` nor `max_slots`")),
        };
        if field.replace(parse_slots(value)?).is_some() {
            return Err(format!("{key} is given twice"));
        }
    }
    let slots = slots.or(most).unwrap_or(1);
    if most.is_some_and(|most| most < slots) {
        return Err("max_slots is less than slots".into());
    }
    Ok(Entry { name, user, slots })
}

/// An IPv6 address needs brackets before a count, since `fd00::1:4` is an address too.
fn split_count(host: &str) -> Parsed<(String, Option<&str>)> {
    if let Some(address) = parse_ipv6(host) {
        return Ok((address, None));
    }
    if let Some((inside, rest)) = host.strip_prefix('[').and_then(|host| host.split_once(']')) {
        let address = parse_ipv6(inside).ok_or(format!("{inside:?} is not an IPv6 address"))?;
        return match rest.strip_prefix(':') {
            None if !rest.is_empty() => Err(format!("{rest:?} follows the address")),
            count => Ok((address, count)),
        };
    }
    let (name, count) = host.split_once(':').map_or((host, None), |(a, b)| (a, Some(b)));
    Ok((parse_host(name)?, count))
}

/// In its shortest spelling, so that repeats are found.
fn parse_ipv6(text: &str) -> Option<String> {
    let (address, zone) = text.split_at(text.find('%').unwrap_or(text.len()));
    if let Some(interface) = zone.strip_prefix('%') {
        parse_word("an interface", interface, "._-").ok()?;
    }
    Some(format!("{}{zone}", address.parse::<Ipv6Addr>().ok()?))
}

fn parse_slots(text: &str) -> Parsed<usize> {
    parse_count(text).map_err(|expected| format!("{text:?} is not a number of slots: {expected}"))
}

#[cfg(test)]
mod tests;
