//! What the leader does, and how the voters replace one that has died.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use bluefog_membership::{Command, Departure, Incarnation, Process};
use openraft::raft::TransferLeaderRequest;
use openraft::{ChangeMembers, EmptyNode};

use crate::network::REPLY;
use crate::shared::{Knowledge, Shared};

/// How long a death waits for a supervisor to give its reason.
const REASON: Duration = Duration::from_millis(100);
/// How long each voter gets to become the leader, before the next one tries.
const CANDIDACY: Duration = Duration::from_millis(250);

type Change = ChangeMembers<Incarnation, EmptyNode>;

/// The removals that are due, for a node that leads with a majority.
pub(crate) fn removals(shared: &Shared, knowledge: &Knowledge) -> Vec<Command> {
    let removal = |&Process { incarnation: by, rank, .. }: &Process| {
        let &(last_heard, progress) = knowledge.heard.get(&by).filter(|_| by != shared.own)?;
        let (departure, reason) = match knowledge.deaths.get(&by) {
            Some(Some(reason)) => (Departure::Died, reason.clone()),
            Some(None) if knowledge.mourned[&by].elapsed() >= REASON => {
                (Departure::Died, format!("rank {rank} has died"))
            }
            None if shared.is_overdue(knowledge, by) => {
                let seconds = last_heard.elapsed().as_secs_f32();
                let sign = format!("it gave no sign of life for {seconds:.1} s");
                (Departure::Evicted, format!("rank {rank} froze or was cut off: {sign}"))
            }
            _ => return None,
        };
        let samples = progress.map_or(0, |it| it.samples);
        Some(Command::Remove { by, departure, reason, samples })
    };
    knowledge.state.processes.iter().filter_map(removal).collect()
}

/// The next step towards a Raft with the state's processes and voters, if it lacks one.
fn next_change(shared: &Shared, knowledge: &Knowledge) -> Option<Change> {
    let metrics = knowledge.metrics()?;
    let nodes: BTreeSet<_> =
        metrics.membership_config.membership().nodes().map(|it| *it.0).collect();
    let wanted: BTreeSet<_> = knowledge.state.processes.iter().map(|it| it.incarnation).collect();
    let new: BTreeMap<_, _> = wanted.difference(&nodes).map(|&it| (it, EmptyNode {})).collect();
    if !new.is_empty() {
        return Some(Change::AddNodes(new));
    }
    // Voters that do not answer could never agree to their own replacement.
    let replication = metrics.replication.as_ref()?;
    let is_fit = |voter: &Incarnation| {
        let is_heard =
            knowledge.heard.get(voter).is_some_and(|it| it.0.elapsed() < shared.times.election);
        let has_log = replication.get(voter).is_some_and(Option::is_some);
        *voter == shared.own || is_heard && has_log && !knowledge.is_dead(*voter)
    };
    let voters = BTreeSet::from_iter(knowledge.state.voters());
    if knowledge.voter_sets() != [voters.clone()] && !voters.is_empty() && voters.iter().all(is_fit)
    {
        return Some(Change::ReplaceAllVoters(voters));
    }
    let gone = &(&nodes - &wanted) - &knowledge.voters();
    (!gone.is_empty()).then_some(Change::RemoveNodes(gone))
}

/// Makes Raft's nodes follow the state. What fails is tried again in a later turn.
pub(crate) async fn update_nodes(shared: &Shared) {
    loop {
        let next = {
            let knowledge = shared.lock();
            next_change(shared, &knowledge).zip(knowledge.raft.clone())
        };
        let Some((change, raft)) = next else { return };
        if !matches!(
            tokio::time::timeout(REPLY, raft.change_membership(change, true)).await,
            Ok(Ok(_))
        ) {
            return;
        }
    }
}

/// Raft would wait seconds for a leader that is known to be dead. So the voters act as if it had
/// handed over, and stand in turn until one wins. Any election is safe at any time.
///
/// Each begins with a pre-vote. A voter whose log is too short to win would otherwise raise its term
/// in every turn, and so keep the one that can from winning.
pub(crate) async fn replace_dead_leader(shared: &Shared) {
    let (start, mut turn) = (Instant::now(), 0);
    while start.elapsed() < shared.times.election {
        let (raft, vote, candidate) = {
            let knowledge = shared.lock();
            let living =
                Vec::from_iter(knowledge.voters().into_iter().filter(|&it| !knowledge.is_dead(it)));
            let has_leader = knowledge.leader().is_some_and(|it| !knowledge.is_dead(it));
            let Some((raft, metrics)) = knowledge.raft.clone().zip(knowledge.metrics()) else {
                return;
            };
            if has_leader || !living.contains(&shared.own) {
                return;
            }
            (raft, metrics.vote, living[turn % living.len()])
        };
        // A handover to any other node only makes this one free to vote.
        let _ =
            raft.handle_transfer_leader(TransferLeaderRequest::new(vote, !shared.own, None)).await;
        if candidate == shared.own {
            // It lets the others go first, since until then they would refuse their votes.
            tokio::time::sleep(CANDIDACY / 5).await;
            let _ = raft.trigger().elect(true).await;
        }
        turn += 1;
        tokio::time::sleep_until((start + CANDIDACY * turn as u32).into()).await;
    }
}
