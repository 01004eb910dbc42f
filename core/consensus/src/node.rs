//! One process's node: its thread, the loop that it runs there, and the handle of its owner.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{io, thread};

use bluefog_membership::{Command, Incarnation, Log, State};
use bluefog_tcp::{Secret, Tls, Waker};
use futures_util::future::join_all;
use parking_lot::Mutex;
use socket2::Socket;
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::messages::{Deaths, Progress, Request};
use crate::network::Network;
use crate::serve::serve;
use crate::shared::{Fate, Knowledge, Shared, Times};
use crate::sockets::{Event, Sockets};
use crate::{leader, liveness, recovery};

/// The longest time between two turns of the loop, and the same while a death is being dealt with.
const TURN: Duration = Duration::from_millis(100);
const HURRIED_TURN: Duration = Duration::from_millis(10);
/// How long a founder waits for its lifeline to the first process.
const FIRST_LIFELINE: Duration = Duration::from_secs(2);

/// What a node starts with.
pub struct Setup {
    /// Its own process.
    pub incarnation: Incarnation,
    /// It has that process. All founders start with the same one.
    pub state: Arc<State>,
    /// Its socket at its [`control_address`](crate::control_address), and any at the job's port.
    pub sockets: Vec<Socket>,
    /// What all nodes and clients of the job know.
    pub secret: Secret,
    /// For newcomers.
    pub link_secret: Secret,
    /// How long it may be without a majority, before its fate is [`Fate::CutOff`].
    pub patience: Duration,
}

/// A handle on a running node. The node lasts until [`stop`](Self::stop), or the process's end.
#[derive(Clone)]
pub struct Node {
    pub(crate) shared: Arc<Shared>,
    runtime: tokio::runtime::Handle,
    is_stopped: Arc<AtomicBool>,
}

impl Node {
    /// The node's thread calls `on_turn` whenever it has news, and ten times a second.
    pub fn start(setup: Setup, on_turn: impl Fn(&Self) + Send + 'static) -> io::Result<Self> {
        let Setup { incarnation: own, state, sockets: listening, secret, link_secret, patience } =
            setup;
        let (times, founder) = (Times::new(&state), state.processes[0].incarnation);
        let mut sockets = Sockets::new(own, Tls::new(&secret), times.lease)?;
        sockets.follow(&state);
        listening.into_iter().try_for_each(|socket| sockets.listen(socket))?;
        let readiness = Arc::new(Notify::new());
        let notifying = readiness.clone();
        let waker = Waker::start(sockets.poller.clone(), move |_| notifying.notify_one())?;
        let network = Network(Arc::new(Mutex::new(sockets)));
        let knowledge = Mutex::new(Knowledge::new(state, founder, Instant::now()));
        let (news, changing_era, is_stopped) = Default::default();
        let shared =
            Arc::new(Shared { own, times, link_secret, network, knowledge, news, changing_era });
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
        let node = Self { shared, runtime: runtime.handle().clone(), is_stopped };
        let running = node.clone();
        thread::Builder::new().name("bluefog-members".into()).spawn(move || {
            runtime.spawn(read_sockets(running.shared.clone(), waker, readiness));
            if founder == own {
                runtime.block_on(recovery::found(&running.shared, 1));
            }
            runtime.block_on(running.run(patience, on_turn));
            // Its Raft refers to the sockets, and its store to this.
            running.shared.lock().raft = None;
        })?;
        Ok(node)
    }

    async fn run(&self, patience: Duration, on_turn: impl Fn(&Self)) {
        let shared = &self.shared;
        let [mut removing, mut updating, mut electing, mut recovering] =
            [(); 4].map(|()| Duty(None));
        let mut last_leader = None;
        while !self.is_stopped.load(Ordering::Relaxed) {
            let now = Instant::now();
            liveness::turn(shared, patience, now);
            on_turn(self);
            let pause = {
                let knowledge = &mut *shared.lock();
                if std::mem::replace(&mut last_leader, knowledge.leader()) != last_leader {
                    knowledge.next_ping = now;
                }
                knowledge.leads_since =
                    shared.has_majority(knowledge).then(|| knowledge.leads_since.unwrap_or(now));
                if knowledge.leads_since.is_some() {
                    let removals = leader::removals(shared, knowledge);
                    removing.start(shared, async move |it| {
                        join_all(removals.into_iter().map(|removal| it.write(removal))).await;
                    });
                    updating.start(shared, async |it| leader::update_nodes(&it).await);
                }
                if recovery::is_due(shared, knowledge) {
                    recovering.start(shared, async |it| recovery::recover(&it).await);
                } else if last_leader.is_some_and(|it| knowledge.is_dead(it)) {
                    electing.start(shared, async |it| leader::replace_dead_leader(&it).await);
                }
                let proposed = knowledge.proposed.take();
                if let Some(command) =
                    proposed.filter(|it| knowledge.in_flight.as_ref() != Some(it))
                {
                    knowledge.in_flight = Some(command.clone());
                    tokio::spawn(propose(shared.clone(), command));
                }
                let is_hurried =
                    knowledge.mourned.values().any(|&at| now < at + shared.times.election);
                if is_hurried { HURRIED_TURN } else { TURN }
            };
            let _ = timeout(pause, shared.news.notified()).await;
        }
    }

    /// For a founder. Waits a moment, until it would see the death of the first process. That one is
    /// the only voter at the start, so without a lifeline the others would wait for it in vain.
    pub fn wait_for_first_lifeline(&self) {
        let first = self.shared.lock().state.processes.first().map(|it| it.incarnation);
        let Some(first) = first.filter(|&it| it != self.shared.own) else { return };
        let deadline = Instant::now() + FIRST_LIFELINE;
        while !self.shared.network.0.lock().has_lifeline(first) && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// Whether this process is sure that the job has not gone on without it.
    pub fn has_lease(&self) -> bool {
        self.shared.lock().confirmed.elapsed() < self.shared.times.lease
    }

    /// `None` while this process can take part.
    pub fn fate(&self) -> Option<Fate> {
        self.shared.lock().fate
    }

    /// Whether the others count on this process's vote.
    pub fn is_voter(&self) -> bool {
        self.shared.lock().voters().contains(&self.shared.own)
    }

    /// For its heartbeats.
    pub fn set_progress(&self, progress: Progress) {
        self.shared.lock().progress = progress;
    }

    /// Someone who has seen the process end says so, and why.
    pub fn report_death(&self, process: Incarnation, reason: String) {
        let deaths = Deaths::from([(process, Some(reason))]);
        liveness::note_deaths(&self.shared, &mut self.shared.lock(), deaths);
    }

    /// What this node tells the newcomers that ask.
    pub fn set_briefing(&self, briefing: Vec<u8>) {
        self.shared.lock().briefing = Some(briefing);
    }

    /// Asks a member for its briefing. The receiver fails if it has none, or does not answer.
    pub fn ask_briefing(&self, member: Incarnation) -> std::sync::mpsc::Receiver<Vec<u8>> {
        let ((sender, receiver), network) =
            (std::sync::mpsc::channel(), self.shared.network.clone());
        self.runtime.spawn(async move {
            let reply: Option<Option<_>> = network.call(member, Request::Briefing).await;
            reply.flatten().map(|briefing| sender.send(briefing))
        });
        receiver
    }

    /// Ends the thread. Its sockets close once the last handle has gone.
    pub fn stop(&self) {
        self.is_stopped.store(true, Ordering::Relaxed);
        self.shared.news.notify_one();
    }
}

impl Log for Node {
    fn propose(&self, command: Command) {
        self.shared.lock().proposed = Some(command);
        // The node's own thread looks for it after `on_turn`.
        if tokio::runtime::Handle::try_current().is_err() {
            self.shared.news.notify_one();
        }
    }

    fn state(&self) -> Arc<State> {
        self.shared.lock().state.clone()
    }
}

/// A task of which only one runs at a time.
struct Duty(Option<JoinHandle<()>>);

impl Duty {
    fn start<Task>(&mut self, shared: &Arc<Shared>, task: impl FnOnce(Arc<Shared>) -> Task)
    where
        Task: Future<Output = ()> + Send + 'static,
    {
        if self.0.as_ref().is_none_or(JoinHandle::is_finished) {
            self.0 = Some(tokio::spawn(task(shared.clone())));
        }
    }
}

async fn propose(shared: Arc<Shared>, command: Command) {
    shared.propose(command.clone()).await;
    shared.lock().in_flight.take_if(|it| *it == command);
}

/// `waker` notifies `readiness`.
async fn read_sockets(shared: Arc<Shared>, waker: Waker, readiness: Arc<Notify>) {
    loop {
        let events = shared.network.0.lock().poll(Instant::now());
        for event in events {
            match event {
                Event::Death(process) => liveness::on_death(&shared, process),
                Event::Request(caller, request) => {
                    let shared = shared.clone();
                    tokio::spawn(async move {
                        let reply = serve(&shared, caller.peer, *request).await;
                        shared.network.0.lock().reply(caller, reply);
                    });
                }
            }
        }
        waker.arm(false);
        let _ = timeout(TURN, readiness.notified()).await;
    }
}
