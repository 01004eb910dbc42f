//! What bfrun knows of a job that may lose ranks: who its members are, which of them run in its own
//! slots, and what has been lost. The members decide all that; bfrun only hears of it.

use std::collections::{BTreeMap, HashSet};

use bluefog_control::{News, Notice, Progress, Rank};
use bluefog_membership::{Incarnation, Terms, ViewNumber};

use super::fault::Fault;
use crate::process::Exit;
use crate::words::{counted, listed};

/// The process in one slot.
#[derive(Default)]
pub struct Occupant {
    /// Whether it has come to a job that was running.
    pub is_newcomer: bool,
    /// `None` until a newcomer has joined.
    pub rank: Option<Rank>,
    pub incarnation: Option<Incarnation>,
    /// The last of `Left`, `Stopped` and `Evicted` that it has sent.
    pub farewell: Option<Notice>,
    /// Whether its loss has been dealt with, though it may still run.
    pub is_written_off: bool,
    /// Whether bfrun can no longer see it end.
    pub is_out_of_reach: bool,
    /// Whether another is to start, once it has been cleaned up.
    pub is_replaced: bool,
    /// `None` if it does not count its calls. It stays after the process has ended.
    pub progress: Option<Progress>,
}

struct Loss {
    fault: Fault,
    /// How far it had come. `None` for a rank of another bfrun, and for one that was not a member.
    progress: Option<Progress>,
    is_own: bool,
}

pub struct Survival {
    pub terms: Terms,
    pub occupants: Vec<Occupant>,
    /// How many more ranks may be started again.
    pub respawns: u32,
    /// Whether a member has seen all members end their programs.
    pub has_finished: bool,
    view: ViewNumber,
    members: BTreeMap<Rank, Option<Incarnation>>,
    /// The members that are known to be lost, and the newcomers that are known to be admitted.
    gone: HashSet<Incarnation>,
    admitted: HashSet<Incarnation>,
    founders: usize,
    losses: Vec<Loss>,
}

impl Survival {
    pub fn new(terms: Terms, slots: usize, respawns: u32, is_joining: bool) -> Self {
        let founders = if is_joining { 0 } else { slots };
        let occupant = |slot| Occupant {
            is_newcomer: is_joining,
            rank: Some(slot).filter(|_| !is_joining),
            ..Occupant::default()
        };
        let (occupants, members) =
            ((0..slots).map(occupant).collect(), (0..founders).map(|rank| (rank, None)).collect());
        let (has_finished, view, gone, admitted, losses) = Default::default();
        Self {
            terms,
            occupants,
            respawns,
            has_finished,
            view,
            members,
            gone,
            admitted,
            founders,
            losses,
        }
    }

    pub fn is_open(&self) -> bool {
        self.terms.max_ranks.is_some()
    }

    pub fn count(&self) -> usize {
        self.members.len()
    }

    pub fn follow(&mut self, news: &News) {
        if news.view >= self.view {
            let members = news.members.iter().filter(|it| !self.gone.contains(&it.1));
            self.members = members.map(|&(rank, incarnation)| (rank, Some(incarnation))).collect();
            self.view = news.view;
        }
    }

    /// Returns false if that was known already.
    pub fn note_arrival(&mut self, incarnation: Incarnation) -> bool {
        self.admitted.insert(incarnation)
    }

    /// Takes a process out of the members. Returns false if it was known to be lost.
    pub fn remove(&mut self, rank: Rank, incarnation: Option<Incarnation>) -> bool {
        self.members
            .retain(|&other, theirs| other != rank || theirs.is_some() && *theirs != incarnation);
        incarnation.is_none_or(|it| self.gone.insert(it))
    }

    pub fn slot_of(&self, incarnation: Incarnation) -> Option<Rank> {
        self.occupants
            .iter()
            .position(|it| it.incarnation == Some(incarnation) && !it.is_out_of_reach)
    }

    /// Whether the slot's process is a member, or was until it was lost.
    pub fn was_admitted(&self, slot: Rank) -> bool {
        let Occupant { is_newcomer, incarnation, .. } = self.occupants[slot];
        !is_newcomer || incarnation.is_some_and(|it| self.admitted.contains(&it))
    }

    pub fn is_gone(&self, slot: Rank) -> bool {
        self.occupants[slot].incarnation.is_some_and(|it| self.gone.contains(&it))
    }

    /// `slot` is `None` for a rank of another bfrun. Gives the notice for the user.
    pub fn record(&mut self, slot: Option<Rank>, fault: Fault) -> String {
        let progress = slot.filter(|&it| self.was_admitted(it) && !matches!(fault, Fault::Left(_)));
        let progress = progress.map(|slot| self.occupants[slot].progress.unwrap_or_default());
        let notice = format!("{fault}; going on with {}", counted(self.count(), "rank"));
        self.losses.push(Loss { fault, progress, is_own: slot.is_some() });
        notice
    }

    /// Takes the loss of this rank off the list, since it ends the job after all.
    pub fn take_loss_of(&mut self, rank: Rank) -> Option<Fault> {
        let index = self.losses.iter().rposition(|loss| loss.fault.rank() == Some(rank))?;
        Some(self.losses.remove(index).fault)
    }

    /// Why bfrun fails although no fault has stopped its ranks, now that all have ended.
    pub fn take_final_fault(&mut self) -> Option<Fault> {
        let is_counting = self.occupants.iter().any(|it| it.progress.is_some());
        if !self.has_finished
            && (self.is_open() || self.occupants.iter().any(|it| it.is_out_of_reach))
        {
            let index = self.losses.iter().rposition(|loss| loss.is_own)?;
            return Some(Fault::NoneLeft(self.losses.remove(index).fault.into()));
        }
        let is_final = |Loss { fault, progress, .. }: &Loss| {
            let is_own_error = matches!(fault, Fault::Failed(_, Exit::Code(_)) | Fault::Stuck(_));
            let mut others = self.occupants.iter().filter_map(|it| it.progress);
            progress.is_some_and(|lost| !others.any(|it| it.has_passed(lost, is_own_error)))
        };
        let index = self.losses.iter().position(is_final).filter(|_| is_counting)?;
        Some(Fault::LostAtEnd(self.losses.remove(index).fault.into()))
    }

    /// What the job has lost, if it has survived anything.
    pub fn summary(&self) -> Option<String> {
        let reasons = listed(&Vec::from_iter(self.losses.iter().map(|loss| &loss.fault)), "; ");
        match (self.losses.len(), self.is_open()) {
            (0, _) => None,
            (lost, false) => Some(format!(
                "the job went on without {lost} of {} ranks: {reasons}",
                self.founders
            )),
            // Each has had its notice, and a long job may have had thousands.
            (lost, true) => Some(format!(
                "the job went on after {} had gone, and {} had come",
                counted(lost, "rank"),
                self.admitted.len()
            )),
        }
    }
}
