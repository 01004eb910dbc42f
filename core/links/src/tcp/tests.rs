//! The link on loopback, also through proxies that break its connections.

use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Instant;

use bluefog_engine::wire::Key;
use bluefog_tcp::{Contact, Secret, bind};
use socket2::Socket;

use super::*;
use crate::Doorbells;
use crate::contract::{RANKS, check};

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
/// Only a test that has failed waits so long.
const PATIENCE: Duration = Duration::from_secs(60);

fn listening(ip: IpAddr) -> (Socket, SocketAddr) {
    let socket = bind(&SocketAddr::new(ip, 0).into()).unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap();
    (socket, address)
}

fn until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        assert!(Instant::now() < deadline, "it never happened");
        match attempt() {
            Some(result) => return result,
            None => thread::sleep(Duration::from_millis(1)),
        }
    }
}

/// The links of a job. `contact` says what the others are told of a rank and its address.
fn links(size: usize, ip: IpAddr, contact: impl Fn(usize, SocketAddr) -> Contact) -> Vec<TcpLink> {
    let (sockets, addresses): (Vec<_>, Vec<_>) = (0..size).map(|_| listening(ip)).unzip();
    let contacts: Vec<_> = (0..).zip(addresses).map(|(rank, it)| contact(rank, it)).collect();
    let secret = Secret::random().unwrap();
    let link = |(rank, socket)| {
        let mesh = Mesh::new(rank, Some(socket), contacts.clone(), &secret).unwrap();
        TcpLink::new(mesh, Arc::new(Box::<Doorbells>::default())).unwrap()
    };
    (0..).zip(sockets).map(link).collect()
}

fn direct(_: usize, address: SocketAddr) -> Contact {
    Contact::At(address)
}

fn check_all(mut links: Vec<TcpLink>) {
    // A rank that is done must still answer, for those whose connections break.
    let working = &AtomicUsize::new(links.len());
    thread::scope(|threads| {
        for (rank, link) in links.iter_mut().enumerate() {
            threads.spawn(move || {
                check(link, rank);
                working.fetch_sub(1, Ordering::SeqCst);
                until(|| {
                    (working.load(Ordering::SeqCst) == 0 || link.receive().unwrap().is_some())
                        .then_some(())
                });
            });
        }
    });
}

/// Forwards to `target`. It gives `watch` all that passes, and cuts each connection after
/// `lifetime` bytes in one direction.
fn proxy(
    target: SocketAddr,
    lifetime: usize,
    watch: impl Fn(&[u8]) + Clone + Send + 'static,
) -> SocketAddr {
    let listener = TcpListener::bind((LOOPBACK, 0)).unwrap();
    let address = listener.local_addr().unwrap();
    let forward = move |mut from: TcpStream, mut to: TcpStream| -> io::Result<()> {
        let (mut left, mut buffer) = (lifetime, vec![0; 1 << 16]);
        to.set_nodelay(true)?;
        while left > 0
            && let len @ 1.. = from.read(&mut buffer)?.min(left)
        {
            watch(&buffer[..len]);
            to.write_all(&buffer[..len])?;
            left -= len;
        }
        watch(&[]);
        from.shutdown(Shutdown::Both).and(to.shutdown(Shutdown::Both))
    };
    thread::spawn(move || -> io::Result<()> {
        loop {
            let (near, far) = (listener.accept()?.0, TcpStream::connect(target)?);
            for (from, to) in [(near.try_clone()?, far.try_clone()?), (far, near)] {
                let forward = forward.clone();
                thread::spawn(move || forward(from, to));
            }
        }
    });
    address
}

fn send(link: &mut TcpLink, peer: usize, reason: &str) -> Message {
    let fault = bluefog_engine::Fault::Rejected { rank: 0, reason: reason.into() };
    let message = Message::about(Key { epoch: 0, tag: 0, count: 0 }, Body::Reject(fault));
    assert!(link.try_send(peer, &message, None).unwrap());
    message
}

/// Polls all, until one of them has news.
fn next(links: &mut [TcpLink]) -> Result<Frame, Broken> {
    until(|| links.iter_mut().find_map(|link| link.receive().transpose()))
}

#[test]
fn the_contract_holds() {
    check_all(links(RANKS, LOOPBACK, direct));
}

#[test]
fn the_contract_holds_while_connections_keep_breaking() {
    let cuts = Arc::new(AtomicUsize::new(0));
    check_all(links(RANKS, LOOPBACK, |rank, address| {
        let cuts = cuts.clone();
        let count = move |bytes: &[u8]| {
            cuts.fetch_add(bytes.is_empty().into(), Ordering::SeqCst);
        };
        direct(rank, proxy(address, 700_001 + 1234 * rank, count))
    }));
    assert!(cuts.load(Ordering::SeqCst) > 20);
}

#[test]
fn ipv6_works() {
    let mut links = links(2, Ipv6Addr::LOCALHOST.into(), direct);
    let message = send(&mut links[1], 0, "six");
    assert_eq!(next(&mut links).unwrap().message, message);
}

#[test]
fn nothing_travels_in_the_clear() {
    let seen = Arc::new(std::sync::Mutex::new(Vec::new()));
    let mut links = links(2, LOOPBACK, |rank, address| {
        let seen = seen.clone();
        direct(rank, proxy(address, usize::MAX, move |it| seen.lock().unwrap().extend(it.to_vec())))
    });
    let message = send(&mut links[0], 1, &"confidential".repeat(80));
    assert_eq!(next(&mut links).unwrap().message, message);
    let seen = seen.lock().unwrap();
    assert!(seen.len() > 960 && !seen.windows(12).any(|window| window == b"confidential"));
}

#[test]
fn a_rank_that_cannot_be_dialled_gets_messages_that_it_does_not_expect() {
    // It is bound, so that nothing else has the port, but does not listen.
    let closed = Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    closed.bind(&SocketAddr::new(LOOPBACK, 0).into()).unwrap();
    let mut links = links(2, LOOPBACK, |rank, address| match rank {
        0 => direct(rank, address),
        _ => Contact::Shielded(closed.local_addr().unwrap().as_socket().unwrap()),
    });
    links[1].mesh.connect(0);
    let message = send(&mut links[0], 1, "unasked");
    assert_eq!(next(&mut links).unwrap().message, message);
}

#[test]
fn a_peer_that_has_ended_is_reported_after_its_last_message() {
    let mut links = links(2, LOOPBACK, direct);
    send(&mut links[1], 0, "first");
    next(&mut links).unwrap();
    let last = send(&mut links[1], 0, "last");
    until(|| (links[1].receive().is_ok() && !links[1].is_sending()).then_some(()));
    links.pop();
    assert_eq!(next(&mut links).unwrap().message, last);
    let Broken { peer, reason } = next(&mut links).unwrap_err();
    assert!(peer == 1 && reason.starts_with("its process has ended"), "{reason}");
}

#[test]
fn an_outage_that_outlasts_the_timeout_is_reported() {
    let mut links = links(2, LOOPBACK, direct);
    links.pop();
    let TcpLink { mesh, waker } = links.remove(0);
    let mut link = TcpLink { mesh: mesh.with_timeout(Some(Duration::from_millis(10))), waker };
    send(&mut link, 1, "in vain");
    let reason = next(&mut [link]).unwrap_err().reason;
    assert!(reason.starts_with("there was no connection for 0.01 s"), "{reason}");
}
