//! A server and its clients as threads, on loopback.

use std::net::Ipv4Addr;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use bluefog_tcp::{Connection, Poller, Secret, Tls};

use crate::protocol::{Hello, Reply, encoded};
use crate::*;

type Outcome = JoinHandle<Result<Vec<usize>, String>>;

fn member(rank: usize, size: usize) -> Member {
    let deadline = Some(Instant::now() + Duration::from_secs(60));
    Member {
        rank,
        size,
        job: String::new(),
        secret: Secret::from_text(b""),
        deadline,
        is_interrupted: Box::new(|| false),
    }
}

fn ranks_of(mut rendezvous: impl Rendezvous) -> Result<Vec<usize>, Error> {
    assert!(rendezvous.local_address()?.is_loopback());
    let rank = rendezvous.rank();
    gather(&mut rendezvous, &rank)
}

fn serve(address: Address, member: Member) -> (Address, Outcome) {
    let mut server = Server::bind(address, member).unwrap();
    let address = server.address().clone();
    let run = move || server.admit_all().and_then(|()| ranks_of(server));
    (address, thread::spawn(|| run().map_err(|error| error.to_string())))
}

fn join(address: &Address, member: Member) -> Outcome {
    let address = address.clone();
    thread::spawn(move || {
        Client::join(&address, member).and_then(ranks_of).map_err(|it| it.to_string())
    })
}

/// A crowded server drops a handshake that is slow, and the rank then tries again.
fn join_crowd(address: &Address, rank: usize, size: usize) -> Outcome {
    let address = address.clone();
    thread::spawn(move || {
        let attempt = || Client::join(&address, member(rank, size));
        let answer = (0..4).map(|_| attempt()).find(|it| !matches!(it, Err(Error::Unreachable(_))));
        answer.unwrap_or_else(attempt).and_then(ranks_of).map_err(|it| it.to_string())
    })
}

fn any_port() -> Address {
    Address::Tcp((Ipv4Addr::LOCALHOST, 0).into())
}

/// Greets the server, and gives its first answer, with the connection still open.
fn greet(address: &Address, hello: &Hello) -> (Reply, Connection) {
    let (poller, tls) = (Poller::new().unwrap(), Tls::new(&Secret::from_text(b"")));
    let mut connection =
        Connection::dial(&address.socket_address().unwrap(), &tls, &poller, 0).unwrap();
    connection.send(&encoded(hello), &[]);
    loop {
        poller.wait(Duration::from_secs(1), drop);
        connection.on_ready();
        if let Some(frame) = connection.receive().unwrap() {
            return (postcard::from_bytes(&frame).unwrap(), connection);
        }
    }
}

#[test]
fn more_ranks_meet_than_may_be_in_a_handshake() {
    let name = format!("bluefog-test-{}", std::process::id());
    for address in [any_port(), Address::Local(name, Ipv4Addr::LOCALHOST.into())] {
        let (address, server) = serve(address, member(0, 100));
        let clients: Vec<_> = (1..100).rev().map(|rank| join_crowd(&address, rank, 100)).collect();
        for outcome in clients.into_iter().chain([server]) {
            assert_eq!(outcome.join().unwrap(), Ok((0..100).collect()));
        }
        let late = Client::join(&address, member(1, 100));
        assert!(matches!(late, Err(Error::Unreachable(_) | Error::Refused(_))));
    }
}

#[test]
fn misfits_hear_why_and_do_not_disturb_the_job() {
    let (address, server) = serve(any_port(), member(0, 3));
    let first = greet(
        &address,
        &Hello { version: bluefog_tcp::version(), rank: 1, size: 3, job: String::new() },
    );
    assert!(matches!(&first.0, Reply::Waiting(ranks) if ranks == "rank 2"));
    for (misfit, cause) in [
        (member(1, 3), "another process is rank 1 already"),
        (member(2, 4), "the job's size is 4 on rank 2, but 3 on rank 0"),
        (Member { job: "b".into(), ..member(2, 3) }, "rank 2 is of the job \"b\""),
        (member(3, 3), "there is no rank 3 in a job of 3"),
        (
            Member { secret: Secret::from_text(b"other"), ..member(2, 3) },
            "rank 0 has another secret",
        ),
    ] {
        let error = join(&address, misfit).join().unwrap().unwrap_err();
        assert!(error.starts_with(cause), "{error}");
    }
    let (reply, _) =
        greet(&address, &Hello { version: "0.1".into(), rank: 2, size: 3, job: String::new() });
    assert!(matches!(reply, Reply::Refused(it) if it.starts_with("rank 2 runs bluefog \"0.1\"")));
    // A rank that leaves early can be started again.
    drop(first);
    let again = join(&address, member(1, 3));
    for outcome in [join(&address, member(2, 3)), again, server] {
        assert_eq!(outcome.join().unwrap(), Ok(vec![0, 1, 2]));
    }
}

#[test]
fn the_missing_ranks_are_named_at_the_deadline() {
    let late = Member { deadline: Some(Instant::now()), ..member(0, 20) };
    let error = serve(any_port(), late).1.join().unwrap().unwrap_err();
    assert!(error.starts_with("ranks 1, 2, 3,") && error.ends_with("16 and 3 more never came"));
}

#[test]
fn a_wait_can_be_interrupted() {
    let interrupted = Member { is_interrupted: Box::new(|| true), ..member(0, 2) };
    assert_eq!(
        serve(any_port(), interrupted).1.join().unwrap(),
        Err("the start was interrupted".into())
    );
}
