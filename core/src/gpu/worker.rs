//! The one thread that gives a device its work and watches it end.
//!
//! The driver and NCCL may block, and the engine must go on answering peers meanwhile. The thread
//! itself only polls, so that it can always abort a communicator.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Poll;
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};

use super::driver::{Context, Current, OwnStream};
use super::kernel::Kernels;
use super::member::Member;
use super::stock::{Marker, Stock};
use super::work::{Order, Stage};
use super::{Connection, Plan, Receipt, Result, Space, Stream, Work};
use crate::{Fault, Region};

/// How long the thread yields after the last news, and its longest sleep while work is running.
const EAGER: Duration = Duration::from_micros(100);
const LONGEST_NAP: Duration = Duration::from_micros(500);
/// Even an idle rank must abort in time, since its peers' aborts may wait for that.
const IDLE_NAP: Duration = Duration::from_millis(100);

/// The lane of NCCL and the kernels. Copies to and from the host have one each.
const MAIN: usize = 0;
const DOWN: usize = 1;
const UP: usize = 2;

/// Work on a stream. It keeps its memory until the stream has passed `end`.
struct Running {
    order: Order,
    end: Arc<Marker>,
    /// A kernel's plan, in pinned memory and on the device.
    tables: Vec<Region>,
    fault: Option<Fault>,
}

struct Lane {
    stream: OwnStream,
    waiting: VecDeque<Order>,
    running: VecDeque<Running>,
}

pub(super) struct Worker {
    member: Member,
    lanes: Vec<Lane>,
    kernels: Kernels,
    stock: Arc<Stock>,
    connection: Arc<Connection>,
    current: Current,
}

impl Worker {
    /// Returns once the kernels are loaded. The thread ends when the sender is dropped.
    pub fn spawn(
        context: Arc<Context>,
        stock: Arc<Stock>,
        connection: Arc<Connection>,
    ) -> Result<Sender<Order>> {
        let (sender, orders) = crossbeam_channel::unbounded();
        let (report, reported) = crossbeam_channel::bounded(1);
        let body = move || match Self::new(&context, stock, connection) {
            Ok(worker) => report.send(Ok(sender)).map(|()| worker.serve(&orders)),
            Err(reason) => report.send(Err(reason)),
        };
        let thread = thread::Builder::new().name("bluefog-gpu".into()).spawn(body);
        thread.map_err(|error| format!("cannot start a thread: {error}"))?;
        reported.recv().map_err(|error| error.to_string())?
    }

    fn new(context: &Arc<Context>, stock: Arc<Stock>, connection: Arc<Connection>) -> Result<Self> {
        let current = context.enter()?;
        current.ignore_captures()?;
        let lane = |_| {
            let (waiting, running) = Default::default();
            Ok(Lane { stream: current.new_stream()?, waiting, running })
        };
        Ok(Self {
            member: Member::new(connection.clone()),
            lanes: [MAIN, DOWN, UP].into_iter().map(lane).collect::<Result<_>>()?,
            kernels: Kernels::load(&current)?,
            stock,
            connection,
            current,
        })
    }

    fn serve(mut self, orders: &Receiver<Order>) {
        let mut last_news = Instant::now();
        loop {
            let is_idle = self.lanes.iter().all(|l| l.waiting.is_empty() && l.running.is_empty());
            let next = match last_news.elapsed() {
                quiet if quiet < EAGER => {
                    thread::yield_now();
                    orders.recv_timeout(Duration::ZERO)
                }
                _ if is_idle && !self.member.may_be_running() => {
                    self.stock.trim();
                    orders.recv_timeout(IDLE_NAP)
                }
                quiet => orders.recv_timeout((quiet / 8).min(LONGEST_NAP)),
            };
            // Every order holds the sender, through its GPU, so none is left here.
            if let Err(RecvTimeoutError::Disconnected) = next {
                return;
            }
            for order in next.into_iter().chain(orders.try_iter()) {
                self.lanes[lane_of(&order.work)].waiting.push_back(order);
            }
            self.watch_nccl();
            let mut has_news = false;
            for lane in [MAIN, DOWN, UP] {
                has_news |= self.reap(lane) | self.issue(lane);
            }
            if has_news {
                self.connection.ring();
                last_news = Instant::now();
            }
        }
    }

    /// Ends the work that its stream has passed.
    fn reap(&mut self, lane: usize) -> bool {
        let mut has_news = false;
        while let Some(running) = self.lanes[lane].running.pop_front() {
            let is_complete = self.current.is_complete(running.end.event());
            if is_complete == Ok(false) {
                self.lanes[lane].running.push_front(running);
                break;
            }
            let Running { order, tables, fault, .. } = running;
            self.member.note_end(&order.work);
            match is_complete {
                Ok(_) => order.end(fault.map_or(Ok(None), Err)),
                Err(reason) => self.lose(order, tables, self.connection.fault(reason)),
            }
            has_news = true;
        }
        has_news
    }

    /// Fails work of which it is unknown whether it has ended. Its memory is never reused.
    fn lose(&mut self, mut order: Order, tables: Vec<Region>, fault: Fault) {
        self.member.note_failure(&order.work, &fault);
        let work = std::mem::replace(&mut order.work, Work::Allocate(Space::Device, 0));
        std::mem::forget((work, tables));
        order.end(Err(fault));
    }

    /// Once the communicator has failed, no unfinished group counts, nor any sum of what it brings.
    fn watch_nccl(&mut self) {
        let Some(fault) = self.member.watch() else { return };
        for running in &mut self.lanes[MAIN].running {
            match &running.order.work {
                Work::Group { .. } => {}
                Work::Mix { after: Some(group), .. } if group.is_done() != Ok(true) => {
                    // The plan is uploaded behind the group, so this is in time for the kernel.
                    let void = |table: &Region| table.slice(0..Plan::VOID.len()).write(&Plan::VOID);
                    running.tables.iter().take(1).for_each(void);
                }
                _ => continue,
            }
            running.fault.get_or_insert_with(|| fault.clone());
        }
    }

    /// Puts waiting work on the lane's stream, in order.
    fn issue(&mut self, lane: usize) -> bool {
        let (stream, mut has_news) = (self.lanes[lane].stream.get(), false);
        while let Some(order) = self.lanes[lane].waiting.pop_front() {
            let mut regions = Vec::new();
            let Poll::Ready(result) = self.begin(&order, stream, &mut regions) else {
                self.lanes[lane].waiting.push_front(order);
                break;
            };
            has_news = true;
            if let Err(fault) = &result {
                self.member.note_failure(&order.work, fault);
            }
            if matches!(order.work, Work::Allocate(..) | Work::Join { .. }) {
                order.end(result.map(|()| regions.pop()));
                continue;
            }
            // Even work that failed may have left a part of itself on the stream.
            match self.stock.mark(&self.current, stream) {
                Ok(end) => {
                    if result.is_ok() {
                        *order.receipt.0.lock() = Stage::Queued(end.clone());
                        order.waker.wake_by_ref();
                    }
                    self.member.note_start(&order.work);
                    let running = Running { order, end, tables: regions, fault: result.err() };
                    self.lanes[lane].running.push_back(running);
                }
                Err(reason) => {
                    let fault = result.err().unwrap_or_else(|| self.connection.fault(reason));
                    self.lose(order, regions, fault);
                }
            }
        }
        has_news
    }

    /// Pending means that this must be called again before any later work of the lane.
    fn begin(&mut self, order: &Order, stream: Stream, regions: &mut Vec<Region>) -> Outcome {
        let connection = self.connection.clone();
        let blame = |reason| connection.fault(reason);
        let wait_for_input = |current: &Current| current.wait(stream, order.access.ready.event());
        match &order.work {
            &Work::Allocate(space, len) => self.allocate(space, len, regions).map_err(blame),
            Work::Copy { target, source } => {
                wait_for_input(&self.current).map_err(blame)?;
                // SAFETY: the order holds both regions until the stream has passed it.
                Poll::Ready(unsafe { self.current.copy(target, source, stream) }.map_err(blame))
            }
            Work::Join { attempt, nccl, id, rank, members } => {
                self.member.join(*attempt, &self.current, nccl, **id, *rank, members)
            }
            Work::Group { attempt, group } => {
                // SAFETY: the order holds the regions until the stream has passed it.
                unsafe {
                    self.member.launch(*attempt, &self.current, group, stream, wait_for_input)
                }
            }
            Work::Mix { plan, after } => {
                after.iter().try_for_each(|group| self.check_group(group))?;
                let Some(grid) = plan.grid() else { return Poll::Ready(Ok(())) };
                let words: &[u8] = bytemuck::cast_slice(&plan.words);
                for space in [Space::Pinned, Space::Device] {
                    std::task::ready!(self.allocate(space, words.len(), regions)).map_err(blame)?;
                }
                regions[0].write(words);
                let (current, kernel) = (&self.current, self.kernels.get(plan.dtype));
                // SAFETY: the order holds the operands, and its `Running` the tables.
                let launched = unsafe {
                    wait_for_input(current)
                        .and_then(|()| current.copy(&regions[1], &regions[0], stream))
                        .and_then(|()| current.launch(kernel, grid, &regions[1], stream))
                };
                Poll::Ready(launched.map_err(blame))
            }
        }
    }

    /// Refuses a group that has failed, or is going to.
    fn check_group(&self, group: &Receipt) -> std::result::Result<(), Fault> {
        group.is_done()?;
        let mut running = self.lanes[MAIN].running.iter();
        let own = running.find(|running| Arc::ptr_eq(&running.order.receipt.0, &group.0));
        own.and_then(|running| running.fault.clone()).map_or(Ok(()), Err)
    }

    /// An allocation may wait for a NCCL kernel, and so for a peer. It is put off until none runs.
    fn allocate(&self, space: Space, len: usize, regions: &mut Vec<Region>) -> Poll<Result<()>> {
        regions.push(match self.stock.reuse(space, len) {
            Some(region) => region,
            None if self.member.may_be_running() => return Poll::Pending,
            None => self.stock.grow(&self.current, space, len)?,
        });
        Poll::Ready(Ok(()))
    }
}

pub(super) type Outcome = Poll<std::result::Result<(), Fault>>;

fn lane_of(work: &Work) -> usize {
    match work {
        Work::Copy { target, .. } if target.device().is_none() => DOWN,
        Work::Copy { source, .. } if source.device().is_none() => UP,
        _ => MAIN,
    }
}
