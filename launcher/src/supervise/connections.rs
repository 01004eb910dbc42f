//! Serves the control connections, each on its own thread, and turns what arrives into events.

use std::io::{self, IsTerminal, Write};
use std::net::Shutdown;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use bluefog_control::{Connection, Loss, Purpose, Rank, Server, Stream, frame, set_keepalive};
use crossbeam_channel::Sender;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{read, retry_on_intr};
use rustix::process::getpgrp;
use rustix::termios::tcgetpgrp;

use super::job::Event;
use crate::diagnosis::{Context, SystemError};
use crate::output::{Printer, Source, Tee};
use crate::plan::Plan;
use crate::protocol::Order;

/// A wrapper that leaves an order unread for this long is frozen, and must not freeze bfrun.
const ORDER_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
struct RankConnections {
    wrapper: OnceLock<Connection>,
    member: OnceLock<Connection>,
    /// By [`Stream`].
    outputs: [OnceLock<Connection>; 2],
}

pub struct Connections {
    server: Server,
    ranks: Vec<RankConnections>,
    survives: bool,
    keepalive: Duration,
    events: Sender<Event>,
    printer: Printer,
    tee: Tee,
}

impl Connections {
    pub fn serve(
        server: Server,
        plan: &Plan,
        events: Sender<Event>,
        printer: Printer,
        tee: Tee,
    ) -> Arc<Self> {
        let ranks = (0..plan.ranks()).map(|_| RankConnections::default()).collect();
        let (survives, keepalive) = (plan.options.min_ranks.is_some(), plan.timeouts.keepalive);
        let this = Arc::new(Self { server, ranks, survives, keepalive, events, printer, tee });
        let shared = Arc::clone(&this);
        thread::spawn(move || shared.accept_all().map_err(|error| shared.fail(error)));
        this
    }

    /// A wrapper that cannot be reached is disconnected, which its own thread then reports.
    pub fn order(&self, rank: Rank, order: &Order) {
        if self.ranks[rank].wrapper.get().is_some_and(|it| frame::send(it, order).is_err()) {
            self.disconnect(rank);
        }
    }

    /// A rank that cannot hear this is dead or frozen, which its wrapper or its silence shows.
    pub fn announce(&self, rank: Rank, loss: &Loss) {
        let _ = self.ranks[rank].member.get().map(|member| frame::send(member, loss));
    }

    /// Makes a wrapper end its rank and itself.
    pub fn disconnect(&self, rank: Rank) {
        let _ = self.ranks[rank].wrapper.get().map(|wrapper| wrapper.shutdown(Shutdown::Both));
    }

    /// Stops waiting for output from a host that may be cut off. What has arrived is still printed.
    pub fn abandon_output(&self, rank: Rank) {
        for output in self.ranks[rank].outputs.iter().filter_map(OnceLock::get) {
            let _ = output.shutdown(Shutdown::Read);
        }
    }

    pub fn order_all(&self, order: &Order) {
        (0..self.ranks.len()).for_each(|rank| self.order(rank, order));
    }

    fn accept_all(self: &Arc<Self>) -> Result<(), SystemError> {
        loop {
            let connection = self.server.accept().context("accept a rank's connection")?;
            let shared = Arc::clone(self);
            let thread = thread::Builder::new().spawn(move || shared.serve_one(connection));
            thread.context("start a thread")?;
        }
    }

    /// An error only closes the connection: it is a stranger's, or its owner has died.
    fn serve_one(&self, connection: Connection) -> io::Result<()> {
        let (rank, purpose) = self.server.identify(&connection)?;
        match purpose {
            Purpose::Wrapper => self.serve_wrapper(rank, connection),
            Purpose::Member { pid } => self.serve_member(rank, pid, connection),
            Purpose::Notice(notice) => {
                self.emit(Event::Notice(rank, notice));
                Server::acknowledge(&connection)
            }
            Purpose::Output(stream) => {
                set_keepalive(&connection, self.keepalive)?; // The printer waits for its end.
                // Attached first, so the printer cannot finish without this output.
                let _ =
                    self.print(rank, stream, connection.try_clone()?).map_err(|it| self.fail(it));
                Server::acknowledge(
                    self.ranks[rank].outputs[stream as usize].get_or_init(|| connection),
                )
            }
            Purpose::Input => {
                Server::acknowledge(&connection)?;
                self.forward_input(&connection)
            }
            Purpose::Keepalive => {
                Server::acknowledge(&connection)?;
                io::copy(&mut &connection, &mut io::sink()).map(drop)
            }
            Purpose::Daemon => {
                Server::acknowledge(&connection)?;
                self.emit(Event::DaemonWanted(frame::receive(io::BufReader::new(&connection))?));
                Ok(())
            }
        }
    }

    fn print(&self, rank: Rank, stream: Stream, from: Connection) -> Result<(), SystemError> {
        let (mut tee, events) = (self.tee.open(rank, stream)?, self.events.clone());
        self.printer.attach(Source { rank: Some(rank), stream }, from, move |bytes| {
            if let Err(error) = tee.save(bytes) {
                let _ = events.send(Event::Failed(error.into()));
            }
            tee.tag(bytes)
        });
        Ok(())
    }

    fn serve_wrapper(&self, rank: Rank, connection: Connection) -> io::Result<()> {
        connection.set_write_timeout(Some(ORDER_TIMEOUT))?;
        Server::acknowledge(&connection)?;
        let taken = self.ranks[rank].wrapper.set(connection);
        taken.map_err(|_| io::ErrorKind::AlreadyExists)?;
        self.emit(Event::WrapperConnected(rank));
        for report in frame::receive_all(self.ranks[rank].wrapper.wait()) {
            self.emit(Event::Report(rank, report));
        }
        self.emit(Event::WrapperDisconnected(rank));
        Ok(())
    }

    fn serve_member(&self, rank: Rank, pid: i32, connection: Connection) -> io::Result<()> {
        connection.set_write_timeout(Some(ORDER_TIMEOUT))?;
        Server::acknowledge(&connection)?;
        frame::send(&connection, &self.survives)?;
        let taken = self.ranks[rank].member.set(connection);
        taken.map_err(|_| io::ErrorKind::AlreadyExists)?;
        self.emit(Event::Attached(rank, pid));
        for heartbeat in frame::receive_all(self.ranks[rank].member.wait()) {
            self.emit(Event::Heartbeat(rank, heartbeat));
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
