//! Puts one of NCCL's collectives on the stream, with the copies that it needs.

use std::future::poll_fn;

use bluefog_engine::{Collective, Fault};
use bluefog_tensor::{Alias, Region};

use crate::group::NcclGroup;
use crate::kernel::Plan;
use crate::work::{GpuContext, Sequence};

/// The call must be first in the launch queue.
///
/// NCCL needs adjoining bytes, and leaves garbage if it fails. So unless the output is one run of
/// fresh memory, the result goes to the workspace, and a kernel copies it out once it is whole.
pub(crate) async fn launch(
    gpu: &GpuContext,
    attempt: u64,
    collective: Collective,
    input: Region,
    output: Region,
) -> Result<Sequence, Fault> {
    let (mut work, rank) = (Sequence::default(), gpu.access.gpu.connection.context.rank);
    if output.is_empty() {
        return Ok(work);
    }
    let is_root = matches!(collective, Collective::Broadcast { root } if root == rank);
    let is_read = is_root || !matches!(collective, Collective::Broadcast { .. });
    let (packs, in_place) = (is_read && input.is_scattered(), output.aliases(&input));
    let unpacks = output.is_scattered() || in_place && (packs || !is_root);
    let (mut from, mut to) = (input.share(), output.share());
    if packs || unpacks {
        // An allgather's output is never scattered, so one block serves both sides.
        let allocation = gpu.workspace(input.len());
        let block = poll_fn(|_| allocation.poll()).await?.expect("it gives a region");
        gpu.access.gpu.pool.set_workspace(&block);
        let room = block.slice(0..input.len());
        if packs {
            work.run(gpu, Plan::pack(vec![input], vec![room.share()]));
            from = room.share();
        }
        to = if unpacks { room } else { to };
    }
    let input = if is_read { from } else { to.share() };
    work.launch(gpu, attempt, NcclGroup::Collective { collective, input, output: to.share() });
    if unpacks && !(is_root && in_place) {
        work.run(gpu, Plan::copy(to, output.share(), output));
    }
    Ok(work)
}
