//! One nonblocking TLS connection, which carries *frames*: a length in four bytes, and then so many.

use std::io::{self, BufRead, ErrorKind, IoSlice, Read, Write};
use std::net::Shutdown;
use std::ops::Range;
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use socket2::{SockAddr, Socket, TcpKeepalive, Type};

use crate::inherited::set_open;
use crate::poller::{Poller, Token};
use crate::secret::Tls;

/// The longest frame, until the owner raises the limit for a peer that it knows.
const FIRST_FRAME: usize = 4 << 10;
/// The most that one read asks for. rustls by itself would take 4 KiB at a time.
const READ_AHEAD: usize = 128 << 10;
/// The most that waits unsent in the kernel, and so can delay a short message behind it.
const KERNEL_BACKLOG: u32 = 512 << 10;
/// A connection whose other end is silent for so long counts as broken. TCP by itself would go on
/// trying, but at intervals of up to two minutes.
pub(crate) const SILENCE: Duration = Duration::from_secs(15);

/// Puts the frames of a stream together again, from pieces of any length.
pub(crate) struct Deframer {
    pub limit: usize,
    /// The length, once its four bytes have come.
    len: Option<usize>,
    bytes: Vec<u8>,
}

impl Deframer {
    pub fn new(limit: usize) -> Self {
        Self { limit, len: None, bytes: Vec::new() }
    }

    /// Takes bytes off the front of `input`, until that is empty or a frame is complete.
    pub fn feed(&mut self, input: &mut &[u8]) -> io::Result<Option<Vec<u8>>> {
        loop {
            let wanted = self.len.unwrap_or(size_of::<u32>());
            let (piece, rest) = input.split_at(input.len().min(wanted - self.bytes.len()));
            self.bytes.extend_from_slice(piece);
            *input = rest;
            if self.bytes.len() < wanted {
                return Ok(None);
            }
            if self.len.take().is_some() {
                return Ok(Some(std::mem::take(&mut self.bytes)));
            }
            let len = u32::from_le_bytes(self.bytes[..].try_into().expect("four bytes")) as usize;
            if len > self.limit {
                let reason = format!("a frame of {len} bytes exceeds the limit of {}", self.limit);
                return Err(io::Error::new(ErrorKind::InvalidData, reason));
            }
            (self.len, self.bytes) = (Some(len), Vec::with_capacity(len));
        }
    }
}

/// Whether a [`Connection`] has failed because its other end has another secret. A firewall's
/// refusal is of the same kind, but comes from the system.
pub fn is_other_secret(error: &io::Error) -> bool {
    error.kind() == ErrorKind::PermissionDenied && error.raw_os_error().is_none()
}

/// After any error it is of no more use. [`ErrorKind::UnexpectedEof`] means that the other end has
/// closed the connection. See also [`is_other_secret`].
pub struct Connection {
    socket: Socket,
    tls: rustls::Connection,
    poller: Poller,
    token: Token,
    /// Whether the socket has taken no more, so that the poller watches for room.
    is_blocked: bool,
    /// Why writing has failed. It is reported once all that came before has been read.
    write_error: Option<io::Error>,
    /// Whether the last read emptied the socket.
    is_drained: bool,
    ciphertext: Vec<u8>,
    unread: Range<usize>,
    deframer: Deframer,
}

impl Connection {
    /// Begins to connect. Frames may be sent at once, and leave when the handshake is over.
    pub fn dial(address: &SockAddr, tls: &Tls, poller: &Poller, token: Token) -> io::Result<Self> {
        let socket = Socket::new(address.domain(), Type::STREAM.nonblocking(), None)?;
        match socket.connect(address) {
            Err(error) if Errno::from_io_error(&error) != Some(Errno::INPROGRESS) => Err(error),
            _ => Self::new(socket, tls.client()?, poller, token),
        }
    }

    pub(crate) fn new(
        socket: Socket,
        mut tls: rustls::Connection,
        poller: &Poller,
        token: Token,
    ) -> io::Result<Self> {
        if !socket.local_addr()?.is_unix() {
            socket.set_tcp_nodelay(true)?;
            socket.set_tcp_notsent_lowat(KERNEL_BACKLOG)?;
        }
        tls.set_buffer_limit(None);
        poller.add(&socket, token, EventFlags::IN)?;
        set_open(&socket, true);
        let (poller, deframer) = (poller.clone(), Deframer::new(FIRST_FRAME));
        let (is_blocked, write_error, is_drained, ciphertext, unread) = Default::default();
        let connection = Self {
            socket,
            tls,
            poller,
            token,
            is_blocked,
            write_error,
            is_drained,
            ciphertext,
            unread,
            deframer,
        };
        connection.limit_silence(SILENCE).map(|()| connection)
    }

    /// From now on it counts as broken if its other end is silent for `limit`, or at least 2 s.
    pub fn limit_silence(&self, limit: Duration) -> io::Result<()> {
        if self.socket.local_addr()?.is_unix() {
            return Ok(());
        }
        // The kernel counts the time between its probes in whole seconds.
        let limit = limit.max(Duration::from_secs(2));
        let [first, later] = [limit / 3, limit / 5].map(|it| it.max(Duration::from_secs(1)));
        self.socket.set_tcp_user_timeout(Some(limit))?;
        self.socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(first).with_interval(later))
    }

    /// For its addresses and credentials.
    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    /// From now on it is reported as `token`, and takes frames of up to `limit` bytes.
    pub fn admit(&mut self, token: Token, limit: usize) -> io::Result<()> {
        (self.token, self.deframer.limit) = (token, limit);
        self.watch()
    }

    fn watch(&self) -> io::Result<()> {
        let room = if self.is_blocked { EventFlags::OUT } else { EventFlags::empty() };
        self.poller.change(&self.socket, self.token, EventFlags::IN | room)
    }

    /// Whether some of what was sent has yet to reach the kernel.
    pub fn is_blocked(&self) -> bool {
        self.is_blocked
    }

    /// Sends `head` and `body` as one frame. What the socket does not take now is kept. Errors come
    /// from [`receive`](Self::receive).
    pub fn send(&mut self, head: &[u8], body: &[u8]) {
        let len = u32::try_from(head.len() + body.len()).expect("a frame is short").to_le_bytes();
        let taken = self.tls.writer().write_vectored(&[&len[..], head, body].map(IoSlice::new));
        assert_eq!(taken.ok(), Some(len.len() + head.len() + body.len()), "it has no limit");
        self.flush();
    }

    /// Call this when the poller has reported the connection, and then [`receive`](Self::receive).
    pub fn on_ready(&mut self) {
        self.is_drained = false;
        self.flush();
    }

    fn flush(&mut self) {
        while self.tls.wants_write() && self.write_error.is_none() {
            match self.tls.write_tls(&mut NoSigpipe(&self.socket)) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                written => self.write_error = written.err(),
            }
        }
        if self.is_blocked != self.tls.wants_write() {
            self.is_blocked = !self.is_blocked;
            self.write_error = self.write_error.take().or(self.watch().err());
        }
    }

    /// The next frame, if it has come whole.
    pub fn receive(&mut self) -> io::Result<Option<Vec<u8>>> {
        loop {
            let mut reader = self.tls.reader();
            match reader.fill_buf() {
                Ok([]) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(mut plaintext) => {
                    let before = plaintext.len();
                    let frame = self.deframer.feed(&mut plaintext)?;
                    let used = before - plaintext.len();
                    reader.consume(used);
                    if frame.is_some() {
                        return Ok(frame);
                    }
                }
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
                Err(_) => {
                    if self.unread.is_empty() && !self.read()? {
                        return Ok(None);
                    }
                    self.decrypt()?;
                }
            }
        }
    }

    /// Returns whether anything had come.
    fn read(&mut self) -> io::Result<bool> {
        if self.is_drained {
            return Ok(false);
        }
        self.ciphertext.resize(READ_AHEAD.min(2 * self.deframer.limit), 0);
        let len = match (&self.socket).read(&mut self.ciphertext) {
            Ok(len @ 1..) => len,
            Err(error) if error.kind() == ErrorKind::WouldBlock && self.write_error.is_none() => 0,
            // Writing gives this error if the other end had closed in good order.
            end => match self.write_error.take().filter(|it| it.kind() != ErrorKind::BrokenPipe) {
                Some(error) => return Err(error),
                None => return Err(end.err().unwrap_or(ErrorKind::UnexpectedEof.into())),
            },
        };
        (self.unread, self.is_drained) = (0..len, len < self.ciphertext.len());
        Ok(len > 0)
    }

    fn decrypt(&mut self) -> io::Result<()> {
        self.unread.start += self.tls.read_tls(&mut &self.ciphertext[self.unread.clone()])?;
        let processed = self.tls.process_new_packets();
        // The next step of the handshake, or the alert that says why it has failed.
        if !self.is_blocked {
            self.flush();
        }
        processed.map(drop).map_err(|error| match error {
            rustls::Error::InvalidCertificate(_) => {
                io::Error::new(ErrorKind::PermissionDenied, "the other end has another secret")
            }
            error => io::Error::new(ErrorKind::InvalidData, error),
        })
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        set_open(&self.socket, false);
        self.poller.remove(&self.socket);
        // A child that is about to run another program may still have a copy.
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

/// Writing to a closed connection must be an error, also in a program that SIGPIPE would kill.
struct NoSigpipe<'a>(&'a Socket);

impl Write for NoSigpipe<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, pieces: &[IoSlice<'_>]) -> io::Result<usize> {
        self.0.send_vectored_with_flags(pieces, rustix::net::SendFlags::NOSIGNAL.bits() as i32)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
