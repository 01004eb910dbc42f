//! One direction of one edge: a ring of records, and slots for their larger payloads.
//!
//! Records are consumed in order and at once. Slots come back in any order, so a chunk that
//! cannot be mixed yet blocks nothing behind it.

use std::cell::UnsafeCell;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering};

use bluefog_engine::wire::Message;
use bluefog_tensor::Region;
use bytes::Bytes;
use crossbeam_utils::CachePadded;

use super::mapped::{InboxHeader, Mapped, Shareable};
use super::tuner::Tuner;

pub(super) const SLOT: usize = 128 << 10;
const SLOTS: usize = 8;
/// A receiver holds this many slots at most, and copies payloads out of the others.
pub(super) const LEASES: usize = SLOTS - 2;
const RING: usize = 32 << 10;
/// Records start on a cache line.
const LINE: usize = 64;
/// Payloads up to this size stay in the ring, after their header.
const INLINE: usize = 512;

#[repr(C, align(4096))]
struct Pages<const N: usize>(UnsafeCell<[u8; N]>);

#[repr(C)]
pub(crate) struct Channel {
    /// How many bytes of the ring the receiver has ever consumed.
    consumed: CachePadded<AtomicUsize>,
    /// A slot's bit flips each time the receiver gives it back.
    returned: CachePadded<AtomicU32>,
    ring: Pages<RING>,
    slots: [Pages<SLOT>; SLOTS],
}

// SAFETY: each byte of the cells belongs to one end at a time, handed over by the atomics.
unsafe impl Sync for Channel {}
// SAFETY: atomics, and cells that those atomics hand from one end to the other.
unsafe impl Shareable for Channel {}

/// The first word of a record. It is written last, and zero until then.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct RecordHeader {
    /// Bytes of header and inline payload that follow, or `WRAP`.
    len: u16,
    slot: u16,
    /// Bytes in that slot; zero if there is none.
    slot_len: u32,
}

/// The next record is at the start of the ring.
const WRAP: u16 = u16::MAX;

fn footprint(len: usize) -> usize {
    (size_of::<RecordHeader>() + len).next_multiple_of(LINE)
}

impl Channel {
    fn record(&self, position: usize) -> (&AtomicU64, *mut u8) {
        let start = self.ring.0.get().cast::<u8>().wrapping_add(position % RING);
        // SAFETY: positions are multiples of `LINE`, so the word is aligned and inside the ring.
        let word = unsafe { AtomicU64::from_ptr(start.cast()) };
        (word, start.wrapping_add(size_of::<RecordHeader>()))
    }
}

pub(super) struct Sender {
    channel: Mapped<Channel>,
    pub inbox: Mapped<InboxHeader>,
    written: usize,
    /// The last value seen of `Channel::consumed`.
    consumed: usize,
    /// A slot's bit flips each time it is filled, so it is free where this equals `returned`.
    filled: u32,
    tuner: Tuner,
}

impl Sender {
    pub fn new(channel: Mapped<Channel>, inbox: Mapped<InboxHeader>) -> Self {
        Self { channel, inbox, written: 0, consumed: 0, filled: 0, tuner: Tuner::default() }
    }

    pub fn try_send(
        &mut self,
        message: &Message,
        payload: Option<&Region>,
        scratch: &mut Vec<u8>,
    ) -> bool {
        let large = payload.filter(|payload| payload.len() > INLINE);
        let in_use = || self.filled ^ self.channel.returned.load(Ordering::Acquire);
        let slot = large.map_or(0, |_| in_use().trailing_ones() as usize);
        if slot == SLOTS {
            return false;
        }
        scratch.clear();
        message.encode(scratch);
        if let (Some(payload), None) = (payload, large) {
            payload.append_to(scratch);
        }
        let room = footprint(scratch.len());
        let to_end = RING - self.written % RING;
        let skipped = if room > to_end { to_end } else { 0 };
        if !self.has_room(skipped + room) {
            return false;
        }
        if skipped > 0 {
            self.publish(RecordHeader { len: WRAP, slot: 0, slot_len: 0 }, skipped);
        }
        if let Some(payload) = large {
            assert!(payload.len() <= SLOT);
            let target = self.channel.slots[slot].0.get().cast();
            // SAFETY: the slot is free, so it is ours, and it is large enough.
            self.tuner.run(payload.len(), |stores| unsafe { payload.copy_to(target, stores) });
            self.filled ^= 1 << slot;
        }
        // SAFETY: the record's room is free, and ends inside the ring.
        unsafe { self.channel.record(self.written).1.copy_from(scratch.as_ptr(), scratch.len()) };
        let slot_len = large.map_or(0, Region::len) as u32;
        self.publish(RecordHeader { len: scratch.len() as u16, slot: slot as u16, slot_len }, room);
        self.inbox.doorbells.traffic.ring();
        true
    }

    /// Counts the next record's first line too, which `publish` clears.
    fn has_room(&mut self, len: usize) -> bool {
        let end = self.written + len + LINE;
        if end > self.consumed + RING {
            self.consumed = self.channel.consumed.load(Ordering::Acquire);
        }
        end <= self.consumed + RING
    }

    fn publish(&mut self, header: RecordHeader, room: usize) {
        self.channel.record(self.written + room).0.store(0, Ordering::Relaxed);
        self.channel.record(self.written).0.store(bytemuck::cast(header), Ordering::Release);
        self.written += room;
    }
}

/// What a receiver shares with its leases.
struct Inbound {
    channel: Mapped<Channel>,
    sender: Mapped<InboxHeader>,
}

pub(super) struct Receiver {
    inbound: Arc<Inbound>,
    read: usize,
}

impl Receiver {
    pub fn new(channel: Mapped<Channel>, sender: Mapped<InboxHeader>) -> Self {
        Self { inbound: Arc::new(Inbound { channel, sender }), read: 0 }
    }

    pub fn receive(&mut self) -> Result<Option<(Message, Bytes)>, String> {
        let (word, body) = self.inbound.channel.record(self.read);
        let RecordHeader { len, slot, slot_len } = bytemuck::cast(word.load(Ordering::Acquire));
        let to_end = RING - self.read % RING;
        match len {
            0 => return Ok(None),
            WRAP => {
                self.consume(to_end);
                return self.receive();
            }
            _ => {}
        }
        let (len, slot, slot_len) = (len as usize, slot as usize, slot_len as usize);
        if footprint(len) > to_end || slot >= SLOTS || slot_len > SLOT {
            return Err("its shared memory is corrupt".into());
        }
        // SAFETY: the record is published, inside the ring, and ours until `consume`.
        let (message, inline) = Message::decode(unsafe { slice::from_raw_parts(body, len) })?;
        let payload = if slot_len == 0 {
            Bytes::copy_from_slice(inline)
        } else {
            let held = Arc::strong_count(&self.inbound) - 1;
            let lease = Lease { inbound: self.inbound.clone(), slot, len: slot_len };
            if held < LEASES {
                Bytes::from_owner(lease)
            } else {
                Bytes::copy_from_slice(lease.as_ref())
            }
        };
        self.consume(footprint(len));
        Ok(Some((message, payload)))
    }

    /// Tells the sender once per quarter of the ring: a sender that finds the ring full has more
    /// than that unread in it.
    fn consume(&mut self, room: usize) {
        let quarter = self.read / (RING / 4);
        self.read += room;
        if self.read / (RING / 4) != quarter {
            self.inbound.channel.consumed.store(self.read, Ordering::Release);
            self.inbound.sender.doorbells.traffic.ring();
        }
    }
}

/// A filled slot. Dropping it gives the slot back.
struct Lease {
    inbound: Arc<Inbound>,
    slot: usize,
    len: usize,
}

impl AsRef<[u8]> for Lease {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the sender leaves the slot alone until it is returned, and `len` was checked.
        unsafe {
            slice::from_raw_parts(self.inbound.channel.slots[self.slot].0.get().cast(), self.len)
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.inbound.channel.returned.fetch_xor(1 << self.slot, Ordering::Release);
        self.inbound.sender.doorbells.traffic.ring();
    }
}
