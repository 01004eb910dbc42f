//! The reasons for which CUDA tensors travel through host memory although NCCL works.

use bluefog_membership::Rank;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FallbackReason {
    Setting,
    Window,
    PerEdge,
    SecondDevice,
    Ungathered,
    PeerOnHost,
    PeerStages,
    Order,
    LatePeer,
}

impl FallbackReason {
    pub(crate) fn log(self, rank: Rank) {
        let reason = match self {
            Self::Setting => "BLUEFOG_OPS_ON_CPU or a _BY_MPI variable asks for that",
            Self::Window => "windows live there",
            Self::PerEdge => "calls that only some ranks make have no common order",
            Self::SecondDevice => "NCCL serves only the first GPU that a rank uses",
            Self::Ungathered => "NCCL needs all ranks, and some have yet to use a CUDA tensor",
            Self::PeerOnHost => "a peer's tensor is on the CPU",
            Self::PeerStages => "a peer does so",
            Self::Order => "a peer has started other calls, or in another order",
            Self::LatePeer => "one peer was so late that it held up the others",
        };
        let line = format!("rank {rank} sends CUDA tensors through host memory where {reason}");
        match self {
            Self::Setting | Self::Window | Self::PerEdge | Self::PeerStages => {
                tracing::info!("{line}")
            }
            _ => tracing::warn!("{line}"),
        }
    }
}
