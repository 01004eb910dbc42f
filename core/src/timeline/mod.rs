//! A trace in Chrome's format, which Perfetto opens. The file is valid JSON between writes, so it
//! can be read while the job runs, and after the job has been killed.

mod sampler;

use std::fs::File;
use std::io::{self, Write as _};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant, SystemTime};

use bluefog_trace::{CLOSING, Consensus, Ending, Event, FORMAT, Header, Mark, opening};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use self::sampler::{Occasion, Sampler};
use crate::exit::at_exit;
use crate::fork::ForkDetector;
use crate::{Communicator, Rank};

/// How long an event may wait to be written.
const DELAY: Duration = Duration::from_millis(25);

/// A [`Mark`] that shares its names with the other end of its activity.
struct SharedMark {
    phase: char,
    thread: u64,
    id: u64,
    /// The activity's name, and that of its tensor.
    names: Arc<(String, String)>,
}

/// An event that waits to be written.
enum Queued {
    Mark(SharedMark),
    Other(Box<Event<'static>>),
}

impl Queued {
    fn write(&self, out: &mut Vec<u8>, rank: Rank, time: Duration) -> io::Result<()> {
        match *self {
            Self::Mark(SharedMark { phase, thread, id, ref names }) => {
                let (name, tensor) = ((&names.0).into(), (&names.1).into());
                Event::Mark(Mark { phase, name, tensor, thread, id }).write(out, rank, time)
            }
            Self::Other(ref event) => event.write(out, rank, time),
        }
    }
}

#[derive(Default)]
struct Queue {
    events: Vec<(Instant, Queued)>,
    /// Threads are numbered from 1, in order of their first event.
    threads: FxHashMap<ThreadId, u64>,
}

/// One rank's trace.
pub struct Timeline {
    rank: Rank,
    /// A forked child records nothing. It has no writer, which may have held a lock at the fork.
    fork_detector: ForkDetector,
    /// Times are since the Unix epoch, so that ranks line up, but never run backwards.
    origin: (Duration, Instant),
    spans: AtomicU64,
    queue: Mutex<Queue>,
    sampler: Mutex<Option<Sampler>>,
    /// The file and the offset of its closing bracket, until a write fails.
    output: Mutex<Option<(File, u64)>>,
}

/// An activity, which ends when this is dropped, on whichever thread.
pub struct Span {
    timeline: Arc<Timeline>,
    end: Option<SharedMark>,
}

impl Timeline {
    /// Creates or empties the file, and starts a thread that writes it. `job` is any text that
    /// tells this job's files from those that an earlier one has left.
    pub fn create(path: &Path, rank: Rank, size: usize, job: &str) -> io::Result<Arc<Self>> {
        let origin = (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), Instant::now());
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let header = Header { format: FORMAT, rank, size, job: job.into(), host };
        let (mut file, opening) = (File::create(path)?, opening(header, origin.0)?);
        file.write_all(&[&opening, CLOSING].concat())?;
        let timeline = Arc::new(Self {
            rank,
            fork_detector: ForkDetector::new()?,
            origin,
            spans: AtomicU64::new(0),
            queue: Mutex::default(),
            sampler: Mutex::default(),
            output: Mutex::new(Some((file, opening.len() as u64))),
        });
        let watched = Arc::downgrade(&timeline);
        thread::Builder::new()
            .name("bluefog-timeline".into())
            .spawn(move || Self::keep_writing(&watched))?;
        Ok(timeline)
    }

    fn keep_writing(timeline: &Weak<Self>) {
        while timeline.upgrade().map(|timeline| timeline.update(Occasion::Tick)).is_some() {
            thread::sleep(DELAY);
        }
    }

    /// Records what the communicator's [counters](Communicator::stats) gain, from now until
    /// [`end`](Self::end).
    pub fn follow(&self, communicator: &Communicator) {
        self.sampler.lock().get_or_insert_with(|| Sampler::new(communicator));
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
        if self.fork_detector.is_forked() {
            return Span { timeline: self.clone(), end: None };
        }
        let (names, id) =
            (Arc::new((name, tensor.into())), self.spans.fetch_add(1, Ordering::Relaxed));
        let Queue { events, threads } = &mut *self.queue.lock();
        let next = threads.len() as u64 + 1;
        let thread = *threads.entry(thread::current().id()).or_insert(next);
        let mark = SharedMark { phase: begin, thread, id, names: names.clone() };
        events.push((Instant::now(), Queued::Mark(mark)));
        Span { timeline: self.clone(), end: Some(SharedMark { phase: end, thread, id, names }) }
    }

    /// Records how far the ranks' models are apart now.
    pub fn note_consensus_distance(&self, distance: f64) {
        self.note(Instant::now(), Event::Consensus(Consensus { distance: Some(distance) }));
    }

    fn note(&self, time: Instant, event: Event<'static>) {
        self.add(time, Queued::Other(event.into()));
    }

    fn add(&self, time: Instant, event: Queued) {
        if !self.fork_detector.is_forked() {
            self.queue.lock().events.push((time, event));
        }
    }

    /// Ends the timeline as failed if the process exits with another status than 0.
    pub fn note_failure_at_exit(self: Arc<Self>) {
        at_exit(move |status| {
            if status != 0 {
                self.end(Ending::Failed);
            }
        });
    }

    /// Writes out all events so far. A failure is logged, and ends the trace but not the job.
    pub fn flush(&self) {
        self.update(Occasion::Flush);
    }

    /// Flushes, and stops following the communicator. A failure is noted even after that.
    pub fn end(&self, ending: Ending) {
        if self.fork_detector.is_forked() {
            return;
        }
        if self.sample(Occasion::End) || ending == Ending::Failed {
            self.note(Instant::now(), Event::Ending(ending));
        }
        self.write_out();
    }

    fn update(&self, occasion: Occasion) {
        if !self.fork_detector.is_forked() {
            self.sample(occasion);
            self.write_out();
        }
    }

    /// Returns whether it was following a communicator.
    fn sample(&self, occasion: Occasion) -> bool {
        let mut following = self.sampler.lock();
        let Some(sampler) = following.as_mut() else { return false };
        if let Some((time, counters)) = sampler.sample(occasion) {
            self.note(time, Event::Counters(counters));
        }
        following.take_if(|_| occasion == Occasion::End);
        true
    }

    fn write_out(&self) {
        let mut output = self.output.lock();
        let events = std::mem::take(&mut self.queue.lock().events);
        let Some((file, end)) = output.as_mut().filter(|_| !events.is_empty()) else { return };
        let mut lines = Vec::new();
        let written = events.iter().try_for_each(|(time, event)| {
            event.write(&mut lines, self.rank, self.origin.0 + (*time - self.origin.1))
        });
        lines.extend(CLOSING);
        match written.and_then(|()| file.write_all_at(&lines, *end)) {
            Ok(()) => *end += (lines.len() - CLOSING.len()) as u64,
            Err(error) => {
                tracing::warn!("the timeline of rank {} ends here: {error}", self.rank);
                let _ = file.set_len(*end).and_then(|()| file.write_all_at(CLOSING, *end));
                *output = None;
            }
        }
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        // It takes no sample, since the last span may end inside the engine.
        if !self.fork_detector.is_forked() {
            self.write_out();
        }
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        if let Some(mark) = self.end.take() {
            self.timeline.add(Instant::now(), Queued::Mark(mark));
        }
    }
}

#[cfg(test)]
#[allow(unsafe_code)]
mod tests {
    use super::*;

    #[test]
    fn a_child_forked_while_the_queue_is_locked_does_not_wait_for_it() {
        let timeline = Timeline::create(Path::new("/dev/null"), 0, 1, "").unwrap();
        let inherited = timeline.overlapping("parent".into(), "");
        let (queue, mut status) = (timeline.queue.lock(), -1);
        // SAFETY: the child only allocates, which glibc allows, and exits without any handler.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::alarm(10);
                drop((inherited, timeline.nested("child".into(), "")));
                timeline.note_consensus_distance(1.0);
                timeline.flush();
                libc::_exit(0);
            }
            drop(queue);
            assert!(child > 0);
            libc::waitpid(child, &mut status, 0);
        }
        assert_eq!(status, 0);
    }
}
