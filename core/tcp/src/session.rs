//! Makes one ordered, lossless stream of messages out of connections that come and go.
//!
//! Each message gets a number, and is kept until the peer has acknowledged it. When a connection
//! breaks, all that is kept is sent again. The receiver drops repeats, and puts in order what has
//! come over different connections. Nothing here does I/O or reads a clock.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use bytes::{Buf, BufMut, Bytes};

/// Messages are acknowledged by those that go the other way. If none does, a frame is sent for that
/// alone, after so many bytes or so much time.
const ACK_BYTES: usize = 512 << 10;
const ACK_DELAY: Duration = Duration::from_millis(20);
/// A rate is measured over so many round trips, since acknowledgements come in bursts.
const RATE_ROUND_TRIPS: u32 = 4;

/// What begins each frame. The message follows, unless the frame only acknowledges.
pub(crate) type Head = [u8; HEAD];
pub(crate) const HEAD: usize = 17;

#[derive(Default)]
pub(crate) struct Session {
    /// The messages that the peer has not acknowledged. The first has the number `acknowledged`.
    kept: VecDeque<Vec<u8>>,
    acknowledged: u64,
    kept_bytes: usize,
    /// How many of them have been handed to a connection, and their bytes.
    sent: usize,
    sent_bytes: usize,
    /// The number of the message whose round trip is being timed, and when it was sent.
    timed: Option<(u64, Option<Instant>)>,
    round_trip: Option<Duration>,
    /// Since when the acknowledged bytes are being counted, and their number.
    counted: Option<(Instant, usize)>,
    path_bytes: usize,

    /// The number of the first message that has not come.
    expected: u64,
    /// Those that have overtaken it.
    early: BTreeMap<u64, Bytes>,
    /// What has come since the peer last heard of `expected`: since when, and how many bytes.
    unacknowledged: Option<(Instant, usize)>,
    /// Whether the peer should hear of it without delay.
    is_ack_urgent: bool,
}

impl Session {
    /// Queues a message, which must not be empty. Say `is_awaited` if the peer is sure to read it
    /// at once, so that the time until it is acknowledged is a round trip.
    pub fn push(&mut self, message: Vec<u8>, is_awaited: bool) {
        if is_awaited && self.timed.is_none() {
            self.timed = Some((self.acknowledged + self.kept.len() as u64, None));
        }
        self.kept_bytes += message.len();
        self.kept.push_back(message);
    }

    /// The bytes that the peer has not acknowledged.
    pub fn kept_bytes(&self) -> usize {
        self.kept_bytes
    }

    /// Those of them that wait for a connection.
    pub fn unsent_bytes(&self) -> usize {
        self.kept_bytes - self.sent_bytes
    }

    /// The shortest that has been measured, or zero.
    pub fn round_trip(&self) -> Duration {
        self.round_trip.unwrap_or_default()
    }

    /// The most bytes that have been seen to get through in a round trip.
    pub fn path_bytes(&self) -> usize {
        self.path_bytes
    }

    /// The next frame to send, if there is one. With `acks_at_once`, no acknowledgement is delayed.
    pub fn next_frame(&mut self, now: Instant, acks_at_once: bool) -> Option<(Head, &[u8])> {
        let is_due =
            |(since, bytes)| acks_at_once || bytes >= ACK_BYTES || now - since >= ACK_DELAY;
        let (number, message) = (self.acknowledged + self.sent as u64, self.kept.get(self.sent));
        if message.is_none() && !self.is_ack_urgent && !self.unacknowledged.is_some_and(is_due) {
            return None;
        }
        let message = message.map_or(&[][..], |message| message);
        let timed = self.timed.as_mut().filter(|timed| timed.0 == number && !message.is_empty());
        let is_timed = timed.map(|timed| timed.1 = Some(now)).is_some();
        self.sent += usize::from(!message.is_empty());
        self.sent_bytes += message.len();
        (self.unacknowledged, self.is_ack_urgent) = (None, false);
        let mut head = [0; HEAD];
        let mut rest = &mut head[..];
        rest.put_u64_le(number);
        rest.put_u64_le(self.expected);
        rest.put_u8(is_timed.into());
        Some((head, message))
    }

    /// A connection has broken, and may have taken messages and acknowledgements with it.
    pub fn resend(&mut self) {
        (self.sent, self.sent_bytes, self.is_ack_urgent) = (0, 0, true);
    }

    /// Takes a frame from any connection, and gives `deliver` the messages that are next in order.
    pub fn on_frame(
        &mut self,
        mut frame: Bytes,
        now: Instant,
        mut deliver: impl FnMut(Bytes),
    ) -> Result<(), String> {
        if frame.len() < HEAD {
            return Err(format!("a frame of {} bytes is too short", frame.len()));
        }
        let (number, ack, is_timed) = (frame.get_u64_le(), frame.get_u64_le(), frame.get_u8());
        self.on_ack(ack, now)?;
        if frame.is_empty() {
            return Ok(());
        }
        // The sender of a repeat has missed an acknowledgement.
        self.is_ack_urgent |= is_timed != 0 || number < self.expected;
        self.unacknowledged.get_or_insert((now, 0)).1 += frame.len();
        if number > self.expected {
            self.early.insert(number, frame);
        } else if number == self.expected {
            let mut next = Some(frame);
            while let Some(message) = next {
                deliver(message);
                self.expected += 1;
                next = self.early.remove(&self.expected);
            }
        }
        Ok(())
    }

    /// The peer has all messages before number `ack`.
    fn on_ack(&mut self, ack: u64, now: Instant) -> Result<(), String> {
        let count = ack.saturating_sub(self.acknowledged);
        if count > self.kept.len() as u64 {
            return Err(format!("message {ack} was acknowledged, but never sent"));
        }
        let bytes: usize = self.kept.drain(..count as usize).map(|message| message.len()).sum();
        self.acknowledged += count;
        self.kept_bytes -= bytes;
        // After `resend`, more may be acknowledged than has been sent again.
        self.sent = self.sent.saturating_sub(count as usize);
        self.sent_bytes = self.sent_bytes.saturating_sub(bytes);
        if let Some((_, Some(sent))) = self.timed.take_if(|timed| timed.0 < ack) {
            self.round_trip = Some(self.round_trip.unwrap_or(Duration::MAX).min(now - sent));
        }
        self.count_delivered(bytes, now);
        Ok(())
    }

    fn count_delivered(&mut self, bytes: usize, now: Instant) {
        let Some(round_trip) = self.round_trip.filter(|_| bytes > 0) else { return };
        let (since, count) = self.counted.get_or_insert((now, 0));
        *count += bytes;
        if now - *since >= RATE_ROUND_TRIPS * round_trip.max(ACK_DELAY) {
            let in_a_round_trip = *count as f64 * round_trip.div_duration_f64(now - *since);
            self.path_bytes = self.path_bytes.max(in_a_round_trip as usize);
            self.counted = Some((now, 0));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn frame_of(session: &mut Session, now: Instant, acks_at_once: bool) -> Option<Bytes> {
        session.next_frame(now, acks_at_once).map(|(head, body)| [&head, body].concat().into())
    }

    proptest! {
        /// Two ends and three connections, on which anything may happen next.
        #[test]
        fn every_message_arrives_once_and_in_order(
            events in vec((0..8u8, 0..2usize, 0..3usize), 0..400),
        ) {
            let (now, mut ends) = (Instant::now(), <[Session; 2]>::default());
            let mut wires = <[[VecDeque<Bytes>; 3]; 2]>::default();
            let (mut pushed, mut arrived) = ([vec![], vec![]], [vec![], vec![]]);
            let calm = [(2, 0), (2, 1), (5, 0), (5, 1)].into_iter().cycle().take(4000);
            let calm = calm.enumerate().map(|(turn, (event, from))| (event, from, turn % 3));
            for (event, from, wire) in events.into_iter().chain(calm) {
                match event {
                    0 | 1 => {
                        let message = pushed[from].len().to_string().into_bytes();
                        pushed[from].push(message.clone());
                        ends[from].push(message, event == 0);
                    }
                    2..=4 => wires[from][wire].extend(frame_of(&mut ends[from], now, true)),
                    5 | 6 => if let Some(frame) = wires[from][wire].pop_front() {
                        ends[1 - from].on_frame(frame, now, |it| arrived[from].push(it)).unwrap();
                    }
                    _ => for end in 0..2 {
                        wires[end][wire].clear();
                        ends[end].resend();
                    }
                }
            }
            for (from, end) in ends.iter().enumerate() {
                prop_assert_eq!(&arrived[from], &pushed[from]);
                prop_assert_eq!((end.kept_bytes(), end.unsent_bytes(), end.early.len()), (0, 0, 0));
            }
        }

        #[test]
        fn no_frame_causes_a_panic(frames in vec(vec(prop_oneof![9 => Just(0), 1 => 0..=255u8], 0..24), 0..30)) {
            let (now, mut session) = (Instant::now(), Session::default());
            for frame in frames {
                session.push(vec![1], true);
                let _ = session.on_frame(frame.into(), now, drop);
                prop_assert!(session.unsent_bytes() <= session.kept_bytes());
                frame_of(&mut session, now, false);
            }
        }
    }

    #[test]
    fn the_path_is_as_large_as_what_gets_through_in_a_round_trip() {
        let (mut now, [mut a, mut b]) = (Instant::now(), <[Session; 2]>::default());
        for (bytes, at_least) in [(1000, 1000), (8000, 8000), (10, 8000)] {
            for _ in 0..4 * RATE_ROUND_TRIPS {
                a.push(vec![1; bytes], true);
                b.on_frame(frame_of(&mut a, now, false).unwrap(), now, drop).unwrap();
                now += Duration::from_millis(50);
                a.on_frame(frame_of(&mut b, now, false).unwrap(), now, drop).unwrap();
            }
            assert!((at_least..=at_least * 5 / 4).contains(&a.path_bytes()));
        }
    }

    #[test]
    fn acknowledgements_wait_unless_a_round_trip_is_being_timed() {
        let (start, [mut a, mut b]) = (Instant::now(), <[Session; 2]>::default());
        a.push(vec![1], false);
        b.on_frame(frame_of(&mut a, start, false).unwrap(), start, drop).unwrap();
        assert_eq!(frame_of(&mut b, start + ACK_DELAY / 2, false), None);
        a.on_frame(frame_of(&mut b, start + ACK_DELAY, false).unwrap(), start, drop).unwrap();
        assert_eq!((a.kept_bytes(), a.round_trip()), (0, Duration::ZERO));
        for (measured, shortest) in [(50, 50), (30, 30), (90, 30)] {
            a.push(vec![1], true);
            b.on_frame(frame_of(&mut a, start, false).unwrap(), start, drop).unwrap();
            let back = start + Duration::from_millis(measured);
            a.on_frame(frame_of(&mut b, start, false).unwrap(), back, drop).unwrap();
            assert_eq!(a.round_trip(), Duration::from_millis(shortest));
        }
    }
}
