//! `bfrun report`: one trace and one page from the ranks' timelines.
//!
//! Each file is read twice, a line at a time: first for its sums and for the samples that align
//! the clocks, and then to copy its events into the trace.

mod charts;
mod clocks;
mod error;
mod figures;
mod files;
mod page;
mod record;
mod summary;
mod trace;

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

pub use self::error::ReportError;
use self::files::Found;
use self::summary::Summary;
use crate::diagnosis::{Context, Failure};
use crate::options::ReportOptions;
use crate::output::{print_notice, print_text};

/// Reports on each attempt of the job: the first, and any restarts.
pub fn run(options: &ReportOptions) -> Result<(), Failure> {
    let (mut last_start, mut missing) = (None, None);
    for number in [0].into_iter().chain(files::restarts(&options.prefix)?) {
        let prefix = files::for_restart(&options.prefix, number);
        match files::find(&prefix) {
            // An attempt may have failed before `bf.init()`.
            Err(error @ ReportError::NothingFound { .. }) => _ = missing.get_or_insert(error),
            Err(error) => return Err(error.into()),
            Ok(found) if last_start.is_some_and(|last| found.start() < last) => {
                print_notice(&format!(
                    "{} is left out, since an earlier job wrote it",
                    prefix.display()
                ))?;
            }
            Ok(found) => {
                last_start = Some(found.start());
                if number > 0 {
                    print_text(format!("\nrestart {number}:\n"))?;
                }
                let output = options.output.as_ref().map(|it| files::for_restart(it, number));
                report_attempt(found, &ReportOptions { prefix, output })?;
            }
        }
    }
    missing.filter(|_| last_start.is_none()).map_or(Ok(()), |error| Err(error.into()))
}

fn report_attempt(found: Found, options: &ReportOptions) -> Result<(), Failure> {
    let [page, trace] = ["html", "json"].map(|extension| destination(options, extension));
    if let Some(path) = [&page, &trace].into_iter().find(|path| files::is_timeline(path)) {
        return Err(ReportError::WouldOverwrite(path.clone()).into());
    }
    let summary = Summary::read(found)?;
    write(&trace, |out| trace::write(&summary, out))?;
    let title = options.prefix.to_string_lossy();
    write(&page, |out| out.write_all(page::render(&title, &summary).into_string().as_bytes()))?;
    summary.notices.iter().try_for_each(|notice| print_notice(notice))?;
    let (page, trace) = (page.display(), trace.display());
    let lines = [summary.overview(), summary.verdict(), format!("page: {page}\ntrace: {trace}\n")];
    Ok(print_text(lines.join("\n"))?)
}

fn destination(options: &ReportOptions, extension: &str) -> PathBuf {
    let mut path = options.output.clone().unwrap_or_else(|| options.prefix.clone());
    if path.as_encoded_bytes().last().is_none_or(|&last| last == b'/') {
        path.push("report");
    } else if options.output.is_none() {
        path.push("-report");
    }
    path.push(format!(".{extension}"));
    path.into()
}

fn write(
    path: &Path,
    fill: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
) -> Result<(), Failure> {
    let attempt = || {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let mut out = BufWriter::with_capacity(1 << 16, File::create(path)?);
        fill(&mut out)?;
        out.flush()
    };
    Ok(attempt().context(format!("write {}", path.display()))?)
}
