//! Whether an edge's payload goes by NCCL or through the host. Both ends work that out from the
//! two headers, and so agree without a further message.

use bluefog_engine::Edge;
use bluefog_engine::wire::Via;
use bytemuck::{Pod, Zeroable};

use crate::fallback::FallbackReason;

/// A rank's promise to launch an edge on NCCL, if the peer's offer matches. It travels in the header.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct NcclOffer {
    /// Which communicator.
    pub attempt: u64,
    /// A hash of the set of calls that the rank had started, this one included. It is not 0.
    pub history: u64,
}

impl NcclOffer {
    /// Why this offer and the peer's header do not allow NCCL on their edge, if they do not.
    pub fn obstacle(&self, theirs: &Via) -> Option<FallbackReason> {
        let theirs: Self = match theirs {
            Via::Host => return Some(FallbackReason::PeerOnHost),
            Via::Staging => return Some(FallbackReason::PeerStages),
            Via::Direct(words) => bytemuck::cast(**words),
        };
        if self.attempt != theirs.attempt {
            Some(FallbackReason::PeerStages)
        } else {
            (self.history != theirs.history).then_some(FallbackReason::Order)
        }
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) enum Route {
    /// Through pinned host memory, and the host's links.
    #[default]
    Staged,
    /// We have promised NCCL, if the peer's offer matches.
    Offered(NcclOffer),
    /// The same, but we have asked to take that back.
    Revoking(NcclOffer),
    /// The peer had yet to make the call and has let us, so the payload is staged.
    Revoked(NcclOffer),
    Nccl,
}

impl Route {
    /// What our header says.
    pub fn via(self) -> Via {
        match self {
            Self::Offered(offer) => Via::Direct(Box::new(bytemuck::cast(offer))),
            _ => Via::Staging,
        }
    }

    pub fn is_staged(self) -> bool {
        matches!(self, Self::Staged | Self::Revoked(_))
    }

    pub fn is_nccl(self) -> bool {
        matches!(self, Self::Nccl)
    }

    /// Whether the peer of `edge` may still hold us to an offer.
    pub fn is_promised(self, edge: &Edge) -> bool {
        edge.is_unanswered() && matches!(self, Self::Offered(_) | Self::Revoking(_))
    }
}
