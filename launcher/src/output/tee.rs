//! `--tag-output` and `--output-dir`: what happens to a rank's output on its way to the printer.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use bluefog_control::{Rank, Stream};

use crate::diagnosis::{Context, SystemError};
use crate::options::Options;

pub struct Tee {
    tags: bool,
    is_restart: bool,
    folder: Option<PathBuf>,
}

impl Tee {
    /// Creates every file now, so that a bad folder fails before any rank starts. Only after a
    /// restart is what they hold kept.
    pub fn new(options: &Options, ranks: usize, is_restart: bool) -> Result<Self, SystemError> {
        if let Some(folder) = &options.output_dir {
            fs::create_dir_all(folder).context(format!("create {}", folder.display()))?;
        }
        let tee = Self { tags: options.tag_output, is_restart, folder: options.output_dir.clone() };
        for rank in 0..ranks {
            tee.open(rank, Stream::Stdout)?;
            tee.open(rank, Stream::Stderr)?;
        }
        Ok(tee)
    }

    pub fn open(&self, rank: Rank, stream: Stream) -> Result<StreamTee, SystemError> {
        let create = |folder: &PathBuf| {
            let path = folder.join(format!("rank{rank}.{stream:?}").to_lowercase());
            let mut options = File::options();
            options.create(true).write(true).append(self.is_restart).truncate(!self.is_restart);
            let file = options.open(&path).context(format!("create {}", path.display()));
            file.map(|file| (file, path))
        };
        Ok(StreamTee {
            file: self.folder.as_ref().map(create).transpose()?,
            tag: self.tags.then(|| format!("[{rank}] ")),
            last: b'\n',
        })
    }
}

/// For one stream of one rank.
pub struct StreamTee {
    file: Option<(File, PathBuf)>,
    tag: Option<String>,
    /// The stream's previous byte.
    last: u8,
}

impl StreamTee {
    /// Writes the bytes to the file, unchanged. After a failure it writes no more.
    pub fn save(&mut self, bytes: &[u8]) -> Result<(), SystemError> {
        if let Some((mut file, path)) = self.file.take() {
            file.write_all(bytes).context(format!("write {}", path.display()))?;
            self.file = Some((file, path));
        }
        Ok(())
    }

    /// Tags each line, and each drawing of a progress bar.
    pub fn tag(&mut self, bytes: &[u8]) -> Vec<u8> {
        let Some(tag) = &self.tag else { return bytes.to_vec() };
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
            let mut tee = Tee { tags: true, is_restart: false, folder: None }
                .open(3, Stream::Stdout)
                .unwrap();
            let tagged: Vec<_> = text.chunks(length).flat_map(|chunk| tee.tag(chunk)).collect();
            assert_eq!(tagged, b"[3] a\n[3] \n[3] b\r\n\r[3] 1%\r[3] 2%\n[3] c");
        }
    }
}
