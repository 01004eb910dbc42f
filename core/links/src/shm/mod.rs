//! The link between the ranks of one host. Channels open on first use.
#![allow(unsafe_code)]

mod channel;
mod handover;
mod mapped;
mod segment;
mod tuner;

use std::collections::hash_map::Entry;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use bluefog_engine::wire::{Body, Message};
use bluefog_engine::{Broken, Frame, Limits, Link, Rank};
use bluefog_tensor::Region;
use rustc_hash::FxHashMap;

use self::channel::{LEASES, Receiver, SLOT, Sender};
use self::mapped::{InboxHeader, Mapped};
use self::segment::Segment;
use crate::doorbell::{Doorbells, SharedDoorbells};

/// How often a rank that waits looks for peers that have died, if nothing else would tell it.
const WATCH: Duration = Duration::from_secs(1);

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
    /// When to look for peers that have died, if ever; and those that have yet to be reported.
    next_watch: Option<Instant>,
    ended: Vec<Rank>,
}

fn unmappable(peer: Rank, error: io::Error) -> Broken {
    Broken { peer, reason: format!("cannot map shared memory: {error}") }
}

impl ShmLink {
    /// Links the `ranks` of one host, which ascend and all call this. `allgather` must give each of
    /// them the words of all, in that order. It is called three times.
    ///
    /// The result is `None` on all of them unless all can share memory.
    pub fn connect<E>(
        ranks: Vec<Rank>,
        rank: Rank,
        mut allgather: impl FnMut(u64) -> Result<Vec<u64>, E>,
    ) -> Result<Option<Self>, E> {
        let count = ranks.len();
        let offer = (rank == ranks[0]).then(|| Ok((Segment::create(count)?, handover::listen()?)));
        let name = allgather(offer.iter().flatten().map(|(_, (_, name))| *name).sum())?[0];
        let offer = offer.ok_or_else(|| handover::connect(name));
        allgather(0)?;
        let segment = match offer {
            Ok(offer) => offer.map(|(segment, (listener, _))| {
                handover::send(listener, &segment.file);
                segment
            }),
            Err(stream) => {
                stream.and_then(handover::receive).map(|it| Segment::from_file(it, count))
            }
        };
        let link = segment.and_then(|segment| Self::new(segment, ranks, rank));
        let link = link.and_then(|link| link.segment.hold(link.index).map(|()| link));
        if let Err(error) = &link {
            tracing::warn!(
                "rank {rank} cannot share memory ({error}), so its host uses the network"
            );
        }
        let readiness = allgather(link.is_ok().into())?;
        Ok(link.ok().filter(|_| !readiness.contains(&0)))
    }

    /// From now on a peer whose process has ended counts as [`Broken`]. For a link from `connect`.
    pub fn watch_peers(&mut self) {
        self.next_watch = Some(Instant::now());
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
            next_watch: None,
            ended: Vec::new(),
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
        let reason = || "its process has ended".into();
        self.ended.pop().map_or(Ok(None), |peer| Err(Broken { peer, reason: reason() }))
    }

    fn before_sleep(&mut self, _is_idle: bool) {
        if self.next_watch.is_some_and(|time| time <= Instant::now()) {
            self.next_watch = Some(Instant::now() + WATCH);
            let index = |peer: &Rank| self.ranks.partition_point(|other| other < peer);
            let has_ended = |peer: &Rank| self.segment.is_vacant(index(peer));
            self.ended = self.senders.keys().copied().filter(has_ended).collect();
        }
    }

    fn rings_doorbell(&self) -> bool {
        true
    }
}
