use super::*;

fn address(host: char, ip: &str) -> Address {
    let (control_port, link_port, memory) = Default::default();
    Address { host: host.into(), ip: ip.parse().unwrap(), control_port, link_port, memory }
}

/// A rank on each of `hosts`, whose incarnation is its number. It takes up to six.
pub fn job(hosts: &str, min_ranks: usize) -> State {
    let terms = Terms { min_ranks, max_ranks: Some(6), port: None, eviction_ms: 1 };
    State::new(terms, (0..).zip(hosts.chars().map(|it| address(it, "127.0.0.1"))).collect())
}

fn reserve(state: &mut State, by: Incarnation, host: char, ip: &str) -> Option<(Rank, usize)> {
    let (contact, dialled) = (state.processes[0].incarnation, "10.0.0.1".parse().unwrap());
    let (address, departures) = (address(host, ip), state.departures);
    state.apply(&Command::Reserve { by, address, contact, dialled, departures });
    state.process(by).map(|it| (it.rank, it.local_rank))
}

fn kill(state: &mut State, by: Incarnation) {
    let (departure, reason) = (Departure::Died, String::new());
    assert!(state.apply(&Command::Remove { by, departure, reason, samples: 0 }));
}

fn enter(state: &mut State, by: Incarnation, phase: u32) {
    reserve(state, by, 'a', "127.0.0.1").unwrap();
    assert!(state.apply(&Command::Enter { by, phase, memory: None }));
}

/// All members hold at a step that is their incarnation, and are then ready.
fn transit(state: &mut State, leavers: &[Incarnation]) {
    let (number, members) = (state.transitions, Vec::from_iter(state.members().cloned()));
    state.apply(&Command::Request { by: members[0].incarnation, number });
    for Process { incarnation: by, .. } in members.iter().cloned() {
        assert_eq!(state.transition.as_ref().unwrap().position, None);
        state.apply(&Command::Hold { by, number, position: Position { phase: 0, step: by } });
    }
    let position = state.transition.as_ref().unwrap().position.unwrap();
    assert_eq!(Some(position.step), members.iter().map(|it| it.incarnation).max());
    for Process { incarnation: by, .. } in members {
        state.apply(&Command::Ready { by, number, position, leaves: leavers.contains(&by) });
    }
    assert_eq!(state.transitions, number + 1);
}

#[test]
fn a_newcomer_takes_the_lowest_free_rank_up_to_the_limit() {
    let mut state = job("aabb", 1);
    [1, 2].into_iter().for_each(|it| kill(&mut state, it));
    let places = [(10, 'b'), (11, 'a'), (12, 'b'), (13, 'c'), (14, 'c'), (10, 'b')]
        .map(|(by, host)| reserve(&mut state, by, host, "10.0.0.2"));
    let [first, second, third, fourth] = [(1, 0), (2, 1), (4, 2), (5, 0)].map(Some);
    assert_eq!(places, [first, second, third, fourth, None, first]);
}

#[test]
fn a_job_on_loopback_learns_its_address_from_the_first_distant_newcomer() {
    let mut state = job("aa", 1);
    reserve(&mut state, 10, 'b', "10.0.0.2");
    reserve(&mut state, 11, 'x', "127.0.0.1");
    let addresses =
        state.processes.iter().map(|it| format!("{} {}", it.address.host, it.address.ip));
    assert_eq!(Vec::from_iter(addresses), ["a 10.0.0.1", "a 10.0.0.1", "b 10.0.0.2", "a 10.0.0.1"]);
}

#[test]
fn the_size_grows_to_cover_an_arrival_and_never_shrinks() {
    let mut state = job("aa", 1);
    reserve(&mut state, 10, 'a', "127.0.0.1");
    enter(&mut state, 11, 0);
    transit(&mut state, &[0]);
    let view = &state.view;
    assert_eq!((view.number(), view.size(), view.lost()), (2, 4, &[0, 2][..]));
    transit(&mut state, &[11]);
    assert_eq!((state.view.size(), Vec::from_iter(state.view.members())), (4, vec![1]));
}

#[test]
fn a_newcomer_in_another_loop_is_sent_back() {
    let mut state = job("aa", 1);
    enter(&mut state, 10, 1);
    transit(&mut state, &[]);
    assert_eq!((state.process(10).unwrap().stage, state.view.number()), (Stage::Starting, 0));
    assert_eq!(state.transition, None);
}

#[test]
fn a_lost_member_is_not_waited_for() {
    let mut state = job("aa", 1);
    let (number, position) = (0, Position::default());
    enter(&mut state, 10, 0);
    state.apply(&Command::Hold { by: 0, number, position });
    kill(&mut state, 1);
    state.apply(&Command::Ready { by: 0, number, position, leaves: false });
    assert_eq!(Vec::from_iter(state.view.members()), [0, 2]);
}

#[test]
fn too_few_members_end_the_job_but_newcomers_count_against_leavers() {
    let mut state = job("aa", 2);
    enter(&mut state, 10, 0);
    transit(&mut state, &[1]);
    assert_eq!((Vec::from_iter(state.view.members()), &state.ending), (vec![0, 2], &None));
    let mut killed = state.clone();
    transit(&mut state, &[0]);
    assert_eq!((state.vacancies(), state.ending), (0, Some(Ending::Stopped)));
    kill(&mut killed, 10);
    assert!(matches!(killed.ending, Some(Ending::TooFew(Loss { rank: 2, .. }))));
}

#[test]
fn late_commands_of_a_process_that_has_gone_do_nothing() {
    let mut state = job("aa", 1);
    let (by, address) = (10, address('a', "127.0.0.1"));
    let reserve = Command::Reserve { by, contact: 0, dialled: address.ip, address, departures: 0 };
    assert!(state.apply(&reserve));
    [1, 10].into_iter().for_each(|it| kill(&mut state, it));
    for command in [reserve, Command::Request { by: 1, number: 0 }, Command::Finish { by: 1 }] {
        assert!(!state.apply(&command), "{command:?}");
    }
}

#[test]
fn a_loss_that_has_ended_the_job_stays_the_cause_when_others_leave() {
    let mut state = job("aaa", 3);
    kill(&mut state, 2);
    transit(&mut state, &[0]);
    assert!(matches!(state.ending, Some(Ending::TooFew(Loss { rank: 2, .. }))));
}
