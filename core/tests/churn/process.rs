//! One process: its member, its engine and its end of the log. It acts on news as `src/members` does.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;

use bluefog_consensus::Fate;
use bluefog_consensus::simulated::SimulatedEnd;
use bluefog_core::membership::{self, Change, Ending, Incarnation, Log, Member, Position, Verdict};
use bluefog_core::{Fault, Handle, Operation, Outcome, Rank};
use bluefog_engine::Engine;

use crate::ledger::Ledger;

/// What a program is doing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activity {
    Gossip,
    Collective,
    /// It waits for a transition's position.
    Hold,
    Barrier,
    Drain,
    Average,
    Ready,
    /// A newcomer waits for its admission.
    Entry,
    /// All learn who lacks the state; some then give it, and some take it.
    HandOver,
    Giving,
    Taking,
    Finish,
}

impl Activity {
    pub const ALL: [Self; 12] = {
        use Activity::*;
        [
            Gossip, Collective, Hold, Barrier, Drain, Average, Ready, Entry, HandOver, Giving,
            Taking, Finish,
        ]
    };
}

/// The process cannot go on, and knows why.
pub struct Failed;

pub struct Process {
    pub incarnation: Incarnation,
    pub rank: Rank,
    pub host: String,
    pub engine: RefCell<Engine>,
    pub member: RefCell<Member>,
    pub log: SimulatedEnd,
    pub ledger: Rc<RefCell<Ledger>>,
    /// Why its calls fail.
    pub failure: RefCell<Option<Fault>>,
    pub activity: Cell<Activity>,
    /// Whether it has got SIGTERM, and whether it has handed over its part since.
    pub has_notice: Cell<bool>,
    pub is_leaving: Cell<bool>,
    /// Whether all members have acted on its eviction.
    pub is_forgotten: Cell<bool>,
    /// Whether its program has come to another wait, since this was last cleared.
    pub has_moved: Cell<bool>,
}

impl Process {
    pub fn new(
        own: &membership::Process,
        mut engine: Engine,
        log: SimulatedEnd,
        ledger: Rc<RefCell<Ledger>>,
    ) -> Self {
        engine.set_survival(true);
        let (failure, has_notice, is_leaving, is_forgotten, has_moved) = Default::default();
        Self {
            incarnation: own.incarnation,
            rank: own.rank,
            host: own.address.host.clone(),
            engine: engine.into(),
            member: Member::new(own.incarnation, log.state()).into(),
            activity: if own.is_member() { Activity::Collective } else { Activity::Entry }.into(),
            log,
            ledger,
            failure,
            has_notice,
            is_leaving,
            is_forgotten,
            has_moved,
        }
    }

    pub fn count(&self, event: &str, has_happened: bool) {
        self.ledger.borrow_mut().count(event, has_happened);
    }

    /// One turn of the node's thread.
    pub fn turn(&self) {
        let (mut member, mut engine) = (self.member.borrow_mut(), self.engine.borrow_mut());
        for (number, change) in member.follow(&self.log) {
            match change {
                Change::Loss(loss) => engine.lose(loss.rank, &loss.reason),
                Change::Admission { view, arrivals, .. } => {
                    let arrivals: Vec<_> = arrivals.iter().map(|it| it.0).collect();
                    engine.admit(view, &arrivals, &Vec::from_iter(member.state().members()));
                }
            }
            assert_eq!(engine.view().number(), number);
            self.ledger.borrow_mut().see(engine.view());
        }
        member.propose(&self.log);
        let fault = match (&member.state().ending, self.log.fate()) {
            _ if self.is_leaving.get() || self.failure.borrow().is_some() => return,
            (_, Some(Fate::Removed)) if self.may_return() => return,
            (Some(Ending::TooFew(loss)), _) => {
                Fault::Lost { rank: loss.rank, reason: loss.reason.clone() }
            }
            (_, Some(fate)) => Fault::Lost { rank: self.rank, reason: format!("{fate:?}") },
            (_, None) => return,
        };
        engine.fail(fault.clone());
        self.failure.replace(Some(fault));
    }

    pub fn is_evicted(&self) -> bool {
        self.log.fate() == Some(Fate::Removed) && !self.is_leaving.get()
    }

    /// Some jobs start no process again, and none does so for one that was to go.
    pub fn may_return(&self) -> bool {
        !self.incarnation.is_multiple_of(3) && !self.has_notice.get()
    }

    /// Changes its member, and proposes what follows from that.
    pub fn update(&self, change: impl FnOnce(&mut Member)) {
        change(&mut self.member.borrow_mut());
        self.member.borrow().propose(&self.log);
    }

    /// Waits until `look` gives a value. Anything may happen before the first look.
    async fn until<T>(&self, mut look: impl FnMut() -> Option<T>) -> T {
        let mut is_first = true;
        self.has_moved.set(true);
        poll_fn(|_| match std::mem::take(&mut is_first) {
            true => Poll::Pending,
            false => look().map_or(Poll::Pending, Poll::Ready),
        })
        .await
    }

    /// The same, unless the process fails first.
    pub async fn wait_for<T>(
        &self,
        mut look: impl FnMut(&mut Member) -> Option<T>,
    ) -> Result<T, Failed> {
        let failure = || self.failure.borrow().as_ref().map(|_| Err(Failed));
        self.until(|| look(&mut self.member.borrow_mut()).map(Ok).or_else(failure)).await
    }

    pub fn start(&self, operation: Operation) -> Handle {
        self.count("call of an evicted process", self.is_forgotten.get());
        self.engine.borrow_mut().start(operation)
    }

    /// A call may fail only as the whole process does.
    pub async fn finish(&self, handle: Handle) -> Result<Outcome, Failed> {
        self.until(|| handle.is_done().then_some(())).await;
        handle.into_result().ok().expect("it is done").map_err(|error| {
            assert_eq!(Some(&error.fault), self.failure.borrow().as_ref(), "{error}");
            Failed
        })
    }

    pub async fn run(&self, activity: Activity, operation: Operation) -> Result<Outcome, Failed> {
        self.activity.set(activity);
        self.until(|| Some(())).await;
        self.finish(self.start(operation)).await
    }

    /// Whether all members must make a transition before the step at `position`.
    pub async fn reach(&self, position: Position) -> Result<bool, Failed> {
        let mut has_waited = false;
        self.wait_for(|member| {
            if self.failure.borrow().is_some() || !self.log.has_lease() {
                let is_in_training = position.step > 0 && self.failure.borrow().is_none();
                self.count("step that waited for a lease", is_in_training && !has_waited);
                has_waited = true;
                return None;
            }
            let verdict = member.reach(position);
            if verdict == Verdict::Wait {
                self.activity.set(Activity::Hold);
            }
            (verdict != Verdict::Wait).then_some(verdict == Verdict::Transition)
        })
        .await
    }

    /// Waits until all members are ready. Gives whether this process goes on.
    pub async fn complete_transition(&self, leaves: bool) -> Result<bool, Failed> {
        self.activity.set(Activity::Ready);
        self.is_leaving.set(leaves);
        self.update(|member| member.set_ready(leaves));
        self.wait_for(|member| {
            let is_stopped = member.state().ending == Some(Ending::Stopped);
            match leaves && self.log.fate().is_some() {
                true => Some(false),
                false => (!member.is_ready()).then_some(!leaves && !is_stopped),
            }
        })
        .await
    }
}
