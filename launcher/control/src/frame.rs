//! How every control message is sent: as one line of JSON, since srun passes output on by lines.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Result, Write};
use std::{iter, thread};

use crossbeam_channel::{Receiver, unbounded};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The longest frame. Our largest message is a command line: Linux allows it 6 MiB, and JSON takes
/// up to four characters for each byte.
const LIMIT: u64 = 32 << 20;

/// Writes one message.
pub fn send(mut to: impl Write, message: &impl Serialize) -> Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    to.write_all(&line)
}

/// Reads one message. The error is `UnexpectedEof` if the stream has ended, and `InvalidData` if
/// the line is too long or is not a `T`.
pub fn receive<T: DeserializeOwned>(from: impl BufRead) -> Result<T> {
    let (mut from, mut line) = (from.take(LIMIT), Vec::new());
    from.read_until(b'\n', &mut line)?;
    let invalid = |reason| io::Error::new(ErrorKind::InvalidData, reason);
    match line.last() {
        Some(b'\n') => serde_json::from_slice(&line).map_err(|error| invalid(error.to_string())),
        _ if from.limit() == 0 => Err(invalid(format!("a message exceeds {LIMIT} bytes"))),
        _ => Err(ErrorKind::UnexpectedEof.into()),
    }
}

/// The messages up to the stream's end, with an error for each line that is not a `T`.
pub fn try_receive_all<T: DeserializeOwned>(from: impl Read) -> impl Iterator<Item = Result<T>> {
    let mut from = BufReader::new(from);
    let has_ended = |error: &io::Error| error.kind() != ErrorKind::InvalidData;
    iter::repeat_with(move || receive(&mut from))
        .take_while(move |it| !it.as_ref().is_err_and(has_ended))
}

/// The messages up to the stream's end or its first error.
pub fn receive_all<T: DeserializeOwned>(from: impl Read) -> impl Iterator<Item = T> {
    try_receive_all(from).map_while(Result::ok)
}

/// As [`receive_all`], but read by a thread, so that the caller can wait for other things too.
pub fn subscribe<T>(from: impl Read + Send + 'static) -> Receiver<T>
where
    T: DeserializeOwned + Send + 'static,
{
    let (sender, messages) = unbounded();
    thread::spawn(move || receive_all(from).try_for_each(|message| sender.send(message)));
    messages
}

#[cfg(test)]
mod tests {
    use std::ffi::OsString;
    use std::os::unix::ffi::OsStringExt;

    use super::*;

    #[test]
    fn messages_keep_their_bytes_and_boundaries() {
        let messages = [OsString::from_vec(vec![0xff, b'\n']), OsString::new()];
        let mut wire = Vec::new();
        for message in &messages {
            send(&mut wire, message).unwrap();
        }
        assert_eq!(receive_all(&wire[..]).collect::<Vec<OsString>>(), messages);
    }

    #[test]
    fn truncated_garbled_and_endless_frames_are_refused() {
        assert_eq!(receive::<u32>(&b"12"[..]).unwrap_err().kind(), ErrorKind::UnexpectedEof);
        assert_eq!(receive::<u32>(&b"x\n"[..]).unwrap_err().kind(), ErrorKind::InvalidData);
        let endless = BufReader::new(io::repeat(b' '));
        assert_eq!(receive::<u32>(endless).unwrap_err().kind(), ErrorKind::InvalidData);
    }
}
