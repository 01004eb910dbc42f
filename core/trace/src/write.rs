//! From events to lines.

use std::io::{self, Write};
use std::time::Duration;

use serde_json::to_string;

use crate::records::{CONSENSUS, COUNTERS, ENDING, Event, HEADER, Header, Mark, Rank};

/// Makes the file valid JSON. A writer puts it after the last event, and writes the next over it.
pub const CLOSING: &[u8] = b"\n]\n";

/// The start of a file, up to and including its header. `time` is since the Unix epoch.
pub fn opening(header: Header, time: Duration) -> io::Result<Vec<u8>> {
    let rank = header.rank;
    let mut out = b"[\n".to_vec();
    write!(
        out,
        r#"{{"ph": "M", "name": "process_name", "pid": {rank}, "args": {{"name": "rank {rank}"}}}}"#
    )?;
    Event::Header(header).write(&mut out, rank, time)?;
    Ok(out)
}

impl Event<'_> {
    /// Appends the event to those before it. `time` is since the Unix epoch.
    ///
    /// The line is spelled out here because users' scripts search for `"tid": 1`, with the space.
    pub fn write(&self, out: &mut Vec<u8>, rank: Rank, time: Duration) -> io::Result<()> {
        let (micros, tenths) = (time.as_micros() as u64, time.subsec_nanos() % 1000 / 100);
        out.extend(b",\n");
        let (name, arguments) = match self {
            Self::Header(header) => (HEADER, to_string(header)?),
            Self::Counters(counters) => (COUNTERS, to_string(counters)?),
            Self::Consensus(consensus) => (CONSENSUS, to_string(consensus)?),
            Self::Ending(ending) => (ENDING, to_string(ending)?),
            Self::Mark(Mark { phase, name, tensor, thread, id }) => {
                write!(out, r#"{{"ph": "{phase}", "name": "#)?;
                serde_json::to_writer(&mut *out, name)?;
                write!(
                    out,
                    r#", "cat": "bluefog", "ts": {micros}.{tenths}, "pid": {rank}, "tid": {thread}, "id2": {{"local": {id}}}, "args": {{"tensor": "#
                )?;
                serde_json::to_writer(&mut *out, tensor)?;
                return out.write_all(b"}}");
            }
        };
        write!(
            out,
            r#"{{"ph": "M", "name": "{name}", "ts": {micros}.{tenths}, "pid": {rank}, "args": {arguments}}}"#
        )
    }
}
