//! Compression of tensors that are on a GPU, as operations of one rank. The program's stream can
//! queue up behind them.

use std::future::poll_fn;
use std::task::Poll;

use bluefog_engine::{Kind, Operation, Signature};
use bluefog_tensor::{Codec, CodecError, Device, Tensor};

use crate::call::CudaCall;
use crate::kernel::Plan;
use crate::work::Work;

/// As [`Codec::encode`].
pub fn encode_on_gpu(
    codec: Codec,
    values: Tensor,
    message: Tensor,
    seed: u64,
) -> Result<Operation, CodecError> {
    let (device, width) = check(codec, &values, vec![&message])?;
    Ok(run(device, Plan::encode(codec, width, values.into_region(), message.into_region(), seed)))
}

/// As [`Codec::add`].
pub fn add_on_gpu(
    codec: Codec,
    target: Tensor,
    terms: Vec<(Tensor, f64)>,
    base: Option<Tensor>,
) -> Result<Operation, CodecError> {
    let (device, width) =
        check(codec, &target, terms.iter().map(|it| &it.0).chain(&base).collect())?;
    let terms = terms.into_iter().map(|(message, weight)| (message.into_region(), weight));
    let (target, base) = (target.into_region(), base.map(Tensor::into_region));
    Ok(run(device, Plan::add(codec, width, target, terms.collect(), base)))
}

fn check(
    codec: Codec,
    values: &Tensor,
    messages: Vec<&Tensor>,
) -> Result<(Device, usize), CodecError> {
    let device = values.device().ok_or(CodecError::Device)?;
    // A GPU that read a misaligned number would be lost to the process.
    let is_aligned = |message: &&Tensor| {
        let region = message.region();
        !region.is_scattered() && region.runs().all(|(address, _)| address.addr() % 4 == 0)
    };
    if !messages.iter().all(is_aligned) {
        return Err(CodecError::Misaligned);
    }
    Ok((device, codec.check(Some(device), values, messages)?))
}

fn run(device: Device, plan: Plan) -> Operation {
    Operation::new(Signature::new(Kind::Copy, None), move |call| async move {
        let gpu = CudaCall::access_of(&call, device)?.context().await;
        let kernel = gpu.submit(Work::Kernel { plan, after: None });
        poll_fn(|_| -> Poll<_> {
            gpu.access.set_fence(&kernel);
            kernel.poll().map_ok(|_| None)
        })
        .await
    })
    .one_sided()
}
