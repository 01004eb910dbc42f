//! How real nodes take newcomers, and refuse them.

use bluefog_membership::Departure::Died;
use bluefog_membership::{Command, Incarnation, Member, Position, Stage, Terms, Verdict};
use bluefog_tcp::Secret;

use super::faults::outgrow_the_log;
use super::threads::Threads;
use super::{Job, PATIENT_MS, terms};
use crate::{Client, ClientError, Fate, Progress, Refusal};

/// Plays every process's part in a transition, until the newcomer is a member.
fn admit(job: &Threads, newcomer: Incarnation) {
    let member = |it| (it, Member::new(it, job.state(it)));
    let mut members = Vec::from_iter(job.living().into_iter().map(member));
    members.iter_mut().filter(|it| it.0 == newcomer).for_each(|it| it.1.enter(0, None));
    job.until(|| {
        for (process, member) in &mut members {
            member.follow(job.log(*process));
            let position = member.state().transition.as_ref().and_then(|it| it.position);
            if position.is_some_and(|it| member.reach(it) == Verdict::Transition) {
                member.set_ready(false);
            }
            member.propose(job.log(*process));
        }
        members.iter().all(|it| it.1.state().members().any(|it| it.incarnation == newcomer))
    });
}

#[test]
fn newcomers_join_through_followers_and_outlive_all_founders() {
    let mut job = Threads::start("abc", terms(PATIENT_MS));
    outgrow_the_log(&job, 0);
    for (newcomer, contact) in [(10, 2), (11, 10)] {
        assert_ne!(job.leader(), contact);
        job.join(newcomer, contact).unwrap();
        assert_eq!(job.state(newcomer).process(newcomer).unwrap().stage, Stage::Starting);
        admit(&job, newcomer);
    }
    job.settle();
    job.kill(&[0, 1, 2]);
    job.until(|| [10, 11].iter().all(|&it| job.state(it).view.members().eq([3, 4])));
    job.join(12, 11).unwrap();
    admit(&job, 12);
    assert!(job.state(12).view.members().eq([0, 3, 4]));
}

#[test]
fn a_newcomer_that_dies_frees_its_rank_and_makes_no_view() {
    let mut job = Threads::start("aa", Terms { max_ranks: Some(3), ..terms(PATIENT_MS) });
    job.join(10, 1).unwrap();
    assert_eq!(job.join(11, 0), Err(Refusal::Full(3)));
    job.kill(&[10]);
    job.until(|| job.state(1).vacancies() == 1);
    job.join(11, 1).unwrap();
    assert_eq!((job.state(11).process(11).unwrap().rank, job.state(11).view.number()), (2, 0));
}

#[test]
fn a_newcomer_is_abandoned_if_all_members_die() {
    let mut job = Threads::start("aa", terms(PATIENT_MS));
    job.join(10, 1).unwrap();
    job.kill(&[0]);
    assert_eq!(job.losses(&[1, 10], 1), [(0, Died)]);
    job.kill(&[1]);
    job.until(|| job.fate(10) == Some(Fate::Abandoned));
}

#[test]
fn a_closed_job_and_one_that_has_ended_refuse() {
    let mut closed = Threads::start("a", Terms { max_ranks: None, ..terms(PATIENT_MS) });
    assert_eq!(closed.join(10, 0), Err(Refusal::Closed));
    let mut job = Threads::start("aa", terms(PATIENT_MS));
    job.until(|| {
        job.log(0).propose(Command::Finish { by: 0 });
        job.state(1).ending.is_some()
    });
    assert_eq!(job.join(10, 1), Err(Refusal::Ended));
}

#[test]
fn a_member_that_is_cut_off_gives_no_rank() {
    let mut job = Threads::start("abc", terms(PATIENT_MS));
    job.partition(&[2]);
    assert_eq!(job.join(10, 2), Err(Refusal::NoMajority));
}

#[test]
fn a_client_needs_the_secret() {
    let job = Threads::start("a", terms(PATIENT_MS));
    let client = Client::connect(&[job.address(0)], &Secret::random().unwrap());
    assert!(matches!(client, Err(ClientError::OtherSecret)));
    job.assert_commits(&[0]);
}

#[test]
fn any_member_gives_the_progress_of_all_and_its_briefing() {
    let job = Threads::start("abca", terms(PATIENT_MS));
    let progress = Progress { position: Position { phase: 0, step: 7 }, samples: 70 };
    job.node(1).set_progress(progress);
    let mut client = job.client(3);
    job.until(|| client.status().unwrap().progress.get(&1) == Some(&progress));
    assert_eq!(client.status().unwrap().voters, [0, 1, 2]);
    assert!(job.node(3).ask_briefing(1).recv().is_err());
    job.node(1).set_briefing(vec![1, 2, 3]);
    assert_eq!(job.node(3).ask_briefing(1).recv().unwrap(), [1, 2, 3]);
}
