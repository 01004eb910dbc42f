//! Requests to other nodes, for openraft and for the node itself.

use std::future::Future;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bluefog_membership::Incarnation;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::v2::RaftNetworkV2;
use openraft::network::{Backoff, RPCOption, RaftNetworkFactory};
use openraft::raft::{
    AppendEntriesRequest, AppendResult, SnapshotResponse, StreamAppendResult,
    TransferLeaderRequest, TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::VoteOf;
use openraft::{EmptyNode, OptionalSend};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use crate::messages::{RaftRequest, Request};
use crate::raft::{Era, Types};
use crate::sockets::Sockets;
use crate::store::{Data, Snapshot};

/// How long a reply may take.
pub(crate) const REPLY: Duration = Duration::from_secs(3);
/// How soon openraft tries again to reach a node.
const RETRY: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(crate) struct Network(pub Arc<Mutex<Sockets>>);

impl Network {
    /// `None` if no reply comes.
    pub async fn call<T: DeserializeOwned>(
        &self,
        peer: Incarnation,
        request: Request,
    ) -> Option<T> {
        let reply = self.0.lock().call(peer, request);
        serde_json::from_value(tokio::time::timeout(REPLY, reply).await.ok()?.ok()?).ok()
    }
}

/// The way to one node, for the Raft of one era.
#[derive(Clone)]
pub(crate) struct Route {
    pub network: Network,
    pub era: Era,
    pub peer: Incarnation,
}

impl Route {
    async fn call<T: DeserializeOwned>(
        &self,
        request: RaftRequest,
    ) -> Result<T, Unreachable<Types>> {
        let reply: Option<Option<T>> =
            self.network.call(self.peer, Request::Raft(self.era, request)).await;
        reply.flatten().ok_or_else(|| Unreachable::new(&io::Error::other("no reply")))
    }
}

impl RaftNetworkFactory<Types> for Route {
    type Network = Self;

    async fn new_client(&mut self, peer: Incarnation, _: &EmptyNode) -> Self {
        Self { peer, ..self.clone() }
    }
}

impl RaftNetworkV2<Types> for Route {
    type SnapshotData = Data;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendResult<Types>, RPCError<Types>> {
        let result: StreamAppendResult<Types> = self.call(RaftRequest::Append(request)).await?;
        Ok(result.map_err(Into::into))
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.call(RaftRequest::Vote(request)).await?)
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.call(RaftRequest::PreVote(request)).await?)
    }

    async fn full_snapshot(
        &mut self,
        vote: VoteOf<Types>,
        Snapshot { meta, snapshot }: Snapshot,
        _cancel: impl Future<Output = ReplicationClosed> + OptionalSend + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        Ok(self.call(RaftRequest::Snapshot(vote, meta, snapshot)).await?)
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        Ok(self.call(RaftRequest::TransferLeader(request)).await?)
    }

    fn backoff(&self) -> Option<Backoff> {
        Some(Backoff::new(std::iter::repeat(RETRY)))
    }
}
