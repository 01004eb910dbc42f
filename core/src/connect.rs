//! Start-up: once the ranks have met, they choose a link to each peer, and open it.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::thread;
use std::time::Duration;

use bluefog_links::{MemorySocket, ShmLink, TcpLink, route};
use bluefog_membership::{Incarnation, Terms};
use bluefog_mpi::{MpiLink, Session};
use bluefog_rendezvous::{Rendezvous, gather};
use bluefog_tcp::{Contact, Mesh, Secret, bind, bind_everywhere};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use socket2::Socket;

use crate::{Communicator, Rank, SetupError, View};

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

/// What a rank brings to [`connect`].
pub(crate) struct Wishes<'a> {
    pub transport: Transport,
    /// It is there if it has started the job.
    pub mpi: Option<&'a Session>,
    pub timeout: Option<Duration>,
    pub is_supervised: bool,
    pub incarnation: Incarnation,
    /// For a job that may lose ranks.
    pub terms: Option<Terms>,
}

pub(crate) struct Connected {
    pub communicator: Communicator,
    /// For each rank, the lowest rank of its host.
    pub hosts: Vec<Rank>,
    /// In a job that may grow: its shared memory, and its slot there.
    pub memory: Option<(u64, usize)>,
    /// The port and the secret of its TCP link, if it has one.
    pub link: Option<(u16, Secret)>,
}

/// Collective.
pub(crate) fn connect(
    rendezvous: &mut dyn Rendezvous,
    wishes: &Wishes,
) -> Result<Connected, SetupError> {
    let Wishes { transport, mpi, is_supervised, incarnation, terms, .. } = *wishes;
    let limits = terms.map(|terms| (terms.min_ranks, terms.max_ranks, terms.port));
    let (rank, own) = (rendezvous.rank(), (rendezvous.host(), transport, limits));
    let (names, transports, limits): (Vec<_>, Vec<_>, Vec<_>) =
        gather(rendezvous, &own)?.into_iter().collect();
    if let Some(other) = limits.iter().position(|it| *it != limits[0]) {
        return Err(SetupError::Terms(other));
    }
    let may_grow = terms.is_some_and(|terms| terms.max_ranks.is_some());
    let mut lowest = FxHashMap::default();
    let hosts: Vec<Rank> =
        (0..).zip(names).map(|(rank, it)| *lowest.entry(it).or_insert(rank)).collect();
    let (size, transport) = (hosts.len(), transports.into_iter().max().unwrap_or(transport));

    let mut near = None;
    if transport == Transport::Auto {
        let local: Vec<Rank> = (0..size).filter(|&peer| hosts[peer] == hosts[rank]).collect();
        let of_host = |all: Vec<u64>| local.iter().map(|&peer| all[peer]).collect();
        let allgather = |it| gather(rendezvous, &it).map(of_host);
        near = ShmLink::connect(local.clone(), rank, may_grow, allgather)?;
    }
    // mpirun ends the job if a rank dies, and a supervisor or the members' log tells the others.
    let is_told = mpi.is_some() || is_supervised || terms.is_some();
    near.iter_mut().filter(|_| !is_told).for_each(ShmLink::watch_peers);
    let offer = |near: &ShmLink| near.offer(MemorySocket::bind(incarnation)?);
    let memory = near.as_ref().filter(|_| may_grow).map(offer).transpose();
    let memory = memory.map_err(SetupError::during("share memory"))?;
    let mpi = mpi.filter(|_| transport != Transport::Tcp);
    let far_link = if mpi.is_some() { "MPI" } else { "TCP" };
    let local_link = if near.is_some() { "shared memory" } else { far_link };
    tracing::info!("rank {rank} of {size} has joined; within its host it uses {local_link}");
    let (shares_memory, mut link) = (near.is_some(), None);
    let links = match mpi {
        Some(session) => route(near, size, false, |_| MpiLink::open(session))?,
        None if transport == Transport::Mpi => return Err(SetupError::NoMpi),
        None => route(near, size, may_grow, |doorbells| {
            let (mesh, port, secret) = open_mesh(rendezvous, &hosts, shares_memory, wishes)?;
            link = Some((port, secret));
            TcpLink::new(mesh, doorbells).map_err(SetupError::during("open the TCP link"))
        })?,
    };
    let communicator = Communicator::new(rank, View::first(size), links)?;
    Ok(Connected { communicator, hosts, memory, link })
}

/// A socket at `ip` and any port, and that port. A job on one host does not know at which address
/// its newcomers will reach it, so it listens at all.
pub(crate) fn listen_at(ip: IpAddr, terms: Option<Terms>) -> io::Result<(Socket, u16)> {
    let socket = match ip.is_loopback() && terms.is_some_and(|terms| terms.port.is_some()) {
        true => bind_everywhere(0, false)?,
        false => bind(&SocketAddr::new(ip, 0).into())?,
    };
    let port = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::Unsupported)?.port();
    Ok((socket, port))
}

/// Collective. Also gives the mesh's port, and its secret. That is drawn anew, so that no process
/// of an earlier start knows it.
fn open_mesh(
    rendezvous: &mut dyn Rendezvous,
    hosts: &[Rank],
    shares_memory: bool,
    &Wishes { timeout, incarnation, terms, .. }: &Wishes,
) -> Result<(Mesh, u16, Secret), SetupError> {
    let listen = || -> io::Result<_> {
        let ip = rendezvous.local_address()?;
        let (socket, port) = listen_at(ip, terms)?;
        Ok((socket, SocketAddr::new(ip, port), Secret::random()?))
    };
    let (socket, address, drawn) = listen().map_err(SetupError::during("listen for peers"))?;
    let all = gather(rendezvous, &(address, drawn, incarnation))?;
    let (rank, secret) = (rendezvous.rank(), rendezvous.secret().combined_with(&all[0].1));
    let addresses: Vec<SocketAddr> = all.iter().map(|&(address, ..)| address).collect();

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
    let mesh = Mesh::new(rank, Some(socket), Vec::new(), &secret);
    let mesh = mesh.map_err(SetupError::during("open the TCP link"))?;
    let mut mesh = mesh.with_incarnation(incarnation).with_timeout(timeout);
    for (peer, &(address, _, incarnation)) in all.iter().enumerate() {
        let contact = if shielded.contains(&peer) { Contact::Shielded } else { Contact::At };
        mesh.admit(peer, contact(address), incarnation);
    }
    if shielded.contains(&rank) {
        let is_near = |peer: Rank| shares_memory && hosts[peer] == hosts[rank];
        let peers = (0..hosts.len()).filter(|peer| !is_near(*peer) && !shielded.contains(peer));
        peers.for_each(|peer| mesh.connect(peer));
    }
    Ok((mesh, address.port(), secret))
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
