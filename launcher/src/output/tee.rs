//! `--tag-output` and `--output-dir`: what happens to a rank's output on its way to the printer.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use bluefog_control::{Rank, Stream};

use crate::diagnosis::{Context, SystemError};
use crate::options::Options;

/// The rank that a slot's output is filed under. It is `None` while a newcomer has none.
pub type Label = Arc<Mutex<Option<Rank>>>;

#[derive(Clone)]
pub struct Tee {
    tags: bool,
    folder: Option<PathBuf>,
}

impl Tee {
    /// Creates every file now, so that a bad folder fails before any rank starts. What they hold
    /// is kept after a restart, and for ranks that join a job.
    pub fn new(options: &Options, ranks: usize, is_restart: bool) -> Result<Self, SystemError> {
        let tee = Self { tags: options.tag_output, folder: options.output_dir.clone() };
        let Some(folder) = &tee.folder else { return Ok(tee) };
        fs::create_dir_all(folder).context(format!("create {}", folder.display()))?;
        let is_joining = !options.join.is_empty();
        let labels = (0..ranks).map(|rank| Some(rank).filter(|_| !is_joining));
        for (label, stream) in labels.flat_map(|it| [(it, Stream::Stdout), (it, Stream::Stderr)]) {
            let (file, path) = open(folder, label, stream)?;
            if !is_restart && !is_joining && file.metadata().is_ok_and(|it| it.is_file()) {
                file.set_len(0).context(format!("create {}", path.display()))?;
            }
        }
        Ok(tee)
    }

    pub fn open(&self, label: Label, stream: Stream) -> StreamTee {
        StreamTee { tee: self.clone(), label, stream, file: None, last: b'\n' }
    }
}

fn open(
    folder: &Path,
    label: Option<Rank>,
    stream: Stream,
) -> Result<(File, PathBuf), SystemError> {
    let name = label.map_or("newcomers".into(), |rank| format!("rank{rank}"));
    let path = folder.join(format!("{name}.{stream:?}").to_lowercase());
    let file = File::options().create(true).append(true).open(&path);
    file.context(format!("create {}", path.display())).map(|file| (file, path))
}

/// For one stream of one rank.
pub struct StreamTee {
    tee: Tee,
    label: Label,
    stream: Stream,
    /// With the label that it was opened for.
    file: Option<(Option<Rank>, (File, PathBuf))>,
    /// The stream's previous byte.
    last: u8,
}

impl StreamTee {
    fn rank(&self) -> Option<Rank> {
        *self.label.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Writes the bytes to the file, unchanged. After a failure it writes no more.
    pub fn save(&mut self, bytes: &[u8]) -> Result<(), SystemError> {
        let Some(folder) = self.tee.folder.take() else { return Ok(()) };
        let rank = self.rank();
        let (mut file, path) = match self.file.take().filter(|it| it.0 == rank) {
            Some((_, opened)) => opened,
            None => open(&folder, rank, self.stream)?,
        };
        file.write_all(bytes).context(format!("write {}", path.display()))?;
        (self.tee.folder, self.file) = (Some(folder), Some((rank, (file, path))));
        Ok(())
    }

    /// Tags each line, and each drawing of a progress bar.
    pub fn tag(&mut self, bytes: &[u8]) -> Vec<u8> {
        if !self.tee.tags {
            return bytes.to_vec();
        }
        let tag = self.rank().map_or("[new] ".into(), |rank| format!("[{rank}] "));
        let mut tagged = Vec::with_capacity(bytes.len());
        for &byte in bytes {
            match (self.last, byte) {
                (_, b'\r') | (b'\r', b'\n') => {}
                (b'\n' | b'\r', _) => tagged.extend(tag.as_bytes()),
                _ => {}
            }
            tagged.push(byte);
            self.last = byte;
        }
        tagged
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tags_follow_lines_and_bars_however_they_are_cut() {
        let text = b"a\n\nb\r\n\r1%\r2%\nc";
        for length in 1..=text.len() {
            let mut tee =
                Tee { tags: true, folder: None }.open(Label::new(Some(3).into()), Stream::Stdout);
            let tagged: Vec<_> = text.chunks(length).flat_map(|chunk| tee.tag(chunk)).collect();
            assert_eq!(tagged, b"[3] a\n[3] \n[3] b\r\n\r[3] 1%\r[3] 2%\n[3] c");
        }
    }
}
