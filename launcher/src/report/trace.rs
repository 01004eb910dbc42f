//! Writes all ranks' events to one file in Chrome's trace format, timed from the run's start.

use std::io::{self, Write};

use bluefog_trace::{Consensus, Counters, Event, Mark};
use serde_json::{Value, json, to_writer};

use super::record::{Change, PHASES, phases};
use super::summary::Summary;

struct Writer<W> {
    out: W,
    /// What goes before the next event.
    separator: &'static str,
    pid: usize,
}

impl<W: Write> Writer<W> {
    /// `place` holds the fields, each with its comma, that say where in a rank to show the event.
    fn put(&mut self, ph: char, name: &str, ts: f64, place: &str, args: Value) -> io::Result<()> {
        let (separator, pid) = (std::mem::replace(&mut self.separator, ",\n"), self.pid);
        write!(self.out, r#"{separator}{{"ph":"{ph}","name":"#)?;
        to_writer(&mut self.out, name)?;
        self.out.write_all(br#","cat":"bluefog","ts":"#)?;
        to_writer(&mut self.out, &((ts.max(0.0) * 10.0).round() / 10.0))?;
        write!(self.out, r#","pid":{pid},{place}"args":"#)?;
        to_writer(&mut self.out, &args)?;
        self.out.write_all(b"}")
    }

    fn mark(&mut self, time: f64, mark: &Mark) -> io::Result<()> {
        let place = match mark.phase {
            'B' | 'E' => format!(r#""tid":{},"#, mark.thread),
            _ => format!(r#""tid":{},"id2":{{"local":"{:#x}"}},"#, mark.thread, mark.id),
        };
        self.put(mark.phase, &mark.name, time, &place, json!({"tensor": mark.tensor}))
    }

    /// A counter holds until the next, so these stand at the start of the sample's stretch.
    fn rates(&mut self, time: f64, sample: &Counters) -> io::Result<()> {
        let length = phases(sample).iter().sum::<f64>().max(1.0);
        let percent = |time: f64| Value::from((100.0 * time / length).round());
        let shares = PHASES.map(String::from).into_iter().zip(phases(sample).map(percent));
        self.put('C', "% of time", time - length, "", Value::from_iter(shares))?;
        let sent: f64 = sample.peers.iter().map(|it| it.1 as f64).sum();
        self.put('C', "MB/s", time - length, "", json!({"sent": sent / length}))
    }
}

pub fn write(summary: &Summary, out: &mut impl Write) -> io::Result<()> {
    write!(out, r#"{{"otherData":{{"unix_start_us":"{:.0}"}},"traceEvents":["#, summary.start)?;
    let mut writer = Writer { out, separator: "\n", pid: 0 };
    for (index, member) in summary.members.iter().enumerate() {
        // A process that takes over a rank needs a track of its own, or its calls would seem to lie
        // inside those that the earlier one left unfinished.
        let rank = member.rank;
        let is_first = index == 0 || summary.members[index - 1].rank != rank;
        writer.pid = if is_first { rank } else { summary.size + index };
        let name = json!({"name": format!("rank {rank} on {}", member.source.header.host)});
        writer.put('M', "process_name", 0.0, "", name)?;
        writer.put('M', "process_sort_index", 0.0, "", json!({"sort_index": rank}))?;
        member.source.read(|time, event| {
            let time = summary.since_start(member, time);
            match event {
                Event::Mark(mark) => writer.mark(time, &mark),
                Event::Counters(sample) => writer.rates(time, &sample),
                Event::Consensus(Consensus { distance: Some(distance) }) => {
                    writer.put('C', "consensus", time, "", json!({"distance": distance}))
                }
                Event::Consensus(_) | Event::Ending(_) | Event::Header(_) => Ok(()),
            }
        })?;
    }
    for Change { time, rank, loss } in &summary.changes {
        writer.pid = *rank;
        let (name, arguments) = match loss {
            Some(reason) => (format!("rank {rank} is lost"), json!({"reason": reason})),
            None => (format!("rank {rank} has joined"), json!({})),
        };
        writer.put('i', &name, *time, r#""s":"g","#, arguments)?; // A line across all ranks.
    }
    writer.out.write_all(b"\n]}\n")
}
