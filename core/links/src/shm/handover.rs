//! Passes the segment's descriptor from one rank of a host to another, over a Unix socket.
//!
//! The socket is abstract, so it needs no folder. Any user can reach it, so both ends check that
//! the other is their own user.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};

use bluefog_membership::Incarnation;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg, sockopt,
};
use rustix::rand::{GetRandomFlags, getrandom};
use socket2::{Domain, SockAddr, Socket, Type};

const ROOM: usize = rustix::cmsg_space!(ScmRights(1));

fn address(name: u64) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0bluefog-memory-{name:016x}"))
}

fn own_user(stream: UnixStream) -> io::Result<UnixStream> {
    let is_own = sockopt::socket_peercred(&stream)?.uid == rustix::process::geteuid();
    is_own.then_some(stream).ok_or(io::Error::other("the ranks run as different users"))
}

/// A name for a socket or a segment.
pub(super) fn random_name() -> io::Result<u64> {
    let mut bytes = [0; 8];
    getrandom(&mut bytes, GetRandomFlags::empty())?;
    Ok(u64::from_ne_bytes(bytes))
}

/// A socket to which the others can [`connect`] by this name.
pub(super) fn listen(name: u64) -> io::Result<UnixListener> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
    socket.bind(&address(name)?)?;
    socket.listen(i32::MAX).map(|()| socket.into())
}

/// Where newcomers ask a process for its host's memory. They wait until it has some to offer.
pub struct MemorySocket(pub(super) UnixListener);

impl MemorySocket {
    /// For the process with this incarnation.
    pub fn bind(incarnation: Incarnation) -> io::Result<Self> {
        listen(incarnation).map(Self)
    }
}

/// It does not wait for room in the listener's queue, which is emptied only once all are in it.
pub(super) fn connect(name: u64) -> io::Result<UnixStream> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
    socket.connect(&address(name)?)?;
    socket.set_nonblocking(false)?;
    own_user(socket.into())
}

/// Gives `file` to all that have connected so far, or to all that ever do if the listener blocks.
/// Where that fails, their `receive` does.
pub(super) fn send(listener: UnixListener, file: &File) {
    for stream in listener.incoming().map_while(Result::ok).flat_map(own_user) {
        let (mut room, files) = ([MaybeUninit::uninit(); ROOM], [file.as_fd()]);
        let mut control = SendAncillaryBuffer::new(&mut room);
        control.push(SendAncillaryMessage::ScmRights(&files));
        let _ = sendmsg(&stream, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL);
    }
}

pub(super) fn receive(stream: UnixStream) -> io::Result<File> {
    let mut room = [MaybeUninit::uninit(); ROOM];
    let (mut control, flags) = (RecvAncillaryBuffer::new(&mut room), RecvFlags::CMSG_CLOEXEC);
    rustix::io::retry_on_intr(|| {
        recvmsg(&stream, &mut [IoSliceMut::new(&mut [0])], &mut control, flags)
    })?;
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    file.map(File::from).ok_or(io::Error::other("the other rank sent no memory"))
}
