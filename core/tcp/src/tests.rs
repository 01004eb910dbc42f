//! Handshakes and frames. The mesh is tested as the TCP link, in `bluefog-links`.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use proptest::collection::vec;
use proptest::prelude::*;
use socket2::Socket;

use crate::connection::Deframer;
use crate::listener::{HANDSHAKE, MAX_PENDING};
use crate::*;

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

#[test]
fn another_secret_is_refused() {
    let ((socket, address), poller) = (listening(LOOPBACK), Poller::new().unwrap());
    let [ours, theirs] = ["one", "two"].map(|text| Tls::new(&Secret::from_text(text.as_bytes())));
    let mut listener = Listener::new(socket, ours.clone(), &poller).unwrap();
    for (tls, is_admitted) in [(&theirs, false), (&ours, true)] {
        let mut connection = Connection::dial(&address.into(), tls, &poller, 0).unwrap();
        connection.send(b"hello", &[]);
        let outcome = until(|| {
            connection.on_ready();
            let refusal = connection.receive().err().map(|error| Err(error.kind()));
            refusal.or(listener.poll(Instant::now()).pop().map(|arrival| Ok(arrival.1)))
        });
        let refused = Err(io::ErrorKind::PermissionDenied);
        assert_eq!(outcome, if is_admitted { Ok(b"hello".to_vec()) } else { refused });
    }
}

#[test]
fn strangers_are_bounded_in_number_and_time() {
    let ((socket, address), poller) = (listening(LOOPBACK), Poller::new().unwrap());
    let mut listener =
        Listener::new(socket, Tls::new(&Secret::random().unwrap()), &poller).unwrap();
    let connect = |_| TcpStream::connect(address).unwrap();
    let mut strangers: Vec<_> = (0..MAX_PENDING + 3).map(connect).collect();
    let mut is_dropped = |index: usize| {
        strangers[index].set_read_timeout(Some(PATIENCE)).unwrap();
        strangers[index].read(&mut [0]).unwrap() == 0
    };
    let start = Instant::now();
    listener.poll(start);
    // The three oldest make room for the last three.
    listener.poll(start + HANDSHAKE / 2);
    assert!((0..3).all(&mut is_dropped) && listener.needs_polling());
    listener.poll(start + HANDSHAKE * 2);
    assert!((3..MAX_PENDING + 3).all(is_dropped) && !listener.needs_polling());
}

proptest! {
    #[test]
    fn frames_are_whole_however_the_stream_is_cut(frames in vec(vec(any::<u8>(), 0..40), 0..9), cut in 1..50usize) {
        let stream: Vec<u8> = frames.iter().flat_map(|it| [&(it.len() as u32).to_le_bytes()[..], it].concat()).collect();
        let (mut deframer, mut found) = (Deframer::new(39), Vec::new());
        for mut piece in stream.chunks(cut) {
            while !piece.is_empty() {
                found.extend(deframer.feed(&mut piece).unwrap());
            }
        }
        prop_assert_eq!(found, frames);
    }

    #[test]
    fn no_stream_gives_a_frame_over_the_limit(stream in vec(prop_oneof![3 => Just(0u8), 1 => any::<u8>()], 0..300)) {
        let (mut deframer, mut input) = (Deframer::new(100), &stream[..]);
        while let Ok(Some(frame)) = deframer.feed(&mut input) {
            prop_assert!(frame.capacity() <= 100);
        }
    }

    #[test]
    fn noise_never_passes_the_handshake(noise in vec(any::<u8>(), 0..600), is_like_tls: bool) {
        static TLS: std::sync::LazyLock<Tls> = std::sync::LazyLock::new(|| Tls::new(&Secret::random().unwrap()));
        let (ours, mut theirs) = std::os::unix::net::UnixStream::pair().unwrap();
        let record = [&[22, 3, 3][..], &(noise.len() as u16).to_be_bytes()].concat();
        theirs.write_all(&[if is_like_tls { &record[..] } else { &[] }, &noise].concat()).unwrap();
        drop(theirs);
        let mut connection = Connection::new(ours.into(), TLS.server().unwrap(), &Poller::new().unwrap(), 0).unwrap();
        let error = until(|| {
            connection.on_ready();
            connection.receive().transpose()
        });
        prop_assert!(error.is_err());
    }
}
