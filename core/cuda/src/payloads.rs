//! The payloads of one exchange whose regions are on a GPU.
//!
//! The headers settle each edge's [`Route`]. The edges on NCCL form one group, the others are
//! staged through the host, and one kernel then sums all that has come.

use std::sync::Arc;

use bluefog_engine::wire::Via;
use bluefog_engine::{DevicePayloads, Edge, Fault, Peers, Sink, Sum};
use bluefog_tensor::{Alias, Region};
use parking_lot::Mutex;

use crate::driver::Space;
use crate::fallback::FallbackReason;
use crate::kernel::Plan;
use crate::launch_queue::LaunchQueue;
use crate::nccl::NcclGroup;
use crate::route::{NcclOffer, Route, digest_of_runs};
use crate::staging::Staging;
use crate::work::{Completion, GpuContext, Work};

/// One edge's route, and its memory on the GPU.
#[derive(Default)]
struct EdgeBuffers {
    route: Route,
    /// Where the received bytes go. For a term of the sum, `None` until there is room.
    target: Option<Region>,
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
    is_last: bool,
    /// Room for all terms, until it has been shared out among the edges.
    scratch: Option<Completion>,
    /// One for each edge.
    buffers: Vec<EdgeBuffers>,
    /// Edges that send the same bytes share one.
    downloads: Vec<Staging>,
    /// Whether it has made offers, and has yet to launch.
    has_offers: bool,
    group: Option<Completion>,
    kernel: Option<Completion>,
    has_withdrawn: bool,
}

impl DevicePayloads for CudaPayloads {
    fn open(&mut self, edges: &mut [Edge], sum: Option<Sum>, is_last: bool) {
        let terms = edges.iter().filter_map(Edge::weight).count();
        let room = sum.as_ref().filter(|_| terms > 0).map(|sum| terms * sum.own.padded_len());
        self.scratch = room.map(|len| self.gpu.submit(Work::Allocate(Space::Device, len)));
        let launches = &mut *self.launches.lock();
        let offer = self.attempt.and_then(|it| Some((it, launches.begin_step(self.id)?)));
        if offer.is_none() {
            launches.end_step(self.id, is_last);
        }
        for edge in edges {
            let target = match edge.incoming.as_ref().map(|incoming| &incoming.sink) {
                Some(Sink::Copy(target)) => Some(target.share()),
                _ => None,
            };
            let route = offer.map_or(Route::Staged, |(attempt, history)| {
                let sends = digest_of_runs(edge.outgoing.as_ref().map(|out| &out.data));
                let receives = digest_of_runs(target.as_ref().or(sum.as_ref().map(|it| &it.own)));
                Route::Offered(NcclOffer { attempt, history, sends, receives })
            });
            edge.via = route.via();
            self.buffers.push(EdgeBuffers { route, target, ..EdgeBuffers::default() });
        }
        (self.sum, self.is_last, self.has_offers) = (sum, is_last, offer.is_some());
    }

    fn on_header(&mut self, index: usize, edge: &mut Edge, theirs: &Via) {
        let (route, connection) = (&mut self.buffers[index].route, &self.gpu.access.gpu.connection);
        match std::mem::take(route) {
            _ if edge.is_done() => {}
            Route::Offered(ours) | Route::Revoking(ours) => match ours.obstacle(edge, theirs) {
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
                let obstacle = ours.obstacle(edge, theirs);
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
        self.sum.iter_mut().for_each(|sum| sum.own_weight += weight);
    }

    fn advance(
        &mut self,
        edges: &mut [Edge],
        has_failed: bool,
        peers: &mut Peers<'_>,
    ) -> Result<(), Fault> {
        if self.has_withdrawn {
            self.launches.lock().leave(self.id);
            return Ok(());
        }
        self.group.iter().chain(&self.kernel).try_for_each(|work| work.is_done().map(drop))?;
        self.share_out_scratch(edges)?;
        if self.has_offers {
            self.launch(edges, peers);
        }
        for (index, edge) in edges.iter_mut().enumerate() {
            if self.buffers[index].route.is_staged() {
                self.stage(index, edge, has_failed)?;
            }
        }
        if has_failed {
            self.buffers.iter_mut().for_each(|buffers| buffers.upload = None);
            self.sum.take_if(|_| self.scratch.is_none());
            return Ok(());
        }
        if self.has_moved(edges) {
            self.submit_sum(edges);
        }
        if let Some(kernel) = self.kernel.as_ref().filter(|_| self.is_last) {
            self.gpu.access.set_fence(kernel);
        }
        Ok(())
    }

    fn is_summing(&self) -> bool {
        self.kernel.is_some()
    }

    fn has_ended(&self) -> bool {
        let is_done = |work: &Completion| work.is_done() == Ok(true);
        !self.gpu.access.is_working()
            && (self.has_withdrawn
                || !self.has_offers
                    && self.scratch.is_none()
                    && self.sum.is_none()
                    && self.uploads().all(Staging::is_done)
                    && self.group.iter().chain(&self.kernel).all(is_done))
    }

    /// If a peer may count on us, its transfer would wait for ever, or be matched with our next one.
    /// So the communicator must then end too.
    fn withdraw(&mut self, edges: &[Edge], fault: &Fault) {
        let is_owed = self.is_promised(edges) || self.buffers.iter().any(|it| it.route.is_nccl());
        let has_paid = self.group.as_ref().is_some_and(|group| group.is_done() == Ok(true));
        if let Some(attempt) = self.attempt.filter(|_| is_owed && !has_paid) {
            self.gpu.access.gpu.connection.fail(attempt, fault);
        }
        self.has_withdrawn = true;
    }
}

impl CudaPayloads {
    pub fn new(
        gpu: GpuContext,
        attempt: Option<u64>,
        id: u64,
        launches: Arc<Mutex<LaunchQueue>>,
    ) -> Self {
        Self {
            gpu,
            attempt,
            id,
            launches,
            sum: None,
            is_last: false,
            scratch: None,
            buffers: Vec::new(),
            downloads: Vec::new(),
            has_offers: false,
            group: None,
            kernel: None,
            has_withdrawn: false,
        }
    }

    fn is_promised(&self, edges: &[Edge]) -> bool {
        self.buffers.iter().zip(edges).any(|(buffers, edge)| buffers.route.is_promised(edge))
    }

    fn uploads(&self) -> impl Iterator<Item = &Staging> {
        self.buffers.iter().filter_map(|buffers| buffers.upload.as_ref())
    }

    fn share_out_scratch(&mut self, edges: &[Edge]) -> Result<(), Fault> {
        let (Some(allocation), Some(sum)) = (&self.scratch, &self.sum) else { return Ok(()) };
        let Some(scratch) = allocation.region()? else { return Ok(()) };
        let room = sum.own.padded_len();
        let terms = self.buffers.iter_mut().zip(edges).filter(|(_, e)| e.weight().is_some());
        for (index, (buffers, _)) in terms.enumerate() {
            buffers.target =
                Some(scratch.slice(index * room..(index + 1) * room).cut_like(&sum.own));
        }
        self.scratch = None;
        Ok(())
    }

    /// Launches the group, once no further edge can become part of it and it is first in the queue.
    fn launch(&mut self, edges: &[Edge], peers: &mut Peers<'_>) {
        let launches = &mut *self.launches.lock();
        if launches.is_overdue(self.id) {
            for (buffers, edge) in self.buffers.iter_mut().zip(edges) {
                if let (Route::Offered(offer), true) = (buffers.route, edge.is_unanswered()) {
                    buffers.route = Route::Revoking(offer);
                    peers.revoke_offer(edge);
                }
            }
        }
        let has_group = self.buffers.iter().any(|buffers| buffers.route.is_nccl());
        let must_wait = has_group && (self.scratch.is_some() || !launches.is_first(self.id));
        if must_wait || self.is_promised(edges) {
            return;
        }
        if let Some(attempt) = self.attempt.filter(|_| has_group) {
            let mut group = NcclGroup::default();
            for (buffers, edge) in self.buffers.iter().zip(edges).filter(|it| it.0.route.is_nccl())
            {
                if let Some(out) = &edge.outgoing {
                    peers.stats(edge.peer).sent += out.data.len() as u64;
                    group.sends.push((edge.peer, out.data.share()));
                }
                if let Some(target) = &buffers.target {
                    peers.stats(edge.peer).received += target.len() as u64;
                    group.receives.push((edge.peer, target.share()));
                }
            }
            self.group = Some(self.gpu.submit(Work::Group { attempt, group }));
        }
        self.has_offers = false;
        launches.end_step(self.id, self.is_last);
    }

    fn stage(&mut self, index: usize, edge: &mut Edge, has_failed: bool) -> Result<(), Fault> {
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
        match (&mut edge.incoming, &buffers.target) {
            (Some(incoming), _) if has_failed => incoming.chunks.clear(),
            (Some(incoming), Some(target)) => {
                let upload = || Staging::new(gpu, target.share());
                buffers.upload.get_or_insert_with(upload).upload(gpu, incoming)?;
            }
            _ => {}
        }
        Ok(())
    }

    /// Whether the group has been submitted, and all other payloads are where they belong.
    fn has_moved(&self, edges: &[Edge]) -> bool {
        let downloads = self.buffers.iter().filter_map(|it| self.downloads.get(it.download?));
        !self.has_offers
            && self.scratch.is_none()
            && edges.iter().all(Edge::is_done)
            && self.uploads().chain(downloads).all(Staging::is_done)
    }

    fn submit_sum(&mut self, edges: &[Edge]) {
        let Some(Sum { dtype, own, own_weight, output }) = self.sum.take() else { return };
        let term = |(edge, buffers): (&Edge, &EdgeBuffers)| {
            Some((buffers.target.as_ref()?.share(), edge.weight()?))
        };
        let mut terms: Vec<_> = edges.iter().zip(&self.buffers).filter_map(term).collect();
        let rank = self.gpu.access.gpu.connection.context.rank;
        let position =
            edges.iter().filter(|edge| edge.peer < rank).filter_map(Edge::weight).count();
        terms.insert(position, (own, own_weight));
        let (plan, after) = (Plan::new(dtype, terms, position, output), self.group.clone());
        self.kernel = Some(self.gpu.submit(Work::Mix { plan, after }));
    }
}
