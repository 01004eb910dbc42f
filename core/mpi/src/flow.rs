//! Polling less often while a long payload trickles in. At 1 Gbit/s a chunk comes every half
//! millisecond, and watching for each would take a third of a core from the computation.

use std::time::{Duration, Instant};

use bluefog_engine::wire::Body;

use crate::calls::CHUNK;

/// A poll interval lasts as long as this many chunks take, which is an eighth of a window.
const CHUNKS_PER_POLL: u32 = 4;
/// It adds no more than one part in this many to a transfer.
const PARTS: u32 = 32;
const LONGEST: Duration = Duration::from_millis(2);

/// Since when nothing but whole chunks has come, and how many.
#[derive(Default)]
pub(crate) struct Flow(Option<(Instant, u32)>);

impl Flow {
    pub fn note_arrival(&mut self, body: &Body, len: usize, now: impl FnOnce() -> Instant) {
        match (body, &mut self.0) {
            (Body::Credit(_), _) => {}
            (Body::Data, Some((_, chunks))) if len == CHUNK => *chunks = chunks.saturating_add(1),
            (Body::Data, None) if len == CHUNK => self.0 = Some((now(), 1)),
            _ => self.0 = None,
        }
    }

    /// Anything but a stream may get a prompt answer.
    pub fn note_departure(&mut self, body: &Body) {
        if !matches!(body, Body::Credit(_) | Body::Data) {
            self.0 = None;
        }
    }

    pub fn poll_interval(&self, now: Instant) -> Duration {
        let Some((start, chunks)) = self.0 else { return Duration::ZERO };
        ((now - start) / PARTS.max(chunks / CHUNKS_PER_POLL)).min(LONGEST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_poll_interval_follows_the_pace_of_chunks_and_ends_with_them() {
        let (mut flow, start, gap) = (Flow::default(), Instant::now(), Duration::from_micros(100));
        for chunks in 1..=400 {
            flow.note_arrival(&Body::Data, CHUNK, || start);
            flow.note_arrival(&Body::Credit(0), 0, || start);
            flow.note_departure(&Body::Data);
            assert!(flow.poll_interval(start + gap * chunks) <= gap * chunks / PARTS);
        }
        assert_eq!(flow.poll_interval(start + gap * 400), gap * CHUNKS_PER_POLL);
        assert_eq!(flow.poll_interval(start + gap * 99_999), LONGEST);
        flow.note_departure(&Body::CallQuery);
        assert_eq!(flow.poll_interval(start + gap * 400), Duration::ZERO);
        flow.note_arrival(&Body::Data, CHUNK, || start);
        flow.note_arrival(&Body::Data, 16, || start);
        assert_eq!(flow.poll_interval(start + gap * 400), Duration::ZERO);
    }
}
