//! The allgather that begins every collective. In ceil(log2 n) rounds it checks that all ranks have
//! made the same call, and gives each a small *entry* from every other.
//!
//! In round k a rank sends what it has to the member 2^k places back (Bruck's allgather). Every
//! edge compares signatures, and a rank that fails rejects its later rounds with the same fault.
//! So a rank passes only if all made the same call, and otherwise all fail.

use bluefog_tensor::{Alias, Region};

use crate::exchange::Exchange;
use crate::{Call, Fault, Group};

/// A collective whose entries total at most this many bytes sends them along, and needs no more.
pub(super) const SMALL: usize = 64 << 10;

/// Every member's entry.
pub struct Entries {
    /// The entries in order, starting with this rank's own.
    table: Region,
    offsets: Vec<usize>,
    own_index: usize,
}

impl Entries {
    /// The entry of member `index`.
    pub fn entry(&self, index: usize) -> Region {
        let members = self.offsets.len() - 1;
        let position = (index + members - self.own_index) % members;
        self.table.slice(self.offsets[position]..self.offsets[position + 1])
    }

    pub(super) fn into_table(self) -> Region {
        self.table
    }
}

/// `entry_len` gives the length of each member's entry, which is the start of its `own`.
pub async fn header_allgather(
    call: &Call,
    group: &Group,
    own: &Region,
    entry_len: impl Fn(usize) -> usize,
) -> Result<Entries, Fault> {
    allgather(call, group, own, entry_len, false).await
}

/// The same at the start of a collective, whose tensor is `on_device` or not. Afterwards
/// [`Call::has_met_device`] says on all members whether the tensor of any is.
pub(super) fn opening_allgather(
    call: &Call,
    group: &Group,
    own: &Region,
    entry_len: impl Fn(usize) -> usize,
    on_device: bool,
) -> impl Future<Output = Result<Entries, Fault>> {
    call.set_has_met_device(on_device);
    allgather(call, group, own, entry_len, true)
}

async fn allgather(
    call: &Call,
    group: &Group,
    own: &Region,
    entry_len: impl Fn(usize) -> usize,
    is_opening: bool,
) -> Result<Entries, Fault> {
    let mut offsets = vec![0; group.len + 1];
    for position in 0..group.len {
        offsets[position + 1] = offsets[position] + entry_len((group.index + position) % group.len);
    }
    let table = call.allocate_like(own, offsets[group.len]).await?;
    call.copy(&table.slice(0..offsets[1]), &own.slice(0..offsets[1])).await?;
    let mut known = 1;
    while known < group.len {
        let news = known.min(group.len - known);
        let (to, from) = (group.index + group.len - known, group.index + known);
        // The member `known` places back lacks our first `news` entries.
        call.exchange(Exchange::of(|step| {
            step.mentions_device = is_opening && call.has_met_device();
            step.send(group.rank(to), table.slice(0..offsets[news]));
            step.receive(group.rank(from), table.slice(offsets[known]..offsets[known + news]));
        }))
        .await?;
        known += news;
    }
    Ok(Entries { table, offsets, own_index: group.index })
}

/// A header allgather with empty entries.
pub(super) async fn synchronize(call: &Call, group: &Group) -> Result<(), Fault> {
    header_allgather(call, group, &call.allocate(0)?, |_| 0).await.map(drop)
}
