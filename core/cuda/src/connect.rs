//! How the ranks decide on NCCL, and build its communicator. It runs in the background, from each
//! rank's first call that could use NCCL.

use std::collections::HashMap;
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;

use bluefog_engine::ops::Operands;
use bluefog_engine::wire::Key;
use bluefog_engine::{
    Call, Fault, Group, Kind, Operation, Rank, Signature, header_allgather, into_tensors,
};
use bluefog_tensor::{Alias, Region};
use bytemuck::{Pod, Zeroable};
use xxhash_rust::xxh3::xxh3_64;

use crate::call::CudaCall;
use crate::connection::{Stage, view_of};
use crate::group::NcclGroup;
use crate::nccl::{UniqueId, dotted};
use crate::work::{Access, Work};

/// What each rank tells all others, so that all decide alike.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Facts {
    host: u64,
    gpu: [[u8; 16]; 2],
    /// Zero if there is no NCCL.
    version: i64,
}

/// As NCCL tells hosts apart.
fn host() -> u64 {
    let chosen = std::env::var_os("NCCL_HOSTID").map(OsStringExt::into_vec);
    xxh3_64(&chosen.unwrap_or_else(|| rustix::system::uname().nodename().to_bytes().into()))
}

/// Why these ranks cannot use NCCL, and the rank that should say so.
fn objection(all: &[(Rank, Facts)], own_trouble: &str) -> Option<(Rank, String)> {
    let (leader, first) = all[0];
    if let Some(&(rank, _)) = all.iter().find(|(_, facts)| facts.version == 0) {
        return Some((rank, format!("rank {rank} cannot use NCCL: {own_trouble}")));
    }
    if let Some(&(rank, other)) = all.iter().find(|(_, facts)| facts.version != first.version) {
        let [ours, theirs] = [first, other].map(|facts| dotted(facts.version as i32));
        let reason = format!("rank {leader} has NCCL {ours}, but rank {rank} has {theirs}");
        return Some((leader, reason));
    }
    let mut users = HashMap::new();
    all.iter().find_map(|&(rank, facts)| {
        let first = facts.gpu.iter().find_map(|&name| users.insert((facts.host, name), rank))?;
        Some((leader, format!("ranks {first} and {rank} share a GPU")))
    })
}

async fn gather<T: Pod + Send>(
    call: &Call,
    group: &Group,
    own: T,
    givers: usize,
) -> Result<Vec<T>, Fault> {
    let own = Region::from_vec(vec![own]);
    let entries =
        header_allgather(call, group, &own, |rank| own.len() * usize::from(rank < givers)).await?;
    Ok((0..givers).flat_map(|rank| entries.entry(rank).to_vec()).collect())
}

async fn build(call: &Call, access: &Arc<Access>, attempt: u64) -> Result<Stage, Fault> {
    let (rank, connection) = (call.rank(), &access.gpu.connection);
    let view = |call: &Call| call.context().membership().view_numbered(view_of(attempt)).cloned();
    let members: Vec<_> = call.until(view).await.members().collect();
    let group = Group::of(call, members.clone());
    let library = connection.library();
    let version = library.as_ref().map_or(0, |nccl| nccl.version.into());
    let own = Facts { host: host(), gpu: access.gpu.context.names, version };
    let all: Vec<_> =
        members.iter().copied().zip(gather(call, &group, own, group.len).await?).collect();
    let nccl = match (objection(&all, library.as_ref().err().map_or("", |text| text)), library) {
        (None, Ok(nccl)) => nccl.clone(),
        (objection, _) => {
            if let Some((_, reason)) = objection.filter(|objection| objection.0 == rank) {
                tracing::warn!("all CUDA tensors travel through host memory, since {reason}");
            }
            return Ok(Stage::Off);
        }
    };
    if rank == 0 && attempt == 0 && nccl.is_known_to_hang() {
        tracing::warn!(
            "{nccl} has been reported to hang in the nonblocking mode that bluefog uses; if it \
             does, use another version or set BLUEFOG_OPS_ON_CPU=1"
        );
    }
    connection.advance(attempt, Stage::Connecting);
    let id = if group.index == 0 { nccl.unique_id() } else { Ok(UniqueId::zeroed()) };
    let id =
        Box::new(gather(call, &group, id.map_err(|reason| connection.fault(reason))?, 1).await?[0]);
    access.run(Work::Init { attempt, nccl: nccl.clone(), id, rank, members }).await?;
    tracing::info!("rank {rank} uses {nccl} on cuda:{}", access.gpu.device);
    Ok(Stage::Ready)
}

/// `None` if the current attempt has begun already.
pub(crate) fn connect(access: &Access) -> Option<Operation> {
    let (attempt, access) = (access.gpu.connection.begin(access.gpu.device)?, access.fork());
    let operation = Operation::new(Signature::new(Kind::ANY, None), move |call| async move {
        let (result, connection) = (build(&call, &access, attempt).await, &access.gpu.connection);
        match &result {
            Ok(stage) => connection.advance(attempt, *stage),
            // Such a rank will never take part.
            Err(Fault::Ended { .. } | Fault::Link { .. })
                if connection.stage() != Stage::Connecting =>
            {
                connection.advance(attempt, Stage::Off);
            }
            Err(fault) => connection.fail(attempt, fault),
        }
        result.map(|_| None)
    });
    Some(operation.in_background(Key::of_connection(attempt)))
}

/// Copies the input to the output by a NCCL send to oneself, in a job of one rank. No other call
/// uses NCCL there, so this is how a single GPU can show that NCCL works.
pub fn echo_by_nccl(operands: Operands) -> Operation {
    let (input, output) = into_tensors(operands);
    let is_plain = !input.region().is_scattered() && !output.region().is_scattered();
    Operation::new(Signature::new(Kind::Copy, Some(&input)), move |call| async move {
        let device = input.device().filter(|_| call.size() == 1 && is_plain);
        let device = device.ok_or_else(|| call.reject("this needs one rank, and a CUDA tensor"))?;
        let access = CudaCall::access_of(&call, device)?;
        let connection = &access.gpu.connection;
        connection.library().clone().map_err(|reason| connection.fault(reason))?;
        if let Some(attempt) = connection.begin(device) {
            let stage = build(&call, access, attempt).await;
            connection
                .advance(attempt, stage.inspect_err(|fault| connection.fail(attempt, fault))?);
        }
        let (sends, receives) =
            (vec![(0, input.into_region())], vec![(0, output.region().share())]);
        for group in NcclGroup::split(0, 1, sends, receives) {
            access.run(Work::Group { attempt: connection.attempt(), group, after: None }).await?;
        }
        Ok(Some(output))
    })
    .one_sided()
}
