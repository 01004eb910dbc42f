//! The program's hold on an operation in flight.

use std::sync::Arc;

use super::call::{Shared, Turn};
use crate::{Error, Outcome, Stream};

/// An operation in flight. Dropping the handle lets the operation finish on its own.
pub struct Handle {
    pub(super) id: u64,
    pub(super) shared: Arc<Shared>,
}

impl Handle {
    /// Whether the operation has ended, well or badly.
    pub fn is_done(&self) -> bool {
        matches!(*self.shared.turn.lock(), Turn::Finished(_))
    }

    /// Whether a GPU may still touch its tensors. That can outlast an operation that was cut short.
    pub(crate) fn keeps_gpu_busy(&self) -> bool {
        self.shared
            .start
            .get()
            .and_then(|start| start.streams.as_ref())
            .is_some_and(|it| it.are_working())
    }

    /// Whether all its work is on a GPU's stream, where [`guard`](Self::guard) can find it.
    pub(crate) fn is_queued(&self) -> bool {
        self.shared.fence.get().is_some()
    }

    /// Makes later work on `stream` wait for the result. Returns false if that cannot be done.
    pub(crate) fn guard(&self, stream: Stream) -> bool {
        self.shared.fence.get().is_some_and(|fence| fence.guard(stream))
    }

    /// The error, if the operation has ended in one.
    pub fn error(&self) -> Option<Error> {
        match &*self.shared.turn.lock() {
            Turn::Finished(Err(error)) => Some(error.clone()),
            _ => None,
        }
    }

    /// The result, or the handle again if the operation has not ended.
    pub fn into_result(self) -> Result<Result<Outcome, Error>, Self> {
        if !self.is_done() {
            return Err(self);
        }
        match std::mem::replace(&mut *self.shared.turn.lock(), Turn::Operation) {
            Turn::Finished(result) => Ok(result),
            _ => unreachable!("nothing but its handle touches a finished operation"),
        }
    }
}
