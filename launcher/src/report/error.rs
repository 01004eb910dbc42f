//! Why there can be no report.

use std::io;
use std::path::PathBuf;

use bluefog_trace::FORMAT;

use crate::diagnosis::Explain;

#[derive(Debug, thiserror::Error)]
pub enum ReportError {
    #[error("{0}")]
    Usage(String),
    #[error("found no timeline with the prefix {}", prefix.display())]
    NothingFound { prefix: PathBuf, notices: Vec<String> },
    #[error("cannot read {}", path.display())]
    Unreadable { path: PathBuf, source: io::Error },
    #[error("another version of bluefog wrote {}", path.display())]
    Format { path: PathBuf, format: u32 },
    #[error("the report would overwrite the timeline {}", .0.display())]
    WouldOverwrite(PathBuf),
}

impl Explain for ReportError {
    fn reason(&self) -> Option<String> {
        match self {
            Self::NothingFound { prefix, notices } => Some(match notices.first() {
                Some(notice) => notice.clone(),
                None => format!("there is no {}0.json, nor that of another rank", prefix.display()),
            }),
            Self::Unreadable { source, .. } => Some(source.to_string()),
            Self::Format { format, .. } => {
                Some(format!("it has format {format}, and this bfrun reads format {FORMAT}"))
            }
            Self::Usage(_) | Self::WouldOverwrite(_) => None,
        }
    }

    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::Usage(_) | Self::NothingFound { .. } => {
                "after `bfrun -np 4 --timeline-filename out/trace python train.py`, \
                run `bfrun report out/trace`"
            }
            Self::Format { .. } => "use the bfrun of the version that ran the job",
            Self::WouldOverwrite(_) => "choose another name with --output",
            Self::Unreadable { .. } => return None,
        };
        Some(hint.into())
    }
}
