//! Heartbeats, the lease, and news of deaths.
//!
//! Each process pings the voters, so that whichever leads knows who is silent. The leader's answer
//! renews the process's *lease*: the time in which it cannot have been evicted. Pings and their
//! answers also spread what is known of deaths.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bluefog_membership::Incarnation;

use crate::messages::{Deaths, Pong, Progress, Request};
use crate::shared::{Fate, Knowledge, Shared};

/// Each process has lifelines to the voters, and to so many of the processes after it.
const WATCHED: usize = 8;
/// Members whose ports have refused for so long have ended. A firewall can refuse too, so we wait.
const REFUSED: Duration = Duration::from_secs(30);

/// Call this in each turn of the node's loop. It gives up after `patience` without a lease.
pub(crate) fn turn(shared: &Arc<Shared>, patience: Duration, now: Instant) {
    let knowledge = &mut *shared.lock();
    if now - std::mem::replace(&mut knowledge.last_turn, now) > shared.times.election {
        // It could hear nobody meanwhile.
        knowledge.woken = Some(now);
        knowledge.heard.values_mut().for_each(|heard| heard.0 = now);
    }
    let (state, voters) = (knowledge.state.clone(), knowledge.voters());
    let is_relevant = |it: &Incarnation| state.process(*it).is_some() || voters.contains(it);
    knowledge.deaths.retain(|it, _| is_relevant(it));
    knowledge.mourned.retain(|it, _| is_relevant(it));
    knowledge.heard.retain(|it, _| is_relevant(it));
    let all: Vec<_> = state.processes.iter().map(|it| it.incarnation).collect();
    all.iter().for_each(|&it| _ = knowledge.heard.entry(it).or_insert((now, None)));

    let place = all.iter().position(|&it| it == shared.own);
    let is_other = |it: &Incarnation| *it != shared.own && !knowledge.is_dead(*it);
    let next = all.iter().cycle().skip(place.unwrap_or(0) + 1).take(WATCHED.min(all.len()));
    let watched: BTreeSet<_> = next.chain(&voters).copied().filter(is_other).collect();
    watched.into_iter().for_each(|peer| shared.network.0.lock().watch(peer, now));

    if now >= knowledge.next_ping {
        let mut peers: BTreeSet<_> = voters.into_iter().chain(state.voters()).collect();
        peers.extend(knowledge.oldest_living());
        // The voters that it knows may be gone, and only others can tell it so.
        peers.extend(all.iter().filter(|_| now - knowledge.confirmed > shared.times.lease));
        for peer in peers.into_iter().filter(is_other) {
            tokio::spawn(ping(shared.clone(), peer));
        }
        knowledge.next_ping = now + shared.times.ping;
    }
    if shared.has_majority(knowledge) {
        knowledge.confirmed = now;
    }
    let fate =
        if place.is_none() { Some(Fate::Removed) } else { fate(shared, knowledge, patience, now) };
    knowledge.fate = knowledge.fate.or(fate);
}

fn fate(shared: &Shared, knowledge: &Knowledge, patience: Duration, now: Instant) -> Option<Fate> {
    let refusals = &shared.network.0.lock().refusals;
    let has_ended =
        |it| knowledge.is_dead(it) || refusals.get(&it).is_some_and(|&at| now - at > REFUSED);
    let mut others =
        knowledge.state.members().map(|it| it.incarnation).filter(|&it| it != shared.own);
    let waited = now - knowledge.confirmed.max(knowledge.woken.unwrap_or(knowledge.confirmed));
    // If all others are known to be dead, this process recovers the log and goes on.
    let can_recover = others.clone().all(|it| knowledge.is_dead(it));
    if knowledge.oldest_living().is_none()
        || waited > shared.times.eviction && !can_recover && others.all(has_ended)
    {
        return Some(Fate::Abandoned);
    }
    (waited > patience.max(2 * shared.times.eviction)).then_some(Fate::CutOff)
}

async fn ping(shared: Arc<Shared>, peer: Incarnation) {
    let (sent, request) = {
        let Knowledge { state, progress, deaths, .. } = &*shared.lock();
        (
            Instant::now(),
            Request::Ping { version: state.version, progress: *progress, deaths: deaths.clone() },
        )
    };
    let Some(pong) = shared.network.call(peer, request).await else { return };
    let knowledge = &mut *shared.lock();
    let had_lease = knowledge.confirmed.elapsed() < shared.times.lease;
    match pong {
        Pong::Gone => knowledge.fate = knowledge.fate.or(Some(Fate::Removed)),
        Pong::Alive { has_majority, deaths } => {
            note_deaths(&shared, knowledge, deaths);
            if has_majority {
                knowledge.confirmed = knowledge.confirmed.max(sent);
            }
        }
    }
    if !had_lease && knowledge.confirmed >= sent || knowledge.fate.is_some() {
        shared.news.notify_one();
    }
}

pub(crate) fn on_ping(
    shared: &Shared,
    from: Incarnation,
    version: u64,
    progress: Progress,
    deaths: Deaths,
) -> Pong {
    let knowledge = &mut *shared.lock();
    // Its removal may be in the log already, so it must get no lease.
    let is_too_late = shared.is_overdue(knowledge, from);
    if knowledge.state.process(from).is_some() {
        knowledge.heard.extend((!is_too_late).then(|| (from, (Instant::now(), Some(progress)))));
        note_deaths(shared, knowledge, deaths);
    } else if knowledge.state.version >= version {
        return Pong::Gone;
    }
    let has_majority = shared.has_majority(knowledge) && !is_too_late;
    Pong::Alive { has_majority, deaths: knowledge.deaths.clone() }
}

/// A lifeline has shown that the process has ended.
pub(crate) fn on_death(shared: &Shared, process: Incarnation) {
    let knowledge = &mut *shared.lock();
    // While this process was frozen, the others may have evicted it, finished, and exited.
    let woken = match knowledge.last_turn.elapsed() > shared.times.election {
        true => Some(Instant::now()),
        false => knowledge.woken,
    };
    let is_unsure =
        |woken| knowledge.confirmed < woken && woken - knowledge.confirmed > shared.times.lease;
    if !woken.is_some_and(is_unsure) {
        note_deaths(shared, knowledge, Deaths::from([(process, None)]));
    }
}

pub(crate) fn note_deaths(shared: &Shared, knowledge: &mut Knowledge, deaths: Deaths) {
    for (process, reason) in deaths {
        let is_news =
            knowledge.deaths.get(&process).is_none_or(|known| known.is_none() && reason.is_some());
        let is_relevant =
            || knowledge.state.process(process).is_some() || knowledge.voters().contains(&process);
        if is_news && process != shared.own && is_relevant() {
            let now = Instant::now();
            knowledge.deaths.insert(process, reason);
            knowledge.mourned.entry(process).or_insert(now);
            knowledge.next_ping = now;
            shared.news.notify_one();
        }
    }
}
