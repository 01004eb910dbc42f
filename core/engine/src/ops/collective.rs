//! How a collective gets one result on all its members, although ranks drain or die meanwhile.
//!
//! Whenever a member hears of an absence, it starts a new *attempt* without that rank. Each attempt
//! writes nothing until a header allgather has shown that all members are in that same attempt.
//!
//! A draining rank never takes part, so an attempt that includes it writes nothing. But a rank may
//! die at any point. So in a job that survives, a second header allgather ends the attempt, and a
//! member finishes only once all have the result. If one has finished, the others learn that from
//! their next attempt, and keep what they have. No result has to be stored or sent again.

use bluefog_membership::Scope;
use bluefog_tensor::Alias;

use super::header_allgather::synchronize;
use super::operands::Operands;
use crate::{Call, Fault, Group, Kind, Operation, Signature};

pub(super) fn survives(call: &Call) -> bool {
    call.context().membership().survives
}

/// `attempt` must begin with a header allgather. The operation must have a [`Scope`].
pub(super) async fn collective<T, Attempt>(
    call: &Call,
    attempt: impl Fn(Group) -> Attempt,
) -> Result<T, Fault>
where
    Attempt: Future<Output = Result<T, Fault>>,
{
    let mut result = None;
    loop {
        let group = Group::snapshot(call)?;
        let closing = survives(call).then(|| group.clone());
        let fault = match (attempt(group).await, closing) {
            (Ok(value), None) => return Ok(value),
            (Ok(value), Some(group)) => match Box::pin(synchronize(call, &group)).await {
                Ok(()) => return Ok(value),
                Err(fault) => {
                    result = Some(value);
                    fault
                }
            },
            (Err(fault), _) => fault,
        };
        match fault {
            // The last two come from a peer that has finished, and forgotten it since.
            Fault::Finished | Fault::Ended { .. } | Fault::OtherView => {
                return result.ok_or(fault);
            }
            Fault::Restarted | Fault::Draining { .. } | Fault::Absent { .. } => {
                call.until(|call| call.participants().is_stale().then_some(())).await;
            }
            _ => return Err(fault),
        }
    }
}

impl Operands {
    /// The same with a copy of the input, if an attempt might overwrite what the next needs.
    pub(super) async fn for_attempts(&self, call: &Call) -> Result<Option<Box<Self>>, Fault> {
        let input = self.input.region();
        if !(input.aliases(self.output.region()) && survives(call)) {
            return Ok(None);
        }
        let region = call.allocate_like(input, input.len()).await?;
        call.copy(&region, input).await?;
        let output = self.output.with_region(self.output.region().share());
        Ok(Some(Box::new(Self { input: self.input.with_region(region), output })))
    }
}

/// Waits for all members.
pub(super) async fn wait_for_all(call: &Call) -> Result<(), Fault> {
    collective(call, |group| async move { synchronize(call, &group).await }).await
}

/// Ends once every rank has started it, but for those that are absent.
pub fn barrier() -> Operation {
    let body = |call| async move { wait_for_all(&call).await.map(|()| None) };
    Operation::new(Signature::new(Kind::Barrier, None), body).collective(Scope::Working)
}
