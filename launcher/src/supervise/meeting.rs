//! bfrun's end of the ranks' rendezvous: it collects an entry from each, and gives all to all.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bluefog_control::meeting::{Reply, Request};
use bluefog_control::{Connection, Rank, frame};

type Entries = BTreeMap<Rank, (Vec<u8>, Arc<Connection>)>;

pub struct Meeting {
    ranks: usize,
    /// Of the ranks that wait.
    entries: Mutex<Entries>,
}

impl Meeting {
    pub fn new(ranks: usize) -> Self {
        Self { ranks, entries: Mutex::default() }
    }

    /// Lasts as long as the connection. A rank may come again, as after Ctrl-C in a notebook.
    pub fn serve(&self, rank: Rank, connection: Connection) {
        let connection = Arc::new(connection);
        for request in frame::receive_all(&*connection) {
            let _ = self.handle(rank, &connection, request); // A rank's wrapper reports its end.
        }
        self.entries().retain(|_, (_, theirs)| !Arc::ptr_eq(theirs, &connection));
    }

    fn handle(&self, rank: Rank, connection: &Arc<Connection>, request: Request) -> io::Result<()> {
        let mut entries = self.entries();
        match request {
            Request::Gather(entry) => _ = entries.insert(rank, (entry, connection.clone())),
            Request::WhoIsMissing if entries.contains_key(&rank) => {
                let missing = (0..self.ranks).filter(|rank| !entries.contains_key(rank));
                frame::send(&**connection, &Reply::Missing(missing.collect()))?;
            }
            Request::WhoIsMissing => {}
        }
        if entries.len() == self.ranks {
            let (all, waiting): (_, Vec<_>) = std::mem::take(&mut *entries).into_values().unzip();
            let mut reply = Vec::new();
            frame::send(&mut reply, &Reply::Gathered(all))?;
            waiting.iter().for_each(|rank| _ = (&**rank).write_all(&reply));
        }
        Ok(())
    }

    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
