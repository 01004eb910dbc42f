//! The TCP link: the engine's messages on the encrypted [`Mesh`] of `bluefog-tcp`.

use std::io;
use std::time::Duration;

use bluefog_engine::wire::{Body, MAX_ENCODED, Message};
use bluefog_engine::{Broken, Frame, Limits, Link, Rank};
use bluefog_membership::Process;
use bluefog_tcp::{CHUNK, Contact, Lost, MAX_MESSAGE, Mesh, Waker};
use bluefog_tensor::Region;

use crate::SharedDoorbells;

const _: () = assert!(MAX_ENCODED + CHUNK <= MAX_MESSAGE);

/// Long enough to notice a silent connection, and to send its messages again on another.
const LINGER: Duration = Duration::from_secs(30);

/// The link over TCP.
pub struct TcpLink {
    mesh: Mesh,
    waker: Waker,
}

impl TcpLink {
    /// The mesh's processes are the ranks.
    pub fn new(mesh: Mesh, doorbells: SharedDoorbells) -> io::Result<Self> {
        let waker = Waker::start(mesh.poller().clone(), move |is_idle| {
            if is_idle { doorbells.ring_both() } else { doorbells.traffic.ring() }
        })?;
        Ok(Self { mesh, waker })
    }
}

fn broken(Lost { peer, reason }: Lost) -> Broken {
    Broken { peer, reason }
}

impl Link for TcpLink {
    fn limits(&self, peer: Rank) -> Limits {
        Limits { inline: CHUNK, chunk: CHUNK, window: self.mesh.window(peer) }
    }

    fn try_send(
        &mut self,
        peer: Rank,
        message: &Message,
        payload: Option<&Region>,
    ) -> Result<bool, Broken> {
        if !self.mesh.has_room(peer) {
            return Ok(false);
        }
        let mut bytes = Vec::with_capacity(128 + payload.map_or(0, Region::len));
        message.encode(&mut bytes);
        payload.into_iter().for_each(|payload| payload.append_to(&mut bytes));
        let is_awaited = matches!(message.body, Body::Data | Body::Credit(_));
        self.mesh.send(peer, bytes, is_awaited).map(|()| true).map_err(broken)
    }

    fn receive(&mut self) -> Result<Option<Frame>, Broken> {
        let Some((from, bytes)) = self.mesh.receive().map_err(broken)? else { return Ok(None) };
        let (message, payload) = Message::decode(&bytes).map_err(|reason| {
            self.mesh.forget(from);
            Broken { peer: from, reason }
        })?;
        Ok(Some(Frame { from, message, payload: bytes.slice_ref(payload) }))
    }

    fn is_sending(&self) -> bool {
        self.mesh.is_sending()
    }

    fn forget(&mut self, peer: Rank) {
        self.mesh.forget(peer);
    }

    fn admit(&mut self, _own: &Process, peer: &Process) {
        let address = peer.address.link_port.map(|port| (peer.address.ip, port).into());
        self.mesh.admit(peer.rank, address.map_or(Contact::Nowhere, Contact::At), peer.incarnation);
    }

    fn begin_closing(&mut self) -> Duration {
        self.mesh.begin_closing();
        LINGER
    }

    fn rings_doorbell(&self) -> bool {
        self.mesh.is_connected()
    }

    fn before_sleep(&mut self, is_idle: bool) {
        self.waker.arm(is_idle);
    }
}

#[cfg(test)]
mod tests;
