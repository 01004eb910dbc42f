//! How the ranks decide on NCCL, and build its communicator. It runs in the background, from each
//! rank's first call that could use NCCL.

use std::collections::HashMap;
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use xxhash_rust::xxh3::xxh3_64;

use super::Operands;
use super::group::Group;
use super::roll_call::roll_call;
use crate::engine::Call;
use crate::gpu::{self, Access, Stage, UniqueId, Work, dotted, view_of};
use crate::wire::Key;
use crate::{Fault, Kind, Operation, Rank, Region, Signature};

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
        return Some((
            leader,
            format!("rank {leader} has NCCL {ours}, but rank {rank} has {theirs}"),
        ));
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
    let roll = roll_call(call, group, &own, |rank| own.len() * usize::from(rank < givers)).await?;
    Ok((0..givers).flat_map(|rank| roll.entry(rank).to_vec()).collect())
}

async fn join(call: &Call, access: &Arc<Access>, attempt: u64) -> Result<Stage, Fault> {
    let (rank, connection) = (call.rank(), &access.gpu.connection);
    let view = |call: &Call| call.place().roster.lock().view_numbered(view_of(attempt)).cloned();
    let members: Vec<_> = call.until(view).await.members().collect();
    let group = Group::of(call, members.clone());
    let library = connection.library();
    let version = library.as_ref().map_or(0, |nccl| nccl.version.into());
    let own = Facts { host: host(), gpu: access.gpu.names(), version };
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
    connection.advance(attempt, Stage::Joining);
    let id = if group.index == 0 { nccl.unique_id() } else { Ok(UniqueId::zeroed()) };
    let id =
        Box::new(gather(call, &group, id.map_err(|reason| connection.fault(reason))?, 1).await?[0]);
    call.work(access, Work::Join { attempt, nccl: nccl.clone(), id, rank, members }).await?;
    tracing::info!("rank {rank} uses {nccl} on cuda:{}", access.gpu.device);
    Ok(Stage::Ready)
}

/// `None` if the current attempt has begun already.
pub(crate) fn connect(access: &Access) -> Option<Operation> {
    let (attempt, access) = (access.gpu.connection.begin(access.gpu.device)?, access.fork());
    let operation = Operation::new(Signature::new(Kind::ANY, None), move |call| async move {
        let (result, connection) = (join(&call, &access, attempt).await, &access.gpu.connection);
        match &result {
            Ok(stage) => connection.advance(attempt, *stage),
            // Such a rank will never take part.
            Err(Fault::Ended { .. } | Fault::Link { .. })
                if connection.stage() != Stage::Joining =>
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
    Operation::new(operands.signature(Kind::Copy), |call| async move {
        let Operands { input, output } = operands;
        let device = input.device().filter(|_| call.size() == 1);
        let device = device.ok_or_else(|| call.refuse("this needs one rank, and a CUDA tensor"))?;
        let (access, connection) = (call.access(device)?, &call.place().gpus.connection);
        connection.library().clone().map_err(|reason| connection.fault(reason))?;
        if let Some(attempt) = connection.begin(device) {
            let stage = join(&call, access, attempt).await;
            connection
                .advance(attempt, stage.inspect_err(|fault| connection.fail(attempt, fault))?);
        }
        let (sends, receives) = (vec![(0, input.region)], vec![(0, output.region.share())]);
        let (attempt, group) = (connection.attempt(), gpu::Group { sends, receives });
        call.work(access, Work::Group { attempt, group }).await?;
        Ok(Some(output))
    })
    .one_sided()
}
