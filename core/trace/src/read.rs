//! From lines to events.

use std::borrow::Cow;

use serde::Deserialize;
use serde::de::Error as _;
use serde_json::value::RawValue;
use serde_json::{Error, from_str};

use crate::records::{CONSENSUS, COUNTERS, ENDING, Event, HEADER, Header, Mark, Rank};

#[derive(Deserialize)]
struct Line<'a> {
    ph: char,
    #[serde(borrow)]
    name: Cow<'a, str>,
    ts: Option<f64>,
    pid: Rank,
    tid: Option<u64>,
    id2: Option<Id>,
    args: &'a RawValue,
}

#[derive(Deserialize)]
struct Id {
    local: u64,
}

#[derive(Deserialize)]
struct MarkArguments<'a> {
    #[serde(borrow, default)]
    tensor: Cow<'a, str>,
}

/// A line's time and event. `None` for a line that holds no [`Event`], such as a bracket, and
/// an error for one that is cut short or garbled.
pub fn parse(line: &[u8]) -> Result<Option<(f64, Event<'_>)>, Error> {
    let line = line.trim_ascii();
    // A running job writes its next event over the closing bracket, so a reader that stops at the
    // file's earlier length may see only that event's `{`.
    if matches!(line, b"" | b"[" | b"]" | b"{") {
        return Ok(None);
    }
    let Line { ph, name, ts, pid, tid, id2, args } =
        serde_json::from_slice(line.strip_suffix(b",").unwrap_or(line))?;
    let event = match (ph, &*name) {
        ('B' | 'E' | 'b' | 'e', _) => {
            let (thread, id) = tid.zip(id2).ok_or_else(|| Error::missing_field("id2"))?;
            let MarkArguments { tensor } = from_str(args.get())?;
            Event::Mark(Mark { phase: ph, name, tensor, thread, id: id.local })
        }
        ('M', HEADER) => Event::Header(Header { rank: pid, ..from_str(args.get())? }),
        ('M', COUNTERS) => Event::Counters(from_str(args.get())?),
        ('M', CONSENSUS) => Event::Consensus(from_str(args.get())?),
        ('M', ENDING) => Event::Ending(from_str(args.get())?),
        _ => return Ok(None),
    };
    Ok(Some((ts.ok_or_else(|| Error::missing_field("ts"))?, event)))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::records::{Consensus, Counters, Ending, FORMAT};
    use crate::write::{CLOSING, opening};

    #[test]
    fn every_kind_of_event_is_read_as_it_was_written() {
        let header = Header { format: FORMAT, rank: 2, size: 3, job: "j".into(), host: "h".into() };
        let events = [
            Event::Header(header.clone()),
            Event::Mark(Mark {
                phase: 'b',
                name: "a\"\n".into(),
                tensor: "é\\".into(),
                thread: 1,
                id: 7,
            }),
            Event::Counters(Counters {
                peers: vec![(1, 2, 3, 4.5)],
                clock_samples: vec![(1, u64::MAX, 9.0, 8.0)],
                losses: vec![(0, "killed".into())],
                ..Counters::default()
            }),
            Event::Consensus(Consensus { distance: Some(0.25) }),
            Event::Ending(Ending::Failed),
        ];
        let time = Duration::from_nanos(1500);
        let mut file = opening(header, time).unwrap();
        for event in &events[1..] {
            event.write(&mut file, 2, time).unwrap();
        }
        file.extend(CLOSING);
        assert!(serde_json::from_slice::<&RawValue>(&file).is_ok());
        let read = file.split(|&byte| byte == b'\n').filter_map(|line| parse(line).unwrap());
        assert_eq!(read.collect::<Vec<_>>(), events.map(|event| (1.5, event)));
    }
}
