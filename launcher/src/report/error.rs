//! Why there can be no report.

use std::io;
use std::path::PathBuf;

use bluefog_trace::FORMAT;

use crate::diagnosis::{Diagnose, Diagnosis};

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

impl Diagnose for ReportError {
    fn diagnose(&self) -> Diagnosis {
        const USAGE: &str = "after `bfrun -np 4 --timeline-filename out/trace python train.py`, \
            run `bfrun report out/trace`";
        let error = Diagnosis::new(self).exit_code(2);
        match self {
            Self::Usage(_) => error.hint(USAGE),
            Self::NothingFound { prefix, notices } => {
                let none =
                    format!("there is no {}0.json, nor that of another rank", prefix.display());
                error.cause(notices.first().unwrap_or(&none)).hint(USAGE)
            }
            Self::Unreadable { source, .. } => error.cause(source),
            Self::Format { format, .. } => error
                .cause(format!("it has format {format}, and this bfrun reads format {FORMAT}"))
                .hint("use the bfrun of the version that ran the job"),
            Self::WouldOverwrite(_) => error.hint("choose another name with --output"),
        }
    }
}
