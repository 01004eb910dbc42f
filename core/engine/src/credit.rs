//! Flow control. *Credit* is how far a sender may run ahead of what this rank has used up.
//!
//! It bounds the memory in which chunks wait, and keeps the two directions of a connection in
//! step: one that falls idle is slow to start again beside the other. The transfers from one peer
//! share twice `Limits::window` bytes, and older ones get more. Each always gets at least one
//! chunk, so that a stalled one cannot block the rest.

use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;

use crate::{Limits, Rank};

/// The transfers that came just before, newest first. Each that is still there halves a window.
type EarlierTransfers = [Weak<()>; 5];

/// For each peer, the last transfers from it.
#[derive(Default)]
pub(crate) struct Inflows(FxHashMap<Rank, EarlierTransfers>);

impl Inflows {
    /// For `len` bytes from `peer`.
    pub fn admit(&mut self, peer: Rank, len: usize, limits: Limits) -> Credit {
        if len <= limits.chunk {
            return Credit::unlimited(len);
        }
        let (latest, presence) = (self.0.entry(peer).or_default(), Arc::new(()));
        let earlier = latest.clone();
        latest.rotate_right(1);
        latest[0] = Arc::downgrade(&presence);
        let share = Share { limits, earlier, _presence: presence };
        Credit { granted: len.min(share.window()), len, share: Some(Box::new(share)) }
    }
}

struct Share {
    limits: Limits,
    earlier: EarlierTransfers,
    _presence: Arc<()>,
}

impl Share {
    fn ahead(&self) -> usize {
        self.earlier.iter().filter(|transfer| transfer.strong_count() > 0).count()
    }

    fn window(&self) -> usize {
        let Limits { window, chunk, .. } = self.limits;
        ((window / chunk) >> self.ahead()).max(1) * chunk
    }
}

/// The flow-control window of one incoming transfer.
pub(crate) struct Credit {
    /// The offset that the sender has been told.
    pub granted: usize,
    len: usize,
    share: Option<Box<Share>>,
}

impl Credit {
    pub fn unlimited(len: usize) -> Self {
        Self { granted: len, len, share: None }
    }

    /// Whether an earlier transfer from the same peer has yet to end.
    pub fn is_queued(&self) -> bool {
        self.share.as_ref().is_some_and(|share| share.ahead() > 0)
    }

    /// The offset to tell the sender once `used` bytes are used up; a third of a window at a time.
    pub fn extend(&mut self, used: usize) -> Option<usize> {
        let window = self.share.as_ref().filter(|_| self.granted < self.len)?.window();
        let end = self.len.min(used + window);
        (end == self.len || end >= self.granted + window / 3).then(|| {
            self.granted = end;
            end
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: Limits = Limits { inline: 0, chunk: 10, window: 320 };

    #[test]
    fn transfers_from_one_peer_share_and_the_next_takes_over() {
        let mut inflows = Inflows::default();
        let mut credits: Vec<_> = (0..8).map(|_| inflows.admit(1, 9999, LIMITS)).collect();
        let granted: Vec<_> = credits.iter().map(|credit| credit.granted).collect();
        assert_eq!(granted, [320, 160, 80, 40, 20, 10, 10, 10]);
        assert_eq!(inflows.admit(2, 9999, LIMITS).granted, 320);
        assert_eq!(credits[7].extend(10), Some(20));
        credits.remove(0);
        assert_eq!(credits[0].extend(10), Some(330));
        assert_eq!(credits[0].extend(20), None);
        assert_eq!(credits[0].extend(9990), Some(9999));
        assert_eq!(credits[0].extend(9999), None);
    }
}
