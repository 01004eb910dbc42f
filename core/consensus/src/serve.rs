//! Answers the requests of other nodes and of clients.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bluefog_membership::{Address, Command, Incarnation};
use openraft::raft::StreamAppendResult;
use serde_json::{Value, json};

use crate::messages::{RaftRequest, Refusal, Request, Status, Welcome};
use crate::network::REPLY;
use crate::raft::{Era, Types};
use crate::shared::Shared;
use crate::store::Snapshot;
use crate::{liveness, recovery};

/// The pause between two attempts to reserve a newcomer's rank.
const RETRY: Duration = Duration::from_millis(10);

/// `from` is `None` for a client.
pub(crate) async fn serve(
    shared: &Arc<Shared>,
    from: Option<Incarnation>,
    request: Request,
) -> Value {
    match (request, from) {
        (Request::Raft(era, request), _) => {
            serve_raft(shared, era, request).await.unwrap_or_default()
        }
        (Request::Propose(command), _) => json!(shared.write(command).await),
        (Request::Ping { version, progress, deaths }, Some(from)) => {
            json!(liveness::on_ping(shared, from, version, progress, deaths))
        }
        (Request::Seal { era, deaths }, Some(from)) => {
            json!(recovery::seal(shared, from, era, deaths).await)
        }
        (Request::Join { incarnation, address, dialled }, _) => {
            json!(reserve(shared, incarnation, address, dialled).await)
        }
        (Request::Briefing, _) => json!(shared.lock().briefing),
        (Request::Status, from) => json!(status(shared, from.is_none()).await),
        (Request::Ping { .. } | Request::Seal { .. }, None) => Value::Null,
    }
}

/// A request of a later era makes this node join that.
async fn serve_raft(shared: &Arc<Shared>, era: Era, request: RaftRequest) -> Option<Value> {
    let raft = {
        let _changing = shared.changing_era.lock().await;
        let (ours, raft, sealed_by) = {
            let knowledge = shared.lock();
            (knowledge.era, knowledge.raft.clone(), knowledge.sealed_by)
        };
        match era.number > ours.number && sealed_by.is_none_or(|it| it == era.founder) {
            true => shared.start_raft(era).await,
            false => raft.filter(|_| era == ours)?,
        }
    };
    Some(match request {
        RaftRequest::Append(request) => {
            let result: StreamAppendResult<Types> =
                raft.append_entries(request).await.ok()?.map_err(Into::into);
            json!(result)
        }
        RaftRequest::PreVote(request) => json!(raft.pre_vote(request).await.ok()?),
        RaftRequest::Vote(request) => json!(raft.vote(request).await.ok()?),
        RaftRequest::Snapshot(vote, meta, snapshot) => {
            json!(raft.install_full_snapshot(vote, Snapshot { meta, snapshot }).await.ok()?)
        }
        RaftRequest::TransferLeader(request) => {
            json!(raft.handle_transfer_leader(request).await.ok()?)
        }
    })
}

async fn reserve(
    shared: &Shared,
    by: Incarnation,
    address: Address,
    dialled: IpAddr,
) -> Result<Welcome, Refusal> {
    let start = Instant::now();
    while start.elapsed() < REPLY {
        let state = shared.lock().state.clone();
        if state.process(by).is_some() {
            return Ok(Welcome { state, link_secret: shared.link_secret });
        }
        Refusal::of(&state, 1).map_or(Ok(()), Err)?;
        let (address, contact, departures) = (address.clone(), shared.own, state.departures);
        shared.propose(Command::Reserve { by, address, contact, dialled, departures }).await;
        tokio::time::sleep(RETRY).await;
    }
    Err(Refusal::NoMajority)
}

/// Only voters hear from every process, so with `may_ask` the leader's is preferred.
async fn status(shared: &Shared, may_ask: bool) -> Status {
    let leader = shared.lock().leader().filter(|&it| it != shared.own && may_ask);
    if let Some(leader) = leader
        && let Ok(Some(status)) =
            tokio::time::timeout(REPLY / 3, shared.network.call(leader, Request::Status)).await
    {
        return status;
    }
    let knowledge = shared.lock();
    let heard = knowledge.heard.iter().filter_map(|(&it, (_, progress))| Some((it, (*progress)?)));
    Status {
        state: knowledge.state.clone(),
        progress: heard.chain([(shared.own, knowledge.progress)]).collect(),
        voters: knowledge.voters().into_iter().collect(),
        has_majority: knowledge.confirmed.elapsed() < shared.times.lease,
    }
}
