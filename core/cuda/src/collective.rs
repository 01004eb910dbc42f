//! Puts one of NCCL's collectives on the stream, with the copies that it needs.

use std::future::poll_fn;

use bluefog_engine::{Collective, Fault};
use bluefog_tensor::{Alias, DType, Region};

use crate::group::NcclGroup;
use crate::kernel::Plan;
use crate::work::{GpuContext, Sequence};

/// The call must be first in the launch queue. The communicator has `members` ranks.
///
/// NCCL needs adjoining bytes, and leaves garbage if it fails. So unless the output is one run of
/// fresh memory, the result goes to the workspace, and a kernel copies it out once it is whole.
///
/// Our kernels also divide a mean. NCCL would round 1 / `members` to the tensor's type, which biases
/// a mean of bfloat16 by up to 0.4%, and its switches could not add for it.
pub(crate) async fn launch(
    gpu: &GpuContext,
    attempt: u64,
    members: usize,
    collective: Collective,
    [input, output]: [Region; 2],
) -> Result<Sequence, Fault> {
    let (mut work, rank) = (Sequence::default(), gpu.access.gpu.connection.context.rank);
    if output.is_empty() {
        return Ok(work);
    }
    let (is_root, is_read, mean) = match collective {
        Collective::Broadcast { root } => (root == rank, root == rank, None),
        Collective::Allreduce { dtype, average } => (false, true, average.then_some(dtype)),
        Collective::Allgather => (false, true, None),
    };
    // A sum of float16 would overflow.
    let [before, after] = [true, false].map(|is| mean.filter(|&it| (it == DType::Float16) == is));
    let copy = |divided: Option<DType>, source: Region, target: Region| match divided {
        Some(dtype) => {
            Plan::mix(dtype, vec![(source, 1.0 / members as f64)], target.share(), target)
        }
        None => Plan::copy(source, target.share(), target),
    };
    let (packs, in_place) =
        (is_read && input.is_scattered() || before.is_some(), output.aliases(&input));
    let unpacks = output.is_scattered() || in_place && (packs || !is_root);
    let (mut from, mut to) = (input.share(), output.share());
    if packs || unpacks {
        // An allgather's output is never scattered, so one block serves both sides.
        let allocation = gpu.workspace(input.len());
        let block = poll_fn(|_| allocation.poll()).await?.expect("it gives a region");
        gpu.access.gpu.pool.set_workspace(&block);
        let room = block.slice(0..input.len());
        if packs {
            work.run(gpu, copy(before, input, room.share()));
            from = room.share();
        }
        to = if unpacks { room } else { to };
    }
    let input = if is_read { from } else { to.share() };
    work.launch(gpu, attempt, NcclGroup::Collective { collective, input, output: to.share() });
    if unpacks && !(is_root && in_place) || after.is_some() {
        work.run(gpu, copy(after, to, output));
    }
    Ok(work)
}
