//! How the ranks of a job with fixed members stop before the same step.
//!
//! A rank that wants to stop, or hears that another does, *holds* as in a
//! [transition](crate::Transition), and tells all others. They need no log, since none may be lost.

use std::collections::BTreeMap;

use crate::{Position, Rank, Verdict};

/// One rank's part.
#[derive(Debug, Default)]
pub struct Stop {
    /// The first step that the program has not begun.
    next: Position,
    own: Option<Position>,
    others: BTreeMap<Rank, Position>,
}

impl Stop {
    /// Holds. The first call gives the position that all other ranks must be told.
    pub fn hold(&mut self) -> Option<Position> {
        self.own.is_none().then(|| *self.own.insert(self.next))
    }

    /// Another rank holds at `position`. Call `hold` too.
    pub fn note_hold(&mut self, rank: Rank, position: Position) {
        self.others.insert(rank, position);
    }

    /// The program is about to begin the step at `position`, in a job of `size` ranks.
    pub fn reach(&mut self, position: Position, size: usize) -> Verdict {
        self.next = position;
        if self.own.is_some_and(|own| position >= own)
            && self.others.values().all(|&other| position >= other)
        {
            return if self.others.len() + 1 < size { Verdict::Wait } else { Verdict::Transition };
        }
        self.next.step += 1;
        Verdict::Go
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_goes_on_to_the_furthest_hold_and_waits_there_for_the_rest() {
        let (mut stop, at) = (Stop::default(), |step| Position { phase: 0, step });
        assert_eq!(stop.reach(at(4), 3), Verdict::Go);
        assert_eq!((stop.hold(), stop.hold()), (Some(at(5)), None));
        assert_eq!(stop.reach(at(5), 3), Verdict::Wait);
        stop.note_hold(1, at(6));
        assert_eq!([5, 6].map(|step| stop.reach(at(step), 3)), [Verdict::Go, Verdict::Wait]);
        stop.note_hold(2, at(5));
        assert_eq!(stop.reach(at(6), 3), Verdict::Transition);
    }
}
