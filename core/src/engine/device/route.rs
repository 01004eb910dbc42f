//! Which way an edge's payload goes. Both ends work it out from the two claims.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::Region;
use crate::engine::edge::Edge;
use crate::gpu::Detour;
use crate::wire::{Ticket, Via};

pub(in crate::engine) enum Route {
    /// Our side is in host memory.
    Host,
    /// Ours is on a GPU, and passes through pinned memory.
    Staged,
    /// We have promised NCCL, if the peer's ticket matches.
    Offered(Box<Ticket>),
    /// The same, but we have asked to take that back.
    Revoking(Box<Ticket>),
    /// The peer had yet to make the call, and has let us.
    Revoked(Box<Ticket>),
    Nccl,
}

impl Route {
    pub fn via(&self) -> Via {
        match self {
            Self::Host => Via::Host,
            Self::Offered(ticket) | Self::Revoking(ticket) => Via::Nccl(ticket.clone()),
            _ => Via::Staging,
        }
    }

    pub fn is_staged(&self) -> bool {
        matches!(self, Self::Staged | Self::Revoked(_))
    }

    /// Returns whether there was a ticket to ask back.
    pub fn begin_revocation(&mut self) -> bool {
        let Self::Offered(ticket) = self else { return false };
        *self = Self::Revoking(ticket.clone());
        true
    }

    pub fn confirm_revocation(&mut self) {
        if let Self::Revoking(ticket) = self {
            *self = Self::Revoked(ticket.clone());
        }
    }
}

/// NCCL matches one send with one receive of the same length, so both ends must cut alike.
pub(super) fn digest_of_runs(region: Option<&Region>) -> u64 {
    let runs = region.into_iter().flat_map(Region::runs);
    runs.fold(0, |digest, run| xxh3_64_with_seed(&(run.1 as u64).to_le_bytes(), digest))
}

impl Edge {
    /// Whether the peer may still hold us to a ticket.
    pub(super) fn is_promised(&self) -> bool {
        self.is_unanswered() && matches!(self.route, Route::Offered(_) | Route::Revoking(_))
    }

    /// Why our ticket and the peer's claim do not allow NCCL, if they do not.
    pub(super) fn obstacle(&self, ours: &Ticket, theirs: &Via) -> Option<Detour> {
        let theirs = match theirs {
            Via::Host => return Some(Detour::PeerOnHost),
            Via::Nccl(theirs) if theirs.attempt == ours.attempt => theirs,
            _ => return Some(Detour::PeerStages),
        };
        let cuts_agree = (self.outgoing.is_none() || ours.sends == theirs.receives)
            && (self.incoming.is_none() || ours.receives == theirs.sends);
        match ours.history == theirs.history {
            false => Some(Detour::Order),
            true => (!cuts_agree).then_some(Detour::Layout),
        }
    }
}
