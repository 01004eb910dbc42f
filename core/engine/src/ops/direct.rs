//! Collectives that the GPUs run by themselves, as with NCCL's allreduce. All members or none must.
//!
//! The first header allgather shows whether any member's tensor is on a GPU, so a collective of
//! CPU tensors pays nothing for this. Only then do the members gather their offers. An offer cannot
//! be taken back from a late peer, but by then all have made the call, and none can be late.

use std::future::poll_fn;

use bluefog_tensor::{Alias, Region};

use super::header_allgather::{Entries, header_allgather, opening_allgather};
use crate::call::Ring;
use crate::wire::DirectOffer;
use crate::{Call, Collective, DeviceCall, Fault, Group};

/// How a collective goes on.
pub(super) enum Opened {
    /// The GPUs have done all of it.
    Done,
    /// The tensors are small, and these are the entries.
    Gathered(Entries),
    /// All members have made the call, and must now move the tensors.
    Checked,
}

/// The start of a collective whose members have equally long inputs. If those are small,
/// `entry_len` says how much of each the others need. For `is_last` see [`Agreed::run`].
pub(super) async fn open(
    call: &Call,
    group: &Group,
    [input, output]: [&Region; 2],
    entry_len: Option<impl Fn(usize) -> usize + Copy>,
    collective: Collective,
    is_last: bool,
) -> Result<Opened, Fault> {
    let len_of = move |index| entry_len.map_or(0, |entry_len| entry_len(index));
    // Reading a GPU's memory would mean waiting for it.
    let blank = input.device().map(|_| Region::from_vec(vec![0u8; len_of(group.index)]));
    let own = blank.as_ref().unwrap_or(input);
    let mut entries = opening_allgather(call, group, own, len_of, blank.is_some()).await?;
    if call.has_met_device() {
        if let Some(agreed) = Box::pin(agree(call, group, input, collective)).await? {
            return Box::pin(agreed.run(input, output, is_last)).await.map(|()| Opened::Done);
        } else if entry_len.is_some() {
            entries = Box::pin(header_allgather(call, group, input, len_of)).await?;
        }
    }
    Ok(if entry_len.is_some() { Opened::Gathered(entries) } else { Opened::Checked })
}

/// A collective that all members are now bound to run.
pub(super) struct Agreed<'a> {
    call: &'a Call,
    group: &'a Group,
    gpu: &'a dyn DeviceCall,
    collective: Collective,
}

/// All members call this after a first header allgather that has met a device.
pub(super) async fn agree<'a>(
    call: &'a Call,
    group: &'a Group,
    input: &Region,
    collective: Collective,
) -> Result<Option<Agreed<'a>>, Fault> {
    let mut offered = None;
    if let Some(device) = input.device() {
        let gpu = call.device(device)?;
        let members: Vec<_> = (0..group.len).map(|index| call.in_job(group.rank(index))).collect();
        let offer = poll_fn(|cx| gpu.poll_offer(device, collective, &members, cx.waker())).await?;
        offered = offer.map(|offer| (gpu, offer));
    }
    let own = Region::from_vec(vec![offered.map_or(DirectOffer::default(), |it| it.1)]);
    let entries = header_allgather(call, group, &own, |_| own.len()).await;
    let Some((gpu, offer)) = offered else { return entries.map(|_| None) };
    let is_alike = |all: Entries| (0..group.len).all(|at| all.entry(at).to_vec::<u64>() == offer);
    let is_agreed = entries.map(is_alike);
    if is_agreed != Ok(true) {
        gpu.revoke_offer();
    }
    Ok(is_agreed?.then_some(Agreed { call, group, gpu, collective }))
}

impl Agreed<'_> {
    /// As [`DeviceCall::run_collective`].
    pub async fn run(self, input: &Region, output: &Region, is_last: bool) -> Result<(), Fault> {
        let Self { call, group, gpu, collective } = self;
        gpu.run_collective(collective, group.len, input.share(), output.share(), is_last).await?;
        let laps = 1 + usize::from(matches!(collective, Collective::Allreduce { .. }));
        let len = (laps * output.len() * (group.len - 1) / group.len) as u64;
        let [previous, next] =
            [group.len - 1, 1].map(|shift| call.in_job(group.rank(group.index + shift)));
        call.0.ring.get_or_init(|| Ring { previous, next, len });
        Ok(())
    }
}
