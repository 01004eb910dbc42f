//! Finding the files of one job, and reading their lines.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bluefog_trace::{Event, FORMAT, Header, Rank, parse};

use super::error::ReportError;
use crate::values::MAX_RANKS;

/// A file's header lies within this many bytes.
const OPENING: u64 = 4096;
/// With a number, the folder of a restart's timelines.
const RESTART: &str = "restart";

/// One process's timeline.
pub struct Source {
    pub path: PathBuf,
    pub header: Header,
    /// By the rank's own clock.
    pub start: f64,
    /// When it was found. What a running job adds later is left out of both readings.
    len: u64,
}

impl Source {
    /// `None` if the file is no timeline.
    fn open(path: &Path) -> io::Result<Option<Self>> {
        let metadata = fs::metadata(path)?;
        let mut opening = Vec::new();
        if metadata.is_file() {
            File::open(path)?.take(OPENING).read_to_end(&mut opening)?;
        }
        Ok(opening.split(|&byte| byte == b'\n').find_map(|line| match parse(line) {
            Ok(Some((start, Event::Header(header)))) => {
                Some(Self { path: path.into(), header, start, len: metadata.len() })
            }
            _ => None,
        }))
    }

    /// Whether its process came to a job that was running.
    pub fn is_of_newcomer(&self) -> bool {
        let stem = self.path.file_stem().map(OsStr::to_string_lossy).unwrap_or_default();
        without_tag(&stem) != stem
    }

    /// Visits each event with its time. Returns how many lines were damaged.
    pub fn read(&self, mut visit: impl FnMut(f64, Event) -> io::Result<()>) -> io::Result<usize> {
        let mut reader = BufReader::with_capacity(1 << 16, File::open(&self.path)?.take(self.len));
        let (mut line, mut damaged) = (Vec::new(), 0);
        while reader.read_until(b'\n', &mut line)? > 0 {
            match parse(&line) {
                Ok(Some((time, event))) => visit(time, event)?,
                Ok(None) => {}
                Err(_) => damaged += 1,
            }
            line.clear();
        }
        Ok(damaged)
    }
}

pub fn is_timeline(path: &Path) -> bool {
    matches!(Source::open(path), Ok(Some(_)))
}

pub struct Found {
    /// At least one, in order of rank, and then of start.
    pub sources: Vec<Source>,
    /// Which files were left out, and why.
    pub notices: Vec<String>,
}

impl Found {
    /// When its first rank started, by that rank's clock.
    pub fn start(&self) -> f64 {
        self.sources.iter().map(|source| source.start).fold(f64::MAX, f64::min)
    }
}

/// The files of the latest job that wrote to this prefix.
pub fn find(prefix: &OsStr) -> Result<Found, ReportError> {
    let (mut sources, mut notices) = (Vec::new(), Vec::new());
    let mut leave_out = |path: &Path, why: &str| {
        notices.push(format!("{} is left out, since {why}", path.display()));
    };
    for (rank, path) in numbered(prefix)? {
        match Source::open(&path) {
            Err(error) => leave_out(&path, &format!("it cannot be read: {error}")),
            Ok(Some(Source { header, .. })) if header.format != FORMAT => {
                return Err(ReportError::Format { path, format: header.format });
            }
            Ok(Some(it))
                if it.header.rank == rank && (rank + 1..=MAX_RANKS).contains(&it.header.size) =>
            {
                sources.push(it);
            }
            Ok(Some(_)) => leave_out(&path, &format!("it is not the timeline of rank {rank}")),
            Ok(None) => leave_out(&path, "it does not begin as a timeline does"),
        }
    }
    let Some(latest) = sources.iter().max_by(|a, b| a.start.total_cmp(&b.start)) else {
        return Err(ReportError::NothingFound { prefix: prefix.into(), notices });
    };
    let (id, size) = (latest.header.job.clone(), latest.header.size);
    // A job that can grow always has a name.
    let is_other = |it: &mut Source| it.header.job != id || id.is_empty() && it.header.size != size;
    for other in sources.extract_if(.., is_other) {
        leave_out(&other.path, "an earlier job wrote it");
    }
    sources.sort_by(|a, b| a.header.rank.cmp(&b.header.rank).then(a.start.total_cmp(&b.start)));
    Ok(Found { sources, notices })
}

fn without_tag(stem: &str) -> &str {
    let is_tagged = |(_, tag): &(_, &str)| tag.len() == 8 && u32::from_str_radix(tag, 16).is_ok();
    stem.rsplit_once('.').filter(is_tagged).map_or(stem, |it| it.0)
}

/// The files that are named `<prefix><rank>.json`, or for a newcomer `<prefix><rank>.<tag>.json`.
fn numbered(prefix: &OsStr) -> Result<Vec<(Rank, PathBuf)>, ReportError> {
    let (folder, stem) = split(prefix);
    let rank_of = |name: &OsStr| {
        let middle = name.as_bytes().strip_prefix(stem.as_bytes())?.strip_suffix(b".json")?;
        let digits = without_tag(str::from_utf8(middle).ok()?);
        let rank: u16 = digits.parse().ok()?;
        (rank.to_string() == digits).then_some(Rank::from(rank))
    };
    let names = names_in(folder)?.into_iter();
    let mut files: Vec<_> = names.filter_map(|it| Some((rank_of(&it)?, folder.join(it)))).collect();
    files.sort();
    Ok(files)
}

/// The numbers of the `restart<N>` folders beside the prefix, ascending.
pub fn restarts(prefix: &OsStr) -> Result<Vec<u32>, ReportError> {
    let number = |name: &OsString| name.to_str()?.strip_prefix(RESTART)?.parse().ok();
    let numbers: BTreeSet<_> = names_in(split(prefix).0)?.iter().filter_map(number).collect();
    let is_folder = |&number: &u32| split(&for_restart(prefix, number)).0.is_dir();
    Ok(numbers.into_iter().filter(|&number| number > 0).filter(is_folder).collect())
}

/// `out/restart2/trace` for `out/trace`, as the Python package names it. 0 is the first attempt.
pub fn for_restart(prefix: &OsStr, number: u32) -> OsString {
    let (folder, stem) = split(prefix);
    match number {
        0 => prefix.into(),
        _ => folder.join(format!("{RESTART}{number}")).join(stem).into(),
    }
}

/// The folder, and the start of a file's name. Either may be empty.
fn split(prefix: &OsStr) -> (&Path, &OsStr) {
    let slash = prefix.as_bytes().iter().rposition(|&byte| byte == b'/');
    let (folder, stem) = prefix.as_bytes().split_at(slash.map_or(0, |slash| slash + 1));
    (Path::new(OsStr::from_bytes(folder)), OsStr::from_bytes(stem))
}

fn names_in(folder: &Path) -> Result<Vec<OsString>, ReportError> {
    let entries = fs::read_dir(folder.join("."));
    let names = entries.and_then(|entries| entries.map(|it| Ok(it?.file_name())).collect());
    names.map_err(|source| ReportError::Unreadable { path: folder.into(), source })
}
