//! A header's *stamp* says where its call comes from. The upper half labels the calling thread, and
//! the lower half is the number of the view that the call was made in.

use crate::{Fault, Rank};

/// The label of a thread whose calls match those of every thread.
pub(crate) const ANY_THREAD: u32 = 0;

/// `view` is a number or a hash, so its lower half is enough.
pub(crate) fn pack(thread: u32, view: u64) -> u64 {
    u64::from(thread) << 32 | u64::from(view as u32)
}

pub(crate) fn have_same_view(a: u64, b: u64) -> bool {
    a as u32 == b as u32
}

/// Unnamed calls match in order, and two threads reach theirs in another order on each rank.
/// The lower rank comes first, so that both ends say the same.
pub(crate) fn check_threads(a: (Rank, u64), b: (Rank, u64)) -> Result<(), Fault> {
    let threads = [a.1, b.1].map(|stamp| (stamp >> 32) as u32);
    if threads[0] == threads[1] || threads.contains(&ANY_THREAD) {
        return Ok(());
    }
    let reason = format!(
        "the call has no name, and may come from different threads on ranks {} and {}; pass \
         name=, with another name in each thread, or make all unnamed calls from one thread",
        a.0, b.0
    );
    Err(Fault::Rejected { rank: a.0, reason })
}
