//! All ranks' events in one file of Chrome's trace format, timed from the start of the run.

use std::io::{self, Write};

use bluefog_trace::{Consensus, Counters, Event, Mark};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::record::{PHASES, phases};
use super::summary::Summary;
use crate::control::Rank;

#[derive(Serialize)]
struct Line<'a, Arguments> {
    ph: char,
    name: &'a str,
    cat: &'static str,
    ts: f64,
    pid: Rank,
    #[serde(flatten)]
    place: Place,
    args: Arguments,
}

/// Where within its rank a viewer shows an event.
#[derive(Serialize)]
#[serde(untagged)]
enum Place {
    Rank {},
    Thread {
        tid: u64,
    },
    Overlapping {
        tid: u64,
        id2: LocalId,
    },
    /// A line across all ranks, if `s` is "g".
    Scope {
        s: &'static str,
    },
}

#[derive(Serialize)]
struct LocalId {
    local: String,
}

struct Writer<W> {
    out: W,
    /// What goes before the next event.
    separator: &'static str,
    rank: Rank,
}

impl<W: Write> Writer<W> {
    fn put(
        &mut self,
        (ph, name): (char, &str),
        time: f64,
        place: Place,
        args: impl Serialize,
    ) -> io::Result<()> {
        self.out.write_all(std::mem::replace(&mut self.separator, ",\n").as_bytes())?;
        let ts = (time.max(0.0) * 10.0).round() / 10.0;
        let line = Line { ph, name, cat: "bluefog", ts, pid: self.rank, place, args };
        Ok(serde_json::to_writer(&mut self.out, &line)?)
    }

    fn mark(&mut self, time: f64, mark: &Mark) -> io::Result<()> {
        let (tid, id) = (mark.thread, mark.id);
        let place = match mark.phase {
            'B' | 'E' => Place::Thread { tid },
            _ => Place::Overlapping { tid, id2: LocalId { local: format!("{id:#x}") } },
        };
        self.put((mark.phase, &mark.name), time, place, json!({"tensor": mark.tensor}))
    }

    /// A counter holds until the next, so these stand at the start of the sample's stretch.
    fn rates(&mut self, time: f64, sample: &Counters) -> io::Result<()> {
        let length = phases(sample).iter().sum::<f64>().max(1.0);
        let percent = |time: f64| Value::from((100.0 * time / length).round());
        let shares = PHASES.map(String::from).into_iter().zip(phases(sample).map(percent));
        self.put(('C', "% of time"), time - length, Place::Rank {}, Map::from_iter(shares))?;
        let sent: f64 = sample.peers.iter().map(|it| it.1 as f64).sum();
        self.put(('C', "MB/s"), time - length, Place::Rank {}, json!({"sent": sent / length}))
    }
}

pub fn write(summary: &Summary, out: &mut impl Write) -> io::Result<()> {
    write!(out, r#"{{"otherData":{{"unix_start_us":"{:.0}"}},"traceEvents":["#, summary.start)?;
    let mut writer = Writer { out, separator: "\n", rank: 0 };
    for (&rank, member) in &summary.members {
        writer.rank = rank;
        let name = json!({"name": format!("rank {rank} on {}", member.source.header.host)});
        writer.put(('M', "process_name"), 0.0, Place::Rank {}, name)?;
        writer.put(
            ('M', "process_sort_index"),
            0.0,
            Place::Rank {},
            json!({"sort_index": rank}),
        )?;
        member.source.read(|time, event| {
            let time = summary.since_start(member, time);
            match event {
                Event::Mark(mark) => writer.mark(time, &mark),
                Event::Counters(sample) => writer.rates(time, &sample),
                Event::Consensus(Consensus { distance: Some(distance) }) => {
                    let arguments = json!({"distance": distance});
                    writer.put(('C', "consensus"), time, Place::Rank {}, arguments)
                }
                Event::Consensus(_) | Event::Ending(_) | Event::Header(_) => Ok(()),
            }
        })?;
    }
    for (rank, (time, reason)) in summary.losses() {
        writer.rank = rank;
        let (name, arguments) = (format!("rank {rank} is lost"), json!({"reason": reason}));
        writer.put(('i', &name), time, Place::Scope { s: "g" }, arguments)?;
    }
    writer.out.write_all(b"\n]}\n")
}
