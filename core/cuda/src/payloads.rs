//! The payloads of one exchange whose regions are on a GPU.
//!
//! The headers settle each edge's [`Route`]. The edges on NCCL are launched together, the others are
//! staged through the host, and one kernel then sums all that has come.

use std::sync::Arc;

use bluefog_engine::wire::Via;
use bluefog_engine::{DevicePayloads, DeviceWork, Edge, Fault, Next, Peers, Rank, Sink, Sum};
use bluefog_tensor::{Alias, Region};
use parking_lot::Mutex;

use crate::driver::Space;
use crate::fallback::FallbackReason;
use crate::kernel::Plan;
use crate::launch_queue::LaunchQueue;
use crate::route::{NcclOffer, Route};
use crate::staging::Staging;
use crate::transfers::{Inbox, Transfers};
use crate::work::{Completion, GpuContext, Sequence, Work};

/// One edge's route, and its memory on the GPU.
#[derive(Default)]
struct EdgeBuffers {
    route: Route,
    /// Where its term of the sum arrives, once there is room.
    term: Option<Region>,
    /// That room, if the term is staged.
    allocation: Option<Completion>,
    /// An index of `CudaPayloads::downloads`.
    download: Option<usize>,
    upload: Option<Staging>,
}

pub(crate) struct CudaPayloads {
    gpu: GpuContext,
    /// The communicator, if the exchange can use one.
    attempt: Option<u64>,
    /// The call's id in `launches`.
    id: u64,
    launches: Arc<Mutex<LaunchQueue>>,
    /// Until its kernel is submitted, or the result given up.
    sum: Option<Sum>,
    substitutes: Vec<(Rank, Region)>,
    next: Next,
    /// One for each edge.
    buffers: Vec<EdgeBuffers>,
    /// Edges that send the same bytes share one.
    downloads: Vec<Staging>,
    /// For the edges on NCCL, and whether it is the workspace.
    scratch: Option<(Completion, bool)>,
    /// The first `inherited` pieces are those of the call's earlier exchanges.
    work: Sequence,
    inherited: usize,
    /// Where it leaves `work` if it ends before that has.
    ahead: Arc<Mutex<Sequence>>,
    stage: Stage,
    /// Whether the operation will write the target of an edge that has dropped out.
    has_gap: bool,
}

#[derive(PartialEq)]
enum Stage {
    /// It has made offers, and has yet to launch.
    Offering,
    /// Staged edges may still be moving.
    Launched,
    /// All its work has been submitted. The flag says whether that includes a sum.
    Submitted(bool),
    /// The next exchange has taken over that work.
    Ahead,
    Withdrawn,
}

impl DevicePayloads for CudaPayloads {
    fn open(&mut self, edges: &mut [Edge], work: DeviceWork) {
        DeviceWork { sum: self.sum, substitutes: self.substitutes, next: self.next } = work;
        let launches = &mut *self.launches.lock();
        let offer = |attempt| Some(NcclOffer { attempt, history: launches.begin_step(self.id)? });
        let route = self.attempt.and_then(offer).map_or(Route::Staged, Route::Offered);
        match route {
            Route::Staged => launches.end_step(self.id, self.next == Next::Nothing),
            _ => self.stage = Stage::Offering,
        }
        for edge in edges {
            edge.via = route.via();
            self.buffers.push(EdgeBuffers { route, ..EdgeBuffers::default() });
        }
    }

    fn on_header(&mut self, index: usize, edge: &mut Edge, theirs: &Via) {
        let (route, connection) = (&mut self.buffers[index].route, &self.gpu.access.gpu.connection);
        match std::mem::take(route) {
            _ if edge.is_done() => {}
            Route::Offered(ours) | Route::Revoking(ours) => match ours.obstacle(theirs) {
                Some(reason) => connection.log_fallback(reason),
                None => {
                    // The host's link has nothing more to do.
                    edge.outgoing.iter_mut().for_each(|out| out.sent = out.data.len());
                    edge.incoming.iter_mut().for_each(|incoming| incoming.received = incoming.len);
                    *route = Route::Nccl;
                    self.launches.lock().owe(self.id);
                }
            },
            Route::Revoked(ours) => {
                let obstacle = ours.obstacle(theirs);
                self.launches.lock().adapt_patience(obstacle.is_none());
                connection.log_fallback(obstacle.unwrap_or(FallbackReason::LatePeer));
            }
            _ => {}
        }
    }

    fn on_offer_revoked(&mut self, index: usize) {
        if let Route::Revoking(offer) = self.buffers[index].route {
            self.buffers[index].route = Route::Revoked(offer);
        }
    }

    fn drop_edge(&mut self, index: usize, weight: f64) {
        let route = self.buffers[index].route;
        self.buffers[index] = EdgeBuffers { route, ..EdgeBuffers::default() };
        match &mut self.sum {
            Some(sum) => sum.own_weight += weight,
            None => self.has_gap = true,
        }
    }

    fn advance(
        &mut self,
        edges: &mut [Edge],
        has_failed: bool,
        peers: &mut Peers<'_>,
    ) -> Result<(), Fault> {
        if self.stage == Stage::Withdrawn {
            self.launches.lock().leave(self.id);
            return Ok(());
        }
        self.work.is_done()?;
        // The copies to and from the host have streams of their own.
        if self.work.all[..self.inherited].iter().all(|work| work.poll().is_ready()) {
            for (index, edge) in edges.iter_mut().enumerate() {
                if self.buffers[index].route.is_staged() {
                    self.move_staged(index, edge, has_failed)?;
                }
            }
        }
        if has_failed {
            self.buffers.iter_mut().for_each(|buffers| buffers.upload = None);
            self.sum = None;
        }
        let has_staged = has_failed || self.has_staged(edges);
        if self.stage == Stage::Offering {
            self.launch(edges, has_failed, has_staged, peers)?;
        }
        if self.stage == Stage::Launched && has_staged {
            self.stage = Stage::Submitted(self.sum.is_some());
            self.submit_sum(edges);
        }
        let is_whole = matches!(self.stage, Stage::Submitted(_)) && !has_failed && !self.has_gap;
        // Work that was refused has ended, so a failure shows here or in the next exchange.
        match (self.next, self.work.all.last().filter(|last| is_whole && last.is_queued())) {
            (Next::Nothing, Some(last)) => {
                self.work.is_done().map(|_| self.gpu.access.set_fence(last))?
            }
            (Next::Exchange, Some(_)) => {
                self.work.is_done()?;
                *self.ahead.lock() = std::mem::take(&mut self.work);
                (self.stage, self.inherited) = (Stage::Ahead, 0);
            }
            _ => {}
        }
        Ok(())
    }

    fn is_summing(&self) -> bool {
        matches!(self.stage, Stage::Submitted(true) | Stage::Ahead)
    }

    fn has_ended(&self) -> bool {
        match self.stage {
            Stage::Offering | Stage::Launched => false,
            Stage::Submitted(_) => !self.gpu.access.is_working() && self.work.is_done() == Ok(true),
            Stage::Ahead => true,
            Stage::Withdrawn => !self.gpu.access.is_working(),
        }
    }

    /// If a peer may count on us, its transfer would wait for ever, or be matched with our next one.
    /// So the communicator must then end too.
    fn withdraw(&mut self, edges: &[Edge], fault: &Fault) {
        let is_owed =
            self.stage == Stage::Offering && (self.is_promised(edges) || self.uses_nccl());
        let is_running = self.work.group.as_ref().is_some_and(|it| it.is_done() != Ok(true));
        if let Some(attempt) = self.attempt.or(self.work.attempt).filter(|_| is_owed || is_running)
        {
            self.gpu.access.gpu.connection.fail(attempt, fault);
        }
        self.stage = Stage::Withdrawn;
    }
}

impl CudaPayloads {
    pub fn new(
        gpu: GpuContext,
        attempt: Option<u64>,
        id: u64,
        launches: Arc<Mutex<LaunchQueue>>,
        ahead: Arc<Mutex<Sequence>>,
    ) -> Self {
        let work = std::mem::take(&mut *ahead.lock());
        Self {
            gpu,
            attempt,
            id,
            launches,
            sum: None,
            substitutes: Vec::new(),
            next: Next::Anything,
            buffers: Vec::new(),
            downloads: Vec::new(),
            scratch: None,
            inherited: work.all.len(),
            work,
            ahead,
            stage: Stage::Launched,
            has_gap: false,
        }
    }

    fn is_promised(&self, edges: &[Edge]) -> bool {
        self.buffers.iter().zip(edges).any(|(buffers, edge)| buffers.route.is_promised(edge))
    }

    fn uses_nccl(&self) -> bool {
        self.buffers.iter().any(|buffers| buffers.route.is_nccl())
    }

    /// Launches the edges on NCCL, once no further edge can be one and the call is first in the
    /// queue. If the sum can follow at once, they need no memory but the workspace.
    fn launch(
        &mut self,
        edges: &[Edge],
        has_failed: bool,
        sums_at_once: bool,
        peers: &mut Peers<'_>,
    ) -> Result<(), Fault> {
        let launches = &mut *self.launches.lock();
        if launches.is_overdue(self.id) {
            for (buffers, edge) in self.buffers.iter_mut().zip(edges) {
                if let (Route::Offered(offer), true) = (buffers.route, edge.is_unanswered()) {
                    buffers.route = Route::Revoking(offer);
                    peers.revoke_offer(edge);
                }
            }
        }
        if self.is_promised(edges) || self.uses_nccl() && !launches.is_first(self.id) {
            return Ok(());
        }
        if let Some(attempt) = self.attempt.filter(|_| self.uses_nccl()) {
            let (transfers, gpu) = (self.transfers(edges), &self.gpu);
            let len = transfers.scratch_len();
            let (allocation, is_workspace) =
                self.scratch.get_or_insert_with(|| match sums_at_once {
                    true => (gpu.workspace(len), true),
                    false => (gpu.submit(Work::Allocate(Space::Device, len)), false),
                });
            let Some(scratch) = allocation.region()? else { return Ok(()) };
            if *is_workspace {
                gpu.access.gpu.pool.set_workspace(&scratch);
            }
            let mut terms =
                transfers.launch(gpu, attempt, &scratch, !has_failed, &mut self.work).into_iter();
            for (buffers, edge) in
                self.buffers.iter_mut().zip(edges).filter(|it| it.0.route.is_nccl())
            {
                let stats = peers.stats(edge.peer);
                stats.sent += edge.outgoing.as_ref().map_or(0, |out| out.sent as u64);
                stats.received += edge.incoming.as_ref().map_or(0, |it| it.len as u64);
                buffers.term = edge.weight().and_then(|_| terms.next());
            }
        }
        (self.stage, self.scratch) = (Stage::Launched, None);
        launches.end_step(self.id, self.next == Next::Nothing);
        Ok(())
    }

    fn transfers(&self, edges: &[Edge]) -> Transfers {
        let mut transfers = Transfers::default();
        for (_, edge) in self.buffers.iter().zip(edges).filter(|it| it.0.route.is_nccl()) {
            transfers.sends.extend(edge.outgoing.iter().map(|out| (edge.peer, out.data.share())));
            let Some(incoming) = &edge.incoming else { continue };
            let inbox = match &incoming.sink {
                Sink::Term(_) => Inbox::Term(incoming.len),
                Sink::Copy(target) => {
                    let substitute = self.substitutes.iter().find(|it| it.0 == edge.peer);
                    Inbox::Copy {
                        target: target.share(),
                        substitute: substitute.map(|it| it.1.share()),
                    }
                }
            };
            transfers.receives.push((edge.peer, inbox));
        }
        transfers
    }

    fn move_staged(
        &mut self,
        index: usize,
        edge: &mut Edge,
        has_failed: bool,
    ) -> Result<(), Fault> {
        let (gpu, buffers, downloads) = (&self.gpu, &mut self.buffers[index], &mut self.downloads);
        if let Some(out) = edge.outgoing.as_mut().filter(|out| out.readable < out.data.len()) {
            let download = *buffers.download.get_or_insert_with(|| {
                let shared = downloads.iter().position(|other| other.device.coincides(&out.data));
                shared.unwrap_or_else(|| {
                    downloads.push(Staging::new(gpu, out.data.share()));
                    downloads.len() - 1
                })
            });
            downloads[download].download(gpu, out)?;
        }
        let Some(incoming) = &mut edge.incoming else { return Ok(()) };
        let target = match &incoming.sink {
            _ if has_failed => {
                incoming.chunks.clear();
                None
            }
            Sink::Copy(target) => Some(target.share()),
            Sink::Term(_) => {
                let allocate = || gpu.submit(Work::Allocate(Space::Device, incoming.len));
                let block = buffers.allocation.get_or_insert_with(allocate).region()?;
                buffers.term = block.map(|block| block.slice(0..incoming.len));
                buffers.term.as_ref().map(Region::share)
            }
        };
        let Some(target) = target else { return Ok(()) };
        buffers.upload.get_or_insert_with(|| Staging::new(gpu, target)).upload(gpu, incoming)
    }

    /// Whether all payloads that are not on NCCL are where they belong.
    fn has_staged(&self, edges: &[Edge]) -> bool {
        self.buffers.iter().zip(edges).all(|(buffers, edge)| {
            let must_upload = buffers.route.is_staged() && edge.incoming.is_some();
            edge.is_done()
                && buffers.download.is_none_or(|index| self.downloads[index].is_done())
                && (!must_upload || buffers.upload.as_ref().is_some_and(Staging::is_done))
        })
    }

    fn submit_sum(&mut self, edges: &[Edge]) {
        let Some(Sum { dtype, own, own_weight, output }) = self.sum.take() else { return };
        // The kernel takes the regions, so that their memory is free as soon as it has run.
        let term = |(edge, buffers): (&Edge, &mut EdgeBuffers)| {
            Some((buffers.term.take()?, edge.weight()?))
        };
        let mut terms: Vec<_> = edges.iter().zip(&mut self.buffers).filter_map(term).collect();
        let rank = self.gpu.access.gpu.connection.context.rank;
        let position =
            edges.iter().filter(|edge| edge.peer < rank).filter_map(Edge::weight).count();
        terms.insert(position, (own.share(), own_weight));
        self.work.run(&self.gpu, Plan::mix(dtype, terms, own, output));
    }
}
