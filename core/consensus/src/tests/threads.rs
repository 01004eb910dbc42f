//! A job of real nodes, each a thread of the test.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use bluefog_membership::{Address, Incarnation, Log, State, Terms};
use bluefog_tcp::{Secret, bind};
use socket2::Socket;

use super::Job;
use crate::{Client, Fate, Node, Refusal, Setup, control_address};

const TICK: Duration = Duration::from_millis(2);

/// The node's thread stands still in its next turn, as a stopped process does.
#[derive(Default)]
struct Freezer {
    is_wanted: AtomicBool,
    is_frozen: AtomicBool,
}

pub struct Threads {
    pub secret: Secret,
    /// For the nodes that start from now on.
    pub patience: Duration,
    nodes: BTreeMap<Incarnation, (Node, Arc<Freezer>)>,
}

fn listen(host: char) -> (Address, Socket) {
    let socket = bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
    let at = socket.local_addr().unwrap().as_socket().unwrap();
    let (control_port, link_port, memory) = (Some(at.port()), None, None);
    (Address { host: host.into(), ip: at.ip(), control_port, link_port, memory }, socket)
}

impl Threads {
    pub fn with_patience(hosts: &str, terms: Terms, patience: Duration) -> Self {
        let (addresses, sockets): (Vec<_>, Vec<_>) = hosts.chars().map(listen).unzip();
        Self::found(State::new(terms, (0..).zip(addresses).collect()), sockets, patience)
    }

    /// On one host and Unix sockets, whose names have the incarnations. So those start at `first`.
    pub fn on_unix_sockets(first: Incarnation, size: usize, terms: Terms) -> Self {
        let address = Address { control_port: None, ..listen('a').0 };
        let founders = Vec::from_iter((first..).take(size).map(|it| (it, address.clone())));
        let sockets = founders.iter().map(|it| bind(&control_address(it.0, &it.1)).unwrap());
        Self::found(State::new(terms, founders.clone()), sockets.collect(), Duration::MAX)
    }

    fn found(state: State, sockets: Vec<Socket>, patience: Duration) -> Self {
        let mut job = Self { secret: Secret::random().unwrap(), patience, nodes: BTreeMap::new() };
        let state = Arc::new(state);
        for (process, socket) in state.processes.iter().zip(sockets) {
            job.add(process.incarnation, state.clone(), socket);
        }
        job.settle();
        job
    }

    fn add(&mut self, incarnation: Incarnation, state: Arc<State>, socket: Socket) {
        let (secret, patience, sockets) = (self.secret, self.patience, vec![socket]);
        let setup = Setup { incarnation, state, sockets, secret, link_secret: secret, patience };
        let freezer = Arc::<Freezer>::default();
        let own = freezer.clone();
        let node = Node::start(setup, move |_| {
            while own.is_wanted.load(Ordering::SeqCst) {
                own.is_frozen.store(true, Ordering::SeqCst);
                thread::sleep(TICK);
            }
            own.is_frozen.store(false, Ordering::SeqCst);
        });
        self.nodes.insert(incarnation, (node.unwrap(), freezer));
    }

    /// Waits until all know the voters that the state asks for, and would notice any death.
    pub fn settle(&self) {
        let is_settled = |(&own, (node, _)): (_, &(Node, _))| {
            let knowledge = node.shared.lock();
            let sockets = node.shared.network.0.lock();
            knowledge.voter_sets() == [knowledge.state.voters().into_iter().collect()]
                && knowledge.leader().is_some_and(|it| self.nodes.contains_key(&it))
                && self.nodes.keys().all(|&peer| peer == own || sockets.has_lifeline(peer))
        };
        self.until(|| self.nodes.iter().all(is_settled));
    }

    pub fn node(&self, process: Incarnation) -> &Node {
        &self.nodes[&process].0
    }

    pub fn leader(&self) -> Incarnation {
        let leads = |it: &&Incarnation| self.node(**it).shared.lock().leader() == Some(**it);
        let mut leader = None;
        self.until(|| {
            leader = self.nodes.keys().find(leads).copied();
            leader.is_some()
        });
        leader.unwrap()
    }

    pub fn living(&self) -> Vec<Incarnation> {
        self.nodes.keys().copied().collect()
    }

    pub fn address(&self, process: Incarnation) -> SocketAddr {
        let state = self.state(process);
        control_address(process, &state.process(process).unwrap().address).as_socket().unwrap()
    }

    pub fn client(&self, contact: Incarnation) -> Client {
        Client::connect(&[self.address(contact)], &self.secret).unwrap()
    }

    /// Starts a newcomer's node, if `contact` gives it a rank.
    pub fn join(&mut self, newcomer: Incarnation, contact: Incarnation) -> Result<(), Refusal> {
        let (address, socket) = listen('n');
        let welcome = self.client(contact).join(newcomer, address).unwrap()?;
        self.add(newcomer, welcome.state, socket);
        Ok(())
    }

    /// From now on no call passes between two processes for which `is_cut` holds in either order.
    pub fn cut(&self, is_cut: impl Fn(Incarnation, Incarnation) -> bool) {
        for (&own, (node, _)) in &self.nodes {
            let peers = self.living().into_iter().filter(|&it| is_cut(own, it) || is_cut(it, own));
            node.shared.network.0.lock().unreachable = peers.collect();
        }
    }
}

impl Job for Threads {
    fn start(hosts: &str, terms: Terms) -> Self {
        Self::with_patience(hosts, terms, Duration::MAX)
    }

    fn log(&self, process: Incarnation) -> &dyn Log {
        self.node(process)
    }

    fn has_lease(&self, process: Incarnation) -> bool {
        self.node(process).has_lease()
    }

    fn fate(&self, process: Incarnation) -> Option<Fate> {
        self.node(process).fate()
    }

    fn kill(&mut self, processes: &[Incarnation]) {
        for (node, _) in self.nodes.iter().filter(|it| processes.contains(it.0)).map(|it| it.1) {
            node.shared.network.0.lock().unreachable.extend(self.living());
        }
        for process in processes {
            let (node, freezer) = self.nodes.remove(process).unwrap();
            node.stop();
            freezer.is_wanted.store(false, Ordering::SeqCst);
        }
    }

    fn set_frozen(&self, process: Incarnation, is_frozen: bool) {
        let freezer = &self.nodes[&process].1;
        freezer.is_wanted.store(is_frozen, Ordering::SeqCst);
        self.until(|| freezer.is_frozen.load(Ordering::SeqCst) == is_frozen);
    }

    fn partition(&self, apart: &[Incarnation]) {
        self.cut(|a, b| apart.contains(&a) != apart.contains(&b));
    }

    fn pass_time(&self) {
        thread::sleep(TICK);
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.kill(&self.living());
    }
}
