//! What the tasks of one node share, and its Raft.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bluefog_membership::{Command, Incarnation, State};
use bluefog_tcp::Secret;
use openraft::async_runtime::WatchReceiver;
use openraft::type_config::TypeConfigExt;
use openraft::{Config, RaftMetrics, SnapshotPolicy};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

use crate::messages::{Deaths, Progress, Request};
use crate::network::{Network, REPLY, Route};
use crate::raft::{Entry, Era, Types};
use crate::store::{Raft, Store};

/// Why a process can take no more part in its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// The job has gone on without it.
    Removed,
    /// All members have ended, and it cannot go on alone.
    Abandoned,
    /// It has had no contact with a majority for as long as it may wait.
    CutOff,
}

/// The node's times, which all follow from the eviction timeout.
#[derive(Clone, Copy)]
pub(crate) struct Times {
    pub eviction: Duration,
    /// How long after its last word with the leader a process may be sure that it is not evicted.
    pub lease: Duration,
    /// The longest election timeout.
    pub election: Duration,
    pub ping: Duration,
}

impl Times {
    pub fn new(state: &State) -> Self {
        let eviction = Duration::from_millis(state.terms.eviction_ms);
        Self { eviction, lease: eviction / 2, election: eviction / 5, ping: eviction / 20 }
    }
}

pub(crate) struct Knowledge {
    pub state: Arc<State>,
    pub era: Era,
    /// `None` before this node has heard of an era, and during a recovery.
    pub raft: Option<Raft>,
    /// The node for whose recovery this one has stopped its Raft.
    pub sealed_by: Option<Incarnation>,
    pub deaths: Deaths,
    /// When this node learnt of each death.
    pub mourned: HashMap<Incarnation, Instant>,
    /// When each process last pinged this one, or else when this one began to listen for it.
    pub heard: HashMap<Incarnation, (Instant, Option<Progress>)>,
    /// The start of the lease.
    pub confirmed: Instant,
    /// Since when this node has led with a majority, if it does.
    pub leads_since: Option<Instant>,
    /// The last turn of the node's loop, and the last that came so late that the process must have
    /// been frozen.
    pub last_turn: Instant,
    pub woken: Option<Instant>,
    pub next_ping: Instant,
    pub progress: Progress,
    /// The owner's command, until a task takes it, and the one that is on its way.
    pub proposed: Option<Command>,
    pub in_flight: Option<Command>,
    pub briefing: Option<Vec<u8>>,
    pub fate: Option<Fate>,
}

pub(crate) struct Shared {
    pub own: Incarnation,
    pub times: Times,
    pub link_secret: Secret,
    pub network: Network,
    pub knowledge: Mutex<Knowledge>,
    /// Makes the node's loop take a turn.
    pub news: Notify,
    /// Held while a Raft is started or stopped.
    pub changing_era: tokio::sync::Mutex<()>,
}

impl Knowledge {
    /// `founder` is the process that starts the first era, if this one knows it.
    pub fn new(state: Arc<State>, founder: Incarnation, now: Instant) -> Self {
        let (raft, sealed_by, deaths, mourned, heard, leads_since, woken) = Default::default();
        let (progress, proposed, in_flight, briefing, fate) = Default::default();
        let (era, [confirmed, last_turn, next_ping]) = (Era { number: 0, founder }, [now; 3]);
        Self {
            state,
            era,
            raft,
            sealed_by,
            deaths,
            mourned,
            heard,
            confirmed,
            leads_since,
            last_turn,
            woken,
            next_ping,
            progress,
            proposed,
            in_flight,
            briefing,
            fate,
        }
    }

    pub fn metrics(&self) -> Option<RaftMetrics<Types>> {
        self.raft.as_ref().map(|raft| raft.metrics().borrow_watched().clone())
    }

    pub fn leader(&self) -> Option<Incarnation> {
        self.raft.as_ref()?.metrics().borrow_watched().current_leader
    }

    /// The sets of voters, of each of which a decision needs the majority.
    pub fn voter_sets(&self) -> Vec<BTreeSet<Incarnation>> {
        let sets =
            self.metrics().map(|it| it.membership_config.membership().get_joint_config().clone());
        let first = BTreeSet::from([self.sealed_by.unwrap_or(self.era.founder)]);
        sets.filter(|sets| !sets.is_empty()).unwrap_or(vec![first])
    }

    pub fn voters(&self) -> BTreeSet<Incarnation> {
        self.voter_sets().into_iter().flatten().collect()
    }

    pub fn is_dead(&self, process: Incarnation) -> bool {
        self.deaths.contains_key(&process)
    }

    /// The member that recovers the log, if that is needed.
    pub fn oldest_living(&self) -> Option<Incarnation> {
        self.state.members().map(|it| it.incarnation).find(|&it| !self.is_dead(it))
    }
}

impl Shared {
    pub fn lock(&self) -> MutexGuard<'_, Knowledge> {
        self.knowledge.lock()
    }

    /// Takes a state, unless it has a later one.
    pub fn publish(&self, state: Arc<State>) {
        let mut knowledge = self.lock();
        if state.version > knowledge.state.version {
            self.network.0.lock().follow(&state);
            knowledge.state = state;
            self.news.notify_one();
        }
    }

    /// Stops this node's Raft, so that its state stays as it is. Hold `changing_era`.
    pub async fn stop_raft(&self) {
        let raft = self.lock().raft.take();
        if let Some(raft) = raft {
            let _ = raft.shutdown().await; // It has stopped either way.
        }
    }

    /// Replaces this node's Raft by an empty one. Hold `changing_era`.
    pub async fn start_raft(self: &Arc<Self>, era: Era) -> Raft {
        self.stop_raft().await;
        let election = self.times.election.as_millis() as u64;
        let config = Config {
            heartbeat_interval: election / 8,
            election_timeout_min: election / 2,
            election_timeout_max: election,
            install_snapshot_timeout: REPLY.as_millis() as u64,
            snapshot_policy: SnapshotPolicy::LogsSinceLast(256),
            max_in_snapshot_log_to_keep: 256,
            enable_pre_vote: Some(true),
            ..Config::default()
        };
        let shared = Arc::downgrade(self);
        let store = Store::new(move |state| _ = shared.upgrade().map(|it| it.publish(state)));
        let route = Route { network: self.network.clone(), era, peer: self.own };
        let raft = Raft::new(self.own, config.into(), route, store.clone(), store).await;
        let raft = raft.expect("the settings are valid, and the store cannot fail");
        let mut knowledge = self.lock();
        (knowledge.era, knowledge.raft, knowledge.sealed_by) = (era, Some(raft.clone()), None);
        raft
    }

    /// Appends a command, if this node leads. Returns once it is applied, or may have been lost.
    pub async fn write(&self, command: Command) {
        let raft = self.lock().raft.clone();
        if let Some(raft) = raft {
            let _ = tokio::time::timeout(REPLY, raft.client_write(Entry::Command(command))).await;
        }
    }

    /// The same through whichever node leads.
    pub async fn propose(&self, command: Command) {
        let leader = self.lock().leader();
        match leader {
            Some(leader) if leader == self.own => self.write(command).await,
            Some(leader) => _ = self.network.call::<()>(leader, Request::Propose(command)).await,
            None => {}
        }
    }

    /// Whether this node must evict the process. It must have led for as long as an earlier leader's
    /// leases can last, which also shows that it is not itself the one that was cut off.
    pub fn is_overdue(&self, knowledge: &Knowledge, process: Incarnation) -> bool {
        knowledge.leads_since.is_some_and(|since| since.elapsed() > self.times.lease)
            && knowledge.heard.get(&process).is_some_and(|it| it.0.elapsed() > self.times.eviction)
    }

    /// Whether this node leads, and a majority has lately confirmed that.
    pub fn has_majority(&self, knowledge: &Knowledge) -> bool {
        let Some(metrics) = knowledge.metrics().filter(|it| it.state.is_leader()) else {
            return false;
        };
        knowledge.voters().into_iter().eq([self.own])
            || metrics.last_quorum_acked.is_some_and(|it| *it + self.times.election > Types::now())
    }
}
