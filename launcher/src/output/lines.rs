//! Merges many writers into one destination without mixing their lines. No I/O and no clock.
//!
//! A finished line is shown whole. An unfinished one is held back, except for a progress bar (it
//! has a `\r`) and what may be a prompt (it is from the rank that has stdin). Such a line is
//! then *open*, and others must wait for it or break it. A broken line is shown again from its start
//! when it goes on, so it too appears whole.

use std::collections::BTreeMap;
use std::mem;
use std::time::{Duration, Instant};

use bluefog_control::{Rank, Stream};

/// How long a bar or prompt stays unfinished before it is shown.
const SHOW_AFTER: Duration = Duration::from_millis(100);
/// How long other ranks' output waits for an open line that is not a bar.
const MAX_WAIT: Duration = Duration::from_secs(5);
/// How much output waits for it.
const WAITING_LIMIT: usize = 64 << 20;

/// A writer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Source {
    /// `None` is the agents, their logins and any mpirun.
    pub rank: Option<Rank>,
    pub stream: Stream,
}

#[derive(Default)]
pub struct Lines {
    /// The rank that has stdin.
    reader: Rank,
    tails: BTreeMap<Source, Tail>,
    open: Option<Open>,
    /// Finished lines that wait for the open one, and since when.
    waiting: Vec<u8>,
    waiting_since: Option<Instant>,
    ready: Vec<u8>,
}

/// A source's unfinished line.
#[derive(Default)]
struct Tail {
    text: Vec<u8>,
    is_bar: bool,
    /// When the oldest byte that was never shown arrived.
    unseen_since: Option<Instant>,
}

/// The unfinished line at the end of the destination.
#[derive(Clone, Copy)]
struct Open {
    source: Source,
    /// How much of the source's tail is there.
    shown: usize,
}

impl Lines {
    pub fn new(reader: Rank) -> Self {
        Self { reader, ..Self::default() }
    }

    pub fn write(&mut self, now: Instant, source: Source, bytes: &[u8]) {
        let end = bytes.iter().rposition(|&byte| byte == b'\n');
        let (finished, rest) = bytes.split_at(end.map_or(0, |end| end + 1));
        if !finished.is_empty() {
            let mut lines = self.tails.remove(&source).unwrap_or_default().text;
            lines.extend(finished);
            self.deliver(now, source, &lines);
        }
        if !rest.is_empty() {
            let tail = self.tails.entry(source).or_default();
            tail.text.extend(rest);
            tail.is_bar |= rest.contains(&b'\r');
            tail.unseen_since.get_or_insert(now);
        }
    }

    /// The source has ended. Its last line gets a newline only if something follows it.
    pub fn close(&mut self, now: Instant, source: Source) {
        let tail = self.tails.get(&source);
        let is_unseen = tail.is_some_and(|tail| tail.unseen_since.is_some());
        if is_unseen && self.must_wait(source) {
            self.write(now, source, b"\n");
        } else if is_unseen {
            self.show_tail(source);
        }
        self.tails.remove(&source);
    }

    /// The user pressed Enter, and the terminal's echo ended the open line.
    pub fn echo_newline(&mut self) {
        if let Some(open) = self.open.take()
            && let Some(tail) = self.tails.get_mut(&open.source)
        {
            tail.text.drain(..open.shown);
        }
    }

    /// Ends the open line, so that what comes next starts on its own.
    pub fn break_line(&mut self) {
        if self.open.take().is_some() {
            self.ready.push(b'\n');
        }
    }

    /// The bytes to write now.
    pub fn poll_output(&mut self, now: Instant) -> Vec<u8> {
        if let Some(since) = self.waiting_since
            && (self.prompt().is_none()
                || now >= since + MAX_WAIT
                || self.waiting.len() > WAITING_LIMIT)
        {
            self.release_waiting();
        }
        let due: Vec<_> = self.live_tails().filter(|(_, due)| *due <= now).collect();
        for (source, _) in due {
            self.show_tail(source);
        }
        mem::take(&mut self.ready)
    }

    /// When to poll again, if nothing is written before.
    pub fn poll_deadline(&self) -> Option<Instant> {
        let waiting = self.waiting_since.map(|since| since + MAX_WAIT);
        self.live_tails().map(|(_, due)| due).chain(waiting).min()
    }

    /// The bars and prompts with something new, and when to show each.
    fn live_tails(&self) -> impl Iterator<Item = (Source, Instant)> {
        self.tails.iter().filter_map(|(&source, tail)| {
            let delay = match self.must_wait(source) {
                true => MAX_WAIT,
                false => SHOW_AFTER,
            };
            let since = tail.unseen_since?;
            (tail.is_bar || source.rank == Some(self.reader)).then_some((source, since + delay))
        })
    }

    /// The source of the open line, if that is worth waiting for.
    fn prompt(&self) -> Option<Source> {
        let source = self.open?.source;
        (!self.tails.get(&source)?.is_bar).then_some(source)
    }

    fn must_wait(&self, source: Source) -> bool {
        self.prompt().is_some_and(|open| open.rank != source.rank)
    }

    /// Shows or queues finished lines, whose tail has been removed already.
    fn deliver(&mut self, now: Instant, source: Source, lines: &[u8]) {
        if let Some(open) = self.open.take_if(|open| open.source == source) {
            self.ready.extend(&lines[open.shown..]);
            self.release_waiting();
        } else if self.must_wait(source) {
            self.waiting.extend(lines);
            self.waiting_since.get_or_insert(now);
        } else {
            self.release_waiting();
            self.break_line();
            self.ready.extend(lines);
        }
    }

    fn release_waiting(&mut self) {
        if self.waiting_since.take().is_some() {
            self.break_line();
            self.ready.extend(mem::take(&mut self.waiting));
        }
    }

    fn show_tail(&mut self, source: Source) {
        let shown = match self.open {
            Some(open) if open.source == source => open.shown,
            _ => {
                self.release_waiting();
                // Bars draw over one another, as they would on a shared terminal.
                let replaces = self.open.and_then(|open| self.tails.get(&open.source));
                let redraws = self.tails[&source].text.starts_with(b"\r");
                if !(redraws && replaces.is_some_and(|tail| tail.is_bar)) {
                    self.break_line();
                }
                0
            }
        };
        let tail = self.tails.entry(source).or_default();
        self.ready.extend(&tail.text[shown..]);
        tail.unseen_since = None;
        if tail.is_bar {
            // Only the last drawing need ever be shown again.
            let drawn = &tail.text[..tail.text.len() - 1];
            let start = drawn.iter().rposition(|&byte| byte == b'\r');
            tail.text.drain(..start.unwrap_or(0));
        }
        let shown = tail.text.len();
        self.open = Some(Open { source, shown });
    }
}

#[cfg(test)]
mod tests;
