//! How a process gets its place among the members: with the others as the job starts, or later as
//! a newcomer.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use bluefog_consensus::{Client, Setup, Welcome, control_address};
use bluefog_links::{MemorySocket, ShmLink, TcpLink, route};
use bluefog_membership::{Address, Incarnation, State, Terms, View};
use bluefog_rendezvous::{Rendezvous, gather, host};
use bluefog_tcp::{Mesh, Secret, bind, bind_everywhere};
use socket2::Socket;

use crate::connect::{Connected, Transport, listen_at};
use crate::{Communicator, SetupError};

/// What makes a job one that may lose ranks, and perhaps gain them.
#[derive(Clone)]
pub struct Survival {
    /// All founders must give the same. Rank 0's eviction timeout applies.
    pub terms: Terms,
    /// What newcomers must know. Only a job that takes none may leave it empty.
    pub secret: Vec<u8>,
}

/// A process that has its links, and is about to start its node.
pub(crate) struct Placed {
    pub communicator: Communicator,
    pub setup: Setup,
    /// Its shared memory, and its slot there.
    pub memory: Option<(u64, usize)>,
}

pub(crate) fn new_incarnation() -> Result<Incarnation, SetupError> {
    Ok(Secret::random().map_err(SetupError::during("draw a name"))?.fingerprint())
}

/// Collective, after the ranks have connected.
pub(crate) fn found(
    rendezvous: &mut dyn Rendezvous,
    connected: Connected,
    incarnation: Incarnation,
    Survival { terms, secret }: Survival,
    patience: Duration,
) -> Result<Placed, SetupError> {
    let Connected { communicator, hosts, memory, link } = connected;
    let failed = SetupError::during("listen for the other members");
    let ip = rendezvous.local_address().map_err(&failed)?;
    let link_port = link.map(|(port, _)| port);
    let mut address = Address { host: host(), ip, control_port: None, link_port, memory };
    let socket = match terms.max_ranks.is_none() && hosts.iter().all(|&host| host == 0) {
        true => bind(&control_address(incarnation, &address)).map_err(&failed)?,
        false => listen_for_members(&mut address, terms).map_err(&failed)?,
    };
    let sockets = with_port(socket, terms)?;
    let drawn = Secret::random().map_err(&failed)?;
    let all = gather(rendezvous, &(incarnation, address, terms.eviction_ms, drawn))?;
    let (terms, drawn) = (Terms { eviction_ms: all[0].2, ..terms }, all[0].3);
    let secret = match secret.is_empty() {
        true => rendezvous.secret().combined_with(&drawn),
        false => Secret::from_text(&secret),
    };
    let state = Arc::new(State::new(terms, all.into_iter().map(|it| (it.0, it.1)).collect()));
    let link_secret = link.map_or(secret, |(_, secret)| secret);
    let setup = Setup { incarnation, state, sockets, secret, link_secret, patience };
    Ok(Placed { communicator, setup, memory })
}

fn listen_for_members(address: &mut Address, terms: Terms) -> io::Result<Socket> {
    let (socket, port) = listen_at(address.ip, Some(terms))?;
    address.control_port = Some(port);
    Ok(socket)
}

/// All ranks of a host listen at the job's port, so that it stays open while any of them lives.
fn with_port(own: Socket, terms: Terms) -> Result<Vec<Socket>, SetupError> {
    let listen =
        |port| bind_everywhere(port, true).map_err(|source| SetupError::Port { port, source });
    [Ok(own)].into_iter().chain(terms.port.map(listen)).collect()
}

/// A rank in a running job, which this process must take up without delay, or be evicted.
pub struct Reservation {
    incarnation: Incarnation,
    welcome: Welcome,
    secret: Secret,
    control: Socket,
    link: Socket,
    memory: MemorySocket,
}

impl Reservation {
    /// Asks the first of `contacts` that answers.
    pub fn ask(contacts: &[SocketAddr], secret: &[u8]) -> Result<Self, SetupError> {
        let (secret, incarnation) = (Secret::from_text(secret), new_incarnation()?);
        let mut client = Client::connect(contacts, &secret)?;
        let terms = client.status()?.state.terms;
        let listen = |ip: IpAddr| {
            let (link, port) = listen_at(ip, Some(terms))?;
            let (control_port, link_port, memory) = (None, Some(port), None);
            let mut address = Address { host: host(), ip, control_port, link_port, memory };
            let control = listen_for_members(&mut address, terms)?;
            Ok((address, control, link, MemorySocket::bind(incarnation)?))
        };
        let listening = client.local_address().and_then(listen);
        let (address, control, link, memory) =
            listening.map_err(SetupError::during("listen for peers"))?;
        let welcome = client.join(incarnation, address)??;
        Ok(Self { incarnation, welcome, secret, control, link, memory })
    }

    /// Opens the links. They reach nobody until the newcomer is admitted.
    pub(crate) fn take_up(
        self,
        transport: Transport,
        timeout: Option<Duration>,
    ) -> Result<Placed, SetupError> {
        let Self {
            incarnation,
            welcome: Welcome { state, link_secret },
            secret,
            control,
            link,
            memory,
        } = self;
        let own = state.process(incarnation).expect("a welcome has its newcomer");
        let older = state.processes.iter().take_while(|it| it.incarnation != incarnation);
        let neighbours =
            older.filter(|it| it.address.host == own.address.host).map(|it| it.incarnation);
        let near =
            (transport == Transport::Auto).then(|| ShmLink::join(own.rank, neighbours)).flatten();
        let memory = near.as_ref().map(|near| near.offer(memory)).transpose();
        let memory = memory.map_err(SetupError::during("share memory"))?;
        let links = route(near, 0, true, |doorbells| {
            let mesh = Mesh::new(own.rank, Some(link), Vec::new(), &link_secret)?;
            TcpLink::new(mesh.with_incarnation(incarnation).with_timeout(timeout), doorbells)
        });
        let links = links.map_err(SetupError::during("open the TCP link"))?;
        let view = View::alone(own.rank, state.view.size().max(own.rank + 1));
        let communicator = Communicator::new(own.rank, view, links)?;
        let (sockets, patience) =
            (with_port(control, state.terms)?, timeout.unwrap_or(Duration::MAX));
        let setup = Setup { incarnation, state, sockets, secret, link_secret, patience };
        Ok(Placed { communicator, setup, memory })
    }
}
