//! The link between the ranks of one host. Channels open on first use.
#![allow(unsafe_code)]

mod channel;
mod mapped;
mod segment;
mod tuner;

use std::collections::hash_map::Entry;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bluefog_engine::wire::{Body, Message};
use bluefog_engine::{Broken, Frame, Limits, Link, Rank};
use bluefog_tensor::Region;
use rustc_hash::FxHashMap;

use self::channel::{LEASES, Receiver, SLOT, Sender};
use self::mapped::{InboxHeader, Mapped};
use self::segment::{Address, Segment};
use crate::doorbell::{Doorbells, SharedDoorbells};

/// The link between the ranks of one host.
pub struct ShmLink {
    segment: Segment,
    /// The ranks of this host, ascending. The segment knows them by their index here.
    ranks: Vec<Rank>,
    index: usize,
    inbox: Mapped<InboxHeader>,
    /// A second mapping of the same header, for the threads that sleep.
    pub(crate) doorbells: SharedDoorbells,
    senders: FxHashMap<Rank, Sender>,
    receivers: Vec<(Rank, Receiver)>,
    /// The part of `InboxHeader::opened` that has been acted on, and its number of bits.
    accepted: Vec<u64>,
    sender_count: u32,
    /// The receiver to try first; they take turns.
    next: usize,
    scratch: Vec<u8>,
}

fn unmappable(peer: Rank, error: io::Error) -> Broken {
    Broken { peer, reason: format!("cannot map shared memory: {error}") }
}

impl ShmLink {
    /// Links the `ranks` of one host, which ascend and all call this. `allgather` must give each of
    /// them the words of all, in that order.
    ///
    /// The result is `None` on all of them unless all can share memory and `is_wanted` on all.
    pub fn connect(
        ranks: Vec<Rank>,
        rank: Rank,
        is_wanted: bool,
        allgather: impl Fn([u64; 3]) -> Vec<[u64; 3]>,
    ) -> Option<Self> {
        let created = (rank == ranks[0]).then(|| Segment::create(ranks.len()));
        let address: Option<Address> = created.iter().flatten().find_map(|it| it.address().ok());
        let address = allgather(address.unwrap_or_default())[0];
        let segment = created.unwrap_or_else(|| Segment::open(address, ranks.len()));
        let link = segment.and_then(|segment| Self::new(segment, ranks, rank));
        if let (Err(error), true) = (&link, is_wanted) {
            tracing::warn!("rank {rank} cannot share memory ({error}), so its host uses MPI");
        }
        let readiness = allgather([(link.is_ok() && is_wanted).into(); 3]);
        link.ok().filter(|_| !readiness.contains(&[0; 3]))
    }

    fn new(segment: Segment, ranks: Vec<Rank>, rank: Rank) -> io::Result<Self> {
        let index = ranks.partition_point(|&other| other < rank);
        Ok(Self {
            inbox: segment.inbox(index)?,
            doorbells: Arc::new(segment.inbox::<Doorbells>(index)?),
            accepted: vec![0; ranks.len().div_ceil(64)],
            segment,
            ranks,
            index,
            senders: FxHashMap::default(),
            receivers: Vec::new(),
            sender_count: 0,
            next: 0,
            scratch: Vec::new(),
        })
    }

    /// The links of all `size` ranks of a job, in this process.
    pub fn all(size: usize) -> io::Result<Vec<Self>> {
        let segment = Segment::create(size)?;
        (0..size).map(|rank| Self::new(segment.clone(), (0..size).collect(), rank)).collect()
    }

    pub(crate) fn reaches(&self, peer: Rank) -> bool {
        self.ranks.binary_search(&peer).is_ok()
    }

    fn open_sender(segment: &Segment, from: usize, to: usize) -> io::Result<Sender> {
        let sender = Sender::new(segment.channel(from, to)?, segment.inbox(to)?);
        sender.inbox.opened[from / 64].fetch_or(1 << (from % 64), Ordering::SeqCst);
        sender.inbox.sender_count.fetch_add(1, Ordering::SeqCst);
        Ok(sender)
    }

    fn accept_senders(&mut self) -> Result<(), Broken> {
        for word in 0..self.accepted.len() {
            let opened = self.inbox.opened[word].load(Ordering::SeqCst);
            while opened & !self.accepted[word] != 0 {
                let bit = (opened & !self.accepted[word]).trailing_zeros() as usize;
                self.accepted[word] |= 1 << bit;
                self.sender_count += 1;
                let from = word * 64 + bit;
                let peer = self.ranks[from];
                let (segment, to) = (&self.segment, self.index);
                let open = || Ok(Receiver::new(segment.channel(from, to)?, segment.inbox(from)?));
                let receiver = open().map_err(|error| unmappable(peer, error))?;
                self.receivers.push((peer, receiver));
            }
        }
        Ok(())
    }
}

impl Link for ShmLink {
    fn limits(&self, _peer: Rank) -> Limits {
        Limits { inline: SLOT, chunk: SLOT, window: LEASES * SLOT }
    }

    fn try_send(
        &mut self,
        peer: Rank,
        message: &Message,
        payload: Option<&Region>,
    ) -> Result<bool, Broken> {
        let sender = match self.senders.entry(peer) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let to = self.ranks.binary_search(&peer).expect("the peer is on this host");
                let sender = Self::open_sender(&self.segment, self.index, to);
                entry.insert(sender.map_err(|error| unmappable(peer, error))?)
            }
        };
        let is_sent = sender.try_send(message, payload, &mut self.scratch);
        if matches!(message.body, Body::Request(_)) {
            sender.inbox.doorbells.service.ring();
        }
        Ok(is_sent)
    }

    fn receive(&mut self) -> Result<Option<Frame>, Broken> {
        if self.inbox.sender_count.load(Ordering::SeqCst) != self.sender_count {
            self.accept_senders()?;
        }
        for _ in 0..self.receivers.len() {
            self.next = if self.next + 1 < self.receivers.len() { self.next + 1 } else { 0 };
            let (from, receiver) = &mut self.receivers[self.next];
            match receiver.receive() {
                Ok(None) => {}
                Ok(Some((message, payload))) => {
                    return Ok(Some(Frame { from: *from, message, payload }));
                }
                Err(reason) => {
                    return Err(Broken { peer: self.receivers.remove(self.next).0, reason });
                }
            }
        }
        Ok(None)
    }

    fn rings_doorbell(&self) -> bool {
        true
    }
}
