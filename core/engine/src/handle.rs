//! The handle by which a program polls an operation in flight, and takes its result.

use std::sync::Arc;

use crate::call::{CallState, Outcome, Shared};
use crate::{DeviceCall, Error};

/// An operation in flight. Dropping the handle lets the operation finish on its own.
pub struct Handle {
    pub(crate) id: u64,
    pub(crate) shared: Arc<Shared>,
}

impl Handle {
    /// Whether the operation has ended, well or badly.
    pub fn is_done(&self) -> bool {
        matches!(*self.shared.state.lock(), CallState::Finished(_))
    }

    /// The call's use of its GPUs, if it has any.
    pub fn device(&self) -> Option<&dyn DeviceCall> {
        self.shared.device.get().map(Box::as_ref)
    }

    /// The error, if the operation has ended in one.
    pub fn error(&self) -> Option<Error> {
        match &*self.shared.state.lock() {
            CallState::Finished(Err(error)) => Some(error.clone()),
            _ => None,
        }
    }

    /// The result, or the handle again if the operation has not ended.
    pub fn into_result(self) -> Result<Result<Outcome, Error>, Self> {
        if !self.is_done() {
            return Err(self);
        }
        match std::mem::replace(&mut *self.shared.state.lock(), CallState::Running) {
            CallState::Finished(result) => Ok(result),
            _ => unreachable!("nothing but its handle touches a finished operation"),
        }
    }
}
