//! Combines two links into one: shared memory to the ranks of this host, and another to the rest.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bluefog_engine::wire::Message;
use bluefog_engine::{Broken, Frame, Limits, Link, Rank};
use bluefog_membership::Process;
use bluefog_tensor::Region;

use crate::{Doorbells, SharedDoorbells, ShmLink};

/// A rank's way to all its peers.
pub struct Links {
    /// Reaches every peer.
    pub link: Box<dyn Link>,
    /// What the rank's threads sleep on.
    pub doorbells: SharedDoorbells,
}

impl From<ShmLink> for Links {
    fn from(link: ShmLink) -> Self {
        Self { doorbells: link.doorbells.clone(), link: Box::new(link) }
    }
}

/// Uses `near` for the ranks that it reaches, in a job of `size`. `far` is opened only if any
/// others are left or the job `may_grow`, and is given the doorbells that it may ring.
pub fn route<Far: Link + 'static, E>(
    near: Option<ShmLink>,
    size: usize,
    may_grow: bool,
    far: impl FnOnce(SharedDoorbells) -> Result<Far, E>,
) -> Result<Links, E> {
    let doorbells = match &near {
        Some(near) => near.doorbells.clone(),
        None => Arc::new(Box::<Doorbells>::default()),
    };
    let uses_far = near.as_ref().is_none_or(|near| !(0..size).all(|peer| near.reaches(peer)));
    let link: Box<dyn Link> = match near {
        Some(near) if !uses_far && !may_grow => Box::new(near),
        Some(near) => {
            Box::new(Router { near, far: far(doorbells.clone())?, uses_far, far_first: false })
        }
        None => Box::new(far(doorbells.clone())?),
    };
    Ok(Links { link, doorbells })
}

struct Router<Far> {
    near: ShmLink,
    far: Far,
    /// Until some peer needs the far link, it is not polled, which takes a system call.
    uses_far: bool,
    /// Alternates, so that a stream on one link cannot starve the other.
    far_first: bool,
}

impl<Far: Link> Link for Router<Far> {
    fn limits(&self, peer: Rank) -> Limits {
        if self.near.reaches(peer) { self.near.limits(peer) } else { self.far.limits(peer) }
    }

    fn try_send(
        &mut self,
        peer: Rank,
        message: &Message,
        payload: Option<&Region>,
    ) -> Result<bool, Broken> {
        let link: &mut dyn Link =
            if self.near.reaches(peer) { &mut self.near } else { &mut self.far };
        link.try_send(peer, message, payload)
    }

    fn receive(&mut self) -> Result<Option<Frame>, Broken> {
        if !self.uses_far {
            return self.near.receive();
        }
        self.far_first = !self.far_first;
        let (first, second): (&mut dyn Link, &mut dyn Link) = match self.far_first {
            true => (&mut self.far, &mut self.near),
            false => (&mut self.near, &mut self.far),
        };
        match first.receive()? {
            None => second.receive(),
            frame => Ok(frame),
        }
    }

    fn is_sending(&self) -> bool {
        self.far.is_sending()
    }

    fn forget(&mut self, peer: Rank) {
        self.near.forget(peer);
        self.far.forget(peer);
    }

    fn admit(&mut self, own: &Process, peer: &Process) {
        self.near.admit(own, peer);
        if !self.near.reaches(peer.rank) {
            self.far.admit(own, peer);
            self.uses_far = true;
        }
    }

    fn begin_closing(&mut self) -> Duration {
        self.far.begin_closing()
    }

    fn before_sleep(&mut self, is_idle: bool) {
        self.near.before_sleep(is_idle);
        if self.uses_far {
            self.far.before_sleep(is_idle);
        }
    }

    fn rings_doorbell(&self) -> bool {
        self.far.rings_doorbell()
    }

    fn poll_interval(&self, now: Instant) -> Duration {
        self.far.poll_interval(now)
    }
}
