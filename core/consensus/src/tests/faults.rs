//! Faults of real nodes, of which the simulated log knows nothing.

use std::time::{Duration, Instant};

use bluefog_membership::Departure::{Died, Evicted};
use bluefog_membership::{Change, Command, Incarnation};
use bluefog_tcp::Secret;

use super::threads::Threads;
use super::{HASTY_MS, Job, PATIENT_MS, terms};
use crate::liveness::on_ping;
use crate::messages::{Deaths, Pong};
use crate::{Fate, Progress};

const HASTY: Duration = Duration::from_millis(HASTY_MS);

#[test]
fn each_leader_dies_in_turn_until_one_process_is_left() {
    let mut job = Threads::start("abcde", terms(PATIENT_MS));
    for count in 1..5 {
        let leader = job.leader();
        job.kill(&[leader]);
        assert!(job.losses(&job.living(), count).contains(&(leader, Died)));
        job.settle();
    }
    job.assert_commits(&job.living());
}

#[test]
fn a_process_that_does_not_vote_outlives_all_voters() {
    let first = Secret::random().unwrap().fingerprint() / 2;
    let mut job = Threads::on_unix_sockets(first, 4, terms(PATIENT_MS));
    job.kill(&[first, first + 1, first + 2]);
    assert_eq!(job.losses(&[first + 3], 3), [0, 1, 2].map(|it| (first + it, Died)));
    job.assert_commits(&[first + 3]);
}

/// The recovery must wait for a silent process, which alone may know the furthest state.
#[test]
fn a_recovery_waits_for_all_who_live_and_outlasts_its_founder() {
    let mut job = Threads::start("aaabbc", terms(PATIENT_MS));
    job.set_frozen(4, true);
    job.kill(&[0, 3]);
    job.until(|| [1, 2, 5].iter().all(|&it| job.node(it).shared.lock().sealed_by == Some(1)));
    job.kill(&[1]);
    job.until(|| job.node(5).shared.lock().sealed_by == Some(2));
    assert_eq!(job.state(2).version, 0);
    job.set_frozen(4, false);
    assert_eq!(job.losses(&[2, 4, 5], 3), [(0, Died), (1, Died), (3, Died)]);
    job.assert_commits(&[4, 2, 5]);
}

#[test]
fn a_reported_death_has_its_reason() {
    let job = Threads::start("abc", terms(PATIENT_MS));
    job.set_frozen(2, true);
    job.node(1).report_death(2, "rank 2 was killed by SIGKILL".into());
    assert_eq!(job.losses(&[0, 1], 1), [(2, Died)]);
    let Change::Loss(loss) = &job.state(0).changes[0].1 else { panic!("it is a loss") };
    assert_eq!(loss.reason, "rank 2 was killed by SIGKILL");
}

#[test]
fn without_any_majority_nobody_is_evicted_and_all_go_on_after_the_heal() {
    let job = Threads::start("abc", terms(HASTY_MS));
    let start = Instant::now();
    job.cut(|a, b| a != b);
    job.until(|| start.elapsed() > HASTY && !(0..3).any(|it| job.has_lease(it)));
    job.partition(&[]);
    job.assert_commits(&[2, 1, 0]);
    assert_eq!(job.state(0).changes, []);
}

#[test]
fn a_process_that_stays_cut_off_gives_up() {
    let job = Threads::with_patience("abc", terms(HASTY_MS / 2), Duration::ZERO);
    job.partition(&[2]);
    job.until(|| job.fate(2).is_some());
    assert_eq!(job.fate(2), Some(Fate::CutOff));
}

/// It cannot know whether they had gone on without it, so it must not go on alone.
#[test]
fn a_process_that_wakes_to_find_all_others_ended_is_abandoned() {
    let mut job = Threads::start("aaa", terms(HASTY_MS / 2));
    job.set_frozen(2, true);
    job.partition(&[2]);
    assert_eq!(job.losses(&[0, 1], 1), [(2, Evicted)]);
    job.kill(&[0, 1]);
    job.set_frozen(2, false);
    let start = Instant::now();
    job.until(|| {
        assert!(!job.has_lease(2) && job.state(2).view.contains(0));
        // The time for which their ports must refuse is too long to wait for.
        let long_ago = start - Duration::from_secs(31);
        job.node(2).shared.network.0.lock().refusals.values_mut().for_each(|at| *at = long_ago);
        job.fate(2).is_some()
    });
    assert_eq!(job.fate(2), Some(Fate::Abandoned));
}

/// The new leader has not heard from it for long, but the old one has only just renewed its lease.
#[test]
fn a_new_leader_lets_the_leases_of_the_old_one_run_out() {
    let mut job = Threads::start("abca", terms(2 * HASTY_MS));
    assert_eq!((job.leader(), job.state(0).voters()), (0, vec![0, 1, 2]));
    job.cut(|a, b| a == 3 && b != 0);
    let start = Instant::now();
    job.until(|| start.elapsed() > 2 * HASTY);
    job.kill(&[0]);
    assert_eq!(job.losses(&[1, 2], 2), [(0, Died), (3, Evicted)]);
    assert!(!job.has_lease(3));
}

#[test]
fn a_process_whose_eviction_is_due_gets_no_lease() {
    let job = Threads::start("ab", terms(HASTY_MS));
    let (start, leader) = (Instant::now(), &job.node(0).shared);
    job.until(|| start.elapsed() > HASTY);
    job.set_frozen(1, true);
    job.set_frozen(0, true);
    leader.lock().heard.insert(1, (start, None));
    let pong = on_ping(leader, 1, 0, Progress::default(), Deaths::new());
    assert!(matches!(pong, Pong::Alive { has_majority: false, .. }));
}

/// Appends commands that do nothing, until the leader has dropped the entries that it has now.
pub fn outgrow_the_log(job: &Threads, leader: Incarnation) {
    let node = job.node(leader);
    let metrics = || node.shared.lock().metrics().unwrap();
    let last = metrics().last_log_index;
    job.until(|| {
        let writes = (0..64).map(|_| node.shared.write(Command::Finish { by: Incarnation::MAX }));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build();
        runtime.unwrap().block_on(futures_util::future::join_all(writes));
        metrics().purged.map(|it| it.index) > last
    });
}

#[test]
fn a_node_that_has_missed_much_catches_up_from_a_snapshot() {
    let job = Threads::start("abc", terms(PATIENT_MS));
    job.partition(&[2]);
    job.assert_commits(&[1, 0]);
    outgrow_the_log(&job, 0);
    assert_eq!(job.state(2).version, 0);
    job.partition(&[]);
    job.until(|| {
        job.log(2).propose(Command::Finish { by: 2 });
        job.state(2).ending.is_some()
    });
    assert_eq!(job.state(2), job.state(0));
}
