//! Serves the control connections, each on its own thread, and turns what arrives into events.

use std::io::{self, BufReader, IsTerminal, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use bluefog_control::meeting::Place;
use bluefog_control::{
    Connection, Greeting, Loss, Notice, Purpose, Rank, Server, Stream, Update, frame,
};
use crossbeam_channel::{Receiver, Sender, unbounded};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{read, retry_on_intr};
use rustix::process::getpgrp;
use rustix::termios::tcgetpgrp;
use signal_hook::consts::SIGSTOP;

use super::job::Event;
use super::meeting::Meeting;
use crate::diagnosis::{Context, SystemError};
use crate::output::{Label, Printer, Source, Tee};
use crate::plan::{Plan, Site};
use crate::probe::network::Endpoint;
use crate::protocol::{AgentReport, Order, Program, Report};

/// A process that leaves a message unread for this long is frozen, and must not freeze bfrun.
const ORDER_TIMEOUT: Duration = Duration::from_secs(10);
/// How long Ctrl-Z waits for a wrapper, whose rank may have ended.
const SUSPENSION: Duration = Duration::from_secs(1);

#[derive(Default)]
struct RankConnections {
    wrapper: OnceLock<Connection>,
    /// The latest, since a script may run several programs in turn.
    member: Mutex<Option<Arc<Connection>>>,
    /// The latest for each [`Stream`].
    outputs: Mutex<[Option<Arc<Connection>>; 2]>,
    label: Label,
    /// Whether its program has been started again, in place of a lost rank.
    is_replacement: AtomicBool,
}

struct HostConnections {
    name: String,
    hostname: String,
    ranks: Range<Rank>,
    place: Place,
    program: Program,
    agent: OnceLock<Connection>,
}

pub struct Connections {
    ranks: Vec<RankConnections>,
    hosts: Vec<HostConnections>,
    meeting: Meeting,
    greeting: Greeting,
    /// The latest that the ranks have told of, and the number of that view.
    contacts: Mutex<(u64, Vec<SocketAddr>)>,
    is_over: AtomicBool,
    suspensions: (Sender<()>, Receiver<()>),
    events: Sender<Event>,
    printer: Printer,
    tee: Tee,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A rank's output. It closes at its end, by which the wrapper knows that all has arrived.
struct Output(Arc<Connection>);

impl Read for Output {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (&*self.0).read(buffer)
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

impl Connections {
    pub fn serve(
        server: Server,
        plan: &Plan,
        greeting: Greeting,
        sites: &[Site],
        events: Sender<Event>,
        printer: Printer,
        tee: Tee,
    ) -> Arc<Self> {
        let host = |(index, site): (usize, &Site)| HostConnections {
            name: plan.hosts[index].name.clone(),
            hostname: site.info.hostname.clone(),
            ranks: plan.hosts[index].ranks.clone(),
            place: Place { host: index, address: Endpoint::address_of(site.endpoint.as_ref()) },
            program: plan.program(index, sites),
            agent: OnceLock::new(),
        };
        let rank = |rank| {
            let label = Label::new(greeting.contacts.is_empty().then_some(rank).into());
            RankConnections { label, ..RankConnections::default() }
        };
        let this = Arc::new(Self {
            ranks: (0..plan.ranks()).map(rank).collect(),
            hosts: sites.iter().enumerate().map(host).collect(),
            meeting: Meeting::new(plan.ranks()),
            greeting,
            contacts: Mutex::default(),
            is_over: AtomicBool::new(false),
            suspensions: unbounded(),
            events,
            printer,
            tee,
        });
        let shared = Arc::clone(&this);
        thread::spawn(move || shared.accept_all(&server).map_err(|error| shared.fail(error)));
        this
    }

    /// Whether the agent of the host with this index has ever connected.
    pub fn has_agent(&self, host: usize) -> bool {
        self.hosts[host].agent.get().is_some()
    }

    /// Makes the agents end all that is left of the job, and themselves.
    pub fn disconnect_agents(&self) {
        self.is_over.store(true, Ordering::SeqCst);
        let agents = self.hosts.iter().filter_map(|host| host.agent.get());
        agents.for_each(|agent| _ = agent.shutdown(Shutdown::Both));
    }

    /// A wrapper that cannot be reached is disconnected, which its own thread then reports.
    pub fn order(&self, rank: Rank, order: &Order) {
        if self.ranks[rank].wrapper.get().is_some_and(|it| frame::send(it, order).is_err()) {
            self.disconnect(rank);
        }
    }

    /// Runs the slot's program again, as a newcomer.
    pub fn respawn(&self, slot: Rank) {
        self.ranks[slot].is_replacement.store(true, Ordering::SeqCst);
        *locked(&self.ranks[slot].label) = None;
        self.order(slot, &Order::Start);
    }

    /// A rank that cannot hear this is dead or frozen, which its wrapper or its silence shows.
    pub fn announce(&self, rank: Rank, loss: &Loss) {
        let member = locked(&self.ranks[rank].member).clone();
        let _ = member.map(|member| frame::send(&*member, loss));
    }

    /// Makes a wrapper end its rank and itself.
    pub fn disconnect(&self, rank: Rank) {
        let _ = self.ranks[rank].wrapper.get().map(|wrapper| wrapper.shutdown(Shutdown::Both));
    }

    /// Stops waiting for output from a host that may be cut off. What has arrived is still printed.
    pub fn abandon_output(&self, rank: Rank) {
        for output in locked(&self.ranks[rank].outputs).iter().flatten() {
            let _ = output.shutdown(Shutdown::Read);
        }
    }

    pub fn order_all(&self, order: &Order) {
        (0..self.ranks.len()).for_each(|rank| self.order(rank, order));
    }

    /// Waits for the wrappers to confirm, since the tunnel stops when bfrun does.
    pub fn suspend_all(&self) {
        let (confirmations, deadline) = (&self.suspensions.1, Instant::now() + SUSPENSION);
        confirmations.try_iter().for_each(drop);
        self.order_all(&Order::Signal(SIGSTOP));
        self.ranks.iter().for_each(|_| _ = confirmations.recv_deadline(deadline));
    }

    fn accept_all(self: &Arc<Self>, server: &Server) -> Result<(), SystemError> {
        loop {
            let connection = server.accept().context("accept a rank's connection")?;
            let shared = Arc::clone(self);
            let thread = thread::Builder::new().spawn(move || shared.serve_one(connection));
            thread.context("start a thread")?;
        }
    }

    /// An error only closes the connection, whose owner has died.
    fn serve_one(&self, connection: Connection) -> io::Result<()> {
        let (number, purpose) = Server::identify(&connection)?;
        if number >= if purpose == Purpose::Agent { self.hosts.len() } else { self.ranks.len() } {
            return Err(io::ErrorKind::InvalidData.into());
        }
        if purpose != Purpose::Input {
            connection.set_write_timeout(Some(ORDER_TIMEOUT))?;
        }
        match purpose {
            Purpose::Agent => self.serve_agent(&self.hosts[number], connection),
            Purpose::Wrapper => self.serve_wrapper(number, connection),
            Purpose::Member { pid } => self.serve_member(number, pid, connection.into()),
            Purpose::Meeting => {
                Server::acknowledge(&connection)?;
                frame::send(&connection, &self.host_of(number).place)?;
                self.emit(Event::Arrived(number));
                self.meeting.serve(number, connection);
                Ok(())
            }
            Purpose::Notice(notice) => {
                if let Notice::Joined(rank, _) = notice {
                    *locked(&self.ranks[number].label) = Some(rank);
                }
                self.emit(Event::Notice(number, notice));
                Server::acknowledge(&connection)
            }
            Purpose::Output(stream) => {
                let connection = Arc::new(connection);
                locked(&self.ranks[number].outputs)[stream as usize] = Some(connection.clone());
                // Attached first, so the printer cannot finish without this output.
                self.print(number, stream, Output(connection.clone()));
                Server::acknowledge(&connection)
            }
            Purpose::Input => {
                Server::acknowledge(&connection)?;
                self.forward_input(&connection)
            }
        }
    }

    fn host_of(&self, rank: Rank) -> &HostConnections {
        self.hosts.iter().find(|host| host.ranks.contains(&rank)).expect("each rank has a host")
    }

    fn print(&self, rank: Rank, stream: Stream, from: Output) {
        let (mut tee, events) =
            (self.tee.open(self.ranks[rank].label.clone(), stream), self.events.clone());
        self.printer.attach(Source { rank: Some(rank), stream }, from, move |bytes| {
            if let Err(error) = tee.save(bytes) {
                let _ = events.send(Event::Failed(error.into()));
            }
            tee.tag(bytes)
        });
    }

    fn serve_agent(&self, host: &HostConnections, connection: Connection) -> io::Result<()> {
        host.agent.set(connection).map_err(|_| io::ErrorKind::AlreadyExists)?;
        let agent = host.agent.wait();
        Server::acknowledge(agent)?;
        if self.is_over.load(Ordering::SeqCst) {
            return agent.shutdown(Shutdown::Both);
        }
        self.emit(Event::AgentConnected);
        for report in frame::receive_all(agent) {
            self.emit(match report {
                AgentReport::Signalled(signal) => {
                    Event::HostSignalled(host.name.clone(), host.ranks.clone(), signal)
                }
                AgentReport::WrapperEnded(rank) => Event::WrapperEnded(rank),
            });
        }
        Ok(())
    }

    fn serve_wrapper(&self, rank: Rank, connection: Connection) -> io::Result<()> {
        Server::acknowledge(&connection)?;
        let hostname: String = frame::receive(BufReader::new(&connection))?;
        // The user's flags can have mpirun put a rank on another host than we would.
        let mut hosts = std::iter::once(self.host_of(rank)).chain(&self.hosts);
        let host = hosts.find(|host| host.hostname == hostname).unwrap_or(self.host_of(rank));
        frame::send(&connection, &host.program)?;
        let taken = self.ranks[rank].wrapper.set(connection);
        taken.map_err(|_| io::ErrorKind::AlreadyExists)?;
        self.emit(Event::WrapperConnected(rank));
        for report in frame::receive_all(self.ranks[rank].wrapper.wait()) {
            match report {
                Report::Suspended => _ = self.suspensions.0.send(()),
                report => self.emit(Event::Report(rank, report)),
            }
        }
        self.emit(Event::WrapperDisconnected(rank));
        Ok(())
    }

    fn serve_member(&self, rank: Rank, pid: i32, connection: Arc<Connection>) -> io::Result<()> {
        Server::acknowledge(&connection)?;
        let mut greeting = self.greeting.clone();
        greeting.is_replacement = self.ranks[rank].is_replacement.load(Ordering::SeqCst);
        greeting
            .contacts
            .extend(locked(&self.contacts).1.iter().filter(|_| greeting.is_replacement));
        frame::send(&*connection, &greeting)?;
        let earlier = locked(&self.ranks[rank].member).replace(connection.clone());
        let _ = earlier.map(|earlier| earlier.shutdown(Shutdown::Both));
        self.emit(Event::Attached(rank, pid));
        for update in frame::receive_all(&*connection) {
            self.emit(match update {
                Update::Heartbeat(heartbeat) => Event::Heartbeat(rank, heartbeat),
                Update::News(news) => {
                    let mut contacts = locked(&self.contacts);
                    if news.view >= contacts.0 {
                        *contacts = (news.view, news.contacts.clone());
                    }
                    Event::News(news.into())
                }
            });
        }
        Ok(())
    }

    fn forward_input(&self, mut rank: &Connection) -> io::Result<()> {
        let stdin = io::stdin();
        let mut buffer = vec![0; 1 << 16];
        loop {
            retry_on_intr(|| poll(&mut [PollFd::new(&stdin, PollFlags::IN)], None))?;
            // Reading the terminal from the background would suspend bfrun.
            if tcgetpgrp(&stdin).is_ok_and(|foreground| foreground != getpgrp()) {
                thread::sleep(Duration::from_millis(100));
                continue;
            }
            let length = retry_on_intr(|| read(&stdin, &mut buffer[..]))?;
            match buffer[..length].last() {
                None => return Ok(()),
                Some(b'\n') if stdin.is_terminal() => self.printer.echo_newline(),
                Some(_) => {}
            }
            rank.write_all(&buffer[..length])?;
        }
    }

    fn fail(&self, error: SystemError) {
        self.emit(Event::Failed(error.into()));
    }

    fn emit(&self, event: Event) {
        let _ = self.events.send(event); // After the job, nobody listens.
    }
}
