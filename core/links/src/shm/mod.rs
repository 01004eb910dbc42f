//! The link between the ranks of one host. Channels open on first use.
#![allow(unsafe_code)]

mod channel;
mod handover;
mod mapped;
mod segment;
mod tuner;

use std::collections::hash_map::Entry;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};
use std::{io, thread};

use bluefog_engine::wire::{Body, Message};
use bluefog_engine::{Broken, Frame, Limits, Link, Rank};
use bluefog_membership::{Incarnation, Process};
use bluefog_tensor::Region;
use rustc_hash::FxHashMap;

use self::channel::{LEASES, Receiver, SLOT, Sender};
pub use self::handover::MemorySocket;
use self::mapped::{InboxHeader, Mapped};
use self::segment::Segment;
use crate::doorbell::{Doorbells, SharedDoorbells};

/// How often a rank that waits looks for peers that have died, if nothing else would tell it.
const WATCH: Duration = Duration::from_secs(1);

/// How long a newcomer waits for a neighbour's memory. The neighbour may be frozen.
const HANDOVER: Duration = Duration::from_secs(2);
/// How many processes can ever share the memory of a host, in a job that takes newcomers.
const GROWING_SLOTS: usize = 1024;

/// The link between the ranks of one host.
pub struct ShmLink {
    segment: Segment,
    /// The slots of the ranks that it reaches.
    slots: FxHashMap<Rank, usize>,
    /// This rank's own.
    slot: usize,
    /// Those of lost ranks, whose pages are freed once no payload of them can be held.
    abandoned: Vec<usize>,
    inbox: Mapped<InboxHeader>,
    /// A second mapping of the same header, for the threads that sleep.
    pub(crate) doorbells: SharedDoorbells,
    senders: FxHashMap<Rank, Sender>,
    receivers: Vec<(Rank, Receiver)>,
    /// The part of `InboxHeader::opened` that has been acted on, and its number of bits.
    accepted: Vec<u64>,
    sender_count: u32,
    /// The slots that have opened a channel to this rank before it has heard whose they are.
    strangers: Vec<usize>,
    /// The receiver to try first; they take turns.
    next: usize,
    scratch: Vec<u8>,
    /// When to look for peers that have died, if ever; and those that have yet to be reported.
    next_watch: Option<Instant>,
    ended: Vec<Rank>,
}

fn warn_unshared(rank: Rank, error: &io::Error) {
    tracing::warn!("rank {rank} cannot share memory ({error}), so its host uses the network");
}

fn unmappable(peer: Rank, error: io::Error) -> Broken {
    Broken { peer, reason: format!("cannot map shared memory: {error}") }
}

impl ShmLink {
    /// Links the `ranks` of one host, which ascend and all call this. `allgather` must give each of
    /// them the words of all, in that order. It is called three times. With `may_grow`, there is
    /// room for newcomers.
    ///
    /// The result is `None` on all of them unless all can share memory.
    pub fn connect<E>(
        ranks: Vec<Rank>,
        rank: Rank,
        may_grow: bool,
        mut allgather: impl FnMut(u64) -> Result<Vec<u64>, E>,
    ) -> Result<Option<Self>, E> {
        let count = if may_grow { GROWING_SLOTS } else { ranks.len() };
        let offer = (rank == ranks[0]).then(|| {
            let name = handover::random_name()?;
            Ok((Segment::create(count)?, handover::listen(name)?, name))
        });
        let name = allgather(offer.iter().flatten().map(|(.., name)| *name).sum())?[0];
        let offer = offer.ok_or_else(|| handover::connect(name));
        allgather(0)?;
        let segment = match offer {
            Ok(offer) => offer.map(|(segment, listener, _)| {
                handover::send(listener, &segment.file);
                segment
            }),
            Err(stream) => {
                stream.and_then(handover::receive).map(|it| Segment::from_file(it, count))
            }
        };
        let link = segment.and_then(|segment| Self::new(segment, &ranks, rank));
        let link = link.and_then(|link| link.segment.hold(link.slot).map(|()| link));
        let link = link.inspect_err(|error| warn_unshared(rank, error));
        let readiness = allgather(link.is_ok().into())?;
        Ok(link.ok().filter(|_| !readiness.contains(&0)))
    }

    /// For a newcomer. It gets the memory of the first of `neighbours` that answers, or else new
    /// memory. It reaches no rank until that is [admitted](Link::admit).
    pub fn join(rank: Rank, neighbours: impl IntoIterator<Item = Incarnation>) -> Option<Self> {
        let ask = |neighbour| {
            let stream = handover::connect(neighbour)?;
            stream.set_read_timeout(Some(HANDOVER))?;
            Ok::<_, io::Error>(Segment::from_file(handover::receive(stream)?, GROWING_SLOTS))
        };
        let found = neighbours.into_iter().find_map(|neighbour| ask(neighbour).ok());
        let link = found.map_or_else(|| Segment::create(GROWING_SLOTS), Ok).and_then(|segment| {
            Self::in_slot(segment.clone(), segment.free_slot()?, FxHashMap::default())
        });
        link.inspect_err(|error| warn_unshared(rank, error)).ok()
    }

    /// Has a thread give this link's memory to the newcomers that ask at `socket`. Returns the
    /// memory's name, and this rank's slot there.
    pub fn offer(&self, socket: MemorySocket) -> io::Result<(u64, usize)> {
        let (MemorySocket(listener), file) = (socket, self.segment.file.clone());
        let name = file.metadata()?.ino();
        listener.set_nonblocking(false)?;
        let serve = move || handover::send(listener, &file);
        thread::Builder::new().name("bluefog-memory".into()).spawn(serve)?;
        Ok((name, self.slot))
    }

    /// From now on a peer whose process has ended counts as [`Broken`]. For a link from `connect`.
    pub fn watch_peers(&mut self) {
        self.next_watch = Some(Instant::now());
    }

    /// For the first ranks of a segment, whose slots are in the order of `ranks`.
    fn new(segment: Segment, ranks: &[Rank], rank: Rank) -> io::Result<Self> {
        let slots = ranks.iter().copied().zip(0..).collect();
        Self::in_slot(segment, ranks.partition_point(|&other| other < rank), slots)
    }

    fn in_slot(segment: Segment, slot: usize, slots: FxHashMap<Rank, usize>) -> io::Result<Self> {
        let inbox: Mapped<InboxHeader> = segment.inbox(slot)?;
        inbox.is_taken.store(true, Ordering::SeqCst);
        Ok(Self {
            inbox,
            doorbells: Arc::new(segment.inbox::<Doorbells>(slot)?),
            accepted: vec![0; segment.slots.div_ceil(64)],
            segment,
            slots,
            slot,
            abandoned: Vec::new(),
            senders: FxHashMap::default(),
            receivers: Vec::new(),
            sender_count: 0,
            strangers: Vec::new(),
            next: 0,
            scratch: Vec::new(),
            next_watch: None,
            ended: Vec::new(),
        })
    }

    /// The links of all `size` ranks of a job, in this process.
    pub fn all(size: usize) -> io::Result<Vec<Self>> {
        let segment = Segment::create(size)?;
        let ranks = Vec::from_iter(0..size);
        (0..size).map(|rank| Self::new(segment.clone(), &ranks, rank)).collect()
    }

    pub(crate) fn reaches(&self, peer: Rank) -> bool {
        self.slots.contains_key(&peer)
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
                let Some((&peer, _)) = self.slots.iter().find(|(_, slot)| **slot == from) else {
                    self.strangers.push(from);
                    continue;
                };
                let (segment, to) = (&self.segment, self.slot);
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
                let sender = Self::open_sender(&self.segment, self.slot, self.slots[&peer]);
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

    fn forget(&mut self, peer: Rank) {
        self.senders.remove(&peer);
        self.receivers.retain(|receiver| receiver.0 != peer);
        self.abandoned.extend(self.slots.remove(&peer));
    }

    fn admit(&mut self, own: &Process, peer: &Process) {
        self.abandoned.drain(..).for_each(|gone| self.segment.release(gone, self.slot));
        if let Some(((ours, _), (theirs, slot))) = own.address.memory.zip(peer.address.memory)
            && (ours, &own.address.host) == (theirs, &peer.address.host)
        {
            self.slots.insert(peer.rank, slot);
            // So that the next `receive` looks at the strangers again.
            for slot in self.strangers.drain(..) {
                self.accepted[slot / 64] &= !(1 << (slot % 64));
                self.sender_count -= 1;
            }
        }
    }

    fn before_sleep(&mut self, _is_idle: bool) {
        if self.next_watch.is_some_and(|time| time <= Instant::now()) {
            self.next_watch = Some(Instant::now() + WATCH);
            let has_ended = |peer: &Rank| self.segment.is_vacant(self.slots[peer]);
            self.ended = self.senders.keys().copied().filter(has_ended).collect();
        }
    }

    fn rings_doorbell(&self) -> bool {
        true
    }
}
