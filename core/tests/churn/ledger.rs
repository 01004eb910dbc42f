//! What must hold across all processes. The ledger sees everything, and no process reads it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bluefog_core::membership::{Change, Departure, Incarnation, Position, State};
use bluefog_core::{View, ViewNumber};

use crate::seeds::Tally;

const TOLERANCE: f64 = 1e-9;

/// The steps between two averages of the models.
#[derive(Default)]
struct Period {
    /// The value with which all members begin it, and what their steps have added to the mean.
    start: Option<f64>,
    drift: f64,
    /// How many members had been lost when the average before it first ended.
    earlier_losses: usize,
    view: Option<ViewNumber>,
    is_checked: bool,
}

pub struct Ledger {
    /// The log's latest state.
    pub state: Arc<State>,
    pub tally: Tally,
    /// The processes that the state has had, each with the first version that lacks it.
    pub gone: BTreeMap<Incarnation, u64>,
    /// The processes that have taken up their ranks. Any other may ask again after an eviction.
    pub started: BTreeSet<Incarnation>,
    views: BTreeMap<ViewNumber, Arc<View>>,
    transitions: BTreeMap<u64, Position>,
    periods: Vec<Period>,
    /// How many members have died or been evicted.
    losses: usize,
}

impl Ledger {
    pub fn new(state: Arc<State>) -> Self {
        let (tally, gone, started, views, transitions, losses) = Default::default();
        let periods = vec![Period { start: Some(0.0), ..Period::default() }];
        Self { state, tally, gone, started, views, transitions, periods, losses }
    }

    pub fn count(&mut self, event: &str, has_happened: bool) {
        if has_happened {
            *self.tally.entry(event.into()).or_default() += 1;
        }
    }

    pub fn is_gone(&self, process: Incarnation) -> bool {
        self.gone.contains_key(&process)
    }

    /// The log has a new state.
    pub fn commit(&mut self, proposer: Option<Incarnation>, state: Arc<State>) {
        let earlier = std::mem::replace(&mut self.state, state.clone());
        assert!(proposer.is_none_or(|it| !self.is_gone(it)), "{proposer:?} has gone, but decides");
        assert!(
            earlier.ending.is_none() || state.ending == earlier.ending,
            "the job ends twice: {:?}, and {:?}",
            earlier.ending,
            state.ending
        );
        if state.processes.len() != earlier.processes.len() || state.view != earlier.view {
            self.check_processes(&earlier, &state);
        }
        for (_, change) in state.changes.iter().filter(|it| it.0 > earlier.view.number()) {
            match change {
                Change::Loss(loss) => {
                    self.losses += usize::from(loss.departure != Departure::Left);
                    self.count(&format!("departure: {:?}", loss.departure), state.ending.is_none());
                }
                Change::Admission { arrivals, position, .. } => {
                    self.transit(earlier.transitions, *position);
                    let is_reused = arrivals.iter().any(|it| it.0 < earlier.view.size());
                    self.count("admission", true);
                    self.count("admission of several", arrivals.len() > 1);
                    self.count("admission under a rank that another had", is_reused);
                }
            }
        }
    }

    fn check_processes(&mut self, earlier: &State, state: &State) {
        let [before, now]: [BTreeSet<_>; 2] =
            [earlier, state].map(|it| it.processes.iter().map(|it| it.incarnation).collect());
        self.gone.retain(|it, _| self.started.contains(it) || !now.contains(it));
        assert_eq!(now.iter().find(|&&it| self.is_gone(it)), None, "it had gone, and is back");
        self.gone.extend(before.difference(&now).map(|&it| (it, state.version)));
        let ranks: BTreeSet<_> = state.processes.iter().map(|it| it.rank).collect();
        assert_eq!(ranks.len(), now.len(), "two processes share a rank");
        assert!(Some(ranks.len()) <= state.terms.max_ranks);
        if state.ending.is_none() {
            let members: BTreeSet<_> = state.members().map(|it| it.rank).collect();
            assert!(state.view.members().eq(members.iter().copied()));
            assert!(members.len() >= state.terms.min_ranks);
        }
        self.see(Arc::new(state.view.clone()));
    }

    /// The state or some engine has this view.
    pub fn see(&mut self, view: Arc<View>) {
        let first = self.views.entry(view.number()).or_insert_with(|| view.clone());
        assert_eq!(*first, view, "two views share a number");
    }

    /// Some process makes the transition with this number here.
    pub fn transit(&mut self, number: u64, position: Position) {
        let first = *self.transitions.entry(number).or_insert(position);
        assert_eq!(first, position, "transition {number} is made at two steps");
    }

    /// A process has the model with which it will begin a period.
    pub fn begin(&mut self, process: Incarnation, period: usize, value: f64) {
        if !self.is_gone(process) {
            let first = *self.periods[period].start.get_or_insert(value);
            assert_eq!(first, value, "process {process} begins period {period} with another model");
        }
    }

    /// A process begins a step in `view`, which adds `update` to its model.
    pub fn step(&mut self, process: Incarnation, period: usize, view: &View, update: f64) {
        assert!(!self.is_gone(process), "process {process} trains on, apart from the job");
        self.periods[period].drift += update / (view.size() - view.lost().len()) as f64;
        self.periods[period].view = Some(view.number());
    }

    /// A process has got the mean of the models at the end of a period.
    pub fn end(&mut self, process: Incarnation, period: usize, mean: f64) {
        if self.is_gone(process) {
            return;
        } else if self.periods.len() == period + 1 {
            self.periods.push(Period { earlier_losses: self.losses, ..Period::default() });
        }
        let Period { start, drift, earlier_losses, view, .. } = self.periods[period];
        if let Some(start) = start.filter(|_| earlier_losses == self.losses) {
            let due = start + drift;
            assert!((mean - due).abs() < TOLERANCE, "period {period} ends at {mean}, not {due}");
            let is_new = !std::mem::replace(&mut self.periods[period].is_checked, true);
            let earlier = period.checked_sub(1).and_then(|it| self.periods[it].view);
            let has_changed = view.zip(earlier).is_some_and(|(view, earlier)| view != earlier);
            self.count("mean kept", is_new);
            self.count("mean kept after a join or a leave", is_new && has_changed);
        }
    }
}

/// Checks a mix of tensors that hold a model and a step in turns, and gives the model. A fresh model
/// is not a number, and neither is anything that an evicted process sends.
pub fn model_in(mix: &[f64], step: u64) -> f64 {
    for pair in mix.chunks(2) {
        assert!(pair[0].is_finite(), "a fresh or an evicted model is in {mix:?}");
        assert!((pair[1] - step as f64).abs() < TOLERANCE, "{mix:?} is no mix of step {step}");
    }
    mix[0]
}
