//! Windows: a registered tensor, and a slot for each in-neighbour to write.
//!
//! A rank's calls on one window run one at a time, in the order of their starts. Its neighbours'
//! calls are served in between, by whichever thread drives the engine. Data arrives in a staging
//! buffer and enters its slot in one go, so a slot is never seen half written. A window takes one
//! buffer of the tensor's size for each in-neighbour, and up to three more.
//!
//! All of that is host memory. A tensor on a GPU is *published* there by each of the owner's calls
//! that writes, and neighbours fetch that copy.

mod lifecycle;
mod local;
mod remote;
mod service;
mod slot;
mod state;

pub use lifecycle::{PushSum, Window};
pub use local::Update;
pub use remote::Write;
pub use slot::SlotFacts;
