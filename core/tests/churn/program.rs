//! What each process runs: loops like that of `bf.steps`, on a model of one number.

use std::cell::Cell;
use std::rc::Rc;

use bluefog_core::membership::{Ending, Position, Stage};
use bluefog_core::ops::{self, Operands, Weights};
use bluefog_core::{Handle, Outcome, Rank, Tensor, View};

use crate::ledger::model_in;
use crate::process::{Activity, Failed, Process};

/// What all processes of a job run.
pub struct Script {
    /// How many loops it has, and how many steps each.
    pub phases: u32,
    pub steps: u64,
    /// How often a tensor repeats the model.
    pub repeats: usize,
    /// Every so many steps begin with an allreduce, which may stay in flight until the next.
    pub collective_every: u64,
    pub overlaps: bool,
    /// Whether a loss makes the members ask for a transition, as a sampler does.
    pub has_sampler: bool,
    /// The latest loop that some member has begun, of which newcomers can read.
    pub briefing: Cell<Option<u32>>,
}

/// How a program has ended, unless it has failed.
#[derive(Debug, PartialEq)]
pub enum Exit {
    Finished,
    Left,
    /// A newcomer has found the job over.
    TooLate,
    /// A newcomer has lost all who could have given it the state.
    NoDonor,
}

struct Program {
    process: Rc<Process>,
    script: Rc<Script>,
    model: f64,
    /// How many averages the job has taken. A newcomer does not know.
    period: Option<usize>,
    /// How many ranks had the state at the last meeting.
    workers: usize,
    in_flight: Option<(Handle, u64)>,
}

pub async fn run(process: Rc<Process>, script: Rc<Script>) -> Result<Exit, Failed> {
    let is_founder = process.member.borrow().stage() == Some(Stage::Member);
    let (model, period) = if is_founder { (0.0, Some(0)) } else { (f64::NAN, None) };
    let phases = script.phases;
    let mut program = Program { process, script, model, period, workers: 0, in_flight: None };
    for phase in 0..phases {
        if let Some(exit) = program.run_loop(phase).await? {
            return Ok(exit);
        }
        program.process.member.borrow_mut().end_phase(phase);
    }
    let process = program.process;
    process.update(|member| member.finish());
    process.engine.borrow_mut().retire();
    process.run(Activity::Finish, ops::barrier()).await?;
    process.wait_for(|member| member.state().ending.as_ref().map(drop)).await?;
    Ok(Exit::Finished)
}

fn values(outcome: Outcome) -> Vec<f64> {
    outcome.and_then(|tensor| tensor.to_vec()).expect("a tensor of numbers")
}

/// One or two neighbours on each side, in a circle of the members. Such weights keep the mean.
fn weights(view: &View, rank: Rank, step: u64) -> Weights {
    let members: Vec<_> = view.members().collect();
    let (count, index) = (members.len(), members.binary_search(&rank).expect("a member"));
    let mut shifts = vec![1 % count, (1 << (step % 8)) % count];
    shifts.dedup();
    shifts.retain(|&shift| shift > 0);
    let own = 1.0 / (shifts.len() + 1) as f64;
    let sources = shifts.iter().map(|it| (members[(index + count - it) % count], own)).collect();
    let destinations = shifts.iter().map(|it| (members[(index + it) % count], 1.0)).collect();
    Weights { own, sources, destinations, declined: Vec::new() }
}

impl Program {
    fn operands(&self, step: u64) -> Operands {
        let model = if self.process.is_forgotten.get() { f64::NAN } else { self.model };
        Operands::in_place([model, step as f64].repeat(self.script.repeats).into())
    }

    /// What a process computes after its eviction is its own affair.
    fn model_in(&self, outcome: Outcome, step: u64) -> f64 {
        if self.process.is_forgotten.get() { f64::NAN } else { model_in(&values(outcome), step) }
    }

    /// Each rank, and its flag.
    async fn gather(&self, activity: Activity, flag: bool) -> Result<Vec<(Rank, bool)>, Failed> {
        let note = Tensor::from(vec![(2 * self.process.rank + usize::from(flag)) as f64]);
        let notes = values(self.process.run(activity, ops::allgather(note)).await?);
        Ok(notes.iter().map(|&note| (note as Rank / 2, note as Rank % 2 == 1)).collect())
    }

    /// `None` if the program goes on after it.
    async fn run_loop(&mut self, phase: u32) -> Result<Option<Exit>, Failed> {
        let (process, script) = (self.process.clone(), self.script.clone());
        let first = match self.period {
            Some(_) => 0,
            None => match self.enter(phase).await? {
                Some(step) => step,
                None => return Ok((script.briefing.get() <= Some(phase)).then_some(Exit::TooLate)),
            },
        };
        if !self.hand_over().await? {
            return Ok(Some(Exit::NoDonor));
        }
        script.briefing.set(script.briefing.get().max(Some(phase)));
        for step in first..script.steps {
            let position = Position { phase, step };
            while self.must_meet(position).await? {
                let (number, leaves) =
                    (process.member.borrow().state().transitions, process.has_notice.get());
                process.ledger.borrow_mut().transit(number, position);
                self.meet_and_average(step, leaves).await?;
                if !process.complete_transition(leaves).await? {
                    return Ok(Some(Exit::Left));
                }
                self.hand_over().await?;
            }
            self.step(step).await?;
        }
        self.meet_and_average(script.steps, false).await?;
        Ok(None)
    }

    /// For a newcomer. Gives its first step, or `None` if that loop or the whole job is over.
    async fn enter(&self, phase: u32) -> Result<Option<u64>, Failed> {
        let (process, briefing) = (&self.process, &self.script.briefing);
        let is_over = |it: &Option<Ending>| matches!(it, Some(Ending::Finished | Ending::Stopped));
        loop {
            let is_in_time = process.wait_for(|member| match is_over(&member.state().ending) {
                true => Some(false),
                false => briefing.get().map(|briefed| briefed == phase),
            });
            if !is_in_time.await? {
                return Ok(None);
            }
            process.update(|member| member.enter(phase, None));
            let position = process.wait_for(|member| match member.stage()? {
                Stage::Member => Some(Some(member.position())),
                _ => (is_over(&member.state().ending) || !member.is_entering()).then_some(None),
            });
            if let Some(position) = position.await? {
                assert_eq!(position.phase, phase);
                return Ok(Some(position.step));
            }
            process.count("newcomer sent back", briefing.get() > Some(phase));
        }
    }

    async fn must_meet(&self, position: Position) -> Result<bool, Failed> {
        let view = self.process.engine.borrow().view();
        let has_lost_some = view.size() - view.lost().len() < self.workers;
        if self.process.has_notice.get() || self.script.has_sampler && has_lost_some {
            self.process.update(|member| member.request());
        }
        self.process.reach(position).await
    }

    async fn step(&mut self, step: u64) -> Result<(), Failed> {
        let (process, period) = (self.process.clone(), self.period.expect("it has the state"));
        let view = process.engine.borrow().view();
        let update = ((process.incarnation * 7 + step * 3) % 11) as f64;
        process.ledger.borrow_mut().step(process.incarnation, period, &view, update);
        self.model += update;
        self.settle().await?;
        if step.is_multiple_of(self.script.collective_every) {
            let allreduce = ops::allreduce(self.operands(step), true).named(Some("loss"));
            self.in_flight = Some((process.start(allreduce), step));
            if !self.script.overlaps {
                self.settle().await?;
            }
        }
        let gossip =
            ops::neighbor_allreduce(self.operands(step), weights(&view, process.rank, step));
        let mix = process.run(Activity::Gossip, gossip.in_view(view.number())).await?;
        self.model = self.model_in(mix, step);
        Ok(())
    }

    async fn settle(&mut self) -> Result<(), Failed> {
        if let Some((handle, step)) = self.in_flight.take() {
            self.process.activity.set(Activity::Collective);
            self.model_in(self.process.finish(handle).await?, step);
        }
        Ok(())
    }

    async fn meet_and_average(&mut self, step: u64, leaves: bool) -> Result<(), Failed> {
        let (process, period) = (self.process.clone(), self.period.expect("it has the state"));
        process.run(Activity::Barrier, ops::barrier()).await?;
        process.run(Activity::Drain, ops::drain()).await?;
        assert!(self.in_flight.iter().all(|it| it.0.is_done()), "a call outlasts the drain");
        self.settle().await?;
        if self.gather(Activity::Average, leaves).await?.iter().any(|note| !note.1) {
            let mean = process.run(Activity::Average, ops::allreduce(self.operands(step), true));
            self.model = self.model_in(mean.await?, step);
            process.ledger.borrow_mut().end(process.incarnation, period, self.model);
            self.period = Some(period + 1);
        }
        Ok(())
    }

    /// Newcomers copy the state of those who have it. Gives false if none is left.
    async fn hand_over(&mut self) -> Result<bool, Failed> {
        let (process, rank) = (self.process.clone(), self.process.rank);
        loop {
            let notes = self.gather(Activity::HandOver, self.period.is_some()).await?;
            let [able, needy] = [true, false].map(|has_state| {
                Vec::from_iter(notes.iter().filter(|it| it.1 == has_state).map(|it| it.0))
            });
            if able.is_empty() {
                process.count("newcomer whose donors were all lost", true);
                return Ok(false);
            } else if let Some(period) = self.period.filter(|_| needy.is_empty()) {
                process.ledger.borrow_mut().begin(process.incarnation, period, self.model);
                self.workers = able.len();
                return Ok(true);
            }
            let donor = |needy: Rank| able[needy % able.len()];
            let sources = Vec::from_iter(self.period.is_none().then(|| donor(rank)));
            let takers = Vec::from_iter(needy.into_iter().filter(|&it| donor(it) == rank));
            let (activity, state) = match self.period {
                Some(period) if !takers.is_empty() => {
                    let model = if process.is_forgotten.get() { f64::NAN } else { self.model };
                    (Activity::Giving, [model, period as f64].repeat(self.script.repeats))
                }
                Some(_) => (Activity::HandOver, Vec::new()),
                None => (Activity::Taking, Vec::new()),
            };
            let copy = ops::neighbor_allgather(state.into(), sources, takers);
            let state = values(process.run(activity, copy).await?);
            process
                .count("newcomer whose donor was lost", state.is_empty() && self.period.is_none());
            if let [_, period, ..] = state[..] {
                assert_eq!(state.len(), 2 * self.script.repeats, "the state has come in part");
                (self.model, self.period) = (state[0], Some(period as usize));
            }
        }
    }
}
