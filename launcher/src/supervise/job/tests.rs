use std::sync::LazyLock;

use bluefog_control::{Call, Progress};

use super::*;
use crate::command_line::options;
use crate::diagnosis::{Diagnose, Diagnosis};

const GRACE: Duration = Duration::from_secs(30);
/// The ranks' `BLUEFOG_TIMEOUT`.
const TIMEOUT: Duration = Duration::from_secs(4);
const KILLED: Exit = Exit::Signal(9);
static WAITS: LazyLock<Timeouts> = LazyLock::new(|| Timeouts::new(&Default::default()));

struct Script {
    job: Job<'static>,
    now: Instant,
    notices: Vec<Action>,
}

impl Script {
    /// A job whose first two ranks run.
    fn new(flags: &str) -> Self {
        let options = Box::leak(Box::new(options(&format!("{flags} true"))));
        let max_ranks = options.why_open().map(|_| options.ranks);
        let terms = options.min_ranks.map(|min_ranks| Terms {
            min_ranks,
            max_ranks,
            port: None,
            eviction_ms: 1,
        });
        let job = Job::new(options.ranks, options, terms, *WAITS, options.cluster.mpi);
        let mut script = Self { job, now: Instant::now(), notices: Vec::new() };
        for rank in 0..2 {
            let start = Action::Order(rank, Order::Start);
            assert_eq!(script.send(Event::WrapperConnected(rank)), [start]);
        }
        script
    }

    /// Two ranks that have called `bf.init()`.
    fn of_members(flags: &str) -> Self {
        let mut script = Self::new(&format!("-np 2 {flags}"));
        for rank in 0..2 {
            script.send(Event::Attached(rank, 1));
            script.send(heartbeat(rank, None));
            script.send(Event::Notice(rank, Notice::Ready));
        }
        script
    }

    /// Lets time pass in which only rank 0 sends heartbeats.
    fn beat_for(&mut self, time: Duration) -> Vec<Action> {
        (0..20)
            .flat_map(|_| [self.send(heartbeat(0, None)), self.wait(time / 20)].concat())
            .collect()
    }

    fn send(&mut self, event: Event) -> Vec<Action> {
        self.job.handle(self.now, event);
        self.wait(Duration::ZERO)
    }

    fn wait(&mut self, time: Duration) -> Vec<Action> {
        self.now += time;
        let mut actions = self.job.poll(self.now);
        self.notices.extend(actions.extract_if(.., |it| matches!(it, Action::Notice(_))));
        actions
    }

    fn end(&mut self, rank: Rank, code: u8) -> Vec<Action> {
        self.end_by(rank, Exit::Code(code))
    }

    fn end_by(&mut self, rank: Rank, exit: Exit) -> Vec<Action> {
        let mut orders = self.send(Event::Report(rank, Report::Ended(exit)));
        orders.extend(self.send(Event::Report(rank, Report::CleanedUp)));
        orders
    }

    fn diagnosis(&self) -> Diagnosis {
        let fault = self.job.policy.fault.as_ref().map(Fault::diagnose);
        fault.or(self.job.error.as_ref().map(JobError::diagnose)).unwrap_or_default()
    }

    /// `None` while the job goes on.
    fn exit_code(&self) -> Option<u8> {
        self.job.is_over(self.now).then(|| self.diagnosis().exit_code)
    }
}

fn heartbeat(rank: Rank, progress: Option<Progress>) -> Event {
    Event::Heartbeat(rank, Heartbeat { timeout: Some(TIMEOUT), progress })
}

fn stop(rank: Rank, signal: i32) -> [Action; 2] {
    [signal, SIGCONT].map(|signal| Action::Order(rank, Order::Signal(signal)))
}

fn tell(rank: Rank, dead: Rank, reason: &str) -> Action {
    Action::Announce(rank, Loss { rank: dead, incarnation: None, reason: reason.into() })
}

#[test]
fn success_waits_for_mpirun_but_not_for_ever() {
    let mut script = Script::new("-np 2 --mpi");
    assert_eq!(script.end(0, 0), [Action::Order(0, Order::Release)]);
    assert_eq!(script.end(1, 0), [Action::Order(1, Order::Release)]);
    assert_eq!(script.exit_code(), None);
    script.wait(MPIRUN_EXIT);
    assert_eq!(script.exit_code(), Some(0));
}

#[test]
fn the_success_of_mpirun_alone_is_a_failure() {
    let mut script = Script::new("-np 2 --mpi");
    script.end(0, 0);
    script.send(Event::MpirunEnded(Exit::SUCCESS));
    assert_eq!(script.exit_code(), Some(1));
}

#[test]
fn a_failure_stops_then_kills_the_rest_and_starts_no_more() {
    let mut script = Script::new("-np 3");
    assert_eq!(script.end(1, 7), stop(0, SIGTERM));
    assert_eq!(script.send(Event::WrapperConnected(2)), []);
    assert_eq!(script.wait(WAITS.reminder), []);
    let notice = "waiting up to 25 s more for rank 0 to exit; Ctrl-C ends the wait";
    assert_eq!(script.notices, [Action::Notice(notice.into())]);
    assert_eq!(script.job.poll_deadline(), Some(script.now + GRACE - WAITS.reminder));
    assert_eq!(script.wait(GRACE - WAITS.reminder), [Action::Order(0, Order::Kill)]);
    assert_eq!(script.exit_code(), None);
    script.end(0, 9);
    assert_eq!(script.exit_code(), Some(7));
}

#[test]
fn a_follower_stops_the_job_only_after_a_wait() {
    let mut script = Script::new("-np 2");
    script.send(Event::Notice(1, Notice::LostPeer(0)));
    assert_eq!(script.end(1, 1), []);
    assert_eq!(script.job.poll_deadline(), Some(script.now + WAITS.root_cause));
    assert_eq!(script.wait(WAITS.root_cause), stop(0, SIGTERM));
    script.end(0, 9);
    assert_eq!(script.exit_code(), Some(1));
}

#[test]
fn a_second_signal_kills_unless_it_is_a_duplicate_or_a_hangup() {
    for signal in [SIGINT, SIGTERM] {
        let mut script = Script::new("-np 2");
        script.end(1, 0);
        assert_eq!(script.send(Event::Signal(signal)), stop(0, signal));
        assert_eq!(script.send(Event::Signal(signal)), []);
        script.wait(DUPLICATE_SIGNAL);
        assert_eq!(script.send(Event::Signal(SIGHUP)), []);
        assert_eq!(script.send(Event::Signal(signal)), [Action::Order(0, Order::Kill)]);
        script.wait(KILLED_OUTPUT);
        assert_eq!(script.exit_code(), Some(128 + signal as u8));
    }
}

#[test]
fn a_signalled_job_waits_for_the_whole_grace_period() {
    let mut script = Script::new("-np 2");
    script.end(1, 0);
    script.send(Event::Signal(SIGTERM));
    assert_eq!((script.wait(GRACE - DUPLICATE_SIGNAL), script.exit_code()), (vec![], None));
    assert_eq!(script.wait(DUPLICATE_SIGNAL), [Action::Order(0, Order::Kill)]);
}

#[test]
fn an_abort_takes_the_code_of_mpirun() {
    let mut script = Script::new("-np 2 --mpi");
    script.send(Event::Report(0, Report::Aborted));
    script.send(Event::WrapperDisconnected(0));
    script.end(1, 143);
    assert_eq!(script.exit_code(), None);
    script.send(Event::MpirunEnded(Exit::Code(5)));
    assert_eq!(script.exit_code(), Some(5));
}

#[test]
fn a_wrapper_that_ends_before_it_connects_fails_the_job_and_so_does_a_lost_host() {
    let cause = |event| {
        let mut script = Script::new("-np 3");
        script.send(event);
        script.diagnosis().error
    };
    assert_eq!(cause(Event::WrapperEnded(2)), "the process that watched rank 2 was killed");
    assert_eq!(cause(Event::WrapperEnded(1)), "");
    assert_eq!(cause(Event::HostLost("b".into(), 1..3)), "lost contact with b");
}

#[test]
fn a_warning_that_several_hosts_report_reaches_each_rank_once() {
    let (mut script, reported) =
        (Script::new("-np 2"), || Event::HostSignalled("b".into(), 1..2, SIGUSR1));
    let to_all = [0, 1].map(|rank| Action::Order(rank, Order::Signal(SIGUSR1)));
    assert_eq!(script.send(reported()), to_all);
    assert_eq!([script.send(reported()), script.send(Event::Signal(SIGUSR1))], [[], []]);
    script.wait(SHARED_SIGNAL);
    for _ in 0..2 {
        assert_eq!(script.send(Event::Signal(SIGUSR1)), to_all);
    }
}

#[test]
fn a_signal_to_every_process_is_not_a_second_signal() {
    let mut script = Script::new("-np 2");
    script.end(1, 0);
    assert_eq!(script.send(Event::HostSignalled("a".into(), 0..1, SIGTERM)), stop(0, SIGTERM));
    for event in [Event::Signal(SIGTERM), Event::HostSignalled("b".into(), 1..2, SIGTERM)] {
        assert_eq!([script.wait(2 * DUPLICATE_SIGNAL), script.send(event)], [[], []]);
    }
}

#[test]
fn a_death_is_announced_before_the_others_are_signalled() {
    let mut script = Script::of_members("");
    assert_eq!(script.end(1, 7), [tell(0, 1, "rank 1 exited with code 7")]);
    assert_eq!(script.wait(WAITS.raise), stop(0, SIGTERM));
}

#[test]
fn a_silent_rank_is_announced_only_once_it_is_seen_to_be_dead() {
    let mut script = Script::of_members("--min-np 1");
    assert_eq!(script.beat_for(TIMEOUT), []);
    assert_eq!(script.beat_for(TIMEOUT), [Action::Order(1, Order::KillIfFrozen)]);
    assert_eq!(
        script.end_by(1, KILLED),
        [
            tell(0, 1, "rank 1 froze: it gave no sign of life for 4.2 s"),
            Action::Order(1, Order::Release)
        ]
    );
    script.send(Event::Notice(0, Notice::Finished));
    script.end(0, 0);
    assert_eq!(script.exit_code(), Some(0));
}

#[test]
fn a_host_that_is_out_of_reach_stops_only_a_job_that_can_be_started_again() {
    for (flags, stops) in [("--min-np 1", false), ("--min-np 1 --max-restarts 1", true)] {
        let mut script = Script::of_members(flags);
        assert_eq!(script.beat_for(3 * TIMEOUT), [Action::Order(1, Order::KillIfFrozen)]);
        let orders = script.send(Event::HostLost("b".into(), 1..2));
        let signals =
            [SIGTERM, SIGCONT].map(|it| [0, 1].map(|rank| Action::Order(rank, Order::Signal(it))));
        assert_eq!(orders, if stops { signals.as_flattened() } else { &[] });
    }
}

#[test]
fn sigterm_on_one_host_reaches_only_its_ranks_if_the_job_can_go_on() {
    let mut script = Script::of_members("--min-np 1");
    let orders = script.send(Event::HostSignalled("b".into(), 1..2, SIGTERM));
    assert_eq!(
        (orders, script.exit_code()),
        (vec![Action::Order(1, Order::Signal(SIGTERM))], None)
    );
}

#[test]
fn a_lost_rank_is_started_again_as_often_as_allowed_and_one_that_left_is_not() {
    let mut script = Script::of_members("--min-np 1 --respawn 2");
    for is_respawned in [true, true, false] {
        assert_eq!(script.end_by(1, KILLED).contains(&Action::Respawn(1)), is_respawned);
    }
    let mut script = Script::of_members("--min-np 1 --respawn 2");
    script.send(Event::Notice(1, Notice::Left));
    assert!(script.end(1, 143).contains(&Action::Order(1, Order::Release)));
}

#[test]
fn a_follower_of_a_stuck_rank_is_not_the_cause() {
    let mut script = Script::of_members("--min-np 1");
    for (rank, notice) in [(1, Notice::Failing), (0, Notice::LostPeer(1)), (0, Notice::Failing)] {
        script.send(Event::Notice(rank, notice));
    }
    assert_eq!(script.wait(WAITS.root_cause), []);
    assert_eq!(script.wait(TIMEOUT)[0], Action::Order(1, Order::Kill));
    assert_eq!(script.wait(Duration::ZERO), []);
    assert!(script.job.poll_deadline() > Some(script.now));
    script.end_by(1, KILLED);
    assert_eq!(script.diagnosis().error, "rank 1 raised an exception and did not exit");
}

#[test]
fn time_in_which_bfrun_is_suspended_is_no_silence() {
    let mut script = Script::of_members("");
    assert_eq!(script.wait(10 * TIMEOUT), []);
    assert_eq!(script.beat_for(TIMEOUT), []);
}

#[test]
fn a_death_during_the_grace_period_is_announced() {
    let mut script = Script::of_members("");
    script.send(Event::Signal(SIGTERM));
    assert_eq!(script.end(1, 7), [tell(0, 1, "rank 1 exited with code 7")]);
}

#[test]
fn a_stop_waits_for_the_ranks_that_beat_but_not_for_those_that_are_cut_off() {
    let mut script = Script::of_members("");
    script.beat_for(2 * TIMEOUT);
    assert!(matches!(script.job.policy.fault, Some(Fault::Frozen { rank: 1, .. })));
    script.beat_for(2 * WAITS.confirmation);
    assert_eq!(script.exit_code(), None);
    script.end(0, 0);
    assert_eq!(script.exit_code(), Some(1));
}

#[test]
fn a_rank_that_raises_is_not_signalled_and_is_stuck_only_if_it_has_to_be_killed() {
    let cause = |time, code| {
        let mut script = Script::of_members("");
        script.send(Event::Notice(1, Notice::Failing));
        assert_eq!(script.wait(WAITS.root_cause), [tell(0, 1, "rank 1 raised an exception")]);
        assert_eq!(script.wait(WAITS.raise), stop(0, SIGTERM));
        script.wait(time);
        script.end(1, code);
        script.diagnosis().error
    };
    assert_eq!(cause(GRACE - DUPLICATE_SIGNAL, 3), "rank 1 exited with code 3");
    assert_eq!(cause(GRACE, 137), "rank 1 raised an exception and did not exit");
}

#[test]
fn a_loss_is_survived_only_if_another_rank_comes_further() {
    use Call::*;
    let (raised, killed) = (Exit::Code(3), Exit::Signal(9));
    let cases: [(_, &[Call], &[Call], u8); 11] = [
        (raised, &[], &[], 3),
        (raised, &[Training], &[Training], 3),
        (raised, &[Training], &[Training, Training], 0),
        (raised, &[Training], &[Training, Barrier], 3),
        (raised, &[Training], &[Training, Collective, Barrier], 3),
        (raised, &[Collective], &[Collective, Collective, Barrier], 0),
        (raised, &[Training, Barrier], &[Training, Training, Barrier], 3),
        (raised, &[Drain], &[Collective, Collective, Drain], 3),
        (raised, &[Collective, Drain], &[Drain, Training], 0),
        (killed, &[Training], &[Training], 137),
        (killed, &[Training], &[Training, Barrier], 0),
    ];
    for (exit, lost, survivor, code) in cases {
        let after =
            |calls: &[Call]| calls.iter().copied().fold(Progress::default(), Progress::after);
        let mut script = Script::of_members("--min-np 1");
        script.send(heartbeat(1, Some(after(lost))));
        script.send(Event::Report(1, Report::Ended(exit)));
        script.send(Event::Report(1, Report::CleanedUp));
        script.send(Event::Notice(0, Notice::Progress(after(survivor))));
        script.send(heartbeat(0, Some(after(&[]))));
        script.send(Event::Notice(0, Notice::Finished));
        script.end(0, 0);
        assert_eq!(script.exit_code(), Some(code), "{exit} after {lost:?} of {survivor:?}");
    }
}
