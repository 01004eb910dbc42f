//! A frame is a length (four bytes, little-endian) and a postcard message of that length.

use std::io::{self, ErrorKind, Read, Write};
use std::iter;

use serde::Serialize;
use serde::de::DeserializeOwned;

/// Above the 6 MiB that Linux allows a command line, which is our largest message.
const LIMIT: usize = 8 << 20;

pub fn send(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut frame = postcard::to_extend(message, vec![0; 4]).map_err(io::Error::other)?;
    let length = within_limit(frame.len() - 4)? as u32;
    frame[..4].copy_from_slice(&length.to_le_bytes());
    to.write_all(&frame)
}

/// Reads one frame and no further.
pub fn receive<T: DeserializeOwned>(mut from: impl Read) -> io::Result<T> {
    let mut header = [0; 4];
    from.read_exact(&mut header)?;
    let length = within_limit(u32::from_le_bytes(header) as usize)?;
    let mut body = Vec::new();
    if from.take(length as u64).read_to_end(&mut body)? < length {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    postcard::from_bytes(&body).map_err(io::Error::other)
}

/// The messages up to the connection's end or first error.
pub fn receive_all<T: DeserializeOwned>(mut from: impl Read) -> impl Iterator<Item = T> {
    iter::from_fn(move || receive(&mut from).ok())
}

fn within_limit(length: usize) -> io::Result<usize> {
    if length > LIMIT {
        let message = format!("a message of {length} bytes exceeds the limit of {LIMIT}");
        return Err(io::Error::new(ErrorKind::InvalidData, message));
    }
    Ok(length)
}

#[cfg(test)]
mod tests {
    use std::ffi::OsString;
    use std::os::unix::ffi::OsStringExt;

    use super::*;
    use crate::control::{Order, Program};

    #[test]
    fn messages_keep_their_bytes_and_boundaries() {
        let start = Order::Start(Program {
            arguments: vec![OsString::from_vec(vec![0xff]), OsString::new()],
            name: "python".into(),
        });
        let orders = [start, Order::Kill];
        let mut wire = Vec::new();
        for order in &orders {
            send(&mut wire, order).unwrap();
        }
        assert_eq!(receive_all(&wire[..]).collect::<Vec<Order>>(), orders);
    }

    #[test]
    fn truncated_and_oversized_frames_are_refused() {
        let kind = |wire: &[u8]| receive::<Order>(wire).unwrap_err().kind();
        assert_eq!(kind(&[2, 0, 0, 0, 2]), ErrorKind::UnexpectedEof);
        assert_eq!(kind(&[0xff; 8]), ErrorKind::InvalidData);
        assert!(send(io::sink(), &"x".repeat(LIMIT)).is_err());
    }
}
