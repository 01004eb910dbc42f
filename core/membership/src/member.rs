//! One process's part in membership: it follows the state, proposes what the state lacks from it,
//! and tells its program when to wait.

use std::sync::Arc;

use crate::{Change, Command, Incarnation, Log, Position, Stage, State, ViewNumber};

/// What a program that is about to begin a step must do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Begin it.
    Go,
    /// Ask again when the state has changed.
    Wait,
    /// Make a transition with all other members, and then ask again.
    Transition,
}

/// Call [`follow`](Self::follow) whenever the log has news, and [`propose`](Self::propose) after
/// every other method and from time to time.
pub struct Member {
    incarnation: Incarnation,
    state: Arc<State>,
    /// The last view that has been acted on. `None` for a newcomer.
    view: Option<ViewNumber>,
    /// The first step that the program has not begun.
    next: Position,
    /// The number of a transition, and this process's promise for it.
    hold: Option<(u64, Position)>,
    /// The numbers of the transition that it has asked for, and of the one that it is ready in.
    requested: Option<u64>,
    ready: Option<(u64, bool)>,
    /// A newcomer's `Enter`, until the state has it.
    entering: Option<Command>,
    has_finished: bool,
}

impl Member {
    /// For a process that is in `state`.
    pub fn new(incarnation: Incarnation, state: Arc<State>) -> Self {
        let is_member = state.process(incarnation).is_some_and(|it| it.is_member());
        let view = is_member.then(|| state.view.number());
        let (next, hold, requested, ready, entering, has_finished) = Default::default();
        Self { incarnation, state, view, next, hold, requested, ready, entering, has_finished }
    }

    /// The state as of the last `follow`.
    pub fn state(&self) -> &Arc<State> {
        &self.state
    }

    /// `None` once the job has gone on without this process.
    pub fn stage(&self) -> Option<Stage> {
        self.state.process(self.incarnation).map(|it| it.stage)
    }

    /// The first step that the program has not begun.
    pub fn position(&self) -> Position {
        self.next
    }

    /// Takes the log's latest state. Gives the changes that the engine must now make, in order.
    pub fn follow(&mut self, log: &dyn Log) -> Vec<(ViewNumber, Change)> {
        let earlier = std::mem::replace(&mut self.state, log.state());
        let Some(stage) = self.stage() else { return Vec::new() };
        // It may have been sent back to `Starting`, unseen.
        if stage != Stage::Starting || earlier.transitions != self.state.transitions {
            self.entering = None;
        }
        let mut changes = Vec::new();
        for (number, change) in &self.state.changes {
            match (self.view, change) {
                (Some(view), _) if *number > view => {}
                (None, Change::Admission { arrivals, position, .. })
                    if arrivals.iter().any(|it| it.1 == self.incarnation) =>
                {
                    self.next = *position;
                }
                _ => continue,
            }
            self.view = Some(*number);
            changes.push((*number, change.clone()));
        }
        let number = self.state.transitions;
        if self.state.transition.is_some() && stage == Stage::Member {
            self.hold = self.hold.filter(|hold| hold.0 == number).or(Some((number, self.next)));
        }
        changes
    }

    /// Proposes the command that the state lacks from this process, if there is one.
    pub fn propose(&self, log: &dyn Log) {
        self.proposal().into_iter().for_each(|command| log.propose(command));
    }

    fn proposal(&self) -> Option<Command> {
        let (by, state, number) = (self.incarnation, &self.state, self.state.transitions);
        if self.stage()? != Stage::Member {
            return self.entering.clone();
        } else if self.has_finished && state.ending.is_none() {
            return Some(Command::Finish { by });
        }
        let Some(transition) = &state.transition else {
            return (self.requested == Some(number)).then_some(Command::Request { by, number });
        };
        if !transition.holds.contains_key(&by) {
            return self.hold.map(|(number, position)| Command::Hold { by, number, position });
        }
        let (_, leaves) =
            self.ready.filter(|it| it.0 == number && !transition.ready.contains_key(&by))?;
        Some(Command::Ready { by, number, position: self.next, leaves })
    }

    /// A member's program is about to begin the step at `position`.
    pub fn reach(&mut self, position: Position) -> Verdict {
        self.next = position;
        match self.state.transition.as_ref().map(|it| it.position) {
            Some(Some(agreed)) if position >= agreed => return Verdict::Transition,
            Some(None) if self.hold.is_some_and(|hold| position >= hold.1) => return Verdict::Wait,
            _ => self.next.step += 1,
        }
        Verdict::Go
    }

    /// The program has left its loop, so it will next be at the start of another, if any.
    pub fn end_phase(&mut self, phase: u32) {
        self.next = self.next.max(Position { phase: phase + 1, step: 0 });
    }

    /// Asks for a transition, unless one is open already.
    pub fn request(&mut self) {
        self.requested = Some(self.state.transitions);
    }

    /// The program has done its part in the transition. It must make no call while `is_ready`.
    pub fn set_ready(&mut self, leaves: bool) {
        self.ready = Some((self.state.transitions, leaves));
    }

    /// Whether it waits for the other members to be ready too.
    pub fn is_ready(&self) -> bool {
        self.ready.is_some_and(|it| it.0 == self.state.transitions)
    }

    /// A newcomer's program has come to the loop of `phase`. It waits while `is_entering`.
    pub fn enter(&mut self, phase: u32, memory: Option<(u64, usize)>) {
        self.entering = Some(Command::Enter { by: self.incarnation, phase, memory });
    }

    /// Afterwards it is a member, or must enter again, perhaps in a later phase.
    pub fn is_entering(&self) -> bool {
        self.entering.is_some() || matches!(self.stage(), Some(Stage::Waiting(_)))
    }

    /// The program has ended.
    pub fn finish(&mut self) {
        self.has_finished = true;
    }
}
