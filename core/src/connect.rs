//! Start-up: once the ranks have met, they choose a link to each peer, and open it.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::thread;
use std::time::Duration;

use bluefog_links::{SharedDoorbells, ShmLink, TcpLink, route};
use bluefog_mpi::{MpiLink, Session};
use bluefog_rendezvous::{Rendezvous, gather};
use bluefog_tcp::{Contact, Mesh, Secret, bind};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::{Communicator, Rank, SetupError};

/// A rank whose port does not answer in this time counts as one that can only dial out.
const PROBE: Duration = Duration::from_secs(3);
/// How many ports are tried at once.
const PROBES: usize = 64;

/// Which links to use. If the ranks differ, the last of these that any has chosen applies to all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Transport {
    /// Shared memory within a host. Between hosts MPI if that has started the job, or else TCP.
    #[default]
    Auto,
    /// MPI everywhere.
    Mpi,
    /// The encrypted TCP link everywhere.
    Tcp,
}

/// Also gives, for each rank, the lowest rank of its host. `mpi` is there if it has started the job.
pub(crate) fn connect(
    rendezvous: &mut dyn Rendezvous,
    transport: Transport,
    mpi: Option<&Session>,
    timeout: Option<Duration>,
    is_supervised: bool,
) -> Result<(Communicator, Vec<Rank>), SetupError> {
    let (rank, own) = (rendezvous.rank(), (rendezvous.host(), transport));
    let (names, transports): (Vec<_>, Vec<_>) = gather(rendezvous, &own)?.into_iter().unzip();
    let mut lowest = FxHashMap::default();
    let hosts: Vec<Rank> =
        (0..).zip(names).map(|(rank, it)| *lowest.entry(it).or_insert(rank)).collect();
    let (size, transport) = (hosts.len(), transports.into_iter().max().unwrap_or(transport));

    let mut near = None;
    if transport == Transport::Auto {
        let local: Vec<Rank> = (0..size).filter(|&peer| hosts[peer] == hosts[rank]).collect();
        let of_host = |all: Vec<u64>| local.iter().map(|&peer| all[peer]).collect();
        near = ShmLink::connect(local.clone(), rank, |it| gather(rendezvous, &it).map(of_host))?;
    }
    // mpirun ends the job if a rank dies, and a supervisor tells the others.
    near.iter_mut().filter(|_| mpi.is_none() && !is_supervised).for_each(ShmLink::watch_peers);
    let mpi = mpi.filter(|_| transport != Transport::Tcp);
    let far_link = if mpi.is_some() { "MPI" } else { "TCP" };
    let local_link = if near.is_some() { "shared memory" } else { far_link };
    tracing::info!("rank {rank} of {size} has joined; within its host it uses {local_link}");
    let shares_memory = near.is_some();
    let links = match mpi {
        Some(session) => route(near, size, |_| MpiLink::open(session))?,
        None if transport == Transport::Mpi => return Err(SetupError::NoMpi),
        None => route(near, size, |doorbells| {
            open_tcp(rendezvous, &hosts, shares_memory, timeout, doorbells)
        })?,
    };
    Ok((Communicator::new(rank, size, links)?, hosts))
}

/// Collective. The link's secret is drawn anew, so that no process of an earlier start knows it.
fn open_tcp(
    rendezvous: &mut dyn Rendezvous,
    hosts: &[Rank],
    shares_memory: bool,
    timeout: Option<Duration>,
    doorbells: SharedDoorbells,
) -> Result<TcpLink, SetupError> {
    let listen = || -> io::Result<_> {
        let socket = bind(&SocketAddr::new(rendezvous.local_address()?, 0).into())?;
        let address = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::Unsupported)?;
        Ok((socket, address, Secret::random()?))
    };
    let (socket, address, drawn) = listen().map_err(SetupError::during("listen for peers"))?;
    let all = gather(rendezvous, &(address, drawn))?;
    let (rank, secret) = (rendezvous.rank(), rendezvous.secret().combined_with(&all[0].1));
    let addresses: Vec<SocketAddr> = all.iter().map(|&(address, _)| address).collect();

    // Rank 0 tries the ports of the other hosts, and the first rank of those tries rank 0's host.
    let first_remote = hosts.iter().position(|&host| host != 0);
    let prober_of = |peer: Rank| if hosts[peer] == 0 { first_remote } else { Some(0) };
    let probed: Vec<Rank> =
        (0..hosts.len()).filter(|&peer| prober_of(peer) == Some(rank)).collect();
    let shielded = gather(rendezvous, &unreachable_among(&probed, &addresses))?.concat();
    let mut closed = shielded.iter().copied();
    if let (0, Some(first)) = (rank, closed.next())
        && let Some(second) = closed.find(|&peer| hosts[peer] != hosts[first])
    {
        let [one, other] = [first, second].map(|peer| addresses[peer]);
        tracing::warn!(
            "neither rank {first} at {one} nor rank {second} at {other} can be dialled, so their \
             calls with each other will wait; have a firewall admit all ports between the hosts"
        );
    }
    let mut contacts: Vec<_> = addresses.iter().copied().map(Contact::At).collect();
    shielded.iter().for_each(|&peer| contacts[peer] = Contact::Shielded(addresses[peer]));
    let failed = SetupError::during("open the TCP link");
    let mut mesh = Mesh::new(rank, Some(socket), contacts, &secret).map_err(&failed)?;
    if shielded.contains(&rank) {
        let is_near = |peer: Rank| shares_memory && hosts[peer] == hosts[rank];
        let peers = (0..hosts.len()).filter(|peer| !is_near(*peer) && !shielded.contains(peer));
        peers.for_each(|peer| mesh.connect(peer));
    }
    TcpLink::new(mesh.with_timeout(timeout), doorbells).map_err(failed)
}

fn unreachable_among(ranks: &[Rank], addresses: &[SocketAddr]) -> Vec<Rank> {
    let probe =
        |rank: Rank| TcpStream::connect_timeout(&addresses[rank], PROBE).err().map(|_| rank);
    let probe_all = |ranks: &[Rank]| {
        thread::scope(|threads| {
            let probes: Vec<_> = ranks.iter().map(|&it| threads.spawn(move || probe(it))).collect();
            probes.into_iter().filter_map(|probe| probe.join().ok().flatten()).collect::<Vec<_>>()
        })
    };
    ranks.chunks(PROBES).flat_map(probe_all).collect()
}
