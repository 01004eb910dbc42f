//! Start-up: finding the other ranks, and choosing a link to each.

use bluefog_links::{ShmLink, route};
use bluefog_mpi::{MpiLink, Ranks, Session};

use crate::{Communicator, Rank, SetupError};

/// Which links to use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Transport {
    /// Shared memory within a host, and MPI between hosts.
    #[default]
    Auto,
    /// MPI everywhere.
    Mpi,
}

/// Connects the ranks that MPI introduces. Also gives, for each rank, the lowest rank of its host.
pub(crate) fn connect(
    session: &Session,
    transport: Transport,
) -> Result<(Communicator, Vec<Rank>), SetupError> {
    let world = session.world();
    let (rank, host) = (world.rank(), world.on_this_host());
    let gather = |ranks: &Ranks, rank: Rank| -> Vec<Rank> {
        ranks.allgather([rank as u64]).into_iter().map(|[rank]| rank as Rank).collect()
    };
    let local_ranks = gather(&host, rank);
    let hosts = gather(&world, local_ranks[0]);
    let (size, shares_memory) = (hosts.len(), transport == Transport::Auto);
    let near = ShmLink::connect(local_ranks, rank, shares_memory, |words| host.allgather(words));
    let local_link = if near.is_some() { "shared memory" } else { "MPI" };
    tracing::info!("rank {rank} of {size} has joined; within its host it uses {local_link}");
    let links = route(near, size, || MpiLink::open(session))?;
    Ok((Communicator::new(rank, size, links)?, hosts))
}
