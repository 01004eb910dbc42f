//! A trace in Chrome's format, which Perfetto opens. The file is valid JSON between writes, so it
//! can be read while the job runs, and after the job has been killed.

use std::fs::File;
use std::io::{self, Write as _};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use serde_json::Value;

use crate::Rank;

/// How long an event may wait to be written.
const DELAY: Duration = Duration::from_millis(25);
const CLOSING: &str = "\n]\n";

struct Event {
    phase: char,
    time: Duration,
    thread: usize,
    id: u64,
    /// The event's name, and that of its tensor.
    names: Arc<(String, String)>,
}

#[derive(Default)]
struct Queue {
    events: Vec<Event>,
    /// Threads are numbered from 1, in order of their first event.
    threads: FxHashMap<ThreadId, usize>,
}

/// One rank's trace.
pub struct Timeline {
    rank: Rank,
    /// A forked child leaves the file alone.
    pid: u32,
    /// Times are since the Unix epoch, so that ranks line up, but never run backwards.
    origin: (Duration, Instant),
    spans: AtomicU64,
    queue: Mutex<Queue>,
    /// The file and the offset of its closing bracket, until a write fails.
    output: Mutex<Option<(File, u64)>>,
}

/// An activity, which ends when this is dropped, on whichever thread.
pub struct Span {
    timeline: Arc<Timeline>,
    end: Option<Event>,
}

impl Timeline {
    /// Creates or empties the file, and starts a thread that writes it.
    pub fn create(path: &Path, rank: Rank) -> io::Result<Arc<Self>> {
        let title = format!(
            r#"{{"ph": "M", "name": "process_name", "pid": {rank}, "args": {{"name": "rank {rank}"}}}}"#
        );
        let (mut file, opening) = (File::create(path)?, format!("[\n{title}"));
        file.write_all((opening.clone() + CLOSING).as_bytes())?;
        let timeline = Arc::new(Self {
            rank,
            pid: std::process::id(),
            origin: (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), Instant::now()),
            spans: AtomicU64::new(0),
            queue: Mutex::default(),
            output: Mutex::new(Some((file, opening.len() as u64))),
        });
        let watched = Arc::downgrade(&timeline);
        thread::Builder::new()
            .name("bluefog-timeline".into())
            .spawn(move || Self::keep_writing(&watched))?;
        Ok(timeline)
    }

    fn keep_writing(timeline: &Weak<Self>) {
        while timeline.upgrade().map(|timeline| timeline.flush()).is_some() {
            thread::sleep(DELAY);
        }
    }

    /// An activity of the calling thread, inside which that thread's later ones nest.
    pub fn nested(self: &Arc<Self>, name: String, tensor: &str) -> Span {
        self.begin(['B', 'E'], name, tensor)
    }

    /// An activity that may overlap others in any way.
    pub fn overlapping(self: &Arc<Self>, name: String, tensor: &str) -> Span {
        self.begin(['b', 'e'], name, tensor)
    }

    fn begin(self: &Arc<Self>, [begin, end]: [char; 2], name: String, tensor: &str) -> Span {
        let (names, id) =
            (Arc::new((name, tensor.into())), self.spans.fetch_add(1, Ordering::Relaxed));
        let Queue { events, threads } = &mut *self.queue.lock();
        let next = threads.len() + 1;
        let (thread, time) = (*threads.entry(thread::current().id()).or_insert(next), self.now());
        events.push(Event { phase: begin, time, thread, id, names: names.clone() });
        Span { timeline: self.clone(), end: Some(Event { phase: end, time, thread, id, names }) }
    }

    fn now(&self) -> Duration {
        self.origin.0 + self.origin.1.elapsed()
    }

    /// Writes out all events so far. A failure is logged, and ends the trace but not the job.
    pub fn flush(&self) {
        if self.pid != std::process::id() {
            return;
        }
        let mut output = self.output.lock();
        let events = std::mem::take(&mut self.queue.lock().events);
        let Some((file, end)) = output.as_mut().filter(|_| !events.is_empty()) else { return };
        let lines: String =
            events.iter().map(|event| self.line(event)).chain([CLOSING.into()]).collect();
        match file.write_all_at(lines.as_bytes(), *end) {
            Ok(()) => *end += (lines.len() - CLOSING.len()) as u64,
            Err(error) => {
                tracing::warn!("the timeline of rank {} ends here: {error}", self.rank);
                let _ =
                    file.set_len(*end).and_then(|()| file.write_all_at(CLOSING.as_bytes(), *end));
                *output = None;
            }
        }
    }

    /// Scripts search for `"tid": 1`, with the space.
    fn line(&self, event: &Event) -> String {
        let Event { phase, time, thread, id, names } = event;
        let (name, tensor) = (Value::from(names.0.as_str()), Value::from(names.1.as_str()));
        let (micros, tenths, rank) =
            (time.as_micros(), time.subsec_nanos() % 1000 / 100, self.rank);
        format!(
            r#",
{{"ph": "{phase}", "name": {name}, "cat": "bluefog", "ts": {micros}.{tenths}, "pid": {rank}, "tid": {thread}, "id2": {{"local": {id}}}, "args": {{"tensor": {tensor}}}}}"#
        )
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        self.flush();
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        let end = self.end.take().map(|event| Event { time: self.timeline.now(), ..event });
        self.timeline.queue.lock().events.extend(end);
    }
}
