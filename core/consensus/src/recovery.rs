//! Starts the log again when so many voters have died that Raft can decide nothing more, as when
//! two ranks of three are killed at once.
//!
//! The oldest living member asks every other process to stop its Raft and to send its state. Once
//! each has answered or is known to be dead, the old log can grow no more, and the furthest of those
//! states holds all that any living process has acted on. A new *era* of Raft starts from there.
//!
//! This needs no majority, and so it cannot do without a process that is merely silent: that one may
//! be on the other side of a partition. Two nodes never recover at once, since the younger would
//! have to know the older to be dead.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bluefog_membership::Incarnation;
use futures_util::future::join_all;
use openraft::{EmptyNode, ServerState};

use crate::liveness::note_deaths;
use crate::messages::{Deaths, Request, Sealed};
use crate::raft::{Entry, Era};
use crate::shared::{Knowledge, Shared};

/// Whether this node must recover the log, or start the job's first era.
pub(crate) fn is_due(shared: &Shared, knowledge: &Knowledge) -> bool {
    let is_blocked = |voters: &BTreeSet<Incarnation>| {
        2 * voters.iter().filter(|&&it| knowledge.is_dead(it)).count() >= voters.len()
    };
    knowledge.oldest_living() == Some(shared.own)
        && knowledge.fate.is_none()
        && (knowledge.sealed_by == Some(shared.own)
            || knowledge.voter_sets().iter().any(is_blocked))
}

/// Returns early if some process does not answer. A later turn then tries again.
pub(crate) async fn recover(shared: &Arc<Shared>) {
    let own_era = shared.lock().era.number;
    let mut eras =
        BTreeMap::from([(shared.own, seal(shared, shared.own, own_era, Deaths::new()).await.era)]);
    loop {
        let (unasked, deaths): (Vec<_>, _) = {
            let knowledge = shared.lock();
            if !is_due(shared, &knowledge) {
                return;
            }
            let all = knowledge.state.processes.iter().map(|it| it.incarnation);
            (
                all.filter(|it| !eras.contains_key(it) && !knowledge.is_dead(*it)).collect(),
                knowledge.deaths.clone(),
            )
        };
        if unasked.is_empty() {
            break;
        }
        let ask = |&peer| {
            shared
                .network
                .call::<Sealed>(peer, Request::Seal { era: own_era, deaths: deaths.clone() })
        };
        let (answered, replies) = (eras.len(), join_all(unasked.iter().map(ask)).await);
        for (peer, reply) in unasked.into_iter().zip(replies) {
            if let Some(Sealed { era, state, deaths }) = reply {
                eras.insert(peer, era);
                shared.publish(state);
                note_deaths(shared, &mut shared.lock(), deaths);
            }
        }
        if eras.len() == answered {
            return;
        }
    }
    tracing::debug!("starting the log again, with {} processes", eras.len());
    found(shared, eras.into_values().max().unwrap_or(own_era) + 1).await;
}

/// Starts an era from this node's state, with this node as its only voter.
pub(crate) async fn found(shared: &Arc<Shared>, number: u64) {
    let _changing = shared.changing_era.lock().await;
    let raft = shared.start_raft(Era { number, founder: shared.own }).await;
    let state = Box::new((*shared.lock().state).clone());
    let expected = "an empty Raft elects its only voter";
    raft.initialize(BTreeMap::from([(shared.own, EmptyNode {})])).await.expect(expected);
    raft.wait(None).state(ServerState::Leader, "founding").await.expect(expected);
    raft.client_write(Entry::Restore(state)).await.expect(expected);
    shared.news.notify_one();
}

/// Stops this node's Raft for `founder`, whose request was made in the era with that number.
pub(crate) async fn seal(
    shared: &Shared,
    founder: Incarnation,
    era: u64,
    deaths: Deaths,
) -> Sealed {
    let _changing = shared.changing_era.lock().await;
    let is_heeded = {
        let knowledge = &mut *shared.lock();
        let is_late = knowledge.era.founder == founder && knowledge.era.number > era;
        let is_present = knowledge.state.process(founder).is_some() && !knowledge.is_dead(founder);
        if is_present && !is_late {
            note_deaths(shared, knowledge, deaths);
            knowledge.sealed_by = Some(founder);
        }
        is_present && !is_late
    };
    if is_heeded {
        shared.stop_raft().await;
    }
    let Knowledge { era, state, deaths, .. } = &*shared.lock();
    Sealed { era: era.number, state: state.clone(), deaths: deaths.clone() }
}
