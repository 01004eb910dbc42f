//! The one thread that gives a device its work and watches it end.
//!
//! The driver and NCCL may block, and the engine must go on answering peers meanwhile. The thread
//! itself only polls, so that it can always abort a communicator.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Poll;
use std::thread;
use std::time::{Duration, Instant};

use bluefog_engine::Fault;
use bluefog_tensor::{Alias, Region, Stream};
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};

use crate::communicator::{CommunicatorState, Issued};
use crate::connection::Connection;
use crate::driver::{Context, Current, OwnStream, Reach, Result, Space};
use crate::kernel::{Kernels, Plan};
use crate::pacing::pause;
use crate::pool::{DevicePool, Marker};
use crate::work::{Completion, Progress, Submission, Work};

/// Even an idle rank must abort in time, since its peers' aborts may wait for that.
const IDLE_BACKOFF: Duration = Duration::from_millis(100);

/// The queue of NCCL and the kernels. Copies to and from the host have one each.
const MAIN: usize = 0;
const DOWN: usize = 1;
const UP: usize = 2;

/// Work on a stream. It keeps its memory until the stream has passed `end`.
struct Running {
    submission: Submission,
    end: Arc<Marker>,
    /// A kernel's plan, in pinned memory and on the device.
    tables: Vec<Region>,
    fault: Option<Fault>,
}

struct StreamQueue {
    stream: OwnStream,
    waiting: VecDeque<Submission>,
    running: VecDeque<Running>,
}

pub(crate) struct Worker {
    nccl: CommunicatorState,
    queues: Vec<StreamQueue>,
    /// Whether the main queue's first waiting work has had to wait for memory.
    has_missed: bool,
    kernels: Kernels,
    pool: Arc<DevicePool>,
    connection: Arc<Connection>,
    current: Current,
}

impl Worker {
    /// Returns once the kernels are loaded. The thread ends when the sender is dropped.
    pub fn spawn(
        context: Arc<Context>,
        pool: Arc<DevicePool>,
        connection: Arc<Connection>,
    ) -> Result<Sender<Submission>> {
        let (sender, submissions) = crossbeam_channel::unbounded();
        let (report, reported) = crossbeam_channel::bounded(1);
        let body = move || match Self::new(&context, pool, connection) {
            Ok(worker) => report.send(Ok(sender)).map(|()| worker.serve(&submissions)),
            Err(reason) => report.send(Err(reason)),
        };
        let thread = thread::Builder::new().name("bluefog-gpu".into()).spawn(body);
        thread.map_err(|error| format!("cannot start a thread: {error}"))?;
        reported.recv().map_err(|error| error.to_string())?
    }

    fn new(
        context: &Arc<Context>,
        pool: Arc<DevicePool>,
        connection: Arc<Connection>,
    ) -> Result<Self> {
        let current = context.enter()?;
        current.ignore_captures()?;
        let queue = |_| {
            let (waiting, running) = Default::default();
            Ok(StreamQueue { stream: current.new_stream()?, waiting, running })
        };
        Ok(Self {
            nccl: CommunicatorState::new(connection.clone(), context.clone()),
            queues: [MAIN, DOWN, UP].into_iter().map(queue).collect::<Result<_>>()?,
            has_missed: false,
            kernels: Kernels::load(&current)?,
            pool,
            connection,
            current,
        })
    }

    fn serve(mut self, submissions: &Receiver<Submission>) {
        let mut last_news = Instant::now();
        loop {
            let is_idle = self.queues.iter().all(|q| q.waiting.is_empty() && q.running.is_empty());
            let next = match pause(last_news.elapsed(), self.is_urgent()) {
                Duration::ZERO => {
                    thread::yield_now();
                    submissions.recv_timeout(Duration::ZERO)
                }
                _ if is_idle && !self.nccl.may_be_running() => {
                    self.pool.trim();
                    submissions.recv_timeout(IDLE_BACKOFF)
                }
                pause => submissions.recv_timeout(pause),
            };
            // Every submission holds the sender, through its GPU, so none is left here.
            if let Err(RecvTimeoutError::Disconnected) = next {
                return;
            }
            for submission in next.into_iter().chain(submissions.try_iter()) {
                self.queues[queue_of(&submission.work)].waiting.push_back(submission);
                last_news = Instant::now();
            }
            self.watch_nccl();
            let mut has_news = false;
            for queue in [MAIN, DOWN, UP] {
                has_news |= self.reap(queue) | self.issue(queue);
            }
            if has_news {
                (self.connection.wake)();
                last_news = Instant::now();
            }
        }
    }

    /// Whether the program, or the work behind a call of NCCL, is waiting for this thread's next look.
    fn is_urgent(&self) -> bool {
        let oldest = self.queues.iter().filter_map(|queue| queue.running.front());
        let newest = self.queues.iter().filter_map(|queue| queue.running.back());
        let is_awaited = |it: &Running| it.submission.access.is_awaited.load(Ordering::Relaxed);
        self.nccl.is_calling() || oldest.chain(newest).any(is_awaited)
    }

    fn stuck(&self, queue: usize) -> Option<Fault> {
        self.nccl.stuck().filter(|_| queue == MAIN).cloned()
    }

    /// Ends the work that its stream has passed.
    fn reap(&mut self, queue: usize) -> bool {
        let mut has_news = false;
        while let Some(running) = self.queues[queue].running.pop_front() {
            let is_complete = match self.stuck(queue) {
                Some(fault) => Err(fault),
                None => {
                    self.current.is_complete(&running.end).map_err(|it| self.connection.fault(it))
                }
            };
            if is_complete == Ok(false) {
                self.queues[queue].running.push_front(running);
                break;
            }
            let Running { submission, tables, fault, .. } = running;
            self.nccl.note_end(&submission.work);
            match is_complete {
                Ok(_) => submission.end(fault.map_or(Ok(None), Err)),
                Err(fault) => self.lose(submission, tables, fault),
            }
            has_news = true;
        }
        has_news
    }

    /// Fails work of which it is unknown whether it has ended. Its memory is never reused.
    fn lose(&mut self, mut submission: Submission, tables: Vec<Region>, fault: Fault) {
        self.nccl.note_failure(&submission.work, &fault);
        let work = std::mem::replace(&mut submission.work, Work::Allocate(Space::Device, 0));
        std::mem::forget((work, tables));
        submission.end(Err(fault));
    }

    /// Once the communicator has failed, no unfinished group counts, nor any sum of what it brings.
    fn watch_nccl(&mut self) {
        let Some(fault) = self.nccl.watch() else { return };
        for running in &mut self.queues[MAIN].running {
            match &running.submission.work {
                Work::Group { .. } => {}
                Work::Kernel { after: Some(group), .. } if group.is_done() != Ok(true) => {
                    // The plan is uploaded behind the group, so this is in time for the kernel.
                    let void = |table: &Region| table.slice(0..Plan::VOID.len()).write(&Plan::VOID);
                    running.tables.iter().take(1).for_each(void);
                }
                _ => continue,
            }
            running.fault.get_or_insert_with(|| fault.clone());
        }
    }

    /// Puts waiting work on the queue's stream, in order.
    fn issue(&mut self, queue: usize) -> bool {
        let (stream, mut has_news) = (self.queues[queue].stream.get(), false);
        while let Some(submission) = self.queues[queue].waiting.pop_front() {
            let mut regions = Vec::new();
            let stuck = self.stuck(queue);
            let issued = match stuck.clone() {
                Some(fault) => Poll::Ready(Err(fault)),
                None => self.begin(&submission, stream, &mut regions),
            };
            let Poll::Ready(result) = issued else {
                self.queues[queue].waiting.push_front(submission);
                break;
            };
            has_news = true;
            self.has_missed &= queue != MAIN;
            if let Err(fault) = &result {
                self.nccl.note_failure(&submission.work, fault);
            }
            let is_on_stream =
                !matches!(submission.work, Work::Allocate(..) | Work::Init { .. } | Work::Close);
            if !is_on_stream || stuck.is_some() {
                submission.end(result.map(|()| regions.pop()));
                continue;
            }
            // Even work that failed may have left a part of itself on the stream.
            match self.pool.mark(&self.current, Reach::Stream(stream)) {
                Ok(end) => {
                    if result.is_ok() {
                        *submission.completion.0.lock() = Progress::Queued(end.clone());
                        submission.waker.wake_by_ref();
                    }
                    self.nccl.note_start(&submission.work);
                    let running = Running { submission, end, tables: regions, fault: result.err() };
                    self.queues[queue].running.push_back(running);
                }
                Err(reason) => {
                    let fault = result.err().unwrap_or_else(|| self.connection.fault(reason));
                    self.lose(submission, regions, fault);
                }
            }
        }
        has_news
    }

    /// Pending means that this must be called again before any later work of the queue.
    fn begin(
        &mut self,
        submission: &Submission,
        stream: Stream,
        regions: &mut Vec<Region>,
    ) -> Issued {
        let connection = self.connection.clone();
        let blame = |reason| connection.fault(reason);
        let wait_for_input =
            |current: &Current| current.wait(Reach::Stream(stream), &submission.access.ready);
        match &submission.work {
            &Work::Allocate(space, len) => self.allocate(space, len, regions).map_err(blame),
            Work::Copy { target, source } => {
                wait_for_input(&self.current).map_err(blame)?;
                // SAFETY: the submission holds both regions until the stream has passed it.
                Poll::Ready(unsafe { self.current.copy(target, source, stream) }.map_err(blame))
            }
            Work::Init { attempt, nccl, id, rank, members } => {
                self.nccl.init(*attempt, &self.current, nccl, **id, *rank, members)
            }
            Work::Group { attempt, group, after } => {
                // Once NCCL has the call, it must be seen through.
                if !self.nccl.is_calling() {
                    after.iter().try_for_each(|earlier| self.check_earlier(earlier))?;
                }
                // SAFETY: the submission holds the regions until the stream has passed it.
                unsafe { self.nccl.launch(*attempt, &self.current, group, stream, wait_for_input) }
            }
            Work::Close => self.nccl.close().map(Ok),
            Work::Kernel { plan, after } => {
                after.iter().try_for_each(|group| self.check_earlier(group))?;
                let Some(grid) = plan.grid() else { return Poll::Ready(Ok(())) };
                let words: &[u8] = bytemuck::cast_slice(&plan.words);
                for space in [Space::Pinned, Space::Device] {
                    std::task::ready!(self.allocate(space, words.len(), regions)).map_err(blame)?;
                }
                regions.iter_mut().for_each(|table| *table = table.slice(0..words.len()));
                regions[0].write(words);
                let (current, kernel) = (&self.current, self.kernels.of(plan));
                // SAFETY: the submission holds the operands, and its `Running` the tables.
                let launched = unsafe {
                    wait_for_input(current)
                        .and_then(|()| current.copy(&regions[1], &regions[0], stream))
                        .and_then(|()| current.launch(kernel, grid, &regions[1], stream))
                };
                Poll::Ready(launched.map_err(blame))
            }
        }
    }

    /// Rejects work that has failed, or is going to.
    fn check_earlier(&self, work: &Completion) -> std::result::Result<(), Fault> {
        work.is_done()?;
        let mut running = self.queues[MAIN].running.iter();
        let own = running.find(|running| Arc::ptr_eq(&running.submission.completion.0, &work.0));
        own.and_then(|running| running.fault.clone()).map_or(Ok(()), Err)
    }

    /// An allocation may wait for a NCCL kernel, and so for a peer. It is put off until none runs.
    /// The pool then grows even if a block has come free, so that the next step need not wait.
    fn allocate(
        &mut self,
        space: Space,
        len: usize,
        regions: &mut Vec<Region>,
    ) -> Poll<Result<()>> {
        regions.push(match (!self.has_missed).then(|| self.pool.reuse(space, len)).flatten() {
            Some(region) => region,
            None if self.nccl.may_be_running() => {
                self.has_missed = true;
                return Poll::Pending;
            }
            None => self.pool.grow(&self.current, space, len)?,
        });
        Poll::Ready(Ok(()))
    }
}

fn queue_of(work: &Work) -> usize {
    match work {
        Work::Copy { target, .. } if target.device().is_none() => DOWN,
        Work::Copy { source, .. } if source.device().is_none() => UP,
        _ => MAIN,
    }
}
