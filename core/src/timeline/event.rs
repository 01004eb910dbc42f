//! One line of a timeline.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use bluefog_membership::Rank;
use serde_json::Value;

/// The beginning or the end of an activity.
pub(super) struct Mark {
    pub phase: char,
    pub thread: usize,
    pub id: u64,
    /// The activity's name, and that of its tensor.
    pub names: Arc<(String, String)>,
}

pub(super) enum Event {
    Mark(Mark),
    /// For `bfrun report`. It is metadata, which viewers and scripts pass over.
    Note(&'static str, Value),
}

impl Event {
    /// Appends it to the events before it. Scripts search for `"tid": 1`, with the space.
    pub fn write(&self, out: &mut Vec<u8>, rank: Rank, time: Duration) -> io::Result<()> {
        let (micros, tenths) = (time.as_micros() as u64, time.subsec_nanos() % 1000 / 100);
        out.extend(b",\n");
        match self {
            Self::Note(name, arguments) => write!(
                out,
                r#"{{"ph": "M", "name": "{name}", "ts": {micros}.{tenths}, "pid": {rank}, "args": {arguments}}}"#
            ),
            Self::Mark(Mark { phase, thread, id, names }) => {
                write!(out, r#"{{"ph": "{phase}", "name": "#)?;
                serde_json::to_writer(&mut *out, &names.0)?;
                write!(
                    out,
                    r#", "cat": "bluefog", "ts": {micros}.{tenths}, "pid": {rank}, "tid": {thread}, "id2": {{"local": {id}}}, "args": {{"tensor": "#
                )?;
                serde_json::to_writer(&mut *out, &names.1)?;
                out.write_all(b"}}")
            }
        }
    }
}
