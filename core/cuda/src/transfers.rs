//! The edges of one exchange that travel by NCCL. Each is one send and one receive of adjoining
//! bytes, however many tensors they hold: a kernel packs what is scattered, and another unpacks it.
//!
//! Sending each tensor by itself would save those copies. But NCCL moves small messages on few of
//! its channels, and one after another.

use bluefog_engine::Rank;
use bluefog_tensor::{Alias, Region};

use crate::group::{NcclGroup, Side};
use crate::kernel::Plan;
use crate::work::{GpuContext, Sequence};

const ALIGNMENT: usize = 256;

/// Where the bytes from one peer go.
pub(crate) enum Inbox {
    /// They are a term of the sum, of so many bytes, and stay in scratch memory.
    Term(usize),
    /// If the transfer fails, the target gets the substitute, or without one anything.
    Copy { target: Region, substitute: Option<Region> },
}

#[derive(Default)]
pub(crate) struct Transfers {
    pub sends: Side,
    pub receives: Vec<(Rank, Inbox)>,
}

impl Transfers {
    /// The scattered regions that are sent. Edges that send the same bytes share one.
    fn to_pack(&self) -> Vec<&Region> {
        let mut regions: Vec<&Region> = Vec::new();
        for (_, region) in self.sends.iter().filter(|it| it.1.is_scattered()) {
            if !regions.iter().any(|other| other.coincides(region)) {
                regions.push(region);
            }
        }
        regions
    }

    /// How many bytes of scratch memory `launch` needs.
    pub fn scratch_len(&self) -> usize {
        let packed = self.to_pack().into_iter().map(Region::len);
        let received = self.receives.iter().filter_map(|(_, inbox)| inbox.scratch_len());
        packed.chain(received).map(|len| len.next_multiple_of(ALIGNMENT)).sum()
    }

    /// Submits the work, but without `unpacks` leaves out the last copy. Gives the terms, in order.
    pub fn launch(
        self,
        gpu: &GpuContext,
        attempt: u64,
        scratch: &Region,
        unpacks: bool,
        work: &mut Sequence,
    ) -> Vec<Region> {
        let mut used = 0;
        let mut take = |len: usize| {
            used += len.next_multiple_of(ALIGNMENT);
            scratch.slice(used - len.next_multiple_of(ALIGNMENT)..used).slice(0..len)
        };
        let packed: Vec<_> = self.to_pack().into_iter().map(|it| (it, take(it.len()))).collect();
        let sent = |region: &Region| {
            packed.iter().find(|it| it.0.coincides(region)).map_or(region, |it| &it.1).share()
        };
        let sends = self.sends.iter().map(|(peer, region)| (*peer, sent(region))).collect();
        if !packed.is_empty() {
            let (sources, targets) = packed.into_iter().map(|it| (it.0.share(), it.1)).unzip();
            work.run(gpu, Plan::pack(sources, targets));
        }

        let (mut receives, mut terms, mut copies) = (Vec::new(), Vec::new(), Vec::new());
        for (peer, inbox) in self.receives {
            let room = inbox.scratch_len().map(&mut take);
            let landing = match (inbox, room) {
                (Inbox::Copy { target, .. }, None) => target,
                (Inbox::Copy { target, substitute }, Some(room)) => {
                    let substitute = substitute.unwrap_or_else(|| target.share());
                    copies.push((room.share(), substitute, target));
                    room
                }
                (Inbox::Term(_), room) => {
                    let room = room.expect("a term always has scratch memory");
                    terms.push(room.share());
                    room
                }
            };
            receives.push((peer, landing));
        }
        let context = &gpu.access.gpu.connection.context;
        for group in NcclGroup::split(context.rank, context.size(), sends, receives) {
            work.launch(gpu, attempt, group);
        }
        if unpacks && !copies.is_empty() {
            let (sources, substitutes, targets) = copies.into_iter().collect();
            let [source, substitute, target] = [sources, substitutes, targets].map(Region::concat);
            work.run(gpu, Plan::copy(source, substitute, target));
        }
        terms
    }
}

impl Inbox {
    /// `None` if NCCL can write the target itself.
    fn scratch_len(&self) -> Option<usize> {
        match self {
            Self::Term(len) => Some(*len),
            Self::Copy { target, substitute } => {
                (substitute.is_some() || target.is_scattered()).then(|| target.len())
            }
        }
    }
}
