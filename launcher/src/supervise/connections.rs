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

use super::job::Event;
use crate::control::{Connection, Order, Purpose, Rank, Server, frame};
use crate::error::{Context, Result};
use crate::output::{Printer, Source};

/// A keeper that leaves an order unread for this long is frozen, and must not freeze bfrun.
const ORDER_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Connections {
    server: Server,
    keepers: Vec<OnceLock<Connection>>,
    events: Sender<Event>,
    printer: Printer,
}

impl Connections {
    pub fn serve(
        server: Server,
        ranks: usize,
        events: Sender<Event>,
        printer: Printer,
    ) -> Arc<Self> {
        let connections = Arc::new(Self {
            keepers: (0..ranks).map(|_| OnceLock::new()).collect(),
            server,
            events,
            printer,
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
            Purpose::Keeper => self.serve_keeper(rank, connection),
            Purpose::Notice(notice) => {
                self.tell(Event::Notice(rank, notice));
                Server::welcome(&connection)
            }
            Purpose::Output(stream) => {
                // Attached before the welcome, so the printer cannot finish without this output.
                let (rank, reader) = (Some(rank), connection.try_clone()?);
                self.printer.attach(Source { rank, stream }, reader);
                Server::welcome(&connection)
            }
            Purpose::Input => {
                Server::welcome(&connection)?;
                self.forward_input(&connection)
            }
        }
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
        let _ = self.events.send(event); // Once the job is over, nobody listens.
    }
}
