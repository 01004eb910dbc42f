//! Serves the control connections, each on its own thread.

use std::io::{self, IsTerminal, Write};
use std::net::Shutdown;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use crossbeam_channel::Sender;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{read, retry_on_intr};
use rustix::process::getpgrp;
use rustix::termios::tcgetpgrp;

use super::Message;
use super::job::Event;
use crate::control::{Connection, Heartbeat, Order, Purpose, Rank, Server, Stream, frame};
use crate::error::{Context, Result};
use crate::output::{Copies, Printer, Source};

/// A keeper that leaves an order unread for this long is frozen, and must not freeze bfrun.
const ORDER_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Connections {
    server: Server,
    keepers: Vec<OnceLock<Connection>>,
    members: Vec<OnceLock<Connection>>,
    /// By rank and [`Stream`].
    outputs: Vec<[OnceLock<Connection>; 2]>,
    survives: bool,
    messages: Sender<Message>,
    printer: Printer,
    copies: Copies,
}

impl Connections {
    pub fn serve(
        server: Server,
        ranks: usize,
        survives: bool,
        messages: Sender<Message>,
        printer: Printer,
        copies: Copies,
    ) -> Arc<Self> {
        let connections = Arc::new(Self {
            keepers: (0..ranks).map(|_| OnceLock::new()).collect(),
            members: (0..ranks).map(|_| OnceLock::new()).collect(),
            outputs: (0..ranks).map(|_| Default::default()).collect(),
            survives,
            server,
            messages,
            printer,
            copies,
        });
        let shared = Arc::clone(&connections);
        thread::spawn(move || {
            if let Err(error) = shared.accept_all() {
                shared.tell(Event::Failed(error));
            }
        });
        connections
    }

    /// A keeper that cannot be reached is disconnected, which its own thread then reports.
    pub fn order(&self, rank: Rank, order: &Order) {
        if let Order::Tell(loss) = order {
            // A rank that cannot hear is dead or frozen, which its keeper or its silence shows.
            let _ = self.members[rank].get().map(|member| frame::send(member, loss));
            return;
        }
        let keeper = self.keepers[rank].get();
        if keeper.is_some_and(|keeper| frame::send(keeper, order).is_err()) {
            self.disconnect(rank);
        }
    }

    /// Makes a keeper end its rank and itself.
    pub fn disconnect(&self, rank: Rank) {
        if let Some(keeper) = self.keepers[rank].get() {
            let _ = keeper.shutdown(Shutdown::Both);
        }
    }

    /// Stops waiting for output from a host that may be cut off. What has arrived is still printed.
    pub fn abandon_output(&self, rank: Rank) {
        for output in self.outputs[rank].iter().filter_map(OnceLock::get) {
            let _ = output.shutdown(Shutdown::Read);
        }
    }

    pub fn order_all(&self, order: &Order) {
        (0..self.keepers.len()).for_each(|rank| self.order(rank, order));
    }

    fn accept_all(self: &Arc<Self>) -> Result<()> {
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
            Purpose::Wrapper => self.serve_keeper(rank, connection),
            Purpose::Member { pid } => self.serve_member(rank, pid, connection),
            Purpose::Notice(notice) => {
                self.tell(Event::Notice(rank, notice));
                Server::welcome(&connection)
            }
            Purpose::Output(stream) => {
                // Attached before the welcome, so the printer cannot finish without this output.
                if let Err(error) = self.print(rank, stream, connection.try_clone()?) {
                    self.tell(Event::Failed(error));
                }
                Server::welcome(self.outputs[rank][stream as usize].get_or_init(|| connection))
            }
            Purpose::Input => {
                Server::welcome(&connection)?;
                self.forward_input(&connection)
            }
            Purpose::Keepalive => {
                Server::welcome(&connection)?;
                io::copy(&mut &connection, &mut io::sink()).map(drop)
            }
            Purpose::Daemon => {
                Server::welcome(&connection)?;
                let _ = self
                    .messages
                    .send(Message::Daemon(frame::receive(io::BufReader::new(&connection))?));
                Ok(())
            }
        }
    }

    fn print(&self, rank: Rank, stream: Stream, connection: Connection) -> Result<()> {
        let (mut copy, messages) = (self.copies.open(rank, stream)?, self.messages.clone());
        self.printer.attach(Source { rank: Some(rank), stream }, connection, move |bytes| {
            if let Err(error) = copy.save(bytes) {
                let _ = messages.send(Message::Event(Event::Failed(error)));
            }
            copy.tag(bytes)
        });
        Ok(())
    }

    fn serve_keeper(&self, rank: Rank, connection: Connection) -> io::Result<()> {
        connection.set_write_timeout(Some(ORDER_TIMEOUT))?;
        Server::welcome(&connection)?;
        let taken = self.keepers[rank].set(connection);
        taken.map_err(|_| io::ErrorKind::AlreadyExists)?;
        self.tell(Event::Joined(rank));
        for report in frame::receive_all(self.keepers[rank].wait()) {
            self.tell(Event::Report(rank, report));
        }
        self.tell(Event::Left(rank));
        Ok(())
    }

    fn serve_member(&self, rank: Rank, pid: i32, connection: Connection) -> io::Result<()> {
        connection.set_write_timeout(Some(ORDER_TIMEOUT))?;
        Server::welcome(&connection)?;
        frame::send(&connection, &self.survives)?;
        let taken = self.members[rank].set(connection);
        taken.map_err(|_| io::ErrorKind::AlreadyExists)?;
        self.tell(Event::Attached(rank, pid));
        for Heartbeat { timeout, progress } in frame::receive_all(self.members[rank].wait()) {
            self.tell(Event::Beat(rank, timeout, progress));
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

    fn tell(&self, event: Event) {
        let _ = self.messages.send(Message::Event(event)); // After the job, nobody listens.
    }
}
